"""A real PostgreSQL on loopback.

with PostgresServer() as server: ...        # server.url; it can be killed and restarted
with create_database() as database: ...     # database.url, on a server that the process shares
"""

import atexit
import functools
import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import attrs
import psutil
import psycopg

from support.redis_server import find_free_port
from support.requirements import find_executable


@attrs.frozen
class Database:
    url: str

    def execute(self, query, *parameters):
        """Run `query` on a new connection, and return its rows."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(query, parameters or None)
            return cursor.fetchall() if cursor.description else []


class PostgresServer:
    """`settings` are NAME=VALUE. A restart keeps the port and the files."""

    def __init__(self, *settings):
        self.settings, self.port = settings, find_free_port()
        self.url = f"postgresql://trioflux@127.0.0.1:{self.port}/postgres"
        self.execute = Database(self.url).execute
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None

    def __enter__(self):
        with ExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if self._user:
                shutil.chown(self.directory, self._user)
            options = ["--username=trioflux", "--auth=trust", "--no-sync", "--no-locale", "-EUTF8"]
            assert self._spawn("initdb", *options).wait() == 0, self.read_log()
            self.start()
            stack.callback(self.kill)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _spawn(self, name, *arguments):
        with (self.directory / "log").open("a") as log:
            command = [find_executable(name), "-D", "data", *arguments]
            return subprocess.Popen(
                command, cwd=self.directory, user=self._user, stdout=log, stderr=log
            )

    def read_log(self):
        return (self.directory / "log").read_text()

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", *self.settings]
        self.process = self._spawn(
            "postgres", f"--port={self.port}", *(f"--{setting}" for setting in settings)
        )
        while True:
            with suppress(psycopg.OperationalError):
                return self.execute("SELECT 1")
            assert self.process.poll() is None, self.read_log()
            time.sleep(0.02)

    def kill(self):
        """End every server process without a checkpoint, so that the next start is a recovery."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    @contextmanager
    def pause(self):
        processes = [parent := psutil.Process(self.process.pid), *parent.children()]
        try:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()


@functools.cache
def get_shared_server():
    server = PostgresServer().__enter__()
    atexit.register(server.__exit__)
    return server


@contextmanager
def create_database():
    server, name = get_shared_server(), f"test_{uuid.uuid4().hex}"
    server.execute(f"CREATE DATABASE {name}")
    try:
        yield Database(f"{server.url.removesuffix('postgres')}{name}")
    finally:
        server.execute(f"DROP DATABASE {name} WITH (FORCE)")
