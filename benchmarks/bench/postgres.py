"""Starts a temporary PostgreSQL server with its default settings."""

import asyncio
import glob
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench.model import HOST
from bench.processes import Process
from bench.responses import BenchmarkError


def find_postgres_directory() -> Path | None:
    """Return the directory of the server's programs, which Debian does not add to PATH."""
    directories = [
        *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True),
        *os.get_exec_path(),
    ]
    path = shutil.which("initdb", path=os.pathsep.join(directories))
    return Path(path).parent if path else None


async def start_postgres(stack: ExitStack, port: int, core: int) -> Process:
    """Return a server that accepts the user `bench`. `stack` stops it and deletes its files."""
    programs = find_postgres_directory()
    assert programs
    # PostgreSQL refuses to run as root, and another user cannot enter the peer's directory.
    user = "nobody" if os.geteuid() == 0 else None
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trioflux-bench-")))
    if user:
        shutil.chown(directory, user)

    def spawn_program(name: str, options: str) -> Process:
        command = [str(programs / name), "-D", "data", *options.split()]
        process = Process(command, core, directory, {}, directory / f"{name}.log", user)
        stack.callback(process.stop, signal.SIGQUIT)  # SIGKILL would leak shared memory
        return process

    await spawn_program("initdb", "-U bench -A trust -E UTF8 --no-sync --no-locale").wait_for_exit()
    server = spawn_program("postgres", f"-h {HOST} -p {port} --unix_socket_directories=")
    # The port opens before the server accepts connections.
    for _ in range(6000):
        server.require_running()
        if "ready to accept connections" in server.read_output():
            return server
        await asyncio.sleep(0.01)
    raise BenchmarkError(f"PostgreSQL is not ready after 60 s:\n{server.read_output()[-2000:]}")
