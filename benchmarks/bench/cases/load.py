"""Concurrent streams in open loop: each starts on schedule, regardless of the others' progress."""

import asyncio
from collections.abc import Sequence
from time import monotonic

import numpy as np

from bench.measurement import Measurement, measure_usage
from bench.model import ResponseScript
from bench.responses import BenchmarkError, wait_for_events
from bench.servers import Server
from bench.streams import Stream

_TIMEOUT_SECONDS = 90
_BURST_STREAM_COUNT = 20


async def start_streams(streams: Sequence[Stream], seconds: float = 0) -> list[float]:
    """Start `streams` evenly over `seconds`, and return their scheduled start times."""
    start_time = monotonic()
    scheduled_times = [start_time + seconds * index / len(streams) for index in range(len(streams))]
    async with asyncio.TaskGroup() as tasks:
        for stream, scheduled_time in zip(streams, scheduled_times, strict=True):
            if (delay := scheduled_time - monotonic()) > 0.001:
                await asyncio.sleep(delay)
            tasks.create_task(stream.start())
    # Event loop timers have a resolution of 1 ms, so a stream can start up to 1 ms early.
    return [
        min(scheduled_time, stream.started_at)
        for stream, scheduled_time in zip(streams, scheduled_times, strict=True)
    ]


async def require_events(description: str, events: Sequence[asyncio.Event]) -> None:
    """Wait for all `events`. Raises BenchmarkError, naming `description`, on timeout."""
    if not await wait_for_events(_TIMEOUT_SECONDS, *events):
        missing_count = sum(not event.is_set() for event in events)
        raise BenchmarkError(
            f"timed out waiting for {missing_count} of {len(events)} {description}"
        )


async def run_streams(streams: Sequence[Stream], seconds: float = 0) -> list[float]:
    """Like `start_streams`, but also wait until every stream has ended."""
    scheduled_times = await start_streams(streams, seconds)
    await require_events("stream ends", [stream.response.ended for stream in streams])
    return scheduled_times


async def warm_up_server(server: Server) -> None:
    """Run three short turns, so that lazy imports and initialization are not measured."""
    streams = [server.create_stream(ResponseScript(tokens=3, rate=0)) for _ in range(3)]
    await run_streams(streams)
    for stream in streams:
        stream.verify_tokens()
    server.close_connections()


async def measure_streams(server: Server, size: int) -> Measurement:
    """{size} streams at 50 tokens per second"""
    scale, measurement = server.environment.scale, Measurement()
    streams = [server.create_stream(ResponseScript(scale.tokens)) for _ in range(size)]
    async with measure_usage(server, measurement) as usage:
        scheduled_times = await run_streams(streams, scale.ramp_seconds)
    times = [stream.verify_tokens() for stream in streams]
    if server.nodes:
        usage.add_cpu_per_unit(measurement, "token", size * scale.tokens)
        measurement.measures["memory per stream, KiB"] = usage.memory / size / 1024
    delays = np.concatenate([arrival_times - send_times for send_times, arrival_times in times])
    measurement.add_percentiles("token delay", delays, 50, 99)
    first_token_delays = [
        arrival_times[0] - scheduled_time
        for (_, arrival_times), scheduled_time in zip(times, scheduled_times, strict=True)
    ]
    measurement.add_percentiles("first token", first_token_delays, 50, 99)
    usage.add_generator_load(measurement)
    return measurement


async def measure_burst(server: Server, size: int) -> Measurement:
    """A burst: 20 streams of {size} tokens, with no rate limit"""
    measurement = Measurement()
    streams = [
        server.create_stream(ResponseScript(size, rate=0)) for _ in range(_BURST_STREAM_COUNT)
    ]
    async with measure_usage(server, measurement) as usage:
        await run_streams(streams)
    for stream in streams:
        stream.verify_tokens()
    usage.add_cpu_per_unit(measurement, "token", size * len(streams))
    measurement.measures["time, ms"] = usage.seconds * 1000
    return measurement


async def measure_turns(server: Server, size: int) -> Measurement:
    """{size} sequential turns of one token"""
    measurement = Measurement()
    streams = [server.create_stream(ResponseScript(1)) for _ in range(size)]
    async with measure_usage(server, measurement) as usage:
        for stream in streams:
            await run_streams([stream])
            stream.close()
    usage.add_cpu_per_unit(measurement, "turn", size)
    first_token_delays = [stream.verify_tokens()[1][0] - stream.started_at for stream in streams]
    measurement.add_percentiles("first token", first_token_delays, 50, 99)
    measurement.measures["time, ms"] = usage.seconds * 1000
    return measurement
