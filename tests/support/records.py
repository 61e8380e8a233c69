"""Records and changes for calling a store directly."""

import attrs

from trioflux.core.encoding import encode_json
from trioflux.core.frames import CONTENT, Chunk, Ending
from trioflux.core.limits import Limits
from trioflux.core.records import Change, SessionControl, SessionRecord, TurnRecord
from trioflux.core.requests import generate_id
from trioflux.core.transitions import TurnState
from trioflux.stores.base import StoreConfig


def build_config(node="here", on_notification=lambda notification: None, **limits):
    return StoreConfig(node, Limits(**limits), on_notification)


def build_chunk(first_id, *texts):
    return Chunk.encode(first_id, [(CONTENT, encode_json(text)) for text in texts])


def build_create_change(id="s", owner=None, at=1.0, messages=()):
    control = SessionControl(generate_id())
    record = SessionRecord(id, owner, generate_id(), at, at, control, message_count=len(messages))
    return Change(session=record, messages=messages)


def build_change(record, messages=(), chunk=None, **fields):
    fields.setdefault("message_count", record.message_count + len(messages))
    if chunk:
        fields["last_id"] = chunk.last_id
    session = attrs.evolve(record, version=generate_id(), **fields)
    return Change(session=session, expected_version=record.version, messages=messages, chunk=chunk)


def build_start_change(record, turn_id="t", node="here", messages=()):
    """Like the runtime's, it writes both of the session's documents."""
    turn = TurnRecord(turn_id, "digest", record.last_id + 1, record.message_count, node=node)
    control = attrs.evolve(record.control, version=generate_id())
    change = build_change(record, messages, turn=turn, control=control)
    return attrs.evolve(change, expected_control_version=record.control.version)


def build_end_change(record, last, expires_at=100.0, messages=()):
    turn = attrs.evolve(
        record.turn,
        state=TurnState.ENDED,
        node=None,
        last_id=last.last_id,
        ending=Ending.done("complete"),
        expires_at=expires_at,
    )
    return build_change(record, messages, last, turn=turn)


async def write_change(store, change):
    assert await store.write(change)
    return change.session


async def start_session(store, id="s", node="here"):
    """Create a session with a running turn."""
    record = await write_change(store, build_create_change(id))
    return await write_change(store, build_start_change(record, node=node))


async def write_turn(store, record, turn_id, expires_at=100.0):
    """Write a turn of three frames in two chunks."""
    record = await write_change(store, build_start_change(record, turn_id))
    assert await store.append(record, build_chunk(record.last_id + 1, "a", "b"))
    last = build_chunk(record.last_id + 3, "c")
    return await write_change(store, build_end_change(record, last, expires_at))
