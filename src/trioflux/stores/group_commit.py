"""The group-commit loop: operations that are submitted during one batch share the next."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from math import inf
from typing import Any, Generic, TypeVar

import attrs
import trio
from trio.lowlevel import Abort, Task

from trioflux.core.errors import StoreError


@attrs.define(eq=False)
class Operation:
    """One call to a store, with its own result or error. A subclass adds the call's arguments.

    Any thread may call `set_result` and `set_error`. Only Trio's thread may call `wake_caller`.
    """

    # Counts towards `max_batch_bytes`.
    byte_count: int = attrs.field(default=0, kw_only=True)
    is_done: bool = attrs.field(default=False, init=False)
    # Set by a store that keeps the operation after its batch, for example until a disk sync.
    # The store must later complete it and call `wake_caller`, or pass it to `requeue`.
    is_deferred: bool = attrs.field(default=False, init=False)
    result: Any = attrs.field(default=None, init=False)
    error: Exception | None = attrs.field(default=None, init=False)
    caller: Task | None = attrs.field(default=None, init=False)

    def set_result(self, result: Any) -> None:
        self.is_done, self.result, self.error = True, result, None

    def set_error(self, error: Exception) -> None:
        self.is_done, self.error = True, error

    def wake_caller(self) -> None:
        """Resume the task that waits for this operation, if it still does."""
        if caller := self.caller:
            self.caller = None
            trio.lowlevel.reschedule(caller)

    def detach_caller(self, _: object) -> Abort:
        """Trio's abort function: a cancelled caller returns at once, and the operation remains."""
        self.caller = None
        return Abort.SUCCEEDED


OperationT = TypeVar("OperationT", bound=Operation)


class GroupCommit(Generic[OperationT]):
    """A queue of operations, and the loop that runs them in batches, in order.

    Args:
        max_batch_count: The most operations in one batch.
        max_batch_bytes: A batch ends with the operation at which its `byte_count`s reach this.
    """

    def __init__(self, max_batch_count: float = inf, max_batch_bytes: float = inf) -> None:
        self.is_closed = False
        self._max_batch_count = max_batch_count
        self._max_batch_bytes = max_batch_bytes
        self._operations: deque[OperationT] = deque()
        self._idle_loops = trio.lowlevel.ParkingLot()
        # Both are on Trio's clock.
        self._batch_at = -inf
        self._maintenance_at = inf

    def __len__(self) -> int:
        """Return the number of operations that wait for a batch."""
        return len(self._operations)

    async def execute(self, operation: OperationT) -> Any:
        """Submit `operation`, wait until it is done, and return its result or raise its error."""
        self.submit(operation)
        operation.caller = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(operation.detach_caller)
        if operation.error is None:
            return operation.result
        try:
            raise operation.error
        finally:
            operation.error = None  # the traceback refers to `operation`

    def submit(self, operation: OperationT) -> None:
        """Queue `operation` without waiting for it. Raises `StoreError` after `close`."""
        if self.is_closed:
            raise StoreError("the store is closed")
        self._operations.append(operation)
        self._batch_at = -inf
        if self._idle_loops:
            self._idle_loops.unpark()

    def requeue(self, operations: Sequence[OperationT]) -> None:
        """Put deferred `operations` back at the front of the queue, in their order."""
        for operation in reversed(operations):
            operation.is_deferred = False
            self._operations.appendleft(operation)
        self._idle_loops.unpark()

    def fail_queued(self, build_error: Callable[[], Exception]) -> None:
        """Fail each operation that waits for a batch with a new `build_error()`."""
        while self._operations:
            (operation := self._operations.popleft()).set_error(build_error())
            operation.wake_caller()

    def schedule_maintenance(self, at: float = -inf) -> None:
        """Have the loop call `run_maintenance` no later than `at`; by default, before any batch."""
        self._maintenance_at = min(self._maintenance_at, at)
        self._idle_loops.unpark()

    def close(self) -> None:
        """Refuse new operations. `run` returns once the queued ones are done."""
        self.is_closed = True
        self._idle_loops.unpark_all()

    async def run(
        self,
        run_batch: Callable[[list[OperationT]], Awaitable[float | None]],
        run_maintenance: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Run batches until the queue is closed and empty.

        An exception from either callback propagates, and `run` can be called again, for example
        on a new connection. Several tasks may call it at once, if batches need no order.

        Args:
            run_batch: Sets the result or error of each operation. Those that are neither done nor
                deferred when it exits, even by an exception, begin the next batch. It may return
                the seconds for which to postpone that batch unless an operation is submitted.
            run_maintenance: Called between batches, as requested by `schedule_maintenance`.
        """
        while True:
            now = trio.current_time()
            if is_maintenance_due := self._maintenance_at <= now:
                self._maintenance_at = inf
                if run_maintenance:
                    await run_maintenance()
            if self._operations and self._batch_at <= now:
                await self._run_next_batch(run_batch)
            elif is_maintenance_due:
                await trio.lowlevel.checkpoint()
            elif self.is_closed and not self._operations:
                return
            else:
                await self._wait_for_work()

    async def _run_next_batch(
        self, run_batch: Callable[[list[OperationT]], Awaitable[float | None]]
    ) -> None:
        batch = self._take_batch()
        try:
            delay_seconds = await run_batch(batch)
            if delay_seconds and not self._operations:
                self._batch_at = trio.current_time() + delay_seconds
        finally:
            unfinished = []
            for operation in batch:
                if operation.is_done:
                    operation.wake_caller()
                elif not operation.is_deferred:
                    unfinished.append(operation)
            if unfinished:
                self.requeue(unfinished)

    def _take_batch(self) -> list[OperationT]:
        operations, byte_count = self._operations, 0
        if self._max_batch_count == self._max_batch_bytes == inf:
            self._operations = deque()
            return list(operations)
        batch: list[OperationT] = []
        while operations and len(batch) < self._max_batch_count:
            batch.append(operation := operations.popleft())
            if (byte_count := byte_count + operation.byte_count) >= self._max_batch_bytes:
                break
        return batch

    async def _wait_for_work(self) -> None:
        deadline = min(self._batch_at if self._operations else inf, self._maintenance_at)
        if deadline == inf:  # the usual case, in which a cancel scope would slow every commit
            await self._idle_loops.park()
        else:
            with trio.move_on_at(deadline):
                await self._idle_loops.park()
