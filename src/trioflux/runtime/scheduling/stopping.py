"""Stopping a session's turns, wherever they run or wait."""

from contextlib import ExitStack

import trio

from trioflux.core.control_changes import build_stop_change
from trioflux.core.frames import STOPPED
from trioflux.core.records import SessionRecord
from trioflux.runtime.node import Node
from trioflux.runtime.scheduling.queue import stop_marked_turns, try_cancel_next_turn
from trioflux.runtime.scheduling.scheduler import recover_session
from trioflux.stores.coordinator import Notification
from trioflux.tasks.timers import Wakeup


async def stop_turns(node: Node, session_id: str, user: str | None, turn_id: str | None) -> bool:
    """End that turn, or with None every turn, and wait. Returns whether this stopped any."""
    executions = node.registry.list_executions(session_id, user)
    local = [execution for execution in executions if turn_id in (None, execution.turn_id)]
    stopped = sum(execution.end(STOPPED) for execution in local) > 0
    started = [execution for execution in local if execution.has_started]
    # A turn that runs here needs no store, unless other nodes may have turns queued behind it.
    needs_store = (
        not local or local != started or (not turn_id and node.store.coordinator.is_shared)
    )
    if needs_store:
        with node.registry.watch(session_id) as wakeup:
            with ExitStack() as stack:
                for execution in started:  # or a queued turn could start before it is marked
                    stack.enter_context(execution.delay_finish())
                record, turn_ids = await _mark_stopped(node, session_id, user, turn_id)
            remote_ids = turn_ids - {execution.turn_id for execution in local}
            stopped |= not remote_ids.isdisjoint(record.unfinished_turn_ids)
            for execution in local:
                await execution.wait_until(lambda e: e.is_enqueued or e.is_settled)
            if remote_ids or local != started:
                await _wait_until_ended(node, record, turn_ids | {e.turn_id for e in local}, wakeup)
    for execution in started:
        await execution.wait_until(lambda execution: execution.is_settled)
    if any(e.is_resumable and not e.broadcaster.has_ended for e in started):
        return await stop_turns(node, session_id, user, turn_id)  # another node has taken it over
    return stopped


async def _mark_stopped(
    node: Node, session_id: str, user: str | None, turn_id: str | None
) -> tuple[SessionRecord, set[str]]:
    """Store the stop, so that a turn's start either sees it or is seen here."""
    while True:
        record = await node.repository.get_session(session_id, user)
        turn_ids = record.unfinished_turn_ids
        if turn_id:
            known = await node.repository.get_turn(record, turn_id)
            turn_ids = [] if known and known.ending else [turn_id]
        unmarked_ids = [id for id in turn_ids if id not in record.control.stopped_turn_ids]
        if (active := record.active_turn) and active.node and unmarked_ids == [active.id]:
            # Nothing could start in its place, so it need not wait for the write.
            execution = node.registry.find_execution(session_id, active.id)
            if execution and execution.has_started:
                execution.end(STOPPED)
                return record, set(turn_ids)
            node.store.coordinator.notify(active.node, Notification("stop", session_id, active.id))
        if unmarked_ids:
            change = build_stop_change(record, unmarked_ids)
            if not await node.store.write(change):
                continue
            record = change.session
            stop_marked_turns(node, record)
            node.notify_change(session_id)
        return record, set(turn_ids)


async def _wait_until_ended(
    node: Node, first_record: SessionRecord, turn_ids: set[str], wakeup: Wakeup
) -> None:
    """Wait until none of the turns is active or next. One behind another turn ends after it."""
    session_id, owner = first_record.id, first_record.owner
    overdue_at = trio.current_time() + node.limits.lease_seconds
    while record := await recover_session(node, await node.store.get_session(session_id)):
        executions = node.registry.list_executions(session_id, owner)
        if any(execution.error for execution in executions):
            return  # the store has failed, so there is no write to wait for
        unfinished_ids = record.unfinished_turn_ids
        if not unfinished_ids or unfinished_ids[0] not in turn_ids:
            for execution in executions:
                if execution.turn_id in turn_ids.difference(unfinished_ids):
                    await execution.wait_until(lambda e: e.is_settled or not e.has_started)
            return
        stop_marked_turns(node, record)  # again, in case a notification was lost
        if await try_cancel_next_turn(node, record):
            continue
        if trio.current_time() > overdue_at:
            await node.store.check_writable()  # a full store could not take the turn's ending
        wakeup.schedule(trio.current_time() + min(node.poll_seconds, 1))
        await wakeup.wait()
