"""A running peer: its nodes and its store server, pinned to the server core."""

import asyncio
import json
import os
import re
import shutil
import signal
import ssl
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any

from bench.connections import Address, Http2Connection
from bench.environment import Environment
from bench.model import HOST, ResponseScript
from bench.postgres import start_postgres
from bench.processes import Process, find_free_port
from bench.responses import BenchmarkError
from bench.server_registry import Peer
from bench.streams import HostConnection, HostedStream, HttpStream, Stream

SERVE_COMMAND = "-m trioflux serve"
# Connections for stop requests are opened in advance, and must stay open during a slow ramp-up.
_INSTRUMENTED_COMMAND = "-m bench.peers.instrumented serve --keep-alive-seconds 120"
# Inherited settings must not select another store, model or proxy, or slow down start-up.
_EXCLUDED_VARIABLES = re.compile(
    "TRIOFLUX_(?!MODEL_KEY).*|.*_PROXY|PYTHONDONTWRITEBYTECODE", re.IGNORECASE
)


class Server:
    address: Address
    start_seconds: float

    def __init__(self, environment: Environment, peer: Peer, instrumented: bool) -> None:
        """With `instrumented`, `trioflux serve` logs each agent exit and each nursery exit."""
        self.environment, self.peer = environment, peer
        self.nodes: list[Process] = []
        self.store_process: Process | None = None
        self._store_stack = ExitStack()
        self._instrumented = instrumented
        self.streams: list[Stream] = []
        self._host_connection = HostConnection()
        self._directory = Path(tempfile.mkdtemp(dir=environment.directory))
        self._store_port = find_free_port()
        self._placeholders = {
            "model": f"http://{HOST}:{environment.model_port}/v1",
            "tls_model": f"https://{HOST}:{environment.tls_model_port}/v1",
            "certificate": str(environment.certificate),
            "store": peer.store.format(
                directory=self._directory,
                redis=f"redis://{HOST}:{self._store_port}",
                postgres=f"postgresql://bench@{HOST}:{self._store_port}/postgres",
            ),
        }

    async def start(self) -> None:
        if self.peer.needs_redis and not self.store_process:
            options = f"--bind {HOST} --port {self._store_port} --appendonly yes"
            self.store_process = self._spawn(["redis-server", *options.split(), "--save", ""])
            self._store_stack.callback(self.store_process.kill)
            await self.store_process.wait_until_listening(self._store_port)
        elif self.peer.needs_postgres and not self.store_process:
            core = self.environment.server_core
            self.store_process = await start_postgres(self._store_stack, self._store_port, core)
        start_time = monotonic()
        self.address = (
            await self.add_node() if self.peer.command else Address(self.environment.model_port)
        )
        self.start_seconds = monotonic() - start_time
        if self.peer.route is None:
            loop = asyncio.get_running_loop()
            await loop.create_connection(lambda: self._host_connection, HOST, self.address.port)

    async def add_node(self) -> Address:
        command, port, tls = self.peer.command, find_free_port(), None
        if self._instrumented:
            command = command.replace(SERVE_COMMAND, _INSTRUMENTED_COMMAND)
        if "{certificate}" in command:
            tls = ssl.create_default_context(cafile=self.environment.authority)
            tls.set_alpn_protocols(["h2" if self.peer.protocol is Http2Connection else "http/1.1"])
        self.nodes.append(node := self.spawn_python(command, port))
        await node.wait_until_listening(port)
        return Address(port, self.peer.protocol, tls)

    def spawn_python(self, command: str, port: int = 0) -> Process:
        arguments = [
            argument.format(port=port, **self._placeholders) for argument in command.split()
        ]
        return self._spawn([sys.executable, *arguments], port)

    def create_stream(self, script: ResponseScript, prompt_prefix: str = "") -> Stream:
        model_call, prompt_prefix = (
            self.environment.model.register_call(script),
            f"{self.environment.prompt_prefix} {prompt_prefix}",
        )
        if self.peer.route is None:
            self.streams.append(HostedStream(model_call, prompt_prefix, self._host_connection))
        else:
            self.streams.append(
                HttpStream(model_call, prompt_prefix, self.address, self.peer.route)
            )
        if self.environment.agent:
            self.streams[-1].response.start_marker = b"data:"
        return self.streams[-1]

    async def read_event_log(self) -> Any:
        """Return the first node's live task count, and its events since the previous call."""
        node = self.nodes[0]
        report_path = self._directory / f"{node.pid}.events"
        report_path.unlink(missing_ok=True)
        os.kill(node.pid, signal.SIGUSR1)
        for _ in range(2000):
            await asyncio.sleep(0.005)
            node.require_running()
            if report_path.exists():
                return json.loads(report_path.read_text())
        raise BenchmarkError("the peer did not write its event log within 10 s of SIGUSR1")

    def close_connections(self) -> None:
        while self.streams:
            self.streams.pop().close()

    def kill_nodes(self, keep: int = 0) -> None:
        while len(self.nodes) > keep:
            self.nodes.pop().kill()

    def close(self) -> None:
        self.close_connections()
        self.kill_nodes()
        self._store_stack.close()
        shutil.rmtree(self._directory)

    def _spawn(self, command: list[str], port: int = 0) -> Process:
        env = {
            name: value
            for name, value in os.environ.items()
            if not _EXCLUDED_VARIABLES.fullmatch(name)
        }
        import_paths = [str(Path(__file__).parents[1]), env.get("PYTHONPATH")]
        env |= {
            "PYTHONPATH": os.pathsep.join(filter(None, import_paths)),
            "OPENAI_BASE_URL": self._placeholders["model"],
            "BENCH_DIRECTORY": str(self._directory),
            "BENCH_PORT": str(port),
            "BENCH_STORE": self._placeholders["store"],
            "BENCH_AGENT": self.environment.agent or "",
        }
        if "{tls_model}" in self.peer.command:
            env["SSL_CERT_FILE"] = str(self.environment.authority)
        directory, log_path = self._directory, self._directory / f"{monotonic()}.log"
        if self.environment.agent and command[0] == sys.executable:
            directory, env["TRIOFLUX_STORE"] = Path.cwd(), self._placeholders["store"]
        return Process(command, self.environment.server_core, directory, env, log_path)
