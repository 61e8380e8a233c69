"""The task that takes one turn from its request to its end."""

import logging
from collections.abc import Callable
from functools import partial

import attrs

from trioflux.core.errors import Unavailable
from trioflux.core.frames import ERROR, SERVER_LOST, Ending
from trioflux.core.transitions import TurnState
from trioflux.runtime.scheduling.starter import TurnStarter
from trioflux.session.nursery import run_session_nursery
from trioflux.session.steps.turn_input import TurnInput
from trioflux.session.writer import Writer
from trioflux.tasks import tracing

logger = logging.getLogger("trioflux")


class TurnTask:
    """The runtime owns the task, so no caller's cancellation interrupts a write."""

    def __init__(self, starter: TurnStarter, on_release: Callable[[], None]) -> None:
        """`on_release` is called once this node has finished with the turn."""
        self._starter = starter
        self._node = starter.node
        self._execution = starter.execution
        self._on_release = on_release
        self._writer: Writer | None = None

    async def run(self) -> None:
        execution = self._execution
        try:
            if turn_input := await self._starter.acquire_session():
                await self._run_turn(turn_input)
        except BaseException as error:
            execution.fail(Unavailable("the runtime failed; its log has the cause"), SERVER_LOST)
            if not isinstance(error, Exception):
                raise
            # A fault in trioflux must not affect other sessions.
            logger.exception("the runtime failed: session=%r", self._starter.record.id)
        finally:
            self._release()
            self._node.reporter.unresponsive_agent_count -= execution.is_unresponsive

    async def _run_turn(self, turn_input: TurnInput) -> None:
        node, execution, record = self._node, self._execution, turn_input.record
        self._writer = Writer(
            execution,
            node.store,
            record,
            node.repository.get_time,
            self._release,
            partial(node.notify_change, record.id),
        )
        ids: tracing.Attributes = {
            "trioflux.session_id": record.id,
            "trioflux.turn_id": execution.turn_id,
        }
        with tracing.span("turn", ids) as span:
            await run_session_nursery(execution, node.agent, turn_input, self._writer)
            ending = execution.ending or Ending.done("suspended")
            span["error.type" if ending.type == ERROR else "trioflux.reason"] = ending.reason

    def _release(self) -> None:
        node, execution = self._node, self._execution
        if execution.state is TurnState.ENDED:
            return
        execution.finish()
        self._on_release()
        node.reporter.unresponsive_agent_count += execution.is_unresponsive
        node.reporter.total_unresponsive_agent_count += execution.is_unresponsive
        writer, self._writer = self._writer, None  # they refer to each other
        record = writer.record if writer else self._starter.record
        if execution.has_steering:  # a steering message that did not join may have no task
            node.recovery_wakeup.trigger()
        if self._starter.wrote_ending or (writer and not record.active_turn):
            node.announce_turn_end(record, execution.timings)
            return
        if writer and record.running_node == "":
            node.announce_orphan(record.id)
            return
        node.registry.wake_waiters(record.id)
        # A lost turn is reported by the node that ends it.
        if writer and execution.ending and execution.ending is not SERVER_LOST:
            record = attrs.evolve(record, last_id=execution.broadcaster.last_id)
            usage = execution.result.usage
            node.reporter.report_turn(record, execution.ending.reason, usage, execution.timings)
