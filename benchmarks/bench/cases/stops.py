"""The latency of a stop at each layer, and the work that is still running afterwards."""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from bench.cases.load import require_events, start_streams
from bench.connections import Address
from bench.measurement import Measurement, measure_usage
from bench.model import ModelCall, ResponseScript
from bench.peers.event_log import TOOL_PROMPT
from bench.responses import BenchmarkError, wait_for_events
from bench.servers import Server
from bench.streams import Stream

_TIMEOUT_SECONDS = 5
_TIMEOUT_NOTE = f"some stops took over {_TIMEOUT_SECONDS} s, and are recorded as that value"
_TOKEN_INTERVAL_SECONDS = 0.02


async def measure_stop_idle(server: Server, size: int) -> Measurement:
    """A stop during a response, on an idle server"""
    return await _measure_sequential_stops(server, size, ResponseScript())


async def measure_stop_early(server: Server, size: int) -> Measurement:
    """A stop before the first token"""
    return await _measure_sequential_stops(server, size, ResponseScript(silent=True))


async def measure_stop_full(server: Server, size: int) -> Measurement:
    """A stop on a full channel, with a client that does not read"""
    return await _measure_sequential_stops(server, size, ResponseScript(rate=0, padding=1000))


async def measure_stop_nested(server: Server, size: int) -> Measurement:
    """A stop inside a tree of 15 nested tools"""
    return await _measure_sequential_stops(server, size, ResponseScript(), TOOL_PROMPT)


async def measure_stop_remote(server: Server, size: int) -> Measurement:
    """A stop sent to another node"""
    try:
        return await _measure_sequential_stops(
            server, size, ResponseScript(), stop_address=await server.add_node()
        )
    finally:
        server.kill_nodes(keep=1)


async def measure_stop_beside(server: Server, size: int) -> Measurement:
    """A stop among {size} live streams"""
    scale, rng = server.environment.scale, random.Random(0)
    async with _record_stops(server, measurement := Measurement()) as stopped:
        streams = [server.create_stream(ResponseScript()) for _ in range(size)]
        stopped += streams[: scale.stop_count]
        await _prepare_stops(stopped, streams, scale.ramp_seconds)
        # The oldest stream is stopped and another starts, 50 times per second on average.
        async with measure_usage(server, measurement) as usage, asyncio.TaskGroup() as tasks:
            for stream in stopped:
                await asyncio.sleep(rng.uniform(0, _TOKEN_INTERVAL_SECONDS))
                tasks.create_task(_stop_streams([stream]))
                await asyncio.sleep(rng.uniform(0, _TOKEN_INTERVAL_SECONDS))
                streams.append(server.create_stream(ResponseScript()))
                tasks.create_task(streams[-1].start())
        remaining_streams = streams[len(stopped) :]
        for stream in remaining_streams:
            stream.model_call.finish()
        await wait_for_events(1, *(stream.response.ended for stream in remaining_streams))
    usage.add_generator_load(measurement)
    return measurement


async def measure_stop_all(server: Server, size: int) -> Measurement:
    """{size} stops at once, of streams at 2 tokens per second"""
    async with _record_stops(server, measurement := Measurement()) as stopped:
        stopped += [server.create_stream(ResponseScript(rate=2)) for _ in range(size)]
        await _prepare_stops(stopped, stopped, server.environment.scale.ramp_seconds)
        await _stop_streams(stopped)
    return measurement


async def _prepare_stops(targets: list[Stream], streams: list[Stream], ramp_seconds: float) -> None:
    """Start `streams`, and return once they are running and all `targets` can be stopped."""
    await asyncio.gather(*(stream.prepare_stop() for stream in targets))
    await start_streams(streams, ramp_seconds)
    await require_events("first tokens", [stream.response.started for stream in targets])
    await wait_for_events(ramp_seconds, *(stream.response.started for stream in streams))
    await asyncio.sleep(ramp_seconds / 4)


async def _measure_sequential_stops(
    server: Server,
    count: int,
    script: ResponseScript,
    prompt_prefix: str = "",
    stop_address: Address | None = None,
) -> Measurement:
    rng = random.Random(0)
    expects_tokens = script.rate and not script.silent
    async with (
        _record_stops(server, measurement := Measurement()) as stopped,
        measure_usage(server, measurement),
    ):
        for _ in range(count):
            stopped.append(stream := server.create_stream(script, prompt_prefix))
            await stream.prepare_stop(stop_address)
            await stream.start(paused=not script.rate)
            await require_events(
                "responses",
                [stream.response.started if expects_tokens else stream.model_call.requested],
            )
            if not script.rate:
                await _wait_for_backpressure(stream.model_call)
            await asyncio.sleep(rng.uniform(0.002, _TOKEN_INTERVAL_SECONDS))
            await _stop_streams([stream])
    return measurement


async def _wait_for_backpressure(model_call: ModelCall) -> None:
    """Wait until the model's writes block, or for 0.5 s if the peer has no backpressure."""
    for _ in range(10):
        sent_count = model_call.sent_count
        await asyncio.sleep(0.05)
        if model_call.sent_count == sent_count:
            return


async def _stop_streams(streams: list[Stream]) -> None:
    streams = [stream for stream in streams if not stream.response.ended.is_set()]
    for stream in streams:
        stream.stop()
    deadline = monotonic() + _TIMEOUT_SECONDS
    await wait_for_events(
        _TIMEOUT_SECONDS,
        *(stream.model_call.closed for stream in streams if stream.model_call.requested.is_set()),
    )
    for stream in streams:
        stream.resume_reading()
    await wait_for_events(deadline - monotonic(), *(stream.response.ended for stream in streams))
    for stream in streams:
        stream.close()


@asynccontextmanager
async def _record_stops(server: Server, measurement: Measurement) -> AsyncIterator[list[Stream]]:
    """Yield a list for the streams that the block stops, then record latencies and leaks."""
    await asyncio.sleep(0.02)
    tasks_before = (await server.read_event_log())["tasks"]
    streams: list[Stream] = []
    yield streams
    finished_streams = [
        stream for stream in server.streams if stream.stopped_at or stream.response.ended.is_set()
    ]
    # The task count is comparable only if no other stream is still running.
    is_idle = len(finished_streams) == len(server.streams)
    server.close_connections()
    call_indexes = {stream.model_call.index for stream in streams}

    events: list[tuple[str, int, float]] = []
    for _ in range(20):
        snapshot = await server.read_event_log()
        events += snapshot["events"]
        counts = Counter(event for event, index, _ in events if index in call_indexes)
        leak_counts = {
            "agents": counts["agent started"] - counts["agent ended"],
            "tools": counts["tool started"] - counts["tool ended"],
            "tasks": max(0, snapshot["tasks"] - tasks_before) if is_idle else 0,
        }
        if not any(leak_counts.values()):
            break
        await asyncio.sleep(0.1)

    _add_latencies(
        measurement, streams, {(event, index): timestamp for event, index, timestamp in events}
    )
    model_calls = [stream.model_call for stream in streams if stream.model_call.requested.is_set()]
    leak_counts["model sockets"] = sum(not model_call.closed.is_set() for model_call in model_calls)
    measurement.measures["left running"] = sum(leak_counts.values())
    if kinds := [kind for kind, count in leak_counts.items() if count]:
        measurement.notes.append(f"still running after the stops: {', '.join(kinds)}")
    if not server.environment.agent:
        for stream in finished_streams:
            stream.verify_tokens()
        for stream in streams:
            if stream.stopped_at is None:
                raise stream.response.build_error("a turn ended before its stop")


def _add_latencies(
    measurement: Measurement, streams: list[Stream], events: dict[tuple[str, int], float]
) -> None:
    stop_times = {stream: stream.stopped_at for stream in streams if stream.stopped_at}
    if not stop_times:
        raise BenchmarkError(
            f"every turn ended before its stop; last body: {streams[-1].response.body!r}"
        )
    called_model = any(stream.model_call.requested.is_set() for stream in stop_times)
    layers = {
        "agent exit": [
            events.get(("agent ended", stream.model_call.index)) for stream in stop_times
        ],
        "model socket": [stream.model_call.closed_at for stream in stop_times],
        "terminal frame": [
            stream.response.get_arrival_time(stream.terminal_marker) for stream in stop_times
        ],
        "turn closed": [
            events.get(("turn closed", stream.model_call.index)) for stream in stop_times
        ],
    }
    for layer, times in layers.items():
        if not any(times) and not (layer == "model socket" and called_model):
            continue  # this peer has no such layer
        seconds = [
            min(timestamp - stop, _TIMEOUT_SECONDS) if timestamp else _TIMEOUT_SECONDS
            for timestamp, stop in zip(times, stop_times.values(), strict=True)
            if not timestamp
            or timestamp >= stop  # an --agent may close the model connection before the stop
        ]
        measurement.add_percentiles(layer, seconds, 50, 95, 99)
        if _TIMEOUT_SECONDS in seconds and _TIMEOUT_NOTE not in measurement.notes:
            measurement.notes.append(_TIMEOUT_NOTE)
        if layer == "model socket":
            measurement.points = [[time * 1000] for time in seconds]
    measurement.measures["stops"] = len(stop_times)
