"""A sub-agent: a child turn that runs inside its parent's task, and writes to its parent's channel.

It is a small session of its own, built by the same changes as a stored one. They are kept in the
parent's journal, and in an entry while the sub-agent waits for a decision.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn

import attrs
import msgspec
import trio
from trio.lowlevel import checkpoint_if_cancelled

from trioflux.core import changes, frames
from trioflux.core.encoding import encode_json
from trioflux.core.errors import TurnError
from trioflux.core.frames import Ending, Payload
from trioflux.core.history import merge_tool_text
from trioflux.core.interrupts import Decision
from trioflux.core.journal.events import CALL_SCOPE_PREFIX, SCOPE_SEPARATOR, JournalEvent
from trioflux.core.journal.replay import Replay
from trioflux.core.journal.restore import restore_transcript
from trioflux.core.messages import Message, ToolCall, Usage
from trioflux.core.records import SUBAGENT_PREFIX, SessionRecord
from trioflux.core.transcript import Checkpoint, Entry, Output, Transcript
from trioflux.session.steps.calls import CallTracker
from trioflux.session.steps.endings import build_done_ending, convert_exception
from trioflux.session.steps.recorder import Recorder
from trioflux.session.steps.turn_input import Channel, TurnInput, TurnResult
from trioflux.tasks.exceptions import flatten_exception_group


class SubagentInterrupted(Exception):
    """The sub-agent waits for a decision. Leave its call open, and pass it to `turn.interrupt`."""


class _Snapshot(msgspec.Struct):
    """A sub-agent's record, with the messages and journal events that it has added."""

    record: SessionRecord
    messages: Sequence[Message]
    events: Sequence[JournalEvent] = ()


@attrs.define
class Subagent:
    _parent: Recorder
    _parent_calls: CallTracker
    _call: ToolCall
    _is_resumable: bool
    _record: SessionRecord = attrs.field(init=False)
    _transcript: Transcript = attrs.field(init=False)
    _ending: Ending | None = attrs.field(default=None, init=False)
    _cancel_scope: trio.CancelScope = attrs.field(factory=trio.CancelScope, init=False)
    _has_sent_ending: bool = attrs.field(default=False, init=False)

    async def run(
        self, task: str, run_agent: Callable[[TurnInput, Channel], Awaitable[None]]
    ) -> str:
        parent = self._parent.input
        if parent.subagent_depth >= (limit := parent.limits.max_subagent_depth):
            raise TurnError(f"sub-agents may nest at most max_subagent_depth ({limit}) deep")
        turn_input = await self._start(task)
        result = turn_input.result
        try:
            with self._cancel_scope:
                await run_agent(turn_input, self)
            ending = self._ending or build_done_ending(result)
        except BaseException as error:
            if any(isinstance(leaf, trio.Cancelled) for leaf in flatten_exception_group(error)):
                raise
            ending = self._ending or convert_exception(
                error, parent.record.id, parent.request.turn_id
            )
        await self._finish(turn_input, ending)
        if ending.type == frames.ERROR:
            raise TurnError(ending.payload["message"], code=ending.payload["code"])
        texts = (m.content for m in reversed(self._transcript.messages) if m.role == "assistant")
        return next(filter(None, texts), "")

    # The child's `Channel`

    async def send(self, entries: Sequence[Entry]) -> None:
        await checkpoint_if_cancelled()
        if self._parent.input.result.shared.discards_output:
            return
        outputs = [self._build_output(self._transcript.apply_entries([entry])) for entry in entries]
        await self._parent.channel.send(outputs)

    async def commit(self, checkpoint: Checkpoint) -> None:
        await checkpoint_if_cancelled()
        state, checkpoint.state = checkpoint.state, None  # the state is the outermost turn's
        output = self._build_output(self._transcript.apply_entries([checkpoint]))
        forwarded = Checkpoint(
            output.payloads,
            output.scope,
            output.events,
            state=state,
            entries=checkpoint.entries,
            control_update=checkpoint.control_update,
            is_durable=checkpoint.is_durable,
        )
        await self._parent.commit(forwarded, saves_state=False)

    async def end_turn(self, ending: Ending) -> NoReturn:
        self._ending = self._ending or ending
        self._cancel_scope.cancel()
        await trio.lowlevel.checkpoint()
        raise trio.ClosedResourceError("the sub-agent has ended")  # the caller is shielded

    @property
    def _scope(self) -> str:
        return f"{CALL_SCOPE_PREFIX}{self._call.idempotency_key}{SCOPE_SEPARATOR}subagent"

    @property
    def _entry_key(self) -> str:
        return f"{SUBAGENT_PREFIX}{self._call.idempotency_key}/{self._parent.input.request.turn_id}"

    def _wrap(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [frames.wrap_subagent_payload(self._call.id, payload) for payload in payloads]

    def _build_output(self, payloads: Sequence[Payload]) -> Output:
        transcript, events = self._transcript, []
        if transcript.needs_record_write and transcript.is_journaled:
            child_events = transcript.unsaved.events
            change = changes.build_checkpoint_change(self._record, transcript, None, Usage())
            self._record = change.session
            snapshot = msgspec.Raw(
                encode_json(_Snapshot(self._record, change.messages, child_events))
            )
            events.append(JournalEvent("progress", self._scope, value=snapshot))
        return Output(self._wrap(payloads), self._scope, events)

    async def _start(self, task: str) -> TurnInput:
        parent, call = self._parent.input, self._call
        history: Sequence[Message] = ()
        request = attrs.evolve(
            parent.request, content=task, attachment_ids=(), message_id=None, interrupt_id=None
        )
        request = attrs.evolve(request, history=(), sampling={}, client_tools=())
        decision: Decision | None = None
        record = changes.build_create_change(parent.record.id, parent.record.owner, (), 0).session
        if key := parent.transcript.waiting_calls.get(call.id):
            snapshot = msgspec.json.decode(await parent.services.read_entry(key), type=_Snapshot)
            record, history, decision = snapshot.record, snapshot.messages, parent.decision
            if (
                key == self._entry_key
                or not decision
                or decision.subagent_call_ids[:1] != (call.id,)
            ):
                await self._wait_for_decision(record, {})
            assert decision
            decision = attrs.evolve(decision, subagent_call_ids=decision.subagent_call_ids[1:])
            request = attrs.evolve(request, content="", interrupt_id=parent.request.interrupt_id)
        start = changes.TurnStart(
            node="",
            now=0,
            wall_seconds=0,
            is_resumable=self._is_resumable and self._parent.is_journaled,
            history=history,
            superseded=(),
            state_key=None,
        )
        change = changes.build_start_change(record, request, start)
        assert change.session.turn and parent.record.turn
        # The snapshots leave out the request, which can be large.
        turn = attrs.evolve(
            change.session.turn, request=None, attempt_count=parent.record.turn.attempt_count
        )
        self._record = attrs.evolve(change.session, turn=turn)
        replay = self._restore(change.messages, decision)
        return attrs.evolve(
            parent,
            record=self._record,
            request=request,
            history=merge_tool_text(history),
            superseded_results=(),
            decision=decision,
            transcript=self._transcript,
            result=TurnResult(parent.result.shared),
            replay=replay,
            subagent_depth=parent.subagent_depth + 1,
        )

    def _restore(self, opening: Sequence[Message], decision: Decision | None) -> Replay | None:
        """Set the transcript, from what an earlier attempt stored if there was one."""
        parent_replay, record = self._parent.replay, self._record
        sent = parent_replay.take_subagent_payloads(self._scope) if parent_replay else []
        progress: list[Any] = parent_replay.take_progress(self._scope) if parent_replay else []
        if not (sent or progress):
            self._transcript = Transcript(record, opening, decision)
            return None
        payloads = list(map(frames.unwrap_subagent_payload, sent))
        if payloads and payloads[-1][0] in frames.TERMINAL_TYPES:
            self._has_sent_ending = True
            payloads.pop()
        snapshots = msgspec.json.decode(encode_json(progress), type=list[_Snapshot])
        numbered = list(enumerate(payloads, record.last_id + 1))
        latest = snapshots[-1].record if snapshots else record
        self._record = attrs.evolve(latest, last_id=record.last_id + len(payloads))
        messages = [*opening, *(message for each in snapshots for message in each.messages)]
        events = [event for each in snapshots for event in each.events]
        self._transcript = restore_transcript(self._record, messages, numbered, events, decision)
        return Replay(events, numbered, {}, len(opening))

    async def _finish(self, turn_input: TurnInput, ending: Ending) -> None:
        transcript = self._transcript
        is_interrupt = ending.type == frames.INTERRUPT
        results = transcript.close_calls(keep_unstarted=is_interrupt)
        end = changes.TurnEnd(ending, Usage(), 0, 0, interrupt=turn_input.result.interrupt)
        record = changes.build_end_change(self._record, transcript, results, end).session
        payload = {key: value for key, value in ending.payload.items() if key != "usage"}
        payloads = [] if self._has_sent_ending else [*results, (ending.type, encode_json(payload))]
        output = Output(self._wrap(payloads), self._scope)
        if not is_interrupt:
            await self._parent.channel.send([output])
            return
        snapshot = _Snapshot(record, [*turn_input.history, *transcript.messages])
        self._parent.input.transcript.waiting_calls[self._call.id] = self._entry_key
        await self._wait_for_decision(record, {self._entry_key: encode_json(snapshot)}, output)

    async def _wait_for_decision(
        self, record: SessionRecord, entries: dict[str, bytes], output: Output | None = None
    ) -> NoReturn:
        transcript, call_id = self._parent.input.transcript, self._call.id
        assert record.interrupt
        self._parent_calls.subagent_interrupts[call_id] = record.interrupt
        transcript.started_call_ids.discard(call_id)
        transcript.deferred_call_ids.add(call_id)
        payloads = output.payloads if output else ()
        await self._parent.commit(Checkpoint(payloads, self._scope, entries=entries))
        raise SubagentInterrupted
