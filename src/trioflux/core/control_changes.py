"""The writes to a session's control, which any node may make while a turn runs."""

from collections.abc import Collection
from typing import Any

import attrs

from trioflux.core.encoding import encode_json
from trioflux.core.limits import MAX_EARLY_STOPS
from trioflux.core.records import QUEUED_REQUEST_PREFIX, Change, QueuedTurn, SessionRecord
from trioflux.core.requests import MAX_STORED_SECONDS, TurnRequest, generate_id


def build_control_change(record: SessionRecord, **fields: Any) -> Change:
    """Set `fields` of the session's `SessionControl`, without disturbing a running turn."""
    control = attrs.evolve(record.control, version=generate_id(), **fields)
    session = attrs.evolve(record, control=control)
    return Change(session=session, expected_control_version=record.control.version)


def build_stop_change(record: SessionRecord, turn_ids: Collection[str]) -> Change:
    return build_control_change(record, stopped_turn_ids=_add_stops(record, turn_ids))


def build_enqueue_change(
    record: SessionRecord, request: TurnRequest, node: str, now: float, wall_seconds: float
) -> Change:
    """Add the request to the queue. With `replace`, also stop every turn ahead of it.

    It may wait for as long as the turns ahead of it may run, and for one turn more.
    """
    ahead_ids = record.unfinished_turn_ids
    deadline = now + min(wall_seconds * (len(ahead_ids) + 1), MAX_STORED_SECONDS)
    queued = QueuedTurn(request.turn_id, request.digest, node, request.if_busy == "steer", deadline)
    change = build_control_change(
        record,
        queue=(*record.control.queue, queued),
        stopped_turn_ids=_add_stops(record, ahead_ids if request.if_busy == "replace" else ()),
    )
    entries = {QUEUED_REQUEST_PREFIX + request.turn_id: encode_json(request)}
    return attrs.evolve(change, entries=entries, file_ids=request.file_ids, checks_quota=True)


def build_reassign_change(record: SessionRecord, turn_id: str, node: str | None) -> Change:
    """Set the `node` of a queued turn. With None it has no deadline any more."""
    fields: dict[str, Any] = {"node": None, "deadline": None} if node is None else {"node": node}
    queue = record.control.queue
    return build_control_change(
        record, queue=tuple(attrs.evolve(q, **fields) if q.id == turn_id else q for q in queue)
    )


def build_dequeue_change(record: SessionRecord, turn_id: str, **fields: Any) -> Change:
    """Remove a turn from the queue and from the stops, and set more `fields` of the control."""
    control = record.control
    finished_ids = (turn_id, record.turn and not record.active_turn and record.turn.id)
    change = build_control_change(
        record,
        queue=tuple(queued for queued in control.queue if queued.id != turn_id),
        stopped_turn_ids=tuple(id for id in control.stopped_turn_ids if id not in finished_ids),
        **fields,
    )
    if control.find_queued_turn(turn_id):
        return attrs.evolve(change, entries={QUEUED_REQUEST_PREFIX + turn_id: None})
    return change


def _add_stops(record: SessionRecord, turn_ids: Collection[str]) -> tuple[str, ...]:
    """Keep every stop of an unfinished turn, and the latest of those that precede their sends."""
    stops = list(dict.fromkeys([*record.control.stopped_turn_ids, *turn_ids]))
    kept = {*record.unfinished_turn_ids, *stops[-MAX_EARLY_STOPS:]}
    return tuple(id for id in stops if id in kept)
