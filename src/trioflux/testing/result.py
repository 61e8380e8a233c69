"""The outcome of a turn in `run_agent`."""

from typing import Any

import attrs

from trioflux.core import frames
from trioflux.core.frames import Frame
from trioflux.core.messages import Message


@attrs.frozen
class Result:
    """The outcome of one turn of `run_agent`.

    Attributes:
        frames: All frames of the turn.
        messages: The session's history after the turn.
        seconds: The duration of the turn on the mock clock.
        state: The session's state after the turn, without keys that begin with `_`.
        commit_count: The number of the turn's commits. `Crash.at_commit` is an index of these.
    """

    frames: list[Frame]
    messages: list[Message]
    seconds: float
    state: dict[str, Any] = attrs.Factory(dict)
    commit_count: int = 0

    @property
    def text(self) -> str:
        """The concatenated payloads of the `content` frames."""
        return "".join(self.payloads(frames.CONTENT))

    @property
    def ending(self) -> Frame:
        """The terminal frame."""
        return self.frames[-1]

    @property
    def reason(self) -> str:
        """The `done` reason, the error code, or `interrupt`."""
        return frames.Ending(self.ending.type, self.ending.payload).reason

    def payloads(self, type: str) -> list[Any]:
        """Return the payloads of the frames whose type is `type`."""
        return [frame.payload for frame in self.frames if frame.type == type]
