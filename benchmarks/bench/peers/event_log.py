"""An in-memory log of timestamped events. SIGUSR1 writes it to a file, with the task count."""

import json
import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

# For a prompt with this text, the model is called from a leaf of a binary tree of tool tasks.
TOOL_PROMPT = "Use your tools."
TOOL_DEPTH = 3

_events: list[tuple[str, str, float]] = []


def record_event(event: str, prompt: str) -> None:
    _events.append((event, prompt, monotonic()))


@contextmanager
def record_span(name: str, prompt: str) -> Iterator[None]:
    record_event(f"{name} started", prompt)
    try:
        yield
    finally:
        record_event(f"{name} ended", prompt)


def install_report_handler(count_tasks: Callable[[], int]) -> None:
    def write_report(*_: object) -> None:
        events = [
            (event, int(re.findall(r"\d+", prompt)[-1]), timestamp)
            for event, prompt, timestamp in _events
        ]
        _events.clear()
        temporary_path = Path(os.environ["BENCH_DIRECTORY"], f"{os.getpid()}.tmp")
        temporary_path.write_text(json.dumps({"events": events, "tasks": count_tasks()}))
        temporary_path.rename(temporary_path.with_suffix(".events"))

    signal.signal(signal.SIGUSR1, write_report)
