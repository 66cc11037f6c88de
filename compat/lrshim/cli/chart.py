"""Draws curves, as text or with matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from lrshim.errors import LrshimError
from lrshim.schedule.values import EXACT

_MARKS = "*+x#%@"
_HEIGHT, _MARGIN = 16, 10


class Series(NamedTuple):
    label: str
    updates: Sequence[float]
    values: Sequence[float]


@dataclass
class Chart:
    curves: list[Series] = field(default_factory=list)
    #: For each source: its next step, and that step's learning rate.
    resumes: list[tuple[int, float]] = field(default_factory=list)
    logged: Series | None = None
    export: Series | None = None
    #: The export's error, as a fraction of the peak.
    error: Series | None = None


def as_text(chart: Chart, columns: int) -> list[str]:
    layers = [(_MARKS[index % len(_MARKS)], curve) for index, curve in enumerate(chart.curves)]
    layers = [
        *([(".", chart.export)] if chart.export else []),
        *reversed(layers),
        *([("o", chart.logged)] if chart.logged else []),
    ]
    updates = [update for _, series in layers for update in series.updates]
    span = (min(updates), max(max(updates), min(updates) + 1))
    resumes = [update for update, _ in chart.resumes]
    lines = _panel(layers, resumes, span, columns, _HEIGHT)
    if chart.error:
        lines += [
            "",
            "Error of the export, as a fraction of the peak:",
            *_panel([(".", chart.error)], resumes, span, columns, 5),
        ]
    legend = [f"{mark} {series.label}" for mark, series in sorted(layers, key=lambda layer: layer[0] in ".o")]
    return [*lines, "", *legend, "| resumes at step " + ", ".join(map(str, dict.fromkeys(resumes)))]


def sketch(curve: Series, resume: int, columns: int) -> list[str]:
    return _panel(
        [("*", curve)], [resume], (curve.updates[0], max(curve.updates[-1], curve.updates[0] + 1)), columns, 7
    )


def _panel(
    layers: list[tuple[str, Series]], resumes: list[int], span: tuple[float, float], columns: int, height: int
) -> list[str]:
    width = columns - _MARGIN - 2
    values = [value for _, series in layers for value in series.values]
    low, high = min(0.0, *values), max(0.0, *values)
    high = high if high > low else low + 1

    def column(update: float) -> int:
        return round((update - span[0]) / (span[1] - span[0]) * (width - 1))

    grid = [[" "] * width for _ in range(height)]
    for row in grid:
        for resume in resumes:
            row[column(resume)] = "|"
    for mark, series in layers:
        for update, value in zip(series.updates, series.values, strict=True):
            grid[round((high - value) / (high - low) * (height - 1))][column(update)] = mark
    levels = {0: high, height // 2: high - (high - low) * (height // 2) / (height - 1), height - 1: low}
    labels = {row: f"{level if abs(level) > EXACT * (high - low) else 0:.3g}" for row, level in levels.items()}
    lines = [f"{labels.get(index, ''):>{_MARGIN - 1}} |{''.join(row)}".rstrip() for index, row in enumerate(grid)]
    first, last = (f"{update:.0f}" for update in span)
    axis = first + "step".center(width - len(first) - len(last)) + last
    return [*lines, " " * _MARGIN + "+" + "-" * width, " " * (_MARGIN + 1) + axis]


def as_image(chart: Chart, out: BinaryIO, kind: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise LrshimError(
            "A picture needs matplotlib.", "Run `pip install matplotlib`, or leave out -o to draw in the terminal."
        ) from None

    figure = Figure(figsize=(8, 5.2 if chart.error else 4), layout="constrained")
    panels = figure.subplots(
        2 if chart.error else 1, sharex=True, squeeze=False, height_ratios=[3, 1] if chart.error else [1]
    )[:, 0]
    rates = panels[0]
    for curve in chart.curves:
        rates.plot(curve.updates, curve.values, linewidth=2, label=curve.label)
    if chart.export:
        rates.plot(chart.export.updates, chart.export.values, "--", color="tab:red", label=chart.export.label)
    if chart.logged:
        rates.plot(
            chart.logged.updates,
            chart.logged.values,
            "o",
            markersize=4,
            color="black",
            fillstyle="none",
            label=chart.logged.label,
        )
    for update, rate in dict.fromkeys(chart.resumes):
        rates.plot(update, rate, "D", color="dimgray", label=f"resumes at step {update}")
        for panel in panels:
            panel.axvline(update, color="dimgray", linestyle=":", linewidth=1)
    if chart.error:
        panels[1].fill_between(chart.error.updates, chart.error.values, color="tab:red", alpha=0.4, linewidth=0)
        panels[1].set_ylabel("error / peak")
    rates.set_ylabel("learning rate")
    rates.set_ylim(bottom=min(0, rates.dataLim.y0))
    rates.ticklabel_format(axis="y", style="sci", scilimits=(-2, 2))
    for text in rates.legend(frameon=False).get_texts():
        text.set_parse_math(False)  # a path may have a $ in it
    panels[-1].set_xlabel("optimizer step")
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, format=kind, dpi=110)
