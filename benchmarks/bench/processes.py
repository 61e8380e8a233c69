"""A child process pinned to one core, with its CPU time and memory usage."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from bench.model import HOST
from bench.responses import BenchmarkError


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


class Process:
    def __init__(
        self,
        command: list[str],
        core: int,
        directory: Path,
        env: dict[str, str],
        log_path: Path,
        user: str | None = None,
    ) -> None:
        self._log_path = log_path
        with self._log_path.open("wb") as log:
            self._child = subprocess.Popen(
                command,
                cwd=directory,
                env=env,
                user=user,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: os.sched_setaffinity(0, {core}),
            )
        self.pid = self._child.pid

    def read_output(self) -> str:
        return self._log_path.read_text(errors="replace")

    async def wait_until_listening(self, port: int) -> None:
        for _ in range(12_000):
            self.require_running()
            with socket.socket() as probe:
                if probe.connect_ex((HOST, port)) == 0:
                    return
            await asyncio.sleep(0.005)
        raise BenchmarkError(f"port {port} is not open after 60 s:\n{self.read_output()[-2000:]}")

    async def wait_for_exit(self) -> None:
        if await asyncio.to_thread(self._child.wait):
            self.require_running()

    def require_running(self) -> None:
        if (status := self._child.poll()) is not None:
            raise BenchmarkError(
                f"the process exited with status {status}:\n{self.read_output()[-2000:]}"
            )

    def get_cpu_seconds(self) -> float:
        """Return the CPU time of all threads and children, using clock_getcpuclockid(3) clock
        ids.
        """
        seconds = 0.0
        for pid in self._list_process_tree():
            with suppress(OSError):  # a child, such as an autovacuum worker, has just exited
                seconds += time.clock_gettime(~pid << 3 | 2)
        return seconds

    def get_resident_bytes(self, peak: bool = False) -> int:
        """Return the resident bytes, or with `peak`, their maximum since `reset_peak_memory`."""
        field = "VmHWM" if peak else "VmRSS"
        reports = (Path(f"/proc/{pid}/status").read_text() for pid in self._list_process_tree())
        return sum(int(re.findall(rf"{field}:\s*(\d+)", report)[0]) for report in reports) * 1024

    def reset_peak_memory(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def stop(self, signal_number: int) -> None:
        """Send `signal_number` to this process only, and wait for it to exit."""
        self._child.send_signal(signal_number)
        self._child.wait()

    def kill(self) -> None:
        if self._child.poll() is None:
            for pid in self._list_process_tree():
                os.kill(pid, signal.SIGKILL)
            self._child.wait()

    def _list_process_tree(self) -> list[int]:
        """Read /proc directly, because psutil scans every process and would delay the clients."""
        self.require_running()
        pids = [self.pid]
        for pid in pids:
            for children_path in Path(f"/proc/{pid}/task").glob("*/children"):
                with suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
                    pids += map(int, children_path.read_text().split())
        return pids
