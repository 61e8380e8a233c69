"""The events of a journal. Each is committed together with the frames around it.

A scope is a part of a turn whose output is sequential: the agent's own code, a `run_step`, a
model call, a tool call or a sub-agent. Its name is its parent's name and one more component.
"""

from typing import Any, Literal

import msgspec

SCOPE_SEPARATOR = "\x1f"
ROOT_SCOPE = ""
# Frames belong to the turn's first model call unless an event says otherwise, so that the usual
# turn writes no journal.
DEFAULT_SCOPE = f"{SCOPE_SEPARATOR}model::0"
CALL_SCOPE_PREFIX = f"{SCOPE_SEPARATOR}call:"


class JournalEvent(msgspec.Struct, array_like=True, frozen=True):
    """
    - `scope`: the frames from the id `position` on belong to `scope`.
    - `result`: `scope` has finished, and `value` is its result with the turn's `done_fields`.
    - `progress`: `value` is a part of the work of `scope`, which has not finished.
    - `state`: `value` holds the keys of `turn.state` that were set, and those that were deleted.
    - `step`, `tool_result`, `steering`: the turn now has `position` messages.
    """

    kind: Literal["scope", "result", "progress", "state", "step", "tool_result", "steering"]
    scope: str = ROOT_SCOPE
    position: int = 0
    value: Any = None


decode_events = msgspec.json.Decoder(list[JournalEvent]).decode
