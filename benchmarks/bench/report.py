"""Formats a run as Markdown."""

from itertools import groupby
from math import inf

from tabulate import tabulate

from bench.environment import Scale
from bench.results import Cell, find_cell
from bench.targets import STREAMS_HELD, TARGETS, Ceiling, Target


def format_number(value: float) -> str:
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{round(value, 3):.3g}"


def format_median(cell: Cell, measure: str) -> str:
    """Format the median of `measure`, followed by its range if the repeats differ."""
    if (median := cell.get_median(measure)) is None:
        return "failed" if cell.failure else ""
    low, high = (
        format_number(min(cell.get_values(measure))),
        format_number(max(cell.get_values(measure))),
    )
    return format_number(median) + ("" if low == high else f" ({low}–{high})")


def _format_table(rows: list[list[str]]) -> str:
    return str(tabulate(rows, "firstrow", "github", disable_numparse=True))


def _evaluate_target(target: Target, cells: list[Cell], scale: Scale) -> list[str] | None:
    """Return the table row for `target`, or None if this run lacks its cells."""
    size = scale.scale_size(target.size)
    subject = find_cell(cells, target.suite, target.case, size, target.subject)
    baseline = find_cell(
        cells, target.suite, target.baseline_case or target.case, size, target.baseline
    )
    baseline_measure = target.baseline_measure or target.measure
    value = subject.get_median(target.measure) if subject else None
    baseline_value = (
        baseline.get_median(baseline_measure) if baseline else None if target.baseline else 1
    )
    if subject is None or value is None or baseline_value is None:
        return None
    is_ceiling = isinstance(target, Ceiling)
    numerator, denominator = (
        (value, baseline_value)
        if is_ceiling or target.measure == STREAMS_HELD
        else (baseline_value, value)
    )
    ratio = numerator / denominator if denominator else inf if numerator else 1
    unit = "x" if baseline else ""

    def format_verdict(bound: float | None) -> str:
        if bound is None:
            return ""
        met = ratio <= bound if is_ceiling else ratio >= bound
        return f"{'≤' if is_ceiling else '≥'} {bound:g}{unit}: {'met' if met else 'MISSED'}"

    note_marker = "†" if subject.notes or (baseline and baseline.notes) else ""
    return [
        f"{subject.title}: {target.measure}",
        f"{subject.peer} {format_median(subject, target.measure)}",
        f"{baseline.peer} {format_median(baseline, baseline_measure)}" if baseline else "",
        f"{format_number(ratio)}x{' the cost' if is_ceiling else ''}{note_marker}"
        if baseline
        else note_marker,
        format_verdict(target.required),
        format_verdict(target.goal),
    ]


def format_targets(cells: list[Cell], scale: Scale) -> str:
    rows = [row for target in TARGETS if (row := _evaluate_target(target, cells, scale))]
    if not rows:
        return ""
    table = _format_table([["", "subject", "baseline", "ratio", "required", "goal"], *rows])
    legend = '"3x" is three times better. † marks a ratio with a note under its own table.'
    return f"## Targets\n\n{table}\n\n{legend}\n"


def _format_growth(cell: Cell, cells: list[Cell]) -> str:
    smaller = find_cell(cells, cell.suite, cell.case, cell.size // 10, cell.peer)
    before = smaller and smaller is not cell and smaller.get_median("time, ms")
    after = cell.get_median("time, ms")
    return f"{format_number(after / before)}x" if before and after else ""


def _format_case(group: list[Cell], cells: list[Cell]) -> str:
    measures = list({name: None for cell in group for name in cell.measures})
    rows = [["", *measures]]
    rows += [[cell.peer, *(format_median(cell, name) for name in measures)] for cell in group]
    if any(growths := [_format_growth(cell, cells) for cell in group]):
        for row, growth in zip(rows, ["time relative to 1/10 of the size", *growths], strict=True):
            row.append(growth)
    if len(rows[0]) > len(rows):
        rows = [list(column) for column in zip(*rows, strict=True)]
    notes = {
        note: [cell.peer for cell in group if note in cell.notes]
        for cell in group
        for note in cell.notes
    }
    remarks = [f"- {', '.join(peers)}: {note}\n" for note, peers in notes.items()]
    remarks += [
        f"- {cell.peer} FAILED: {cell.failure.splitlines()[0]}\n" for cell in group if cell.failure
    ]
    return "\n".join(
        [f"### {group[0].title}\n", f"{_format_table(rows)}\n", "".join(remarks)]
    ).strip()


def format_tables(cells: list[Cell]) -> str:
    parts = []
    for suite, suite_cells in groupby(cells, lambda cell: cell.suite):
        parts.append(f"## {suite}")
        parts += [
            _format_case(list(group), cells)
            for _, group in groupby(suite_cells, lambda cell: cell.title)
        ]
    return "\n\n".join(parts) + "\n"


def format_report(run: dict[str, str], cells: list[Cell], scale: Scale, plots: list[str]) -> str:
    parts = [
        f"# Benchmarks: a {scale.name} run\n",
        "".join(f"- {name}: {value}\n" for name, value in run.items()),
        "Each figure is the median of its repeats, with their range in brackets.\n",
        format_targets(cells, scale),
        *(f"![{name}]({name})\n" for name in plots),
        format_tables(cells),
    ]
    return "\n".join(filter(None, parts))
