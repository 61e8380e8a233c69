"""A session's stored queue: whether it is busy, and ending the turns that were stopped in it."""

import msgspec

from trioflux.core import changes
from trioflux.core.errors import Conflict
from trioflux.core.frames import STOPPED
from trioflux.core.messages import Usage
from trioflux.core.records import (
    QUEUED_REQUEST_PREFIX,
    STEERED_PREFIX,
    SessionRecord,
    decode_request,
)
from trioflux.core.requests import TurnRequest
from trioflux.runtime.node import Node
from trioflux.session.execution import TurnExecution
from trioflux.stores.coordinator import Notification


def require_not_busy(node: Node, record: SessionRecord, ahead: list[TurnExecution]) -> None:
    """Raise `Conflict` if the session has an unfinished turn that is not already ending.

    `ahead` are this node's turns of the session, which may be newer or older than `record`.
    """
    ignored_ids = {*record.control.stopped_turn_ids, *(execution.turn_id for execution in ahead)}
    stored = [turn for turn in (record.active_turn, *record.ready_turns) if turn]
    if record.turn and record.turn.ending:  # another node may have ended it, after a takeover
        ahead = [execution for execution in ahead if execution.turn_id != record.turn.id]
    if record.interrupt:  # steering messages wait for the decision
        ahead = [execution for execution in ahead if execution.request.if_busy != "steer"]
    if any(execution.ending is None for execution in ahead) or any(
        turn.id not in ignored_ids and turn.node != node.id for turn in stored
    ):
        raise Conflict(
            "the session is running a turn: stop it, or send with if_busy replace or queue"
        )


def stop_marked_turns(node: Node, record: SessionRecord) -> None:
    """Cancel the turns that `record` marks as stopped, wherever they run."""
    stopped_ids = record.control.stopped_turn_ids
    for execution in node.registry.list_executions(record.id, record.owner):
        if execution.turn_id in stopped_ids:
            execution.end(STOPPED)
    if (turn := record.active_turn) and turn.id in stopped_ids and turn.node not in (None, node.id):
        node.store.coordinator.notify(turn.node, Notification("stop", record.id, turn.id))


def announce_steering(node: Node, record: SessionRecord) -> None:
    """Tell the active turn that a steering message is queued."""
    if (turn := record.active_turn) and turn.node:
        if execution := node.registry.find_execution(record.id, turn.id):
            execution.has_steering = True
        else:
            node.store.coordinator.notify(turn.node, Notification("steer", record.id, turn.id))


async def read_queued_request(
    node: Node, record: SessionRecord, turn_id: str
) -> TurnRequest | None:
    """Return None if the turn has left the queue since `record` was read."""
    encoded = await node.store.get_entry(record.id, QUEUED_REQUEST_PREFIX + turn_id)
    return decode_request(encoded) if encoded else None


async def find_steered_turn(node: Node, record: SessionRecord, request: TurnRequest) -> str | None:
    """Return the id of the turn that this steering message has joined, if it has joined one."""
    if request.if_busy != "steer":
        return None
    if (encoded := await node.store.get_entry(record.id, STEERED_PREFIX + request.turn_id)) is None:
        return None
    digest, turn_id = msgspec.json.decode(encoded, type=tuple[str, str])
    request.require_same_digest(digest)
    return turn_id


async def try_cancel_next_turn(node: Node, record: SessionRecord) -> bool:
    """End the first queued turn if it was stopped, and no task here is about to.

    Any node may do this, so that nobody waits for the node that queued it. Returns whether the
    session should be read again.
    """
    if record.active_turn or not record.ready_turns:
        return False
    queued = record.ready_turns[0]
    is_local = node.registry.find_execution(record.id, queued.id) is not None
    if is_local or queued.id not in record.control.stopped_turn_ids:
        return False
    if (request := await read_queued_request(node, record, queued.id)) is None:
        return True
    end = changes.TurnEnd(STOPPED, Usage(), node.repository.get_time(), node.limits.replay_seconds)
    if await node.store.write(change := changes.build_cancel_change(record, request, end)):
        node.announce_turn_end(change.session)
    return True
