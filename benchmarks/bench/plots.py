"""Plots of token delay against stream count, and of the stop latency distribution."""

import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from bench.cases.capacity import FIRST_TOKEN_P99, LATENCY_LIMITS_MS, TOKEN_DELAY_P99
from bench.results import Cell

_COLORS = {"trioflux": "C0", "usual": "C3", "bare": "C1", "resumable": "C4", "embedded": "C9"}


def _create_panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(4.6 * count, 3.6), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False, sharex=True)[0])
    for panel in panels:
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _use_decimal_labels(axis: Axis) -> None:
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _plot_delays(cells: list[Cell]) -> Figure | None:
    trials: dict[str, dict[float, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        for measurement in cell.repeats:
            if cell.case == "held":
                for size, *delays in measurement.points:
                    trials[cell.peer][size].append(delays)
            elif (cell.suite, cell.case) == ("relay", "streams") and cell.peer != "direct":
                trials[cell.peer][cell.size].append(
                    [measurement.measures[name] for name in LATENCY_LIMITS_MS]
                )
    if not trials:
        return None
    figure, panels = _create_panels(2)
    for index, (panel, measure) in enumerate(
        zip(panels, [TOKEN_DELAY_P99, FIRST_TOKEN_P99], strict=True)
    ):
        for peer, by_size in trials.items():
            sizes = sorted(by_size)
            medians = [statistics.median(trial[index] for trial in by_size[size]) for size in sizes]
            panel.plot(sizes, medians, ".-", label=peer, color=_COLORS.get(peer, "C7"))
        panel.axhline(LATENCY_LIMITS_MS[measure], color="grey", linestyle=":", label="limit")
        panel.set(xlabel="streams at 50 tokens per second", ylabel=measure, yscale="log")
        _use_decimal_labels(panel.yaxis)
    panels[0].legend()
    return figure


def _plot_stop_latencies(cells: list[Cell]) -> Figure | None:
    cells = [cell for cell in cells if cell.suite == "stop"]
    titles = list({cell.title: None for cell in cells})
    if not titles:
        return None
    figure, panels = _create_panels(len(titles))
    for cell in cells:
        if times := [time for measurement in cell.repeats for (time,) in measurement.points]:
            panel = panels[titles.index(cell.title)]
            panel.ecdf(times, label=cell.peer, color=_COLORS.get(cell.peer, "C7"))
            panel.set(title=cell.title, xscale="log", xlabel="ms until the model's socket closes")
            _use_decimal_labels(panel.xaxis)
    panels[0].set(ylabel="fraction of stops")
    if panels[0].has_data():
        panels[0].legend()
    return figure


def save_plots(cells: list[Cell], output_directory: Path) -> list[str]:
    """Save the plots for which `cells` have data, and return their filenames."""
    figures = {"delay.png": _plot_delays(cells), "stop.png": _plot_stop_latencies(cells)}
    for name, figure in figures.items():
        if figure:
            figure.savefig(output_directory / name, dpi=130)
    return [name for name, figure in figures.items() if figure]
