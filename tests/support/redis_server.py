"""A real Redis on loopback, set up as the docs ask. REDIS_SERVER names another, such as Valkey.

with RedisServer("--maxmemory", "8mb") as redis: ...    # redis.url
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import redis as redis_py

from support.requirements import find_executable, skip_or_fail


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def find_waitaof_server():
    """Return the path of a server that has WAITAOF, or skip the test."""
    for name in (os.environ.get("REDIS_SERVER", ""), "valkey-server", "redis-server"):
        if path := shutil.which(name):
            banner = subprocess.check_output([path, "--version"], text=True)
            if tuple(map(int, re.search(r"v=(\d+)\.(\d+)", banner).groups())) >= (7, 2):
                return path
    return skip_or_fail(
        "needs Redis 7.2 or Valkey: micromamba install -c conda-forge valkey-server"
    )


@contextmanager
def pause_process(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class RedisServer:
    """The arguments are redis-server's. A restart keeps the port and the files."""

    def __init__(self, *args, password=None, executable=None, **client_options):
        self.executable = (
            executable or os.environ.get("REDIS_SERVER") or find_executable("redis-server")
        )
        self.args, self.port = [str(arg) for arg in args], find_free_port()
        if password:
            self.args += ["--requirepass", password]
        self.url = f"redis://127.0.0.1:{self.port}"
        self.new_client = partial(
            redis_py.Redis, "127.0.0.1", self.port, password=password, retry=None, **client_options
        )
        self.client = self.new_client()
        """A blocking client, for inspecting the stored keys."""

    def __enter__(self):
        with ExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.start()
            stack.callback(self.kill)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self):
        command = [self.executable]
        command += ["--bind", "127.0.0.1", "--port", str(self.port), "--logfile", "log"]
        command += ["--appendonly", "yes", "--appendfsync", "always", "--save", "", *self.args]
        self.process = subprocess.Popen(command, cwd=self.directory)
        while True:
            with suppress(redis_py.ConnectionError):
                return self.client.ping()
            assert self.process.poll() is None, (self.directory / "log").read_text()
            time.sleep(0.005)

    def stop(self):
        """Shut the server down cleanly."""
        self.client.close()
        self.process.terminate()
        self.process.wait()

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def count_script_calls(self):
        return self.client.info("commandstats")["cmdstat_evalsha"]["calls"]

    def count_connections(self):
        """Return the number of client connections, excluding `self.client`."""
        return len(self.client.client_list()) - 1
