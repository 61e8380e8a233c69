"""The command: run the clients and the faults, print the counts, and fail on any violation."""

import json
import random
import sys
import time
from collections import Counter

import attrs
import click
import httpx
import trio

from chaos.audit import VIOLATIONS, audit_journal, audit_session
from chaos.cluster import FAULTS, HEARTBEAT_SECONDS, Cluster, open_cluster
from chaos.simulated_client import SimulatedClient
from support.http_client import open_http_client
from support.observation import wait_until

_CLIENT_COUNT = 24
_TURNS_PER_SESSION = 5
_SESSIONS_PER_LARGE_TURN = 40
_SESSION_TIMEOUT_SECONDS = 200
_CLEANUP_TIMEOUT_SECONDS = 20
# Allowance for caches and imports that are only triggered by a fault.
_LEAK_TOLERANCES = {"tasks": 0, "descriptors": 0, "blocks": 10_000, "heap KiB": 2048}


@attrs.define
class ChaosRun:
    cluster: Cluster
    seed: int
    rate: float
    counters: Counter[str] = attrs.Factory(Counter)
    started_turn_count: int = 0
    _next_start: float = 0

    async def run(self, sessions: range, faults: int) -> None:
        indexes, self.started_turn_count = iter(sessions), 0

        async def run_client() -> None:
            async with open_http_client(self.cluster, timeout=5 * HEARTBEAT_SECONDS) as client:
                for index in indexes:
                    with trio.fail_after(_SESSION_TIMEOUT_SECONDS):
                        await self._run_session(client, index)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._inject_faults, len(sessions) * _TURNS_PER_SESSION, faults)
            for _ in range(_CLIENT_COUNT):
                nursery.start_soon(run_client)

    async def _run_session(self, client: httpx.AsyncClient, index: int) -> None:
        name = f"{self.seed}.{index}"
        simulated_client = SimulatedClient(client, self.counters, name, random.Random(name))
        session_id = await simulated_client.create_session()
        for turn_index in range(_TURNS_PER_SESSION):
            self._next_start = max(self._next_start + 1 / self.rate, trio.current_time())
            await trio.sleep_until(self._next_start)
            self.started_turn_count += 1
            await simulated_client.run_turn(
                is_large=(index % _SESSIONS_PER_LARGE_TURN, turn_index) == (0, 2)
            )
        history = (
            await simulated_client.request("GET", f"{simulated_client.path}/messages")
        ).json()["messages"]
        log = await trio.to_thread.run_sync(self.cluster.read_log, session_id)
        counts = audit_session(simulated_client.turns, log, history)
        if violations := [name for name in VIOLATIONS if counts[name]]:
            click.echo(f"session {name}: {', '.join(violations)}", err=True)
        self.counters.update(counts)
        await simulated_client.request("DELETE", simulated_client.path)

    async def _inject_faults(self, turns: int, faults: int) -> None:
        rng = random.Random(self.seed)
        for index in range(faults):
            turn_threshold = turns * (index + rng.uniform(0.2, 0.5)) / faults
            await wait_until(
                lambda turn_threshold=turn_threshold: self.started_turn_count >= turn_threshold,
                float("inf"),
            )
            fault = FAULTS[index % len(FAULTS)]
            await trio.to_thread.run_sync(self.cluster.inject_fault, fault, rng)
            self.counters[fault] += 1


def _wait_for_baseline(
    cluster: Cluster, before: list[dict[str, int]]
) -> tuple[list[dict[str, int]], int]:
    """Wait for resource counts to return to `before`. Return them and the number of leaks."""
    deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
    while True:
        after = cluster.collect_resource_counts()
        pairs = list(zip(before, after, strict=True))
        leak_count = sum(
            current[key] > previous[key] + _LEAK_TOLERANCES[key]
            for previous, current in pairs
            for key in _LEAK_TOLERANCES.keys() & previous
        )
        if not leak_count or time.monotonic() > deadline:
            return after, leak_count
        time.sleep(0.5)


@click.command()
@click.option("--turns", type=click.IntRange(_TURNS_PER_SESSION), default=10_000, show_default=True)
@click.option("--faults", default=30, show_default=True, help="Kills, pauses, restarts, deploys.")
@click.option("--rate", default=50.0, show_default=True, help="Maximum turns started per second.")
@click.option("--seed", default=1, show_default=True, help="Seeds random choices, but not timing.")
@click.option(
    "--store", type=click.Choice(["redis", "postgres"]), default="redis", show_default=True
)
def main(turns: int, faults: int, rate: float, seed: int, store: str) -> None:
    """Inject faults into three nodes behind nginx, and print the counts as JSON."""
    with open_cluster(store) as cluster:
        idle_counts = cluster.collect_resource_counts()
        trio.run(ChaosRun(cluster, seed, rate).run, range(-6, 0), 0)
        # The memory baseline is taken after a warm-up, when lazy imports are complete.
        count_pairs = zip(idle_counts, cluster.collect_resource_counts(), strict=True)
        before = [
            current | {key: min(previous[key], current[key]) for key in ("tasks", "descriptors")}
            for previous, current in count_pairs
        ]
        warm_up_line_count = len(cluster.read_journal())
        chaos_run, start_time = ChaosRun(cluster, seed, rate), time.monotonic()
        trio.run(chaos_run.run, range(turns // _TURNS_PER_SESSION), faults)
        seconds, counters = round(time.monotonic() - start_time), chaos_run.counters
        counters.update(audit_journal(cluster.read_journal()[warm_up_line_count:]))
        after, counters["leaks"] = _wait_for_baseline(cluster, before)
        if counters["leaks"]:
            click.echo(cluster.describe_referrers(), err=True)
    violations = {name: counters.pop(name, 0) for name in VIOLATIONS}
    report = {
        "store": store,
        "seed": seed,
        "seconds": seconds,
        "counts": dict(sorted(counters.items())),
    }
    report |= {"nodes before": before, "nodes after": after, "violations": violations}
    click.echo(json.dumps(report, indent=2))
    sys.exit(any(violations.values()))


if __name__ == "__main__":
    main()
