"""The writes that take a turn from its start to its end."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import msgspec

from trioflux.core.control_changes import build_dequeue_change
from trioflux.core.encoding import encode_json
from trioflux.core.errors import Conflict, InvalidRequest
from trioflux.core.frames import DONE, INTERRUPT, Chunk, Ending, Payload
from trioflux.core.history import list_open_calls
from trioflux.core.interrupts import Decision, Interrupt
from trioflux.core.messages import RESULT_TEXTS, Message, ResultStatus, Usage
from trioflux.core.records import (
    JOURNAL_PREFIX,
    TEXT_SIZES_PREFIX,
    Change,
    SessionControl,
    SessionRecord,
    TurnRecord,
)
from trioflux.core.requests import MAX_STORED_SECONDS, TurnRequest, generate_id
from trioflux.core.transcript import Transcript
from trioflux.core.transitions import TurnEvent, TurnState, apply_event

_TITLE_LENGTH = 80


@attrs.frozen(kw_only=True)
class TurnStart:
    """Where and when a turn starts, and the branch of the history that it continues."""

    node: str
    now: float
    wall_seconds: float
    is_resumable: bool
    history: Sequence[Message]
    superseded: tuple[tuple[int, int], ...]
    state_key: str | None


@attrs.frozen
class TurnEnd:
    """How and when a turn ends."""

    ending: Ending
    usage: Usage
    now: float
    replay_seconds: float
    is_unread: bool = True
    interrupt: Interrupt | None = None


def build_create_change(
    id: str,
    owner: str | None,
    messages: Sequence[Message],
    now: float,
    chat: tuple[str, str] | None = None,
) -> Change:
    control = SessionControl(generate_id(), _derive_title(messages))
    record = SessionRecord(id, owner, generate_id(), now, now, control, chat, 0, len(messages))
    return Change(session=record, messages=messages, checks_quota=True)


def build_start_change(record: SessionRecord, request: TurnRequest, start: TurnStart) -> Change:
    added: list[Message] = []
    if not request.is_decision:
        if start.history:
            added += _close_abandoned_calls(record, start.history)
        elif request.rewind_to is None:
            added += request.history
    first_message = record.message_count + len(added)
    if request.content or request.attachment_ids:
        added.append(request.to_message())
    control = record.control
    title = control.title if start.history or control.is_title_set else _derive_title(added)
    # Steering messages that waited for a decision need a node again.
    queue = tuple(attrs.evolve(q, node="") if q.node is None else q for q in control.queue)
    if queue:
        record = attrs.evolve(record, control=attrs.evolve(control, queue=queue))
    dequeue = build_dequeue_change(record, request.turn_id, title=title)
    turn = TurnRecord(
        request.turn_id,
        request.digest,
        record.last_id + 1,
        first_message,
        apply_event(TurnState.QUEUED, TurnEvent.START),
        superseded=start.superseded,
        state_key=start.state_key,
        node=start.node,
        request=attrs.evolve(request, content="", history=()),
        deadline=start.now + min(start.wall_seconds, MAX_STORED_SECONDS),
        is_resumable=start.is_resumable,
        interrupt=record.interrupt if request.is_decision else None,
        initial_state_key=start.state_key,
    )
    session = attrs.evolve(
        dequeue.session if request.is_decision else _without_calls(dequeue.session),
        version=generate_id(),
        updated_at=start.now,
        message_count=record.message_count + len(added),
        superseded=start.superseded,
        turn=turn,
        interrupt=None,
        text_after=record.last_id,
    )
    return attrs.evolve(
        dequeue,
        session=session,
        expected_version=record.version,
        messages=added,
        file_ids=request.file_ids,
        checks_quota=not (request.is_decision or dequeue.entries),  # a queued turn was checked then
        durable=request.is_decision,
    )


def build_resume_change(record: SessionRecord, node: str, usage: Usage) -> Change:
    """Start another attempt of the active turn. Fails if a stop has been stored since `record`."""
    turn = record.turn
    assert turn
    turn = attrs.evolve(
        turn,
        state=apply_event(TurnState.SUSPENDED, TurnEvent.START),
        node=node,
        usage=usage,
        attempt_count=turn.attempt_count + 1,
        crash_count=turn.crash_count + (turn.state is TurnState.RUNNING),
    )
    control = attrs.evolve(record.control, version=generate_id())
    return Change(
        session=attrs.evolve(record, version=generate_id(), turn=turn, control=control),
        expected_version=record.version,
        expected_control_version=record.control.version,
    )


def build_cancel_change(record: SessionRecord, request: TurnRequest, end: TurnEnd) -> Change:
    """End a turn that has not started, in one write.

    A message leaves only its terminal frame, except that a steering message is stored unanswered.
    A decision is consumed, so its calls get results.
    """
    is_kept = request.if_busy == "steer" and not record.interrupt
    messages = [request.to_message()] if is_kept else []
    turn = TurnRecord(
        request.turn_id,
        request.digest,
        record.last_id + 1,
        record.message_count,
        superseded=record.superseded,
        state_key=record.turn.state_key if record.turn else None,
    )
    dequeue = build_dequeue_change(record, request.turn_id)
    count = record.message_count + len(messages)
    started = attrs.evolve(
        dequeue.session, turn=turn, text_after=record.last_id, message_count=count
    )
    decision = get_decision(record.interrupt, request)
    transcript = Transcript(started, decision=decision)
    transcript.record_decision_result()
    change = build_end_change(
        started, transcript, transcript.close_calls() if decision else [], end
    )
    return attrs.evolve(
        change,
        session=attrs.evolve(change.session, interrupt=None if decision else record.interrupt),
        expected_control_version=record.control.version,
        messages=[*messages, *change.messages],
        entries=dequeue.entries,
    )


def build_checkpoint_change(
    record: SessionRecord,
    transcript: Transcript,
    chunk: Chunk | None,
    usage: Usage,
    *,
    suspends: bool = False,
) -> Change:
    """Save all that the transcript has accumulated, together with the frames that report it."""
    turn = record.turn
    assert turn
    messages, unsaved = transcript.take_unsaved_messages(), transcript.take_unsaved_changes()
    if unsaved.events:
        unsaved.entries[format_journal_key(turn.journal_count)] = encode_json(unsaved.events)
    turn = attrs.evolve(
        turn,
        state=apply_event(turn.state, TurnEvent.SUSPEND) if suspends else turn.state,
        node=None if suspends else turn.node,
        usage=usage,
        state_key=transcript.state_key,
        journal_count=turn.journal_count + bool(unsaved.events),
    )
    change = _build_transcript_change(
        record, transcript, messages, chunk, unsaved.entries, turn=turn
    )
    return attrs.evolve(change, durable=True) if unsaved.is_durable else change


def build_end_change(
    record: SessionRecord, transcript: Transcript, results: Sequence[Payload], end: TurnEnd
) -> Change:
    """Save the last frames in `results`, the terminal frame and the rest of the history."""
    turn = record.turn
    assert turn
    ending = end.ending.with_usage(end.usage)
    if turn.attempt_count > 1 and ending.type == DONE:
        ending = Ending(DONE, ending.payload | {"attempts": turn.attempt_count})
    payloads = [*results, (ending.type, encode_json(ending.payload))]
    chunk = Chunk.encode(transcript.last_id - len(results) + 1, payloads)
    entries = transcript.unsaved.entries | dict.fromkeys(
        map(format_journal_key, range(turn.journal_count))
    )
    if len(sizes := transcript.text_sizes) > 1:  # a cursor cannot point inside a single frame
        entries[TEXT_SIZES_PREFIX + turn.id] = msgspec.msgpack.encode(sizes.tolist())
    ended_turn = TurnRecord(
        turn.id,
        turn.digest,
        turn.first_id,
        turn.first_message,
        apply_event(apply_event(turn.state, TurnEvent.STOP), TurnEvent.FINISH),
        end.usage,
        turn.attempt_count,
        superseded=turn.superseded,
        state_key=transcript.state_key,
        last_id=chunk.last_id,
        ending=ending,
        expires_at=end.now + min(end.replay_seconds, MAX_STORED_SECONDS),
        ended_unread=end.is_unread,
    )
    interrupt = end.interrupt if ending.type == INTERRUPT else None
    return _build_transcript_change(
        record,
        transcript,
        transcript.build_final_messages(ending.reason, end.usage),
        chunk,
        entries,
        updated_at=end.now,
        turn=ended_turn,
        interrupt=interrupt and attrs.evolve(interrupt, usage=end.usage),
    )


def format_journal_key(index: int) -> str:
    return f"{JOURNAL_PREFIX}{index:010d}"


def get_decision(interrupt: Interrupt | None, request: TurnRequest) -> Decision | None:
    """Return the request's answer to `interrupt`, or None if the request is a message.

    Raises `Conflict` if it answers another interrupt, and `InvalidRequest` if it is of the wrong
    kind.
    """
    if not request.is_decision:
        return None
    if interrupt is None or interrupt.id != request.interrupt_id:
        raise Conflict("the session is not waiting on this interrupt")
    name = interrupt.call.name
    if interrupt.kind == "approval" and request.decision is None:
        raise InvalidRequest(f"the server runs the tool {name!r}: send a decision, not a result")
    if interrupt.kind == "client_tool" and request.decision == "approve":
        raise InvalidRequest(f"the client runs the tool {name!r}: send its result or an error")
    return Decision(
        interrupt.call,
        request.decision != "reject",
        request.modified_args,
        request.reason,
        interrupt.kind,
        request.result,
        request.error,
        interrupt.subagent_call_ids,
    )


def _build_transcript_change(
    record: SessionRecord,
    transcript: Transcript,
    messages: list[Message],
    chunk: Chunk | None,
    entries: Mapping[str, bytes | None],
    **fields: Any,
) -> Change:
    open_ids = transcript.open_calls.keys()
    session = attrs.evolve(
        record,
        version=generate_id(),
        last_id=chunk.last_id if chunk else transcript.last_id,
        message_count=transcript.message_count,
        open_calls=tuple(transcript.open_calls.values()),
        deferred_call_ids=tuple(transcript.deferred_call_ids & open_ids),
        idempotent_call_ids=tuple(transcript.idempotent_call_ids & open_ids),
        waiting_calls=dict(transcript.waiting_calls),
        text_after=transcript.text_after,
        **fields,
    )
    return Change(
        session=session,
        expected_version=record.version,
        messages=messages,
        chunk=chunk,
        entries=entries,
    )


def _without_calls(record: SessionRecord) -> SessionRecord:
    if not record.open_calls:
        return record
    return attrs.evolve(
        record, open_calls=(), deferred_call_ids=(), idempotent_call_ids=(), waiting_calls={}
    )


def _close_abandoned_calls(record: SessionRecord, history: Sequence[Message]) -> list[Message]:
    """Return results for the calls that a new message leaves unanswered."""
    results = []
    is_rejection = record.interrupt is None or record.interrupt.kind == "approval"
    for call in list_open_calls(history):
        status: ResultStatus = "rejected" if is_rejection else "not_run"
        if call.id in record.waiting_calls:  # its sub-agent has done part of its work
            status = "unknown"
        results.append(
            Message(
                "tool",
                RESULT_TEXTS[status],
                generate_id(),
                history[-1].turn_id,
                tool_call_id=call.id,
                name=call.name,
                is_error=True,
                decision="reject" if status == "rejected" else None,
                status=status,
            )
        )
    return results


def _derive_title(messages: Sequence[Message]) -> str:
    content = next((message.content for message in messages if message.role == "user"), "")
    return " ".join(content[: 4 * _TITLE_LENGTH].split())[:_TITLE_LENGTH]
