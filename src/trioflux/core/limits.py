"""The runtime's bounds. Each field is a keyword, a command option and a TRIOFLUX_* variable."""

from typing import Any

import attrs

from trioflux.core.errors import ConfigError

MIB = 1024 * 1024
CHANNEL_SIZE = 1024
MAX_ID_LENGTH = 200
# A stop that overtakes its send waits only moments, so a session keeps just the latest.
MAX_EARLY_STOPS = 256


def define_limit(default: float, help_text: str, *, zero_ok: bool = False) -> Any:
    def validate(_: object, field: "attrs.Attribute[float]", value: float) -> None:
        if not isinstance(value, int | float) or not (value >= 0 if zero_ok else value > 0):
            minimum = "0 or more" if zero_ok else "above 0"
            raise ConfigError(f"{field.name} must be a number, {minimum}, not {value!r}")

    return attrs.field(default=default, validator=validate, metadata={"help": help_text})


@attrs.frozen(kw_only=True)
class Limits:
    """The bounds of a runtime. A value that is out of range raises `ConfigError`."""

    max_wall_seconds: float = define_limit(600, "The longest a turn may run.")
    detach_seconds: float = define_limit(
        120, "How long a turn runs with no reader before it is abandoned.", zero_ok=True
    )
    stall_seconds: float = define_limit(
        60, "How long a reader may make no progress before it is detached."
    )
    heartbeat_seconds: float = define_limit(15, "The longest silence on a stream.")
    replay_seconds: float = define_limit(
        300, "How long an ended turn can be replayed.", zero_ok=True
    )
    drain_seconds: float = define_limit(25, "How long running turns get at shutdown.", zero_ok=True)
    lease_seconds: float = define_limit(
        10, "How long an unresponsive node keeps its turns on a shared store."
    )
    cancel_grace_seconds: float = define_limit(
        5, "How long a cancelled agent has to exit before its turn ends without it."
    )
    max_attempts: int = define_limit(3, "How many crashes end a resumable turn as server_lost.")
    retention_days: float = define_limit(
        0, "Delete sessions that were last used this long ago. 0 keeps them.", zero_ok=True
    )
    max_turn_bytes: int = define_limit(64 * MIB, "The most output in one turn, as encoded frames.")
    max_event_bytes: int = define_limit(16 * MIB, "The largest single event from a model.")
    max_memory_bytes: int = define_limit(
        1024 * MIB, "What the memory store holds before it refuses."
    )
    max_session_bytes: int = define_limit(
        128 * MIB, "The history size past which a send is refused."
    )
    max_user_bytes: int = define_limit(1024 * MIB, "Stored history for each authenticated user.")
    max_file_bytes: int = define_limit(100 * MIB, "The largest uploaded file.")
    max_context_bytes: int = define_limit(
        MIB // 4, "The largest context, claims or client_tools of a turn, or metadata of a session."
    )
    max_client_result_bytes: int = define_limit(MIB, "The largest result of a client tool.")
    max_subagent_depth: int = define_limit(4, "How deeply sub-agents may nest.")
    max_calls_per_step: int = define_limit(256, "The most tool calls in one step.")
    max_queued_turns: int = define_limit(16, "Turns that may wait behind a session's running one.")
    max_live_turns: int = define_limit(4096, "Running and queued turns in one process.")
    max_user_live_turns: int = define_limit(
        256, "Running and queued turns in one process for each authenticated user."
    )
    max_turns_per_minute: int = define_limit(600, "Turns per minute for each authenticated user.")
    max_sessions_per_minute: int = define_limit(
        600, "New sessions per minute for each authenticated user."
    )
    max_readers: int = define_limit(
        1024, "Readers on one session, before the least active is detached."
    )
