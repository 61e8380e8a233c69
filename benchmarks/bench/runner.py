"""Runs the cases of a suite. Peers alternate within each repeat, so noise affects all alike."""

import asyncio
import gc
from contextlib import AsyncExitStack
from time import monotonic

from bench import suites
from bench.cases import capacity, stops
from bench.cases.load import warm_up_server
from bench.environment import SMOKE, Environment
from bench.measurement import Measurement
from bench.profiling import Profiler
from bench.report import format_number
from bench.responses import BenchmarkError
from bench.results import Cell
from bench.server_registry import PEERS
from bench.servers import SERVE_COMMAND, Server
from bench.suites import CaseSpec
from bench.targets import STREAMS_HELD

_TIMEOUT_SECONDS = 300


class Runner:
    def __init__(
        self, environment: Environment, step_count: int, profiler: Profiler | None
    ) -> None:
        self._environment, self._step_count, self._profiler = environment, step_count, profiler
        self._step = 0
        self._start_time = monotonic()
        self._servers: dict[object, Server] = {}

    async def run_case(self, suite: str, spec: CaseSpec, repeats: int) -> list[Cell]:
        cells = [Cell(suite, spec.name, spec.size, peer, spec.title) for peer in spec.peers.split()]
        for cell in cells * repeats:
            self._step += 1
            if cell.failure:
                continue
            try:
                cell.repeats.append(measurement := await self._measure_cell(spec, cell))
                self._print_measurement(cell, cell.size, measurement)
            except* (BenchmarkError, OSError) as failures:
                cell.failure = str(failures.exceptions[0]) or repr(failures.exceptions[0])
                self._print_progress(cell, cell.size, f"FAILED: {cell.failure}")
        return cells

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    async def _measure_cell(self, spec: CaseSpec, cell: Cell) -> Measurement:
        if spec.case is not suites.measure_held:
            return await self._run_trial(spec, cell.peer, cell.size)

        async def run_trial(size: int) -> Measurement:
            measurement = await self._run_trial(spec, cell.peer, size)
            self._print_measurement(cell, size, measurement, *capacity.LATENCY_LIMITS_MS)
            return measurement

        initial_size = self._environment.scale.scale_size(
            suites.INITIAL_STREAM_COUNTS.get(cell.peer, suites.DEFAULT_INITIAL_STREAM_COUNT)
        )
        return await capacity.search_capacity(
            run_trial, min(int(cell.get_median(STREAMS_HELD) or initial_size), cell.size), cell.size
        )

    async def _run_trial(self, spec: CaseSpec, name: str, size: int) -> Measurement:
        """Measure on a new server. A smoke run reuses servers, to save start-up time."""
        peer = PEERS[name]
        instrumented = spec.case.__module__ == stops.__name__ and SERVE_COMMAND in peer.command
        key = (peer.command, peer.store, peer.protocol, instrumented)
        server = self._servers.pop(key, None) or Server(self._environment, peer, instrumented)
        server.peer = peer
        try:
            if not server.nodes:
                await server.start()
            # An --agent may never finish, so it is warmed up with a stop.
            await (
                stops.measure_stop_idle(server, 1)
                if self._environment.agent
                else warm_up_server(server)
            )
            gc.disable()  # a garbage collection here would be measured as the peer's latency
            async with asyncio.timeout(_TIMEOUT_SECONDS), AsyncExitStack() as stack:
                if self._profiler and server.nodes:
                    label = f"{spec.name}-{size}-{name}"
                    await stack.enter_async_context(
                        self._profiler.record_profile(server.nodes[0].pid, label)
                    )
                measurement = await spec.case(server, size)
            for node in server.nodes:
                if "Traceback" in (output := node.read_output()):
                    measurement.notes.append("the server logged an exception")
                    print(output[output.index("Traceback") :][:3000])
            if self._environment.scale is SMOKE:
                self._servers[key] = server
            return measurement
        finally:
            server.close_connections()
            if key not in self._servers:
                server.close()
            gc.enable()

    def _print_measurement(
        self, cell: Cell, size: int, measurement: Measurement, *extra_names: str
    ) -> None:
        names = [*list(measurement.measures)[:1], *extra_names]
        if "model socket p95, ms" in measurement.measures:
            names = ["model socket p95, ms"]
        values = [f"{name}: {format_number(measurement.measures[name])}" for name in names]
        self._print_progress(cell, size, "; ".join(values + measurement.notes))

    def _print_progress(self, cell: Cell, size: int, message: str) -> None:
        minutes, seconds = divmod(int(monotonic() - self._start_time), 60)
        label = f"{cell.case}:{size} {cell.peer}"
        print(
            f"[{self._step}/{self._step_count} {minutes}:{seconds:02}] {label:32} {message}",
            flush=True,
        )
