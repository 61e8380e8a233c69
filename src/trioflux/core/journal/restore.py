"""Rebuilding a transcript from what a turn had stored."""

from collections.abc import Iterable, Sequence

from trioflux.core.frames import Payload
from trioflux.core.interrupts import Decision
from trioflux.core.journal.events import JournalEvent
from trioflux.core.journal.state import EMPTY_STATE
from trioflux.core.messages import Message
from trioflux.core.records import SessionRecord
from trioflux.core.transcript import Transcript


def restore_transcript(
    record: SessionRecord,
    messages: Sequence[Message],
    sent_frames: Iterable[tuple[int, Payload]],
    events: Sequence[JournalEvent] = (),
    decision: Decision | None = None,
    saved_state: bytes = EMPTY_STATE,
) -> Transcript:
    """Return the transcript of the active turn of `record`, which has `messages`."""
    if decision and any(message.tool_call_id == decision.call.id for message in messages):
        decision = None  # its result is stored
    transcript = Transcript(record, messages, decision, saved_state)
    transcript.started_call_ids.update(transcript.open_calls.keys() - transcript.deferred_call_ids)
    for event_id, payload in sent_frames:
        transcript.restore_frame(payload, event_id)
    for event in events:
        if event.kind == "scope":
            transcript.scope = event.scope
    return transcript
