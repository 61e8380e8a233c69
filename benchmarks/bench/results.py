"""The cells of a run (one peer under one load), and a description of the machine."""

import os
import platform
import re
import shlex
import shutil
import sqlite3
import statistics
import subprocess
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import attrs
import psutil

from bench.measurement import Measurement

_PACKAGES = "trioflux trio hypercorn quart uvicorn uvloop fastapi starlette openai aiohttp redis"


@attrs.define
class Cell:
    suite: str
    case: str
    size: int
    peer: str
    title: str
    repeats: list[Measurement] = attrs.Factory(list)
    failure: str | None = None

    def get_values(self, measure: str) -> list[float]:
        return [repeat.measures[measure] for repeat in self.repeats if measure in repeat.measures]

    def get_median(self, measure: str) -> float | None:
        values = self.get_values(measure)
        return statistics.median(values) if values and not self.failure else None

    @property
    def measures(self) -> list[str]:
        return list({name: None for repeat in self.repeats for name in repeat.measures})

    @property
    def notes(self) -> list[str]:
        return list({note: None for repeat in self.repeats for note in repeat.notes})


def find_cell(cells: list[Cell], suite: str, case: str, size: int, peer: str | None) -> Cell | None:
    key = (suite, case, size, peer)
    return next(
        (cell for cell in cells if (cell.suite, cell.case, cell.size, cell.peer) == key), None
    )


def describe_run() -> dict[str, str]:
    def get_output(*command: str) -> str:
        if not shutil.which(command[0]):
            return ""
        process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
        return process.stdout.strip()

    cpu_models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = psutil.virtual_memory().total / 2**30
    versions = [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}"]
    versions += [
        f"Redis {v}" for v in re.findall(r"v=(\S+)", get_output("redis-server", "--version"))
    ]
    versions += [f"{name} {version(name)}" for name in _PACKAGES.split()]
    return {
        "Command": shlex.join(["python3", "benchmarks/run", *sys.argv[1:]]),
        "Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "Commit": get_output("git", "describe", "--always", "--dirty"),
        "Hardware": f"{cpu_models[0] if cpu_models else platform.machine()}, "
        f"{len(os.sched_getaffinity(0))} cores, {memory_gib:.0f} GiB, Linux {platform.release()}",
        "Versions": ", ".join(versions),
    }
