"""Runs the benchmarks at minimal sizes, and tests their validation and statistics."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from support import requirements

if sys.platform != "linux":
    pytest.skip("the benchmarks need Linux", allow_module_level=True)
sys.path.insert(0, str(BENCHMARKS_DIRECTORY := requirements.ROOT / "benchmarks"))

from bench import report
from bench.cases.capacity import FIRST_TOKEN_P99, TOKEN_DELAY_P99, search_capacity
from bench.environment import FULL
from bench.measurement import Measurement
from bench.responses import BenchmarkError, Response
from bench.results import Cell
from bench.suites import SUITES
from bench.targets import TARGETS

LAYERS = ["agent exit", "model socket", "terminal frame", "turn closed"]


def run_benchmarks(output_directory, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "bench", "--smoke", "--out", output_directory, *arguments],
        env={**os.environ, "PYTHONPATH": str(BENCHMARKS_DIRECTORY)},
        cwd=output_directory,
        capture_output=True,
        text=True,
    )


def run_and_load_cells(output_directory, *arguments):
    process = run_benchmarks(output_directory, *arguments)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Traceback" not in process.stdout + process.stderr
    return json.loads((output_directory / "results.json").read_text())["cells"]


def test_smoke_run_completes_every_suite(tmp_path):
    requirements.find_executable("redis-server")
    cells = run_and_load_cells(tmp_path)

    specs = [spec for suite in SUITES.values() for spec in suite.specs if not spec.is_baseline]
    assert len(cells) == sum(len(spec.peers.split()) for spec in specs)
    for cell in cells:
        (measurement,) = cell["repeats"]
        if cell["case"].startswith("stop") and cell["peer"] in ("trioflux", "embedded", "redis"):
            assert {f"{layer} p99, ms" for layer in LAYERS} <= set(measurement["measures"]), cell
            assert measurement["measures"]["left running"] == 0, cell
    report_text = (tmp_path / "report.md").read_text()
    rows = [line for line in report_text.splitlines() if ": met" in line or ": MISSED" in line]
    assert len(rows) == len(TARGETS)
    for plot in ("delay.png", "stop.png"):
        assert (tmp_path / plot).read_bytes().startswith(b"\x89PNG")


CUSTOM_AGENT = """
import trio

async def agent(turn):
    assert turn.content.startswith("Count.")
    await turn.emit("one")
    try:
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(0.05)
"""


def test_agent_option_measures_the_custom_agent(tmp_path):
    (tmp_path / "slow.py").write_text(CUSTOM_AGENT)
    arguments = ["--agent", "slow:agent", "--prompt", "Count.", "--peers", "trioflux,embedded"]
    cells = run_and_load_cells(tmp_path, "--cell", "stop-idle", *arguments)

    assert len(cells) == 2
    for cell in cells:
        measures = cell["repeats"][0]["measures"]
        assert measures["agent exit p50, ms"] >= 50  # the agent's shielded cleanup sleeps for 50 ms
        assert "model socket p50, ms" not in measures


def test_failed_cell_is_reported_and_fails_the_run(tmp_path):
    process = run_benchmarks(
        tmp_path, "--cell", "stop-idle", "--agent", "absent:agent", "--peers", "embedded"
    )
    assert process.returncode == 1
    assert "'absent'" in process.stdout
    assert "embedded FAILED" in (tmp_path / "report.md").read_text()


def build_response(*indexes):
    response = Response()
    for index in indexes:
        response.append_chunk(b"data: ~%07d@%014d\n\n" % (index, 0))
    return response


@pytest.mark.parametrize("indexes", [(0, 1), (0, 2), (1, 2), (0, 1, 1, 2), (0, 2, 1), (0, 1, 2, 3)])
def test_lost_repeated_or_reordered_tokens_are_detected(indexes):
    with pytest.raises(BenchmarkError):
        build_response(*indexes).verify_tokens(3)


def test_token_arrival_time_is_that_of_its_last_byte():
    response = Response()
    response.chunks = [b"~0000000@000000", b"01000000~0000001@00000002000000", b"\n"]
    response.times = [5.0, 6.0, 7.0]
    assert [list(times) for times in response.verify_tokens(2)] == [[1, 2], [6, 6]]


@pytest.mark.parametrize("capacity", [0, 1, 37, 690, 700, 2500, 4000, 9000])
def test_capacity_search_is_accurate_to_ten_percent(capacity):
    async def run_trial(size):
        return Measurement({TOKEN_DELAY_P99: 1, FIRST_TOKEN_P99: 1 if size <= capacity else 251})

    measurement = asyncio.run(search_capacity(run_trial, initial_size=700, max_size=4000))
    assert min(capacity, 4000) / 1.11 <= measurement.measures["streams held"] <= capacity
    assert len(measurement.points) <= 13


def build_cell(suite, case, size, peer, measure, *values):
    return Cell(suite, case, size, peer, case, [Measurement({measure: value}) for value in values])


def test_report_shows_time_relative_to_the_baseline_size():
    cells = [
        build_cell("wide", "replay", 10, "trioflux", "time, ms", 4),
        build_cell("wide", "replay", 100, "trioflux", "time, ms", 30),
    ]
    assert "7.5x" in report.format_tables(cells)


def test_targets_compare_medians_in_the_correct_direction():
    cells = [
        build_cell("held", "held", 4000, "trioflux", "streams held", 800, 100, 900),
        build_cell("held", "held", 4000, "usual", "streams held", 200),
        build_cell("relay", "burst", 3000, "trioflux", "CPU per token, µs", 10),
        build_cell("relay", "burst", 3000, "bare", "CPU per token, µs", 15),
        build_cell("relay", "streams", 500, "trioflux", "memory per stream, KiB", 60),
    ]
    rows = report.format_targets(cells, FULL).splitlines()[4:7]
    assert [[text.strip() for text in row.split("|")[2:-1]] for row in rows] == [
        ["trioflux 800 (100–900)", "usual 200", "4x", "≥ 3x: met", "≥ 5x: MISSED"],
        ["trioflux 10", "bare 15", "1.5x", "≥ 2x: MISSED", "≥ 5x: MISSED"],
        ["trioflux 60", "", "", "≤ 100: met", "≤ 40: MISSED"],
    ]
