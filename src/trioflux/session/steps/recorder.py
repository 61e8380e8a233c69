"""Attributes a turn's output to scopes, skips what was sent before, and stores steps' results."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import attrs
from trio.lowlevel import checkpoint_if_cancelled

from trioflux.core.encoding import MAX_DEPTH, copy_json, encode_json, is_too_deep
from trioflux.core.frames import Payload
from trioflux.core.journal.events import DEFAULT_SCOPE, ROOT_SCOPE, SCOPE_SEPARATOR, JournalEvent
from trioflux.core.journal.state import EMPTY_STATE
from trioflux.core.transcript import Checkpoint, Entry, Output
from trioflux.session.steps.turn_input import Channel, TurnInput


class Recorder:
    def __init__(self, turn_input: TurnInput, channel: Channel) -> None:
        self.input = turn_input
        self.channel = channel
        self.replay = turn_input.replay
        self.is_journaled = turn_input.transcript.is_journaled
        # One for each turn, so that it means nothing to another turn that inherits the context.
        self.current_scope = ContextVar("scope", default=ROOT_SCOPE)
        self._shared = turn_input.result.shared
        self._scope_counts = Counter[str]()
        # They are stored with the next output, and dropped if the turn ends first.
        self._deferred_events: list[JournalEvent] = []
        self._is_state_used = self._shared.encoded_state != EMPTY_STATE or bool(self.replay)

    def send(self, payloads: Sequence[Payload], scope: str) -> Awaitable[None]:
        needs_journal = scope != DEFAULT_SCOPE or self.replay or self._deferred_events
        if self.is_journaled and (needs_journal or self._shared.discards_output):
            return self._send_journaled(payloads, scope)
        return self.channel.send(payloads)

    async def commit(self, checkpoint: Checkpoint, *, saves_state: bool = True) -> None:
        if saves_state:
            checkpoint.state = self.capture_state()
        checkpoint.events = [*self.take_deferred_events(), *checkpoint.events]
        await self.channel.commit(checkpoint)

    def take_deferred_events(self) -> list[JournalEvent]:
        events, self._deferred_events = self._deferred_events, []
        return events

    def defer_event(self, event: JournalEvent) -> None:
        self._deferred_events.append(event)

    def capture_state(self) -> bytes | None:
        """Return the JSON of `turn.state`, or None if there is nothing to store.

        Raises `ValueError` if it is not JSON, or is larger than `max_turn_bytes`.
        """
        shared = self._shared
        if not shared.state and shared.encoded_state == EMPTY_STATE and not self._is_state_used:
            return None
        self._is_state_used = True
        if self.replay and self.replay.is_state_behind:
            return None
        try:
            encoded = encode_json(shared.state)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"turn.state must be JSON: {error}") from None
        if encoded != shared.encoded_state:
            if len(encoded) > (limit := self.input.limits.max_turn_bytes):
                raise ValueError(f"turn.state is larger than max_turn_bytes ({limit})")
            if is_too_deep(shared.state):
                raise ValueError(f"turn.state may nest at most {MAX_DEPTH} levels deep")
            shared.encoded_state = encoded
        return encoded

    def create_step_scope(self, name: str) -> str:
        """Raises `ValueError` if the current scope already has a step with this `name`."""
        if not isinstance(name, str) or not name:
            raise ValueError(f"a step's name must be non-empty text, not {name!r}")
        scope = f"{self.current_scope.get()}{SCOPE_SEPARATOR}step:{name!a}"
        self._scope_counts[scope] += 1
        if self._scope_counts[scope] > 1:
            raise ValueError(f"run_step() was called twice with the name {name!r} in one turn")
        return scope

    def create_model_scope(self, key: str | None) -> str:
        prefix = f"{self.current_scope.get()}{SCOPE_SEPARATOR}model:{key or ''}:"
        self._scope_counts[prefix] += 1
        return f"{prefix}{self._scope_counts[prefix] - 1}"

    @contextmanager
    def enter_scope(self, scope: str) -> Iterator[None]:
        token = self.current_scope.set(scope)
        try:
            yield
        finally:
            self.current_scope.reset(token)

    async def _send_journaled(self, payloads: Sequence[Payload], scope: str) -> None:
        await checkpoint_if_cancelled()
        if self._shared.discards_output:
            return
        if self.replay:
            payloads = self.replay.skip_sent(scope, payloads)
        entries: list[Entry] = [Output([payload], scope) for payload in payloads]
        if entries and self._deferred_events:
            entries[0] = Output(payloads[:1], scope, self.take_deferred_events())
        await self.channel.send(entries)


@attrs.define
class Step:
    """A model call or a `run_step`, whose result a later attempt reuses."""

    _recorder: Recorder
    scope: str
    # Runs a function on Trio.
    _call: Callable[[Callable[[], Awaitable[None]]], Awaitable[None]]
    is_finished: bool = attrs.field(default=False, init=False)
    """Whether an earlier attempt finished it. Then `result` is set, and it must not run."""
    result: Any = attrs.field(default=None, init=False)

    def __attrs_post_init__(self) -> None:
        replay = self._recorder.replay
        if replay and (stored := replay.take_result(self.scope)):
            self.is_finished, (self.result, done_fields) = True, stored
            self._recorder.input.result.done_fields.update(done_fields)

    @property
    def is_recorded(self) -> bool:
        """False if the turn is not resumable, so that no result is stored."""
        return self._recorder.is_journaled

    @property
    def progress(self) -> list[Any]:
        """What earlier attempts passed to `record_progress`."""
        return replay.get_progress(self.scope) if (replay := self._recorder.replay) else []

    def take_sent_text(self) -> tuple[str, str]:
        """Return the content and reasoning that earlier attempts emitted, to continue from."""
        return replay.take_sent_text(self.scope) if (replay := self._recorder.replay) else ("", "")

    async def record_progress(self, value: Any) -> None:
        """Store the JSON `value` no later than the turn's next output."""

        async def defer() -> None:
            self._recorder.defer_event(JournalEvent("progress", self.scope, value=value))

        if self.is_recorded:
            await self._call(defer)

    async def finish(self, result: Any, *, wait: bool = True) -> None:
        """Store the JSON `result`: now if `wait`, or else with the turn's next output."""
        if not self.is_recorded:
            return
        recorder = self._recorder
        done_fields = recorder.input.result.done_fields
        value: list[Any] = [result, copy_json("done_fields", done_fields) if done_fields else {}]
        event = JournalEvent("result", self.scope, value=value)
        # Captured here, since an asyncio agent's other steps run on before Trio takes the call.
        state = recorder.capture_state() if wait else None

        async def store() -> None:
            if recorder.replay:
                recorder.replay.require_repeated(self.scope)
            if wait:
                await recorder.commit(Checkpoint(events=[event], state=state), saves_state=False)
            else:
                recorder.defer_event(event)

        await self._call(store)
