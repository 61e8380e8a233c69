"""Measure both clients against a real server, and the chat page on a 20,000-token response.

Run it with the Python that tests/run sets up:  .venv-test-3.11/bin/python benchmarks/clients.py
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import trio

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(BENCHMARKS_DIRECTORY.parent / "tests"))

from support.browser import open_browser, open_context  # noqa: E402
from support.chat_page import ChatPage  # noqa: E402
from support.server import ServerProcess  # noqa: E402
from trioflux.client import open_client  # noqa: E402

REPEATS = 5
# (frame count, frame length). The second size of a pair is ten times the first.
SIZE_PAIRS = [((10_000, 5), (100_000, 5)), ((1, 1_000_000), (1, 10_000_000))]
# Functions from an index to the token at that index of a long response.
TOKEN_GENERATORS = {
    "paragraphs": lambda index: f" word{index % 10}" if index % 50 else "\n\n**Next**",
    "one paragraph": lambda index: f" word{index % 10}",
    "one code block": lambda index: (
        "```\n" if index == 0 else f" word{index % 10}" if index % 10 else "\n"
    ),
}
RECORD_PAINT_INTERVALS = """() => {
  window.intervals = [];
  const recordInterval = (previous) =>
    requestAnimationFrame((now) => (intervals.push(now - previous), recordInterval(now)));
  requestAnimationFrame(recordInterval);
}"""


async def agent(turn):
    if get_token := TOKEN_GENERATORS.get(turn.content):
        for index in range(20_000):
            await turn.emit(get_token(index))
            if index % 20 == 0:
                await trio.sleep(0.01)
    else:
        count, length = map(int, turn.content.split())
        for _ in range(count):
            await turn.emit("x" * length)


async def read_turn(url, content):
    async with open_client(url) as client:
        session = await client.create_session()
        wall, cpu, length = time.perf_counter(), time.process_time(), 0
        async with session.stream(content) as frames:
            async for frame in frames:
                if frame.type == "content":
                    length += len(frame.payload)
        return length, time.process_time() - cpu, time.perf_counter() - wall


def read_with_python(url, content):
    return trio.run(read_turn, url, content)


def read_with_node(url, content):
    return json.loads(
        subprocess.check_output(["node", BENCHMARKS_DIRECTORY / "clients.mjs", url, content])
    )


def measure_clients(url):
    print(
        f"{'client':8}{'frames':>9}{'frame bytes':>12}{'CPU ms':>9}{'wall ms':>9}{'CPU growth':>12}"
    )
    for name, read in {"Python": read_with_python, "SDK": read_with_node}.items():
        for pair in SIZE_PAIRS:
            baseline_cpu = None
            for count, length in pair:
                runs = [read(url, f"{count} {length}") for _ in range(REPEATS)]
                lengths, *times = zip(*runs, strict=True)
                assert set(lengths) == {count * length}
                cpu, wall = (statistics.median(samples) * 1000 for samples in times)
                growth = f"{cpu / baseline_cpu:.1f}x" if baseline_cpu else ""
                print(f"{name:8}{count:9,}{length:12,}{cpu:9.0f}{wall:9.0f}{growth:>12}")
                baseline_cpu = cpu


def measure_page(url):
    print(f"\n{'page, ms between paints':26}{'p50':>6}{'p99':>6}{'max':>7}")
    with open_browser() as browser:
        for name in TOKEN_GENERATORS:
            with open_context(browser) as context:
                chat = ChatPage(context, url)
                chat.page.evaluate(RECORD_PAINT_INTERVALS)
                chat.send(name)
                chat.page.locator(".turn[data-ending]").wait_for(timeout=120_000)
                intervals = sorted(chat.page.evaluate("intervals"))
            p50, p99 = (intervals[int(len(intervals) * quantile)] for quantile in (0.5, 0.99))
            print(f"{name:26}{p50:6.0f}{p99:6.0f}{intervals[-1]:7.0f}")


if __name__ == "__main__":
    with ServerProcess("clients:agent", "--store", "memory", cwd=BENCHMARKS_DIRECTORY) as server:
        measure_clients(server.url)
        measure_page(server.url)
