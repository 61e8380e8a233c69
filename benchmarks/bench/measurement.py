"""The result of one measurement, and the resource usage of a block: time, CPU and memory."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from time import monotonic, process_time

import attrs
import numpy as np
import psutil

from bench.responses import Times
from bench.servers import Server

GENERATOR_LAG_NOTE = "the load generator fell behind"
BUSY_MACHINE_NOTE = "other programs were using the cores"
_SAMPLE_SECONDS = 0.5
_MAX_LAG_SECONDS = 0.01


@attrs.define
class Measurement:
    measures: dict[str, float] = attrs.Factory(dict)
    """Values by table heading, which includes the unit."""
    notes: list[str] = attrs.Factory(list)
    points: list[list[float]] = attrs.Factory(list)
    """Data points for the plots."""

    def add_percentiles(
        self, name: str, seconds: Sequence[float] | Times, *percentiles: int
    ) -> None:
        if len(seconds):
            for percentile in percentiles:
                self.measures[f"{name} p{percentile}, ms"] = (
                    float(np.percentile(seconds, percentile)) * 1000
                )


@attrs.define
class ResourceUsage:
    seconds: float = 0
    server_cpu: float = 0
    store_cpu: float = 0
    memory: int = 0
    """The peak increase in the server's resident bytes."""
    generator_utilization: float = 0
    """The load generator's maximum CPU utilization over 0.5 s, from 0 to 1."""
    generator_lag: float = 0
    """The p99 lag of rate-limited tokens behind their schedule, in seconds."""
    store_name: str | None = None
    """The name of the store's server, if it is a separate process."""

    def add_cpu_per_unit(self, measurement: Measurement, unit: str, count: int) -> None:
        measurement.measures[f"CPU per {unit}, µs"] = self.server_cpu / count * 1e6
        if self.store_name:
            total = self.server_cpu + self.store_cpu
            measurement.measures[f"CPU per {unit} including {self.store_name}, µs"] = (
                total / count * 1e6
            )

    def add_generator_load(self, measurement: Measurement) -> None:
        measurement.measures["generator CPU, %"] = self.generator_utilization * 100
        measurement.measures["generator lag p99, ms"] = self.generator_lag * 1000
        if self.generator_lag > _MAX_LAG_SECONDS:
            measurement.notes.append(GENERATOR_LAG_NOTE)


@asynccontextmanager
async def measure_usage(server: Server, measurement: Measurement) -> AsyncIterator[ResourceUsage]:
    """Yield the block's resource usage, which is filled in when the block exits."""
    usage = ResourceUsage()
    if server.store_process:
        usage.store_name = "Redis" if server.peer.needs_redis else "PostgreSQL"
    cores = {*os.sched_getaffinity(0), server.environment.server_core}

    def read_clocks() -> Times:
        cpu = sum(node.get_cpu_seconds() for node in server.nodes)
        store_cpu = server.store_process.get_cpu_seconds() if server.store_process else 0
        times = psutil.cpu_times(percpu=True)
        idle = sum(times[core].idle + times[core].iowait for core in cores)
        return np.array([cpu, store_cpu, process_time(), idle, monotonic()])

    async def sample_generator_cpu() -> None:
        while True:
            cpu, start_time = process_time(), monotonic()
            await asyncio.sleep(_SAMPLE_SECONDS)
            utilization = (process_time() - cpu) / (monotonic() - start_time)
            usage.generator_utilization = max(usage.generator_utilization, utilization)

    for node in server.nodes:
        node.reset_peak_memory()
    memory = sum(node.get_resident_bytes() for node in server.nodes)
    send_lags = server.environment.model.send_lags
    send_lags.clear()
    before = read_clocks()
    sampler = asyncio.create_task(sample_generator_cpu())
    try:
        yield usage
    finally:
        sampler.cancel()
    usage.server_cpu, usage.store_cpu, generator_cpu, idle, usage.seconds = (
        read_clocks() - before
    ).tolist()
    usage.memory = max(0, sum(node.get_resident_bytes(peak=True) for node in server.nodes) - memory)
    usage.generator_lag = float(np.percentile(send_lags or [0], 99))
    other_cpu = (
        len(cores) * usage.seconds - idle - usage.server_cpu - usage.store_cpu - generator_cpu
    )
    if other_cpu > 0.1 + 0.2 * usage.seconds:
        measurement.notes.append(BUSY_MACHINE_NOTE)
