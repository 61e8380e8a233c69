"""Turns whose node is gone: deciding what becomes of them, and reading what they had stored."""

import attrs
import trio

from trioflux.core import changes
from trioflux.core.encoding import encode_json
from trioflux.core.frames import SERVER_LOST, STOPPED, Ending, Payload, build_wall_clock_ending
from trioflux.core.journal.events import JournalEvent, decode_events
from trioflux.core.journal.restore import restore_transcript
from trioflux.core.messages import Usage
from trioflux.core.records import JOURNAL_PREFIX, SessionRecord
from trioflux.core.transitions import TurnState
from trioflux.runtime.node import Node
from trioflux.stores.coordinator import Notification


async def is_orphaned(node: Node, session_id: str, turn_id: str, owner_node: str | None) -> bool:
    """Return whether no process is running or waiting to run a turn that `owner_node` had."""
    if owner_node and owner_node != node.id and await node.store.coordinator.is_alive(owner_node):
        return False
    return node.registry.find_execution(session_id, turn_id) is None


def get_orphan_ending(node: Node, record: SessionRecord) -> Ending | None:
    """Return how the orphaned active turn must end, or None if it may have another attempt."""
    turn = record.turn
    assert turn
    has_lost_frames = any(last >= turn.first_id for _, last in record.id_gaps)
    if not (turn.is_resumable and node.is_resumable) or has_lost_frames:
        return SERVER_LOST
    if turn.id in record.control.stopped_turn_ids:
        return STOPPED
    if turn.deadline is not None and turn.deadline <= node.repository.get_time():
        return build_wall_clock_ending(node.limits.max_wall_seconds)
    has_crashed = turn.state is TurnState.RUNNING
    return SERVER_LOST if has_crashed and turn.crash_count + 1 >= node.limits.max_attempts else None


def get_orphan_usage(record: SessionRecord) -> Usage:
    """Return the stored usage, marked incomplete if a crash may have cut off a model call."""
    turn = record.turn
    assert turn
    is_exact = turn.state is TurnState.SUSPENDED or (
        bool(record.open_calls) and not record.idempotent_call_ids
    )
    return attrs.evolve(turn.usage, complete=turn.usage.complete and is_exact)


async def read_sent_frames(node: Node, record: SessionRecord) -> list[tuple[int, Payload]]:
    assert record.turn
    cursor, sent = record.turn.first_id - 1, []
    while chunks := await node.store.read_chunks(record.id, cursor, record.last_id):
        for chunk in chunks:
            sent += [
                (int(frame.event_id or 0), (frame.type, encode_json(frame.payload)))
                for frame in chunk.slice_after(cursor).decode_frames()
            ]
            cursor = chunk.last_id
        await trio.lowlevel.checkpoint()
    return sent


async def read_journal(node: Node, record: SessionRecord) -> list[JournalEvent]:
    assert record.turn
    events: list[JournalEvent] = []
    after, last_key = JOURNAL_PREFIX, changes.format_journal_key(record.turn.journal_count - 1)
    while record.turn.journal_count and after < last_key:
        if not (page := await node.store.list_entries(record.id, after)):
            break
        events += [event for key, data in page if key <= last_key for event in decode_events(data)]
        after = page[-1][0]
    return events


async def end_orphaned_turn(node: Node, record: SessionRecord, ending: Ending) -> None:
    """Write the terminal frame of the active turn. Does nothing if `record` is stale."""
    turn = record.turn
    assert turn
    messages = await node.repository.read_messages(record, turn.first_message)
    transcript = restore_transcript(record, messages, await read_sent_frames(node, record))
    now, usage = node.repository.get_time(), get_orphan_usage(record)
    end = changes.TurnEnd(ending, usage, now, node.limits.replay_seconds)
    change = changes.build_end_change(record, transcript, transcript.close_calls(), end)
    if await node.store.write(change):
        if turn.node:  # it may only have been paused
            node.store.coordinator.notify(turn.node, Notification("stop", record.id, turn.id))
        node.announce_turn_end(change.session)
