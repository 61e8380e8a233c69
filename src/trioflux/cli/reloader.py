"""`trioflux serve --reload`: a supervisor that restarts the server when a Python file changes."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from importlib.util import cache_from_source
from pathlib import Path

import click

_SOCKET_VARIABLE = "_TRIOFLUX_RELOAD_SOCKET"
_POLL_MILLISECONDS = 200
_EXIT_TIMEOUT_SECONDS = 10


def take_inherited_socket() -> str | None:
    """Return the file descriptor of the supervisor's socket, or None if there is no supervisor."""
    return os.environ.pop(_SOCKET_VARIABLE, None)


def run_reloader(listener: socket.socket, directories: Iterable[Path]) -> None:
    """Run this command in a child process, and restart it on each change, until a signal.

    Args:
        listener: The bound socket. It stays open, so connections wait during a restart.
        directories: Where to watch Python files, recursively.
    """
    import watchfiles  # it imports asyncio libraries that a server does not need

    stop_requested = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop_requested.set())
    listener.listen()
    process: subprocess.Popen[bytes] | None = None
    try:
        # The first timeout starts the server, so no edit precedes the watcher.
        for changes in watchfiles.watch(
            *directories,
            watch_filter=watchfiles.PythonFilter(),
            stop_event=stop_requested,
            rust_timeout=_POLL_MILLISECONDS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            if paths := sorted({path for _, path in changes}):
                click.echo(f"Reloading: {', '.join(map(os.path.relpath, paths))}", err=True)
            for path in paths:  # cached bytecode misses an edit of equal size within one second
                Path(cache_from_source(path)).unlink(missing_ok=True)
            if changes or process is None:
                _stop_server(process)
                process = _start_server(listener)
            elif process.returncode is None and process.poll() is not None:
                click.echo("The server has exited. Edit a Python file to restart it.", err=True)
    finally:
        _stop_server(process)


def _start_server(listener: socket.socket) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, *sys.orig_argv[1:]],
        env=os.environ | {_SOCKET_VARIABLE: str(listener.fileno())},
        pass_fds=[listener.fileno()],
    )


def _stop_server(process: "subprocess.Popen[bytes] | None") -> None:
    if process:
        process.terminate()
        try:
            process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
