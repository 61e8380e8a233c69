"""Matches what a later attempt does against what the earlier attempts stored."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import msgspec

from trioflux.core import frames
from trioflux.core.errors import TurnError
from trioflux.core.frames import Payload
from trioflux.core.journal.events import (
    CALL_SCOPE_PREFIX,
    DEFAULT_SCOPE,
    SCOPE_SEPARATOR,
    JournalEvent,
)
from trioflux.core.journal.state import State, apply_changes


class ReplayMismatch(TurnError):
    def __init__(self, difference: str) -> None:
        super().__init__(
            f"the turn could not continue after a restart, because {difference}. A resumable agent"
            " must repeat its output, or produce it inside run_step",
            code="replay_mismatch",
        )


@attrs.define
class _SentOutput:
    # Escaped JSON, so that text is compared however it is divided into frames.
    texts: dict[str, bytearray] = attrs.Factory(lambda: defaultdict(bytearray))
    others: dict[str, deque[bytes]] = attrs.Factory(lambda: defaultdict(deque))

    @property
    def is_pending(self) -> bool:
        """A `data` frame reports progress, which need not be the same in each attempt."""
        others = (payloads for type, payloads in self.others.items() if type != frames.DATA)
        return any(self.texts.values()) or any(others)


class Replay:
    def __init__(
        self,
        events: Sequence[JournalEvent],
        sent_frames: Iterable[tuple[int, Payload]],
        state: State,
        initial_message_count: int,
    ) -> None:
        """`state` starts as it was when the turn began, and follows the replay."""
        self._events = events
        self._state = state
        self._position = 0
        self._message_count = initial_message_count
        self._sent: dict[str, _SentOutput] = defaultdict(_SentOutput)
        self._finished_scopes: set[str] = set()
        self._result_indexes: dict[str, int] = {}
        self._progress_indexes: dict[str, list[int]] = defaultdict(list)
        self._last_indexes: dict[str, int] = defaultdict(lambda: -1)
        for index, event in enumerate(events):
            self._last_indexes[event.kind] = index
            if event.kind == "result":
                self._result_indexes[event.scope] = index
            elif event.kind == "progress":
                self._progress_indexes[event.scope].append(index)
        self._attribute_frames(sent_frames)
        self._reveal_tool_results()

    @property
    def visible_message_count(self) -> int | None:
        """How many of the turn's messages the agent has reached; None if it has reached all."""
        last_index = max(self._last_indexes["step"], self._last_indexes["steering"])
        return self._message_count if last_index >= self._position else None

    @property
    def is_state_behind(self) -> bool:
        return self._last_indexes["state"] >= self._position

    def skip_sent(self, scope: str, payloads: Iterable[Payload]) -> list[Payload]:
        """Return the part of `payloads` that no earlier attempt sent. Raises `ReplayMismatch`."""
        if (sent := self._sent.get(scope)) is None:
            return list(payloads)
        remaining = (_skip_payload(sent, payload) for payload in payloads)
        return [payload for payload in remaining if payload]

    def take_result(self, scope: str) -> list[Any] | None:
        """Return the `result` event's value if `scope` has finished, and advance past it."""
        if (index := self._result_indexes.get(scope)) is None:
            return None
        self._finished_scopes.add(scope)
        self._advance(index)
        value: list[Any] = self._events[index].value
        return value

    def get_progress(self, scope: str) -> list[Any]:
        return [self._events[index].value for index in self._progress_indexes.get(scope, ())]

    def take_progress(self, scope: str) -> list[Any]:
        """Like `get_progress`, and advance past the last of it."""
        if indexes := self._progress_indexes.get(scope):
            self._advance(indexes[-1])
        return self.get_progress(scope)

    def take_sent_text(self, scope: str) -> tuple[str, str]:
        """Return the content and the reasoning of `scope`, which then need not be repeated."""
        sent = self._sent.get(scope) or _SentOutput()
        content, reasoning = (
            msgspec.json.decode(b'"' + sent.texts.pop(type, b"") + b'"')
            for type in (frames.CONTENT, frames.REASONING)
        )
        self._finished_scopes.add(scope)  # a continued reply need not cite its sources again
        return content, reasoning

    def take_subagent_payloads(self, scope: str) -> list[bytes]:
        sent = self._sent.get(scope)
        return list(sent.others.pop(frames.SUBAGENT, ())) if sent else []

    def has_output(self, scope: str) -> bool:
        return scope in self._sent or scope in self._result_indexes

    def take_step(self) -> tuple[int, int] | None:
        """Advance past the next stored `end_step`, and return the range of its messages."""
        if self._last_indexes["step"] < self._position:
            return None
        index = self._position
        while self._events[index].kind != "step":
            index += 1
        self._advance(index - 1)
        start = self._message_count
        self._advance(index)
        stop = self._message_count
        self._reveal_tool_results()
        if self._message_count > stop:  # a steering message joins after a step's last result
            self.reveal_steering()
        return start, stop

    def reveal_steering(self) -> None:
        """Advance past the steering messages that joined the turn at this point."""
        for index in range(self._position, self._last_indexes["steering"] + 1):
            if (kind := self._events[index].kind) == "steering":
                self._advance(index)
            elif kind in ("step", "result"):
                return

    def advance_to_end(self) -> None:
        """Apply the remaining state changes, such as those of a sub-agent that is not run again."""
        self._advance(len(self._events) - 1)

    def require_repeated(self, scope: str) -> None:
        """Raise `ReplayMismatch` if an earlier attempt sent more from `scope` than this one."""
        if scope in self._sent and self._sent[scope].is_pending and not self._is_exempt(scope):
            raise ReplayMismatch("the agent did not repeat all that it had sent")

    def require_all_repeated(self) -> None:
        for scope in self._sent:
            self.require_repeated(scope)
        if self._last_indexes["step"] >= self._position:
            raise ReplayMismatch("the agent did not repeat all of its steps")
        self._advance(len(self._events) - 1)

    def _is_exempt(self, scope: str) -> bool:
        """Tool calls and finished scopes are not run again."""
        if scope.startswith(CALL_SCOPE_PREFIX):
            return True
        while scope and scope not in self._finished_scopes:
            scope = scope.rpartition(SCOPE_SEPARATOR)[0]
        return bool(scope)

    def _attribute_frames(self, sent_frames: Iterable[tuple[int, Payload]]) -> None:
        switches = deque(event for event in self._events if event.kind == "scope")
        scope = DEFAULT_SCOPE
        for event_id, (frame_type, payload) in sent_frames:
            while switches and switches[0].position <= event_id:
                scope = switches.popleft().scope
            if frame_type in (frames.CONTENT, frames.REASONING):
                self._sent[scope].texts[frame_type] += payload[1:-1]
            elif frame_type in (frames.CUSTOM, frames.DATA, frames.SOURCE, frames.SUBAGENT):
                self._sent[scope].others[frame_type].append(payload)

    def _reveal_tool_results(self) -> None:
        for index in range(self._position, self._last_indexes["tool_result"] + 1):
            if (kind := self._events[index].kind) == "tool_result":
                self._advance(index)
            elif kind == "step":
                return

    def _advance(self, last_index: int) -> None:
        for event in self._events[self._position : last_index + 1]:
            if event.kind == "state":
                apply_changes(self._state, *event.value)
            elif event.kind in ("step", "tool_result", "steering"):
                self._message_count = event.position
        self._position = max(self._position, last_index + 1)


def _skip_payload(sent: _SentOutput, payload: Payload) -> Payload | None:
    frame_type, encoded = payload
    if sent_text := sent.texts.get(frame_type):
        text = encoded[1:-1]
        length = min(len(text), len(sent_text))
        if text[:length] != sent_text[:length]:
            raise ReplayMismatch("the agent's text differs from what it had already sent")
        del sent_text[:length]
        return (frame_type, b'"%b"' % text[length:]) if length < len(text) else None
    if not (earlier := sent.others.get(frame_type)):
        return payload
    if msgspec.json.decode(earlier[0]) == msgspec.json.decode(encoded):
        earlier.popleft()
        return None
    if frame_type == frames.CUSTOM:
        raise ReplayMismatch("a custom frame differs from the one that the agent had already sent")
    return payload
