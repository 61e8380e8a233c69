"""The command: select the cells, run them, and save the results after each suite."""

import json
import shutil
import signal
import sys
from contextlib import closing
from datetime import datetime
from pathlib import Path

import attrs
import click
import uvloop

from bench import plots, report
from bench.environment import FULL, QUICK, SMOKE, Scale, open_environment
from bench.postgres import find_postgres_directory
from bench.profiling import Profiler
from bench.results import Cell, describe_run
from bench.runner import Runner
from bench.server_registry import PEERS
from bench.suites import CASES, HEADLINE_PEERS, SUITES, CaseSpec, Suite

_RESULTS_DIRECTORY = Path(__file__).resolve().parents[1] / "results"
_EPILOG = f"Cases: {', '.join(CASES)}.\n\nPeers: {', '.join(PEERS)}."


def _parse_peers(_: click.Context, __: click.Parameter, text: str | None) -> list[str]:
    peers = text.split(",") if text else []
    if unknown := [name for name in peers if name not in PEERS]:
        raise click.BadParameter(f"unknown peer {unknown[0]!r}; expected {', '.join(PEERS)}")
    return peers


def _parse_cells(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[CaseSpec]:
    specs = []
    for text in texts:
        name, _colon, size = text.partition(":")
        if name not in CASES or (size and not size.isdecimal()):
            raise click.BadParameter(f"expected CASE[:SIZE] with one of {', '.join(CASES)}")
        specs.append(attrs.evolve(CASES[name], size=int(size or CASES[name].size)))
    return specs


def _select_cases(suite: Suite, scale: Scale, peers: list[str], repeats: int | None) -> Suite:
    specs = []
    for spec in suite.specs:
        if spec.is_baseline and scale is SMOKE:
            continue
        if selected := " ".join(peer for peer in spec.peers.split() if peer in peers):
            specs.append(CaseSpec(spec.case, scale.scale_size(spec.size), selected))
    return Suite(specs, repeats or (suite.repeats if scale is FULL else 1))


@click.command(epilog=_EPILOG)
@click.argument("suite_names", metavar="[SUITE]...", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--quick", is_flag=True, help="Shorter streams, once; the headline rows by default.")
@click.option("--smoke", is_flag=True, help="Tiny sizes, to check that everything works.")
@click.option("--peers", callback=_parse_peers, metavar="A,B", help="Only these peers.")
@click.option("--repeats", type=click.IntRange(1), help="Number of measurements per cell.")
@click.option(
    "--cell",
    "specs",
    multiple=True,
    callback=_parse_cells,
    metavar="CASE[:SIZE]",
    help="Run this case instead of a suite, on trioflux or on any --peers.",
)
@click.option("--profile", is_flag=True, help="Sample each server with py-spy.")
@click.option("--gil", is_flag=True, help="Like --profile, but only while the GIL is held.")
@click.option("--agent", metavar="MODULE:AGENT", help="Measure the stop latency of this agent.")
@click.option("--prompt", default="", help="The message to send to --agent.")
@click.option(
    "--out",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Directory for the results.",
)
def main(
    suite_names: tuple[str, ...],
    quick: bool,
    smoke: bool,
    peers: list[str],
    repeats: int | None,
    specs: list[CaseSpec],
    profile: bool,
    gil: bool,
    agent: str | None,
    prompt: str,
    output_directory: Path | None,
) -> None:
    """Measure trioflux and its peers.

    SUITE is relay, held, stop, cancel, stores, interfaces or wide. The default is all of them.
    """
    scale = SMOKE if smoke else QUICK if quick else FULL
    if agent and not specs:
        suite_names, peers = suite_names or ("stop",), peers or ["trioflux", "embedded", "usual"]
    elif scale is QUICK and not suite_names and not specs:
        suite_names, peers = ("relay", "stop"), peers or [*HEADLINE_PEERS.split(), "direct"]
    if specs:
        peers = peers or ["trioflux"]
        plan = {"cells": Suite([attrs.evolve(spec, peers=" ".join(peers)) for spec in specs], 1)}
    else:
        plan = {name: SUITES[name] for name in suite_names or SUITES}
    peers = peers or list(PEERS)
    if not shutil.which("redis-server") and (skipped := [p for p in peers if PEERS[p].needs_redis]):
        print(f"Skipping {', '.join(skipped)}: sudo apt-get install redis-server")
        peers = [peer for peer in peers if peer not in skipped]
    if not find_postgres_directory() and (skipped := [p for p in peers if PEERS[p].needs_postgres]):
        print(f"Skipping {', '.join(skipped)}: sudo apt-get install postgresql")
        peers = [peer for peer in peers if peer not in skipped]
    plan = {name: _select_cases(suite, scale, peers, repeats) for name, suite in plan.items()}
    selected = [spec for suite in plan.values() for spec in suite.specs]
    if not selected:
        raise click.UsageError(
            "The selected suites contain none of --peers. --cell accepts any peer."
        )
    if agent and not all(spec.name.startswith("stop") for spec in selected):
        raise click.UsageError("--agent requires the stop suite or a --cell named stop-*.")
    output_directory = (
        output_directory or _RESULTS_DIRECTORY / f"{datetime.now():%Y-%m-%d-%H%M%S}"
    ).resolve()
    profiler = Profiler(output_directory, gil) if profile or gil else None
    # Convert SIGTERM to KeyboardInterrupt, so that cleanup kills the server processes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cells = uvloop.run(_run_suites(plan, scale, output_directory, profiler, agent, prompt))
    print(f"\n{report.format_tables(cells)}\n{report.format_targets(cells, scale)}")
    print(f"Saved in {output_directory}")
    if failure_count := sum(bool(cell.failure) for cell in cells):
        sys.exit(f"{failure_count} of {len(cells)} cells failed.")


async def _run_suites(
    plan: dict[str, Suite],
    scale: Scale,
    output_directory: Path,
    profiler: Profiler | None,
    agent: str | None,
    prompt_prefix: str,
) -> list[Cell]:
    run = describe_run()
    cells: list[Cell] = []
    output_directory.mkdir(parents=True, exist_ok=True)
    step_count = sum(len(spec.peers.split()) * s.repeats for s in plan.values() for spec in s.specs)
    with (
        open_environment(scale, agent, prompt_prefix) as environment,
        closing(Runner(environment, step_count, profiler)) as runner,
    ):
        for name, suite in plan.items():
            for spec in suite.specs:
                cells += await runner.run_case(name, spec, suite.repeats)
            results = {"run": run, "cells": [attrs.asdict(cell) for cell in cells]}
            (output_directory / "results.json").write_text(json.dumps(results))
            report_text = report.format_report(
                run, cells, scale, plots.save_plots(cells, output_directory)
            )
            (output_directory / "report.md").write_text(report_text, encoding="utf-8")
    return cells


main(prog_name="benchmarks/run")
