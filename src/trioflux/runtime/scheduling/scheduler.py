"""Accepting turns, one at a time in a session and each id at most once, and adopting orphans."""

import logging
from contextlib import suppress

import attrs
import trio

from trioflux.core import changes
from trioflux.core.errors import Conflict, NotFound, StoreError
from trioflux.core.records import QueuedTurn, SessionRecord, TurnRecord
from trioflux.core.requests import IfBusy, TurnRequest, validate_id
from trioflux.core.transitions import TurnState
from trioflux.runtime import replay
from trioflux.runtime.cluster.follower import follow_turn
from trioflux.runtime.node import Node
from trioflux.runtime.scheduling.queue import find_steered_turn, require_not_busy
from trioflux.runtime.scheduling.recovery import end_orphaned_turn, get_orphan_ending, is_orphaned
from trioflux.runtime.scheduling.starter import TurnStarter
from trioflux.runtime.scheduling.turn_task import TurnTask
from trioflux.session.broadcaster import FrameBroadcaster
from trioflux.session.execution import TurnExecution

_RETRY_SECONDS = 10.0
_ADMISSION_RETRY_SECONDS = 1.0

logger = logging.getLogger("trioflux")


@attrs.frozen
class Caller:
    session_id: str
    user: str | None
    access_token: str | None = None
    # Whether to create the session if it does not exist, and with which `chat`.
    creates_session: bool = False
    chat: tuple[str, str] | None = None


async def submit_turn(
    node: Node, caller: Caller, request: TurnRequest, cursor: int | None
) -> tuple[FrameBroadcaster, TurnExecution | None]:
    """Return the broadcaster of the request's turn, new or not, and its execution if it is here.

    For a message that steers a turn, it is the broadcaster of that turn.
    """
    record, is_new = await _load_or_build_session(node, caller)
    steered_id = await find_steered_turn(node, record, request)
    known = await node.repository.get_turn(record, steered_id or request.turn_id)
    replay.require_issued(cursor, record)
    if known:
        if not steered_id:
            request.require_same_digest(known.digest)
        replay.require_replayable(record, known, cursor, node.repository.get_time())
        return get_broadcaster(node, record, known), None
    for file_id in request.file_ids:
        await node.files.get_info(file_id, user=caller.user)

    execution = node.registry.find_execution(record.id, request.turn_id)
    queued = record.control.find_queued_turn(request.turn_id)
    if execution:
        request.require_same_digest(execution.request.digest)
    elif queued:
        request.require_same_digest(queued.digest)
    else:
        _admit(node, record, request, is_new)
        execution = _start_turn_task(node, record, request, creates_session=is_new)
        execution.access_token = caller.access_token

    if request.if_busy == "steer":
        if execution:
            await execution.wait_until(lambda e: e.is_enqueued or e.has_started or e.is_settled)
            if execution.is_enqueued:  # the turn that it waits for may have started since
                record = await node.repository.get_session(record.id, caller.user)
        is_waiting = execution is None or (execution.is_enqueued and not execution.error)
        if is_waiting and record.turn:
            return get_broadcaster(node, record, record.turn), None
    if execution:
        return execution.broadcaster, execution
    assert queued
    return get_broadcaster(node, record, queued), None


async def _load_or_build_session(node: Node, caller: Caller) -> tuple[SessionRecord, bool]:
    """Return the session, and whether it is a new one that is not stored yet."""
    id, user = caller.session_id, caller.user
    if caller.creates_session and await node.store.get_session(validate_id("id", id)) is None:
        live = node.registry.get(id)
        if live and live.executions and live.owner != user:
            raise NotFound("no such session")
        return node.repository.build_create_change(id, user, (), caller.chat).session, True
    return await load_session(node, id, user), False


def _admit(node: Node, record: SessionRecord, request: TurnRequest, is_new_session: bool) -> None:
    decision = changes.get_decision(record.interrupt, request)
    check = node.agent_attributes.check_arguments
    if check and decision and decision.modified_args is not None and not decision.subagent_call_ids:
        check(decision.call.name, decision.modified_args)
    ahead = node.registry.list_executions(record.id, record.owner)
    if request.if_busy == "reject":
        require_not_busy(node, record, ahead)
    waiting_ids = {turn.id for turn in record.ready_turns}
    waiting_ids.update(execution.turn_id for execution in ahead if not execution.has_started)
    if len(waiting_ids) >= (limit := node.limits.max_queued_turns) and not decision:
        raise Conflict(f"the session has max_queued_turns ({limit}) waiting")
    if is_new_session and node.keeps_sessions:
        node.admission.admit_session(record.owner)
    node.admission.admit_turn(record.owner)


def get_broadcaster(
    node: Node, record: SessionRecord, turn: TurnRecord | QueuedTurn
) -> FrameBroadcaster:
    """Return the broadcaster for a stored turn, wherever it runs."""
    is_unfinished = isinstance(turn, QueuedTurn) or turn.ending is None
    if is_unfinished and (broadcaster := node.registry.find_broadcaster(record.id, turn.id)):
        return broadcaster
    broadcaster = FrameBroadcaster(node.store, record.id, turn.id)
    if isinstance(turn, TurnRecord):
        broadcaster.update_from_record(turn, record.last_id)
    follow_turn(node, broadcaster, recover_session)
    return broadcaster


async def load_session(node: Node, session_id: str, user: str | None) -> SessionRecord:
    """Return the session after recovering it. Raises `NotFound` unless `user` owns it."""
    record = await recover_session(node, await node.repository.get_session(session_id, user))
    if record is None:
        raise NotFound("no such session")
    return record


async def try_recover_session(node: Node, record: SessionRecord) -> SessionRecord:
    """Like `recover_session`, for a read that must also work on a store that takes no writes."""
    with suppress(StoreError):
        return await recover_session(node, record) or record
    return record


async def recover_session(node: Node, record: SessionRecord | None) -> SessionRecord | None:
    """Continue or end the turns whose node is gone. Returns None if the session was deleted."""
    while record and (turn := record.active_turn):
        if not await is_orphaned(node, record.id, turn.id, turn.node):
            break
        if ending := get_orphan_ending(node, record):
            await end_orphaned_turn(node, record, ending)
            record = await node.store.get_session(record.id)
            continue
        if turn.request and _try_admit_orphan(node, record):
            execution = _start_turn_task(node, record, turn.request)
            execution.state = TurnState.SUSPENDED
        break
    if record is None:
        return None
    for queued in record.control.queue:
        is_orphan = queued.node is not None and await is_orphaned(
            node, record.id, queued.id, queued.node
        )
        if is_orphan and _try_admit_orphan(node, record):
            if_busy: IfBusy = "steer" if queued.is_steering else "queue"
            request = TurnRequest(turn_id=queued.id, digest=queued.digest, if_busy=if_busy)
            execution = _start_turn_task(node, record, request, adopted_from=queued.node)
            execution.mark_enqueued()
    return record


def _try_admit_orphan(node: Node, record: SessionRecord) -> bool:
    is_admitted = node.admission.try_admit_recovered_turn(record.owner)
    if not is_admitted and not node.admission.is_draining:
        node.recovery_wakeup.schedule(trio.current_time() + _ADMISSION_RETRY_SECONDS)
    return is_admitted


async def run_recovery(node: Node) -> None:
    """Recover orphaned sessions: at start-up, on request, and periodically on a shared store."""
    while True:
        interval_seconds = node.poll_seconds
        try:
            for session_id in await node.store.list_orphaned_sessions():
                if node.admission.live_turn_count >= node.limits.max_live_turns:
                    interval_seconds = _ADMISSION_RETRY_SECONDS
                    break
                if _is_running_alone(node, session_id):
                    continue
                try:
                    await recover_session(node, await node.store.get_session(session_id))
                except StoreError as error:
                    logger.warning("could not recover session %r: %s", session_id, error)
                    interval_seconds = min(node.limits.lease_seconds, _RETRY_SECONDS)
        except StoreError as error:
            logger.warning("could not list orphaned sessions: %s", error)
            interval_seconds = min(node.limits.lease_seconds, _RETRY_SECONDS)
        node.recovery_wakeup.schedule(trio.current_time() + interval_seconds)
        await node.recovery_wakeup.wait()


def _is_running_alone(node: Node, session_id: str) -> bool:
    """A shared store lists this node's own sessions. Those with a running turn need no read."""
    live = node.registry.get(session_id)
    return bool(live and any(e.has_started and not e.has_steering for e in live.executions))


def _start_turn_task(
    node: Node,
    record: SessionRecord,
    request: TurnRequest,
    *,
    adopted_from: str | None = None,
    creates_session: bool = False,
) -> TurnExecution:
    broadcaster = node.registry.find_broadcaster(record.id, request.turn_id)
    broadcaster = broadcaster or FrameBroadcaster(node.store, record.id, request.turn_id)
    execution = TurnExecution(request, broadcaster, node.limits)
    live = node.registry.enter(record.id, record.owner)
    live.executions.append(execution)

    def release() -> None:
        live.executions.remove(execution)
        node.registry.release(live)
        node.admission.release_turn(record.owner)
        broadcaster.detach_writer()
        follow_turn(node, broadcaster, recover_session)  # if it has not ended, it is elsewhere

    starter = TurnStarter(node, execution, record, load_session, adopted_from, creates_session)
    task = TurnTask(starter, release)
    node.nursery.start_soon(task.run, name="session")
    return execution
