"""Real servers on loopback: Hypercorn in the test's own Trio run, or the command in a process."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import attrs
import hypercorn.trio
import trio
from hypercorn.config import Config

from support.requirements import ROOT
from trioflux.tasks.exceptions import raise_lone_exception
from trioflux.web import create_app


@attrs.frozen
class Server:
    url: str
    app: object
    shutdown: trio.Event

    @property
    def runtime(self):
        return self.app.extensions["trioflux"].runtime

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])


@asynccontextmanager
async def serve_app(app, **hypercorn_options):
    config = Config.from_mapping(
        {"bind": "127.0.0.1:0", "loglevel": "WARNING", **hypercorn_options}
    )
    shutdown = trio.Event()
    serve = partial(hypercorn.trio.serve, app, config, shutdown_trigger=shutdown.wait)
    with raise_lone_exception():
        async with trio.open_nursery() as nursery:
            (url,) = await nursery.start(serve)
            yield Server(url, app, shutdown)
            shutdown.set()


def open_test_server(agent, **options):
    """Serve `create_app(agent, **options)`, by default with the memory store and no drain."""
    return serve_app(create_app(agent, **{"store": "memory", "drain_seconds": 0, **options}))


class ServerProcess:
    """`trioflux serve *args` on a free port, by default in a temporary directory.

    It can import from `tests`, as in `support.agents:counting_agent`. A restart keeps the port.
    """

    def __init__(self, *args, cwd=None, env=None):
        self.args, self.cwd, self.port = [str(arg) for arg in args], cwd, 0
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("TRIOFLUX_")
        }
        self.env = inherited | {"PYTHONPATH": str(ROOT / "tests"), **(env or {})}

    def __enter__(self):
        with ExitStack() as stack:
            temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.cwd, self._log_path = (
                self.cwd or temporary_directory,
                temporary_directory / "server.log",
            )
            stack.callback(self.kill)
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def log(self):
        """The output of the most recent process."""
        return self._log_path.read_text()

    def build_command_line(self):
        return [sys.executable, "-m", "trioflux", "serve", "--port", str(self.port), *self.args]

    def start(self):
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                self.build_command_line(),
                cwd=self.cwd,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + 60
        while not (match := re.search(r"(?:serving|[Rr]unning) on (\S+:(\d+))\s", self.log)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.01)
        self.url, self.port = match[1], int(match[2])

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class HypercornProcess(ServerProcess):
    """`hypercorn -k trio *args`."""

    def build_command_line(self):
        bind = f"127.0.0.1:{self.port}"
        return [sys.executable, "-m", "hypercorn", "-k", "trio", "-b", bind, *self.args]


class UvicornProcess(ServerProcess):
    """`uvicorn *args`."""

    def build_command_line(self):
        return [sys.executable, "-m", "uvicorn", "--port", str(self.port), *self.args]
