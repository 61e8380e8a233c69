"""The servers of the chaos test, fault injection, and resource counts."""

import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import attrs
import httpx
import psutil
import psycopg
import redis

from chaos.agent import JOURNAL_FILENAME
from support.http_client import parse_frames
from support.nginx import run_nginx
from support.postgres_server import PostgresServer
from support.redis_server import RedisServer, pause_process
from support.requirements import ROOT
from support.server import ServerProcess
from trioflux import Frame

LEASE_SECONDS = 2
STALL_SECONDS = 1
HEARTBEAT_SECONDS = 0.3
FAULTS = ("killed nodes", "paused nodes", "store restarts", "rolling deploys")


@attrs.frozen
class Cluster:
    """The running servers. All methods block."""

    url: str
    store: RedisServer | PostgresServer
    nodes: list[ServerProcess]
    directory: Path

    def inject_fault(self, fault: str, rng: random.Random) -> None:
        if fault == "paused nodes":
            with pause_process(rng.choice(self.nodes).process):
                time.sleep(LEASE_SECONDS * rng.uniform(1.2, 2))
        elif fault == "rolling deploys":
            for node in self.nodes[1:]:
                node.process.terminate()
                node.process.wait()
                node.start()
        else:
            # The first node is never killed, so that its leaks accumulate over the whole run.
            target_process = rng.choice(self.nodes[1:]) if fault == "killed nodes" else self.store
            target_process.kill()
            time.sleep(LEASE_SECONDS * rng.uniform(0, 1.5))
            target_process.start()

    def read_log(self, session_id: str) -> list[Frame]:
        """Return a session's frames, read directly from the store without the code under test."""
        while True:
            with suppress(redis.ConnectionError, psycopg.OperationalError):
                return parse_frames(b"".join(self._read_chunks(session_id)))
            time.sleep(0.1)

    def _read_chunks(self, session_id: str) -> list[bytes]:
        if isinstance(self.store, PostgresServer):
            query = "SELECT data FROM trioflux.chunks WHERE session_id = %s ORDER BY last_id"
            return [data for (data,) in self.store.execute(query, session_id.encode())]
        with self.store.new_client() as client:
            entries = client.xrange(f"trioflux:log:{session_id}")
            return [data for _, fields in entries for data in fields.values()]

    def read_journal(self) -> list[str]:
        return (self.directory / JOURNAL_FILENAME).read_text().splitlines()

    def collect_resource_counts(self) -> list[dict[str, int]]:
        node_counts = []
        for node in self.nodes:
            process = psutil.Process(node.process.pid)
            counts = {
                "descriptors": process.num_fds(),
                "resident KiB": process.memory_info().rss >> 10,
            }
            node_counts.append(counts | json.loads(_query_agent(node, "resource_counts")))
        return node_counts

    def describe_referrers(self) -> str:
        """Return each node's largest objects, with what refers to them."""
        return "\n".join(
            f"node {index}:\n{_query_agent(node, 'referrers')}"
            for index, node in enumerate(self.nodes)
        )


def _query_agent(node: ServerProcess, message: str) -> str:
    body = {"message": message, "stream": False}
    response = httpx.post(f"{node.url}/chat", json=body, trust_env=False, timeout=30)
    return str(response.json()["content"])


@contextmanager
def open_cluster(store_name: str = "redis") -> Iterator[Cluster]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The store is killed, so each write must reach the disk before it is acknowledged.
        store = stack.enter_context(
            PostgresServer() if store_name == "postgres" else RedisServer("--appendfsync", "always")
        )
        environment = {
            "PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in ("tests", "benchmarks")),
            "TRIOFLUX_STORE": store.url,
            "TRIOFLUX_LEASE_SECONDS": str(LEASE_SECONDS),
            "TRIOFLUX_STALL_SECONDS": str(STALL_SECONDS),
            "TRIOFLUX_HEARTBEAT_SECONDS": str(HEARTBEAT_SECONDS),
            "TRIOFLUX_DRAIN_SECONDS": "0",  # so that every running turn is handed over
            "TRIOFLUX_MAX_WALL_SECONDS": "60",
        }
        nodes = [
            stack.enter_context(ServerProcess("chaos.agent:agent", cwd=directory, env=environment))
            for _ in range(3)
        ]
        yield Cluster(
            stack.enter_context(run_nginx(*(node.url for node in nodes))), store, nodes, directory
        )
