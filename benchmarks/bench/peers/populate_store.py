"""Stores N sessions with two messages each. Their ids are stored-N to stored-(2N-1)."""

import os
import sys
from collections.abc import Iterator

import trio

import trioflux
from trioflux.stores import choose_store

_HISTORY = [trioflux.Message("user", "A question"), trioflux.Message("assistant", "word " * 100)]
_CONCURRENCY = 500


async def idle_agent(turn: trioflux.Turn) -> None:
    pass


async def create_sessions(runtime: trioflux.Runtime, numbers: Iterator[int]) -> None:
    for number in numbers:
        await runtime.create_session(id=f"stored-{number}", history=_HISTORY)


async def main(numbers: Iterator[int]) -> None:
    store = choose_store(os.environ["BENCH_STORE"], allow_forgetful_redis=True)
    async with (
        trioflux.open_runtime(idle_agent, store=store) as runtime,
        trio.open_nursery() as nursery,
    ):
        for _ in range(_CONCURRENCY):
            nursery.start_soon(create_sessions, runtime, numbers)


if __name__ == "__main__":
    trio.run(main, iter(range(count := int(sys.argv[1]), 2 * count)))
