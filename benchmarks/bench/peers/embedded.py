"""trioflux's embedded API, with one session per turn, read with `async for`."""

import os
from functools import partial

import trio

import trioflux
from bench.peers import host
from bench.peers.instrumented import open_instrumented_runtime


async def run_turn(runtime: trioflux.Runtime, prompt: str, reader: host.TurnReader) -> None:
    session = await runtime.create_session()
    reader.stop = session.stop
    async with session.stream(prompt) as frames:
        await reader.reading_enabled.wait()
        async for frame in frames:
            reader.append_text(frame.payload if frame.type == "content" else frame.type)


async def main() -> None:
    model = trioflux.OpenAIModel("mock", base_url=os.environ["OPENAI_BASE_URL"])
    async with open_instrumented_runtime(
        trioflux.ModelAgent(model), store=os.environ["BENCH_STORE"]
    ) as runtime:
        await host.serve(partial(run_turn, runtime))


if __name__ == "__main__":
    trio.run(main)
