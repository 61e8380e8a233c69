"""Ending a turn however its agent exits, or fails to exit."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import inf

import trio

from trioflux.core.frames import DONE, Ending
from trioflux.session.channel import TurnChannel
from trioflux.session.execution import TurnExecution
from trioflux.session.steps.endings import build_done_ending, convert_exception
from trioflux.tasks.timers import TimerQueue

logger = logging.getLogger("trioflux")


@contextmanager
def supervise_agent(
    execution: TurnExecution, channel: TurnChannel, timers: TimerQueue
) -> Iterator[None]:
    """Give the turn its ending when the block exits, or when it ignores cancellation."""
    check = partial(_check_cancellation, execution, channel, trio.lowlevel.current_task())
    timer = timers.call_at(trio.current_time() + execution.limits.cancel_grace_seconds, check)
    try:
        yield
        done = build_done_ending(execution.result)
        if not execution.is_handing_over:
            execution.end(done)
        if (ending := execution.ending) and ending.type == DONE and ending is not done:
            execution.ending = Ending(DONE, done.payload | ending.payload)
    except BaseException as error:
        if trio.current_effective_deadline() == -inf:  # the runtime itself is failing
            raise
        ending = convert_exception(error, execution.broadcaster.session_id, execution.turn_id)
        if not execution.is_handing_over:
            execution.end(ending)
    finally:
        timer.cancel()


def _check_cancellation(
    execution: TurnExecution, channel: TurnChannel, task: trio.lowlevel.Task
) -> float | None:
    """Fence off an agent that was cancelled `cancel_grace_seconds` ago. Returns the next check."""
    now, grace_seconds = trio.current_time(), execution.limits.cancel_grace_seconds
    deadlines = execution.stop_scope.deadline, execution.wall_clock.deadline
    due = min(now, execution.cancelled_at, *deadlines) + grace_seconds
    execution.check_deadlines()
    if due > now:
        return due
    execution.is_unresponsive = True
    channel.close()
    logger.error(
        "the agent ignored its cancellation for cancel_grace_seconds (%g), so its turn ends"
        " without it: session=%r turn=%r\n%s",
        *(grace_seconds, execution.broadcaster.session_id, execution.turn_id),
        _format_task_tree(task),
    )
    return None


def _format_task_tree(task: trio.lowlevel.Task) -> str:
    stack = "".join(traceback.StackSummary.extract(task.iter_await_frames()).format())
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return "".join([f"Task {task.name}:\n{stack}", *map(_format_task_tree, children)])
