"""Figures, drawn by matplotlib with no display. No text in them is read as mathematics."""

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
_SIZE, _LABEL, _MOST_CLASSES, _MOST_SERIES = (6.4, 4.4), 44, 16, 8

_STYLE: Any = {
    **{"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10},
    **{"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False},
    **{"axes.grid": True, "grid.color": "#e6e6e6", "axes.axisbelow": True},
    "axes.titlelocation": "left",
}


def render_image(draw: Callable[[Figure], None], kind: str) -> bytes:
    """`kind` is svg or png."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # An SVG keeps its text as text, so a browser finds its own font for such a character.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, stream = Figure(_SIZE, layout="constrained"), io.BytesIO()
        draw(figure)
        figure.savefig(
            stream, format=kind, dpi=160, metadata={"Date": None} if kind == "svg" else {}
        )
    return stream.getvalue()


def draw_chart(figure: Figure, shown: Chart, names: Sequence[str] = ()) -> None:
    """`names` fixes the series' styles, where two charts must agree on them."""
    counted = any(series.counts for series in shown.series)
    axes = figure.subplots(
        1 + counted, sharex=True, squeeze=False, height_ratios=[3, 1][: 1 + counted]
    )[:, 0]
    order = dict.fromkeys([*names, *(s.name for s in shown.series if not (s.guide or s.marks))])
    styles = dict(zip(order, zip(cycle(_COLOURS), cycle(_MARKERS)), strict=False))
    handles = []
    every = [*shown.series[:_MOST_SERIES], *(s for s in shown.series[_MOST_SERIES:] if s.marks)]
    for series in every:
        colour, marker = styles.get(series.name, ("#999999", ""))
        handles.append(_series(axes[0], series, colour, marker))
        if series.counts:
            axes[1].plot(series.x, series.counts, color=colour, marker=marker, ms=4, lw=1)
    if counted:
        axes[1].set(yscale="log", ylabel="answers")
        axes[1].yaxis.set_major_formatter("{x:,.0f}")
        axes[1].minorticks_off()
    more = f" (the first {_MOST_SERIES})" * (len(every) < len(shown.series))
    axes[0].set_title(shown.title + more)
    _scale(axes[-1], "x", shown.x)
    _scale(axes[0], "y", shown.y)
    labels = [truncate_line(series.name, _LABEL) for series in every]
    figure.legend(handles, labels, loc="outside lower center", ncols=2, fontsize=9)


def _series(axes: Axes, series: Series, colour: str, marker: str) -> Any:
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


def _scale(axes: Axes, side: str, axis: Axis) -> None:
    own = getattr(axes, f"{side}axis")
    axes.set(**{f"{side}label": axis.title}, **{f"{side}scale": "log"} if axis.log else {})
    if axis.limits:
        room = 0.02 * (axis.limits[1] - axis.limits[0])
        axes.set(**{f"{side}lim": (axis.limits[0] - room, axis.limits[1] + room)})
    if axis.ticks:
        own.set_ticks(list(axis.ticks), list(axis.ticks.values()))
        own.set_ticks([], minor=True)
    elif axis.percent:
        own.set_major_formatter(PercentFormatter(1))


def draw_seed_ranges(figure: Figure, points: Sequence[SeedPoint]) -> None:
    figure.set_figheight(max(2.4, 1.2 + 0.3 * len(points)))
    axes, names = figure.subplots(), []
    for row, point in enumerate(points):
        values, spread = point.values("accuracy"), point.spread("accuracy")
        axes.hlines(row, spread.min, spread.max, color=_COLOURS[0], lw=2)
        axes.plot(values, [row] * len(values), "o", color=_COLOURS[0], ms=5, mfc="white")
        if len(values) > 1:
            axes.plot(spread.mean, row, "|", color=_COLOURS[1], ms=14, mew=2)
        about = f", N {point.n:,}" + f", flips {point.flip:g}" * bool(point.flip)
        names.append(truncate_line(point.recipe, 28) + about + " (one seed)" * (len(values) == 1))
    axes.set_yticks(range(len(points)), names, fontsize=9)
    axes.set(xlabel="accuracy", ylim=(len(points) - 0.5, -0.5))
    figure.suptitle("Each seed, and their mean", x=0.02, ha="left")


def draw_confusion_matrix(figure: Figure, counts: Counter[tuple[str, str]]) -> None:
    """With many options, only those of the most confused pairs."""
    every = {name for pair in counts for name in pair}
    confused = (name for (a, b), _ in counts.most_common() if a != b for name in (a, b))
    names = list(dict.fromkeys([*confused, *sorted(every)]))[:_MOST_CLASSES]
    names = sorted(names) if len(names) == len(every) else names
    table = np.array([[counts[true, said] for said in names] for true in names])
    figure.set_figheight(min(6.2, 3 + 0.25 * len(names)))
    axes, shade = figure.subplots(), np.sqrt(table / max(table.max(), 1))
    axes.pcolormesh(shade, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(table):
        if count:
            colour = "white" if shade[row, column] > 0.6 else "black"
            axes.text(
                column + 0.5, row + 0.5, str(count), color=colour, ha="center", va="center", size=8
            )
    labels, places = [truncate_line(name, 26) for name in names], np.arange(len(names)) + 0.5
    axes.set_xticks(places, labels, rotation=50, ha="right", rotation_mode="anchor", fontsize=8)
    axes.set_yticks(places, labels, fontsize=8)
    axes.set(xlabel="answer", ylabel="right option", ylim=(len(names), 0))
    axes.grid(False)
    some = f": the {len(names)} most confused of {len(every):,} options" * (len(names) < len(every))
    figure.suptitle(f"Confusion{some}", x=0.02, ha="left")
