"""A dedicated thread for the store, so that tools cannot starve it of Trio's worker threads."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import trio

T = TypeVar("T")

# The event loop blocks this long for a job before it runs other tasks. Typical statements take
# far less, and less than the two threads would spend contending for the GIL.
_BLOCKING_WAIT_SECONDS = 0.002
_JOB_DONE, _LOOP_RELEASED = b".", b"r"


class StoreThread:
    """Runs one job at a time. Use it in a `with` block, and shield its calls."""

    def __init__(self) -> None:
        self._loop_socket, self._worker_socket = socket.socketpair()
        self._loop_socket.settimeout(_BLOCKING_WAIT_SECONDS)
        self._job: Callable[[], Any] | None = None
        self._result: Any = None
        self._is_loop_released = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run_worker, name="trioflux store", daemon=True)

    def __enter__(self) -> "StoreThread":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop_socket.close()
        self._thread.join()

    async def run_job(self, job: Callable[[], T]) -> T:
        """Call `job` in the thread, and return its result or raise its exception."""
        self._job, self._is_loop_released = job, False
        self._loop_socket.send(b".")
        try:
            signal = self._loop_socket.recv(1)
        except TimeoutError:
            signal = _LOOP_RELEASED
        while signal == _LOOP_RELEASED:
            await trio.lowlevel.wait_readable(self._loop_socket)
            signal = self._loop_socket.recv(1)
        result, error, self._result, self._error = self._result, self._error, None, None
        if error:
            raise error
        return cast(T, result)

    def release_loop(self) -> None:
        """Let the event loop continue at once. A job calls this before it waits for the disk."""
        if not self._is_loop_released:
            self._is_loop_released = True
            self._worker_socket.send(_LOOP_RELEASED)

    def _run_worker(self) -> None:
        with self._worker_socket, suppress(ConnectionError):
            while self._worker_socket.recv(1) and self._job:
                try:
                    self._result = self._job()
                except BaseException as error:
                    self._error = error
                self._job = None
                self._worker_socket.send(_JOB_DONE)
