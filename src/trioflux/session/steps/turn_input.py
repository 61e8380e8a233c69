"""What a turn is given when it starts, and what it leaves for its terminal frame."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import attrs

from trioflux.core.files import File
from trioflux.core.frames import Ending
from trioflux.core.interrupts import Decision, Interrupt
from trioflux.core.journal.replay import Replay
from trioflux.core.journal.state import EMPTY_STATE, State
from trioflux.core.limits import Limits
from trioflux.core.messages import Message, ToolCall, Usage
from trioflux.core.records import SessionRecord
from trioflux.core.requests import TurnRequest
from trioflux.core.transcript import Checkpoint, Entry, Transcript
from trioflux.tasks.resources import Resources
from trioflux.tasks.timers import TimerQueue


class TurnServices(Protocol):
    """The runtime's side of a turn."""

    def set_detach_seconds(self, seconds: float) -> None: ...

    async def read_file(self, file_id: str) -> File: ...

    async def read_entry(self, key: str) -> bytes: ...

    async def take_steering(self) -> list[TurnRequest]:
        """Return the steering messages that are queued, and that it has not returned before."""


class Channel(Protocol):
    """The agent's end of the turn's channel, or of a sub-agent's."""

    async def send(self, entries: Sequence[Entry]) -> None: ...

    async def commit(self, checkpoint: Checkpoint) -> None: ...

    async def end_turn(self, ending: Ending) -> NoReturn: ...


@attrs.define
class SharedState:
    """What a turn shares with its sub-agents."""

    usages: list[Usage] = attrs.Factory(list)
    state: State = attrs.Factory(dict)
    # The JSON of `state` when it was last checked.
    encoded_state: bytes = EMPTY_STATE
    # Set at a handover. Output from the cancelled agent's clean-up must not be stored then.
    discards_output: bool = False


@attrs.define
class TurnResult:
    shared: SharedState = attrs.Factory(SharedState)
    done_fields: dict[str, Any] = attrs.Factory(dict)
    interrupt: Interrupt | None = None
    final_state: bytes | None = None

    @property
    def usage(self) -> Usage:
        return Usage.total(self.shared.usages)


@attrs.frozen(kw_only=True)
class TurnInput:
    # As of the start of this attempt.
    record: SessionRecord
    request: TurnRequest
    access_token: str | None
    history: Sequence[Message]
    superseded_results: Sequence[tuple[ToolCall, Message]] = ()
    decision: Decision | None
    transcript: Transcript
    result: TurnResult
    # None in the first attempt.
    replay: Replay | None = None
    subagent_depth: int = 0
    supports_interrupts: bool
    wall_seconds: float
    limits: Limits
    services: TurnServices
    resources: Resources
    timers: TimerQueue
