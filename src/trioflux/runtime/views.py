"""The snapshots that `Runtime` and `Session` return."""

from typing import Any, Self

import attrs

from trioflux.core.frames import Frame
from trioflux.core.messages import Message
from trioflux.core.records import SessionRecord, Status, TurnRecord


@attrs.frozen
class SessionInfo:
    """A session's state. Times are Unix seconds.

    `status` is `idle` (no turn yet), `running`, `interrupted`, `done` or `error`. `turn_id` and
    `ending` are the latest turn's id and terminal frame. `interrupt` is the payload of the
    interrupt that waits for a decision. `chat` is the protocol and id of a chat that a client
    named.
    """

    id: str
    status: Status
    turn_id: str | None
    last_event_id: str | None
    interrupt: dict[str, Any] | None
    ending: Frame | None
    title: str
    created_at: float
    updated_at: float
    metadata: dict[str, Any]
    chat: tuple[str, str] | None

    @classmethod
    def from_record(cls, record: SessionRecord) -> Self:
        return cls(
            record.id,
            record.status,
            record.turn.id if record.turn else None,
            str(record.last_id) if record.last_id else None,
            record.interrupt.to_payload() if record.interrupt else None,
            get_terminal_frame(record.turn),
            record.control.title,
            record.created_at,
            record.updated_at,
            record.control.metadata,
            record.chat,
        )


@attrs.frozen
class SessionPage:
    """One page of `Runtime.list_sessions`. `next_cursor` is None on the last page."""

    sessions: list[SessionInfo]
    next_cursor: str | None


@attrs.frozen
class OwnedSessionPage:
    """One page of `Runtime.list_all_sessions`. Each of `sessions` is `(user, info)`."""

    sessions: list[tuple[str | None, SessionInfo]]
    next_cursor: str | None


@attrs.frozen
class TurnInfo:
    """What is known of a turn, also after its frames have expired.

    If a cursor was given and the turn has ended, `frames` is exactly what follows that cursor,
    rebuilt from `messages`, up to the terminal frame. Otherwise it is None.
    """

    id: str
    first_event_id: str
    last_event_id: str | None
    ending: Frame | None
    messages: list[Message]
    frames: list[Frame] | None = None


@attrs.frozen
class SessionStatistics:
    """A session's turns and readers in this process."""

    running: bool
    queued_turns: int
    readers: int
    frames_in_channel: int
    agent_blocked: bool


@attrs.frozen
class RuntimeStatistics:
    """A runtime's counters.

    `paced` is whether models are being read less often because the process is under load.
    `unresponsive_agents` ignored their cancellation and still run, although their turns have ended.
    """

    live_turns: int
    readers: int
    replays: int
    draining: bool
    paced: bool
    unresponsive_agents: int
    unresponsive_agents_total: int


def get_terminal_frame(turn: TurnRecord | None) -> Frame | None:
    if turn is None or turn.ending is None:
        return None
    return Frame(turn.ending.type, str(turn.last_id), turn.ending.payload)
