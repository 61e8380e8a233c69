"""Recording a turn's steps: tool calls, their results, interrupts and steering messages."""

import secrets
from collections.abc import Sequence
from typing import Any, NoReturn

import attrs
import trio
from trio.lowlevel import checkpoint_if_cancelled

from trioflux.core import frames
from trioflux.core.encoding import MAX_DEPTH, encode_json, is_too_deep
from trioflux.core.frames import Ending
from trioflux.core.history import build_message_payload, build_result_payload
from trioflux.core.interrupts import Interrupt, InterruptKind
from trioflux.core.journal.replay import ReplayMismatch
from trioflux.core.messages import RESULT_TEXTS, Message, ResultStatus, ToolCall
from trioflux.core.records import (
    QUEUED_REQUEST_PREFIX,
    STEERED_PREFIX,
    SessionControl,
    decode_message,
    encode_message,
)
from trioflux.core.requests import TurnRequest, generate_id
from trioflux.core.transcript import Checkpoint
from trioflux.session.steps.recorder import Recorder


class CallTracker:
    """Its async methods run on Trio."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._input = recorder.input
        self._transcript = recorder.input.transcript
        self.subagent_interrupts: dict[str, Interrupt] = {}
        """For each call whose sub-agent waits for a decision, that sub-agent's question."""
        self._has_lost_call = False

    @property
    def messages(self) -> list[Message]:
        """The turn's own messages, as far as this attempt has come."""
        replay = self._recorder.replay
        return self._transcript.messages[: replay.visible_message_count if replay else None]

    @property
    def open_calls(self) -> tuple[ToolCall, ...]:
        return () if self._is_replaying else tuple(self._transcript.open_calls.values())

    async def record_initial_results(self) -> None:
        """Record what the decision answers, and what became of the calls that a crash cut off."""
        transcript = self._transcript
        if checkpoint := transcript.record_decision_result():
            await self._recorder.commit(checkpoint, saves_state=False)
        for call in list(transcript.open_calls.values()):
            if call.id in transcript.started_call_ids - transcript.idempotent_call_ids:
                checkpoint = transcript.record_tool_result(call, RESULT_TEXTS["unknown"], "unknown")
                await self._recorder.commit(checkpoint, saves_state=False)
                self._has_lost_call = True
        self._apply_lost_call_state()

    async def end_step(
        self, calls: Sequence[ToolCall], provider_state: dict[str, Any] | None, defer: bool
    ) -> None:
        recorder, transcript = self._recorder, self._transcript
        if len(calls) > (limit := self._input.limits.max_calls_per_step):
            message = f"a step has {len(calls)} tool calls, over max_calls_per_step ({limit})"
            await recorder.channel.end_turn(Ending.error("turn_too_large", message))
        if recorder.replay and (stored_range := recorder.replay.take_step()):
            stored = transcript.messages[slice(*stored_range)]
            if (stored[-1].tool_calls if stored else ()) != _build_step(calls, None).tool_calls:
                raise ReplayMismatch("the agent's tool calls differ from those that it had made")
            self._apply_lost_call_state()
            await checkpoint_if_cancelled()
        elif open_ids := list(transcript.open_calls):
            raise ValueError(
                f"end_step() called while tool calls {open_ids} have no result;"
                " call add_result() first"
            )
        else:
            step = _build_step(calls, provider_state)
            payloads = [(frames.TOOL_CALL, encode_json(call.to_json())) for call in calls]
            if defer:
                transcript.deferred_call_ids.update(call.id for call in calls)
            is_durable = bool(calls) and not defer
            await recorder.commit(Checkpoint(payloads, message=step, is_durable=is_durable))
        if not calls and not provider_state:
            await self.join_steering()

    def begin_call(self, call: ToolCall) -> None:
        if self._is_replaying:
            return
        if call.id in self._transcript.deferred_call_ids:
            raise ValueError(f"tool call {call.id!r} is deferred: start it with start_call()")
        if call.id in self._transcript.open_calls:
            self._transcript.started_call_ids.add(call.id)

    async def defer_call(self, call: ToolCall) -> None:
        transcript = self._transcript
        if call.id in transcript.deferred_call_ids | transcript.started_call_ids:
            await checkpoint_if_cancelled()
        elif not self._is_replaying:
            transcript.deferred_call_ids.add(call.id)
            await self._recorder.commit(Checkpoint(), saves_state=False)

    async def start_call(self, call: ToolCall, idempotent: bool) -> None:
        transcript = self._transcript
        if (replay := self._recorder.replay) and call in self.open_calls:
            replay.advance_to_end()  # or the call's own changes to the state would not be stored
        is_newly_idempotent = idempotent and call.id not in transcript.idempotent_call_ids
        needs_write = is_newly_idempotent and self._recorder.is_journaled
        if not self._is_replaying and (needs_write or call.id in transcript.deferred_call_ids):
            transcript.deferred_call_ids.discard(call.id)
            if idempotent:
                transcript.idempotent_call_ids.add(call.id)
            try:
                await self._recorder.commit(Checkpoint(is_durable=True), saves_state=False)
            except trio.Cancelled:
                if call.id not in transcript.started_call_ids:  # a handover must leave it to run
                    transcript.deferred_call_ids.add(call.id)
                raise
        await checkpoint_if_cancelled()
        self.begin_call(call)

    async def add_result(self, call: ToolCall, result: Any, status: ResultStatus) -> None:
        transcript = self._transcript
        is_repeat = self._is_replaying or call.id not in transcript.open_calls
        if self._recorder.replay and is_repeat and (stored := self._find_result(call)):
            stored_result = build_result_payload(stored)["result"]
            if stored.status == "ok" and encode_json(stored_result) != encode_json(result):
                raise ReplayMismatch("a tool's result differs from the one that was stored")
            await checkpoint_if_cancelled()
        else:
            await self._recorder.commit(transcript.record_tool_result(call, result, status))
        await self.join_steering()

    async def interrupt(self, call: ToolCall, kind: InterruptKind) -> NoReturn:
        transcript, turn_input, channel = self._transcript, self._input, self._recorder.channel
        if self._recorder.replay and (self._is_replaying or self._find_result(call)):
            raise ReplayMismatch("the agent asked about a tool call that it had finished")
        if transcript.has_result(call):
            raise ValueError(f"tool call {call.id!r} is not open: record it with end_step first")
        await checkpoint_if_cancelled()
        transcript.started_call_ids.discard(call.id)  # a tool may ask about its own call
        request = turn_input.request
        interrupt = Interrupt(
            generate_id(),
            kind,
            transcript.open_calls[call.id],
            request.turn_id,
            context=request.context,
            client_tools=request.client_tools,
        )
        if nested := self.subagent_interrupts.get(call.id):
            path = (call.id, *nested.subagent_call_ids)
            interrupt = attrs.evolve(
                interrupt, kind=nested.kind, call=nested.call, subagent_call_ids=path
            )
        if not turn_input.supports_interrupts and (nested or interrupt.kind == "approval"):
            name = interrupt.call.name
            message = f"the tool {name!r} needs approval, which only a session can ask for"
            await channel.end_turn(Ending.error("approval_required", message))
        interrupt = turn_input.result.interrupt = turn_input.result.interrupt or interrupt
        await channel.end_turn(Ending(frames.INTERRUPT, interrupt.to_payload()))

    async def join_steering(self) -> None:
        """Add the queued steering messages to the history, if the turn is between steps."""
        if replay := self._recorder.replay:
            replay.reveal_steering()
        if self._is_replaying or self._transcript.open_calls or self._input.subagent_depth:
            return
        for request in await self._input.services.take_steering():
            await self._recorder.commit(self._build_steering(request), saves_state=False)

    @property
    def _is_replaying(self) -> bool:
        replay = self._recorder.replay
        return replay is not None and replay.visible_message_count is not None

    def _apply_lost_call_state(self) -> None:
        """A call that is not run again never reaches the changes to the state that it stored."""
        if (replay := self._recorder.replay) and self._has_lost_call and not self._is_replaying:
            replay.advance_to_end()

    def _find_result(self, call: ToolCall) -> Message | None:
        """Return the result that `call` has in the latest step that this attempt has reached."""
        for message in reversed(self.messages):
            if message.tool_call_id == call.id:
                return message
            if message.tool_calls:
                break
        return None

    def _build_steering(self, request: TurnRequest) -> Checkpoint:
        def dequeue(control: SessionControl) -> SessionControl:
            queue = tuple(queued for queued in control.queue if queued.id != request.turn_id)
            return attrs.evolve(control, queue=queue)

        message = request.to_message()
        joined = encode_json([request.digest, self._input.request.turn_id])
        return Checkpoint(
            [(frames.MESSAGE, encode_json(build_message_payload(message)))],
            message=message,
            entries={
                QUEUED_REQUEST_PREFIX + request.turn_id: None,
                STEERED_PREFIX + request.turn_id: joined,
            },
            control_update=dequeue,
        )


def _build_step(calls: Sequence[ToolCall], provider_state: dict[str, Any] | None) -> Message:
    call_ids: set[str] = set()
    for call in calls:
        if call.id in call_ids:
            raise ValueError(f"calls contains duplicate id {call.id!r}")
        call_ids.add(call.id)
    if any(map(is_too_deep, [provider_state, *(call.arguments for call in calls)])):
        raise ValueError(f"arguments and provider_state may nest at most {MAX_DEPTH} levels deep")
    step = Message("assistant", "", tool_calls=tuple(calls), provider_state=provider_state)
    if not (calls or provider_state):
        return step
    # A copy, so that what cannot be stored fails here and later edits change nothing.
    step = decode_message(encode_message(step))
    keyed = (attrs.evolve(call, idempotency_key=secrets.token_hex(16)) for call in step.tool_calls)
    return attrs.evolve(step, tool_calls=tuple(keyed))
