"""Expensive jobs, each run with background streams that show whether it delays other clients."""

import asyncio
import re
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any

from bench.cases.load import require_events, run_streams, start_streams, warm_up_server
from bench.measurement import Measurement, measure_usage
from bench.model import ResponseScript
from bench.responses import BenchmarkError, Response
from bench.servers import Server
from bench.streams import HttpStream

_MIB = 1024 * 1024
_BACKGROUND_STREAM_COUNT = 4
_EVENT_PATTERN = re.compile(rb"^id: (\S+)\ndata: .*\n\n", re.MULTILINE)


async def measure_answer(server: Server, size: int) -> Measurement:
    """One response of {size} tokens, with no rate limit"""
    return await _measure_single_turn(server, ResponseScript(size, rate=0))


async def measure_frame(server: Server, size: int) -> Measurement:
    """One frame of {size} bytes"""
    return await _measure_single_turn(server, ResponseScript(1, padding=size))


async def measure_replay(server: Server, size: int) -> Measurement:
    """A replay of {size} frames"""
    stream, replay_response = _create_http_stream(server, ResponseScript(size, rate=0)), Response()
    await run_streams([stream])
    async with _measure_job(server) as measurement:
        await stream.attach("0", replay_response)
        await require_events("stream ends", [replay_response.ended])
    replay_response.verify_tokens(size)
    return measurement


async def measure_readers(server: Server, size: int) -> Measurement:
    """{size} readers attach to one running turn at once"""
    stream = _create_http_stream(server, ResponseScript(server.environment.scale.tokens // 2))
    responses = [Response() for _ in range(size)]
    await stream.start()
    await require_events("first tokens", [stream.response.started])
    async with _measure_job(server) as measurement:
        await _run_concurrently(stream.attach("0", response) for response in responses)
        await require_events("stream ends", [response.ended for response in responses])
    times = [response.verify_tokens(stream.model_call.script.tokens) for response in responses]
    measurement.add_percentiles(
        "last token delay",
        [arrival_times[-1] - send_times[-1] for send_times, arrival_times in times],
        99,
    )
    return measurement


async def measure_reconnects(server: Server, size: int) -> Measurement:
    """{size} disconnected streams reconnect at once and catch up"""
    scale = server.environment.scale
    streams = [_create_http_stream(server, ResponseScript(rate=2)) for _ in range(size)]
    await start_streams(streams, scale.ramp_seconds / 2)
    await require_events("first tokens", [stream.response.started for stream in streams])
    server.close_connections()
    await asyncio.sleep(scale.ramp_seconds / 3)  # long enough for each to miss a token
    cursors = {}
    for stream in streams:
        *_, last_event = _EVENT_PATTERN.finditer(received := stream.response.body)
        cursors[stream] = last_event[1].decode()
        stream.response = Response()
        stream.response.chunks, stream.response.times = (
            [received[: last_event.end()]],
            [monotonic()],
        )
    async with _measure_job(server) as measurement:
        await _run_concurrently(
            stream.attach(cursors[stream], stream.response) for stream in streams
        )
        await require_events("tokens", [stream.response.started for stream in streams])
    for stream in streams:
        stream.model_call.finish()
    await require_events("stream ends", [stream.response.ended for stream in streams])
    for stream in streams:
        stream.verify_tokens()
    return measurement


async def measure_history(server: Server, size: int) -> Measurement:
    """A turn of one token after {size} messages of 500 bytes"""
    roles = ["user", "assistant"]
    messages = [
        {"role": roles[index % 2], "content": "word " * 100} for index in range(size + size % 2)
    ]
    stream, connection = (
        _create_http_stream(server, ResponseScript(1)),
        await server.address.connect(),
    )
    stream.id = (await connection.request_json("POST", "/sessions", {"history": messages}))["id"]
    stream.session_exists = True
    connection.transport.close()
    async with _measure_job(server) as measurement:
        await run_streams([stream])
    stream.verify_tokens()
    if stream.model_call.request_bytes < size * 500:
        raise BenchmarkError("the model request does not contain the whole history")
    return measurement


async def measure_startup(server: Server, size: int) -> Measurement:
    """Start-up with {size} stored sessions"""
    server.kill_nodes()
    if size:
        await server.spawn_python(f"-m bench.peers.populate_store {size}").wait_for_exit()
    await server.start()
    measurement = Measurement({"time, ms": server.start_seconds * 1000})
    start_time = monotonic()
    await warm_up_server(server)
    measurement.measures["first turns, ms"] = (monotonic() - start_time) * 1000
    measurement.measures["resident memory, MiB"] = server.nodes[0].get_resident_bytes() / _MIB
    if size:
        connection, start_time = await server.address.connect(), monotonic()
        await connection.request_json("GET", "/sessions")
        measurement.measures["list sessions, ms"] = (monotonic() - start_time) * 1000
        start_time = monotonic()
        await connection.request_json("GET", f"/sessions/stored-{size}/messages")
        measurement.measures["open a session, ms"] = (monotonic() - start_time) * 1000
        connection.transport.close()
    return measurement


async def _run_concurrently(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Start one job per event loop iteration, so that the background streams are still read."""
    async with asyncio.TaskGroup() as tasks:
        for job in jobs:
            tasks.create_task(job)
            await asyncio.sleep(0)


def _create_http_stream(server: Server, script: ResponseScript) -> HttpStream:
    stream = server.create_stream(script)
    if not isinstance(stream, HttpStream):
        raise BenchmarkError("this case requires an HTTP peer")
    return stream


async def _measure_single_turn(server: Server, script: ResponseScript) -> Measurement:
    stream = server.create_stream(script)
    async with _measure_job(server) as measurement:
        await run_streams([stream])
    stream.verify_tokens()
    if len(stream.response.body) < script.padding:
        raise stream.response.build_error("the frame was truncated")
    return measurement


@asynccontextmanager
async def _measure_job(server: Server) -> AsyncIterator[Measurement]:
    """Measure the block's resource usage and the maximum token delay of background streams."""
    measurement = Measurement()
    background_streams = [
        server.create_stream(ResponseScript()) for _ in range(_BACKGROUND_STREAM_COUNT)
    ]
    await start_streams(background_streams, 0.02)
    await require_events("first tokens", [stream.response.started for stream in background_streams])
    async with measure_usage(server, measurement) as usage:
        yield measurement
    for stream in background_streams:
        stream.model_call.finish()
    await require_events("stream ends", [stream.response.ended for stream in background_streams])
    # Skip each first token, which arrived before the block started.
    delays = [
        (arrival_times - send_times)[1:].max()
        for send_times, arrival_times in (stream.verify_tokens() for stream in background_streams)
    ]
    measurement.measures |= {
        "time, ms": usage.seconds * 1000,
        "CPU, ms": (usage.server_cpu + usage.store_cpu) * 1000,
        "memory, MiB": usage.memory / _MIB,
        "max background delay, ms": max(delays) * 1000,
    }
