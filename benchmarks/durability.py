"""Time handovers, takeovers, steps, sub-agents, uploads and large state through the embedded API.

Run it in the environment that tests/run creates. It needs redis-server.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import trio

import trioflux

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.redis_server import RedisServer

TOKEN_SECONDS = 0.01
LEASE_SECONDS = 2
REPEAT_COUNT = 5


@trioflux.resumable
async def stream_tokens(turn):
    """After a restart it skips what it has sent at once, as a continued model reply does."""
    for number in range(1000):
        await turn.run_step(str(number), emit_token, turn)


async def emit_token(turn):
    await turn.emit("token ")
    await trio.sleep(TOKEN_SECONDS)


async def serve_node(url, session_id):
    """Start a turn, and hand it over when standard input closes."""
    async with trioflux.open_runtime(
        stream_tokens, store=url, lease_seconds=LEASE_SECONDS
    ) as runtime:
        async with runtime.session(session_id).stream("go", create=True):
            print("started", flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


async def measure_longest_gap(reader, frame_count, on_frame=lambda index: None):
    longest, previous = 0, perf_counter()
    for index in range(frame_count):
        await anext(reader)
        longest, previous = max(longest, perf_counter() - previous), perf_counter()
        on_frame(index)
    return longest


async def measure_gap(runtime, url, session_id, is_crash):
    command = [sys.executable, __file__, url, session_id]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as node:
        await trio.to_thread.run_sync(node.stdout.readline)

        def end_node(index):
            if index == 30:
                node.kill() if is_crash else node.stdin.close()

        async with (session := runtime.session(session_id)).attach() as reader:
            gap = await measure_longest_gap(reader, 100, end_node)
        await session.stop()
    return gap


async def measure_step(store, is_resumable, step_count=200):
    async def agent(turn):
        for number in range(step_count):
            await turn.run_step(str(number), int)

    chosen = trioflux.resumable(agent) if is_resumable else agent
    async with trioflux.open_runtime(chosen, store=store) as runtime:
        started_at = perf_counter()
        async with (await runtime.create_session()).stream("go") as reader:
            await anext(reader)
        return (perf_counter() - started_at) / step_count


async def measure_stop(store, uses_subagents, child_count=30):
    waiting = []

    async def wait(turn):
        waiting.append(turn)
        await trio.sleep_forever()

    async def run_call(turn, call):
        await turn.start_call(call)
        await (turn.run_subagent(call, wait, "go") if uses_subagents else wait(turn))

    async def agent(turn):
        await turn.end_step([trioflux.ToolCall(str(n), "child") for n in range(child_count)])
        async with trio.open_nursery() as nursery:
            for call in turn.open_calls:
                nursery.start_soon(run_call, turn, call)

    async with (
        trioflux.open_runtime(agent, store=store) as runtime,
        (session := await runtime.create_session()).stream("go"),
    ):
        while len(waiting) < child_count:
            await trio.sleep(0.01)
        started_at = perf_counter()
        await session.stop()
        return perf_counter() - started_at


async def measure_interference(store, job):
    """Return the longest gap in a stream of a token every 10 ms, beside `job`."""

    async def agent(turn):
        while turn.content == "stream":
            await emit_token(turn)
        turn.state["rows"] = [{"id": n, "text": "x" * 80} for n in range(10_000)]

    async def run_job():
        if job == "upload":
            await runtime.files.upload(data)
        elif job == "state":
            async with (await runtime.create_session()).stream("state") as other:
                await other.read()

    data = bytes(25_000_000)
    async with (
        trioflux.open_runtime(agent, store=store) as runtime,
        (await runtime.create_session()).stream("stream") as reader,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(run_job)
        return await measure_longest_gap(reader, 100)


async def report(label, measure):
    samples = [1000 * await measure(index) for index in range(REPEAT_COUNT)]
    print(
        f"{label}: {statistics.median(samples):.3f} ms ({min(samples):.3f} to {max(samples):.3f})"
    )


async def main():
    with RedisServer() as redis:
        options = {"store": redis.url, "lease_seconds": LEASE_SECONDS}
        async with trioflux.open_runtime(stream_tokens, **options) as runtime:
            for name, is_crash in [("handover", False), ("takeover", True)]:
                await report(
                    f"Gap in a {name}",
                    lambda n, name=name, is_crash=is_crash: measure_gap(
                        runtime, redis.url, f"{name}{n}", is_crash
                    ),
                )
    with tempfile.TemporaryDirectory() as directory:
        store = f"{directory}/store.db"
        await report("run_step, stored", lambda _: measure_step(store, True))
        await report("run_step, agent not resumable", lambda _: measure_step(store, False))
        await report("Stop through 30 tools", lambda _: measure_stop(store, False))
        await report("Stop through 30 sub-agents", lambda _: measure_stop(store, True))
        for job in ("nothing", "upload", "state"):
            await report(
                f"Longest gap beside {job}", lambda _, job=job: measure_interference(store, job)
            )


if __name__ == "__main__":
    trio.run(serve_node, *sys.argv[1:]) if sys.argv[1:] else trio.run(main)
