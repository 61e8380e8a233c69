"""Waiting in a session's queue, and the write that starts a turn."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import takewhile

import attrs
import trio

from trioflux.core import changes
from trioflux.core.control_changes import build_enqueue_change, build_reassign_change
from trioflux.core.errors import NotFound, StoreError, TriofluxError, Unavailable
from trioflux.core.frames import (
    ABANDONED,
    SERVER_SHUTDOWN,
    STOPPED,
    STORE_FAILED,
    Ending,
    build_wall_clock_ending,
)
from trioflux.core.messages import Message, Usage
from trioflux.core.records import (
    Change,
    QueuedTurn,
    SessionRecord,
)
from trioflux.runtime.node import Node
from trioflux.runtime.scheduling.queue import (
    announce_steering,
    find_steered_turn,
    read_queued_request,
    require_not_busy,
    stop_marked_turns,
    try_cancel_next_turn,
)
from trioflux.runtime.scheduling.recovery import get_orphan_usage
from trioflux.runtime.scheduling.turn_inputs import build_turn_input
from trioflux.session.execution import TurnExecution
from trioflux.session.steps.turn_input import TurnInput
from trioflux.session.writer import STORE_RETRY_SECONDS
from trioflux.tasks.timers import Wakeup

_STOP_REASONS = (STOPPED.reason, ABANDONED.reason)


@attrs.define
class TurnStarter:
    """Reads the session and makes one compare-and-set write at a time, until the turn can run."""

    node: Node
    execution: TurnExecution
    # The session as last read or written.
    record: SessionRecord
    load_session: Callable[[Node, str, str | None], Awaitable[SessionRecord]]
    # The node that is gone, if this one takes over the turn from it.
    adopted_from: str | None = None
    # Whether `record` is not stored yet, so that the first write creates the session.
    creates_session: bool = False
    # Whether the turn ended before it started, and this wrote its terminal frame.
    wrote_ending: bool = False
    _turn_input: TurnInput | None = None
    _is_done: bool = False
    _is_record_fresh: bool = True

    async def acquire_session(self) -> TurnInput | None:
        """Return the agent's input once the turn has started, or None if it is not to run here."""
        if (turn := self.record.active_turn) and turn.id == self.execution.turn_id:
            with suppress(StoreError, NotFound):
                await self._resume()
            if not self._is_done:
                self.node.recovery_wakeup.schedule(trio.current_time() + STORE_RETRY_SECONDS)
            self._is_done = True
        for ahead in () if self._is_done else self._list_executions_ahead():  # keep their order
            await ahead.wait_until(lambda e: e.is_enqueued or e.has_started or e.is_settled)
            self._is_record_fresh = False
        with self.node.registry.watch(self.record.id) as wakeup:
            while not self._is_done:
                try:
                    if self._is_record_fresh or await self._reload():
                        self._is_record_fresh = False
                        await self._advance(wakeup)
                except TriofluxError as error:
                    await self._handle_error(error)
        turn_input, self._turn_input = self._turn_input, None
        return turn_input

    async def _reload(self) -> bool:
        """Return false if another task has taken the turn out of the queue."""
        node, request = self.node, self.execution.request
        try:
            self.record = await self.load_session(node, self.record.id, self.record.owner)
        except NotFound:
            self.execution.end(STOPPED)
            raise
        self.creates_session = False
        if known := await node.repository.get_turn(self.record, request.turn_id):
            request.require_same_digest(known.digest)
        self._is_done = bool(known or await find_steered_turn(node, self.record, request))
        return not self._is_done

    async def _advance(self, wakeup: Wakeup) -> None:
        node, execution, record = self.node, self.execution, self.record
        ready = record.ready_turns
        queued = record.control.find_queued_turn(execution.turn_id)
        started = next((ahead for ahead in self._list_executions() if ahead.has_started), None)
        if execution.turn_id in record.control.stopped_turn_ids:
            execution.end(STOPPED)

        if queued and queued.node != node.id:
            await self._adopt(queued)
        elif queued and queued not in ready:
            await self._release_queue_entry(None)
        elif execution.is_handing_over and not execution.ending:
            if not queued:
                raise Unavailable("the server is shutting down", retry_after=1)
            await self._release_queue_entry("")
        elif started and started.error:
            raise StoreError("the store has failed, and the previous turn is not saved yet")
        elif started and not record.active_turn:  # its nursery is about to close
            await started.wait_until(lambda started: started.is_settled)
        elif not record.active_turn and (not ready or ready[0] is queued):
            await self._leave_queue(queued)
        elif await try_cancel_next_turn(node, record):
            pass
        elif not queued:
            await self._enqueue()
        elif execution.ending and node.admission.is_draining and node.store.is_persistent:
            await self._release_queue_entry("")
        else:
            stop_marked_turns(node, record)  # again, in case a notification was lost
            if queued.is_steering:
                announce_steering(node, record)
            wakeup.schedule(trio.current_time() + node.poll_seconds)
            await wakeup.wait()

    async def _resume(self) -> None:
        """Start another attempt of the active turn, unless another node does so first."""
        node, record = self.node, self.record
        turn = record.turn
        assert turn
        change = changes.build_resume_change(record, node.id, get_orphan_usage(record))
        history = await node.repository.read_messages(
            attrs.evolve(record, message_count=turn.first_message)
        )
        own_messages = await node.repository.read_messages(record, turn.first_message)
        await self._write_start(change, history, own_messages)
        if self._turn_input:
            self.execution.broadcaster.update_from_record(turn, record.last_id)

    async def _handle_error(self, error: TriofluxError) -> None:
        """Refuse the turn. One that is in the queue must still leave it, with a terminal frame."""
        execution = self.execution
        self._is_record_fresh = False
        if isinstance(error, Unavailable):
            if execution.error is None:
                deadline = trio.current_time() + execution.limits.max_wall_seconds
                execution.store_retry_deadline = min(execution.store_retry_deadline, deadline)
            execution.fail(error, execution.ending or STORE_FAILED)
            if execution.is_enqueued and trio.current_time() < execution.store_retry_deadline:
                await trio.sleep(STORE_RETRY_SECONDS)
                return
        elif execution.is_enqueued and execution.ending is None:
            execution.error = error
            execution.end(Ending.error(error.code, error.message))
            return
        else:
            execution.fail(error, execution.ending or STOPPED)
        self._is_done = True

    async def _adopt(self, queued: QueuedTurn) -> None:
        """Take over a queued turn from a node that is gone, or leave it to one that is not."""
        self.execution.request.require_same_digest(queued.digest)
        if queued.node == self.adopted_from:
            await self._write(build_reassign_change(self.record, queued.id, self.node.id))
        else:
            self._is_done = True

    async def _enqueue(self) -> None:
        node, execution, request = self.node, self.execution, self.execution.request
        if request.if_busy == "reject":
            require_not_busy(node, self.record, self._list_executions_ahead())
        changes.get_decision(self.record.interrupt, request)
        if request.if_busy == "replace" and execution.ending:
            request = attrs.evolve(request, if_busy="queue")  # it will not run, so replaces nothing
        elif request.if_busy == "replace":  # a send that will be refused must stop nothing
            await node.repository.find_branch(self.record, request)
        now, wall_seconds = node.repository.get_time(), node.limits.max_wall_seconds
        if await self._write(
            build_enqueue_change(self.record, request, node.id, now, wall_seconds)
        ):
            execution.mark_enqueued()
            if request.if_busy == "steer":
                announce_steering(node, self.record)
            if request.if_busy == "replace":
                stop_marked_turns(node, self.record)
                node.notify_change(self.record.id)

    async def _release_queue_entry(self, new_node: str | None) -> None:
        """Leave the turn in the queue: for another node, or with None until a decision."""
        turn_id = self.execution.turn_id
        self._is_done = await self._write(build_reassign_change(self.record, turn_id, new_node))
        if self._is_done and new_node is not None:
            self.node.announce_orphan(self.record.id)

    async def _leave_queue(self, queued: QueuedTurn | None) -> None:
        node, execution, previous = self.node, self.execution, self.record.turn
        if self.adopted_from is not None:
            if (request := await read_queued_request(node, self.record, execution.turn_id)) is None:
                self._is_done = queued is None
                return
            execution.request, execution.detach_seconds = request, request.detach_seconds
        if queued and queued.deadline and queued.deadline <= node.repository.get_time():
            execution.end(build_wall_clock_ending(node.limits.max_wall_seconds))
        was_stopped = previous and previous.ending and previous.ending.reason in _STOP_REASONS
        if queued and queued.is_steering and was_stopped:
            execution.end(STOPPED)
        execution.check_deadlines()
        await (self._cancel(execution.ending) if execution.ending else self._start())

    async def _start(self) -> None:
        node, execution, record = self.node, self.execution, self.record
        request, repository = execution.request, node.repository
        changes.get_decision(record.interrupt, request)
        superseded = await repository.find_branch(record, request)
        history = await repository.read_messages(attrs.evolve(record, superseded=superseded))
        start = changes.TurnStart(
            node=node.id,
            now=repository.get_time(),
            wall_seconds=node.limits.max_wall_seconds,
            is_resumable=node.is_resumable,
            history=history,
            superseded=superseded,
            state_key=await repository.find_state_key(record, history, superseded),
        )
        change = changes.build_start_change(record, request, start)
        assert change.session.turn
        own_index = change.session.turn.first_message - record.message_count
        history += change.messages[:own_index]
        await self._write_start(change, history, change.messages[own_index:])
        if self._turn_input:
            broadcaster = execution.broadcaster
            broadcaster.first_id, broadcaster.last_id = record.last_id + 1, record.last_id

    async def _write_start(
        self, change: Change, history: list[Message], own_messages: Sequence[Message]
    ) -> None:
        node, execution = self.node, self.execution
        turn_input = await build_turn_input(node, execution, change.session, history, own_messages)
        if execution.ending or execution.is_handing_over or not await self._write(change):
            return
        self._is_done, self._turn_input = True, turn_input
        execution.is_resumable = node.is_resumable
        if execution.is_handing_over and not execution.is_resumable:
            execution.end(SERVER_SHUTDOWN)
        if execution.is_enqueued or turn_input.replay:  # it may never have had a reader
            execution.update_detach_deadline()
        queue = self.record.control.queue
        execution.has_steering |= any(queued.is_steering for queued in queue)
        if any(queued.node == "" for queued in queue):
            node.recovery_wakeup.trigger()

    async def _cancel(self, ending: Ending) -> None:
        """Write the terminal frame of a turn that ended before it started."""
        node, broadcaster = self.node, self.execution.broadcaster
        now, is_unread = node.repository.get_time(), not broadcaster.subscribers
        end = changes.TurnEnd(ending, Usage(), now, node.limits.replay_seconds, is_unread)
        change = changes.build_cancel_change(self.record, self.execution.request, end)
        self._is_done = self.wrote_ending = await self._write(change)
        if self.wrote_ending and change.chunk and not broadcaster.has_ended:
            broadcaster.first_id = change.chunk.first_id
            broadcaster.last_id = change.chunk.first_id - 1
            broadcaster.publish(change.chunk, is_last=True)

    async def _write(self, change: Change) -> bool:
        if self.creates_session:
            change = attrs.evolve(change, expected_version=None, expected_control_version=None)
        if applied := await self.node.store.write(change):
            self.record, self.creates_session = change.session, False
        return applied

    def _list_executions(self) -> list[TurnExecution]:
        return self.node.registry.list_executions(self.record.id, self.record.owner)

    def _list_executions_ahead(self) -> list[TurnExecution]:
        return list(takewhile(lambda other: other is not self.execution, self._list_executions()))
