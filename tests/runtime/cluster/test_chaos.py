"""A short run of benchmarks/chaos, and tests that its audit detects each violation."""

import importlib
import json
import os
import subprocess
import sys

import attrs
import pytest

from support.requirements import ROOT, find_executable
from trioflux import Frame


def test_short_chaos_run_has_no_violations():
    find_executable("redis-server"), find_executable("nginx")
    path = os.pathsep.join(str(ROOT / name) for name in ("tests", "benchmarks"))
    command = [sys.executable, "-m", "chaos", "--turns", "150", "--faults", "4"]
    result = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert not any(report["violations"].values())
    counts = report["counts"]
    assert counts["turns"] == 150
    assert counts["killed nodes"] == counts["paused nodes"] == counts["store restarts"] == 1
    for counter_name in (
        "client disconnects",
        "stalled readers",
        "duplicate sends",
        "ended as stopped",
        "rolling deploys",
    ):
        assert counts[counter_name]


LEAK_SCRIPT = """
from chaos.referrers import describe_large_objects

class Holder:
    __slots__ = ("tokens",)

holder = Holder()
holder.tokens = [str(index).ljust(20_000) for index in range(600)]
print(describe_large_objects())
"""


def test_leak_report_lists_referrers():
    # A new process has a much smaller heap to scan than pytest's.
    command = [sys.executable, "-c", LEAK_SCRIPT]
    output = subprocess.check_output(command, cwd=ROOT / "benchmarks", text=True)
    assert "KiB: list <- Holder" in output


@pytest.fixture
def audit(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("chaos.audit")


FIRST, SECOND = Frame("content", "1", "t/0 "), Frame("content", "2", "t/1 ")
DONE = Frame("done", "3", {"reason": "complete"})
ALL_FRAMES = [FIRST, SECOND, DONE]
TIMEOUT_ERROR = Frame("error", "3", {"code": "wall_clock"})


@pytest.mark.parametrize(
    ("received", "log", "history_text", "violation"),
    [
        (ALL_FRAMES, ALL_FRAMES, "t/0 t/1 ", None),
        ([FIRST, DONE], ALL_FRAMES, "t/0 t/1 ", "frames lost"),
        ([FIRST, FIRST, SECOND, DONE], ALL_FRAMES, "t/0 t/1 ", "frames repeated"),
        ([SECOND, FIRST, DONE], ALL_FRAMES, "t/0 t/1 ", "frames reordered"),
        (
            [FIRST, attrs.evolve(SECOND, payload="x"), DONE],
            ALL_FRAMES,
            "t/0 t/1 ",
            "frames altered",
        ),
        (ALL_FRAMES, [FIRST, SECOND], "t/0 t/1 ", "turns without exactly one terminal frame"),
        (
            ALL_FRAMES,
            [*ALL_FRAMES, attrs.evolve(DONE, event_id="4")],
            "t/0 t/1 ",
            "turns without exactly one terminal frame",
        ),
        (ALL_FRAMES, ALL_FRAMES, "t/0 ", "turns whose text is not in the history"),
        (
            [FIRST, SECOND, TIMEOUT_ERROR],
            [FIRST, SECOND, TIMEOUT_ERROR],
            "t/0 t/1 ",
            "turns with an unexpected terminal frame",
        ),
    ],
)
def test_audit_detects_violation(audit, received, log, history_text, violation):
    turn = audit.TurnObservation("t", "text", tokens=2, received_frames=[received])
    history = [{"role": "assistant", "content": history_text, "turn_id": "t"}]
    counts = audit.audit_session([turn], log, history)
    assert [name for name in audit.VIOLATIONS if counts[name]] == [violation] * bool(violation)


def test_audit_counts_repeated_tool_calls(audit):
    counts = audit.audit_journal(["attempt t 1", "tool a", "tool b", "tool a"])
    assert (counts["tools run twice"], counts["attempts run twice"]) == (1, 0)
