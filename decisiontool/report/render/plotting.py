"""Draws figures with matplotlib, without a display. Labels are never parsed as mathematics."""

from __future__ import annotations

import io
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from decisiontool.escaping import truncate_line
from decisiontool.report.blocks import Axis, Chart, Series

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.seed_curves import SeedPoint

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_MARKERS = "os^Dv*PX"
_SIZE_INCHES = (6.4, 4.4)
_MAX_LABEL_LENGTH, _MAX_CLASSES, _MAX_SERIES = 44, 16, 8

_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
}


def render_image(draw: Callable[[Figure], None], kind: str) -> bytes:
    """Return the bytes of the figure that `draw` fills. `kind` is "svg" or "png"."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # An SVG keeps its text as text, so a browser finds its own font for such a character.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, stream = Figure(_SIZE_INCHES, layout="constrained"), io.BytesIO()
        draw(figure)
        figure.savefig(
            stream, format=kind, dpi=160, metadata={"Date": None} if kind == "svg" else {}
        )
    return stream.getvalue()


def draw_chart(figure: Figure, chart: Chart, names: Sequence[str] = ()) -> None:
    """Draw a chart. `names` fixes the order of the styles, so that two charts can match."""
    has_counts = any(series.counts for series in chart.series)
    axes = figure.subplots(
        1 + has_counts, sharex=True, squeeze=False, height_ratios=[3, 1][: 1 + has_counts]
    )[:, 0]
    order = dict.fromkeys([*names, *(s.name for s in chart.series if not (s.guide or s.marks))])
    styles = dict(zip(order, zip(cycle(_COLOURS), cycle(_MARKERS)), strict=False))
    handles = []
    drawn = [*chart.series[:_MAX_SERIES], *(s for s in chart.series[_MAX_SERIES:] if s.marks)]
    for series in drawn:
        colour, marker = styles.get(series.name, ("#999999", ""))
        handles.append(_draw_series(axes[0], series, colour, marker))
        if series.counts:
            axes[1].plot(series.x, series.counts, color=colour, marker=marker, ms=4, lw=1)
    if has_counts:
        axes[1].set(yscale="log", ylabel="answers")
        axes[1].yaxis.set_major_formatter("{x:,.0f}")
        axes[1].minorticks_off()
    more = f" (the first {_MAX_SERIES})" if len(drawn) < len(chart.series) else ""
    axes[0].set_title(chart.title + more)
    _configure_axis(axes[-1], "x", chart.x)
    _configure_axis(axes[0], "y", chart.y)
    labels = [truncate_line(series.name, _MAX_LABEL_LENGTH) for series in drawn]
    figure.legend(handles, labels, loc="outside lower center", ncols=2, fontsize=9)


def _draw_series(axes: Axes, series: Series, colour: str, marker: str) -> Any:
    if series.marks:
        return axes.scatter(series.x, series.y, s=130, fc="none", ec="black", zorder=3)
    (line,) = axes.plot(
        series.x,
        series.y,
        ":" if series.guide else "--" if series.dashed else "-",
        color=colour,
        marker=marker,
        markersize=5,
        markevery=1 if series.points or len(series.x) < 12 else 0.12,
    )
    if series.low is not None and series.high is not None:
        if series.points:
            axes.vlines(series.x, series.low, series.high, color=colour, lw=2)
        else:
            axes.fill_between(series.x, series.low, series.high, color=colour, alpha=0.12, lw=0)
    return line


def _configure_axis(axes: Axes, side: str, axis: Axis) -> None:
    mpl_axis = getattr(axes, f"{side}axis")
    axes.set(**{f"{side}label": axis.title}, **{f"{side}scale": "log"} if axis.log else {})
    if axis.limits:
        padding = 0.02 * (axis.limits[1] - axis.limits[0])
        axes.set(**{f"{side}lim": (axis.limits[0] - padding, axis.limits[1] + padding)})
    if axis.ticks:
        mpl_axis.set_ticks(list(axis.ticks), list(axis.ticks.values()))
        mpl_axis.set_ticks([], minor=True)
    elif axis.percent:
        mpl_axis.set_major_formatter(PercentFormatter(1))


def draw_seed_ranges(figure: Figure, points: Sequence[SeedPoint]) -> None:
    figure.set_figheight(max(2.4, 1.2 + 0.3 * len(points)))
    axes, names = figure.subplots(), []
    for row, point in enumerate(points):
        values, spread = point.values("accuracy"), point.spread("accuracy")
        axes.hlines(row, spread.min, spread.max, color=_COLOURS[0], lw=2)
        axes.plot(values, [row] * len(values), "o", color=_COLOURS[0], ms=5, mfc="white")
        if len(values) > 1:
            axes.plot(spread.mean, row, "|", color=_COLOURS[1], ms=14, mew=2)
        flips = f", flips {point.flip:g}" if point.flip else ""
        note = " (one seed)" if len(values) == 1 else ""
        names.append(f"{truncate_line(point.recipe, 28)}, N {point.n:,}{flips}{note}")
    axes.set_yticks(range(len(points)), names, fontsize=9)
    axes.set(xlabel="accuracy", ylim=(len(points) - 0.5, -0.5))
    figure.suptitle("Each seed, and their mean", x=0.02, ha="left")


def draw_confusion_matrix(figure: Figure, counts: Counter[tuple[str, str]]) -> None:
    """Draw counts of (right option, answer) pairs. With many options, keep the most confused."""
    options = {name for pair in counts for name in pair}
    confused = (name for (a, b), _ in counts.most_common() if a != b for name in (a, b))
    names = list(dict.fromkeys([*confused, *sorted(options)]))[:_MAX_CLASSES]
    names = sorted(names) if len(names) == len(options) else names
    table = np.array([[counts[true, answer] for answer in names] for true in names])
    figure.set_figheight(min(6.2, 3 + 0.25 * len(names)))
    axes, shade = figure.subplots(), np.sqrt(table / max(table.max(), 1))
    axes.pcolormesh(shade, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(table):
        if count:
            colour = "white" if shade[row, column] > 0.6 else "black"
            axes.text(
                column + 0.5, row + 0.5, str(count), color=colour, ha="center", va="center", size=8
            )
    labels, centres = [truncate_line(name, 26) for name in names], np.arange(len(names)) + 0.5
    axes.set_xticks(centres, labels, rotation=50, ha="right", rotation_mode="anchor", fontsize=8)
    axes.set_yticks(centres, labels, fontsize=8)
    axes.set(xlabel="answer", ylabel="right option", ylim=(len(names), 0))
    axes.grid(False)
    subset = f": the {len(names)} most confused of {len(options):,} options"
    figure.suptitle("Confusion" + (subset if len(names) < len(options) else ""), x=0.02, ha="left")
