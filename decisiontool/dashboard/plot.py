"""Draws a chart and its legend in the terminal, with textual-plot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rich.text import Text
from textual.app import App, ComposeResult
from textual.containers import Vertical
from textual.events import MouseDown, MouseEvent, MouseMove, Resize
from textual.message import Message
from textual.widgets import Static
from textual_plot import HiResMode, NumericAxisFormatter, PlotWidget

from decisiontool.escaping import truncate_line
from decisiontool.report.blocks import MARKERS, Axis, Chart, Series
from decisiontool_runtime.arrays import Floats

_ON_DARK = ("#56b4e9", "#f0a030", "#35c99b", "#e58fc0", "#f0e442", "#b9a0ff", "#ff7f66", "#dddddd")
_ON_LIGHT = ("#0065a0", "#b84f00", "#00775a", "#a8407c", "#7a6a00", "#6040c0", "#c02020", "#333333")
_GUIDE_COLOUR, _STAR = "#888888", "\u2605"
_MARKS_PER_CURVE = 6


def pick_series_style(app: App[object], index: int) -> tuple[str, str]:
    """Return the marker and the colour of the series at this index."""
    colours = _ON_DARK if app.current_theme.dark else _ON_LIGHT
    return MARKERS[index % len(MARKERS)], colours[index % len(colours)]


class _TickFormatter(NumericAxisFormatter):
    def __init__(self, axis: Axis, max_ticks: int) -> None:
        self._axis, self._max_ticks = axis, max(max_ticks, 2)
        self._labels = {_scale_values(axis, [x])[0]: text for x, text in (axis.ticks or {}).items()}

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        ticks = list(self._labels) or [t for t in super().get_ticks(min_, max_) if t <= max_ + 1e-9]
        return [min(tick, max_) for tick in ticks[:: -(-len(ticks) // self._max_ticks) or 1]]

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [
            self._labels.get(tick) or self._axis.format_value(round(tick, 10)) for tick in ticks
        ]


def _scale_values(axis: Axis, values: Sequence[float]) -> list[float]:
    return list(map(float, np.log10(np.maximum(values, 1)) if axis.log else values))


def _find_limits(axis: Axis, values: list[float]) -> tuple[float, float]:
    if axis.limits:
        return axis.limits
    finite = [value for value in values if np.isfinite(value)] or [0.0]
    margin = 0.07 * (max(finite) - min(finite)) or 0.01
    return min(finite) - margin, max(finite) + margin


class _PlotCanvas(PlotWidget, inherit_bindings=False, can_focus=False):
    def on_mount(self) -> None:
        self.margin_top, self.margin_bottom, self.margin_left = 0, 1, 8


class Plot(Vertical):
    @dataclass
    class Picked(Message):
        """The mouse was pressed or dragged at this x."""

        x: float

    def __init__(self, id: str, *, legend: bool = True) -> None:
        super().__init__(id=id)
        self._chart: Chart | None = None
        self._cursor: float | None = None
        self._has_legend, self._names = legend, list[str]()

    def compose(self) -> ComposeResult:
        yield _PlotCanvas(allow_pan_and_zoom=False)
        if self._has_legend:
            yield Static(classes="legend")

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self._draw())

    def on_resize(self, event: Resize) -> None:
        self._draw()

    def draw(self, chart: Chart, cursor: float | None = None, names: Sequence[str] = ()) -> None:
        """Draw a chart. Charts that are given the same `names` style those series alike."""
        self._chart, self._cursor, self._names = chart, cursor, list(names)
        self._draw()

    def _style_series(self, chart: Chart) -> Iterator[tuple[Series, str, str]]:
        names = [*self._names, *(s.name for s in chart.series if not (s.guide or s.marks))]
        names = list(dict.fromkeys(names))
        for series in chart.series:
            if series.guide or series.marks:
                yield series, *(("\u2508", _GUIDE_COLOUR) if series.guide else (_STAR, "bold"))
            elif (index := names.index(series.name)) < len(MARKERS):
                yield series, *pick_series_style(self.app, index)

    def _draw(self) -> None:
        if (chart := self._chart) is None or not self.size.area:
            return
        canvas, styled = self.query_one(_PlotCanvas), list(self._style_series(chart))
        self.border_title = Text(f"{chart.title}: {chart.y.title}")
        self.border_subtitle = Text(chart.x.title)
        xs = [x for series, *_ in styled for x in _scale_values(chart.x, series.x)]
        ys = [y for s, *_ in styled for y in (*s.y, *(s.low or ()), *(s.high or ()))]
        x_limits, y_limits = _find_limits(chart.x, xs), _find_limits(chart.y, ys)
        canvas.clear()
        canvas.set_xlimits(*x_limits)
        canvas.set_ylimits(*y_limits)
        canvas.set_x_formatter(_TickFormatter(chart.x, self.size.width // 12))
        canvas.set_y_formatter(_TickFormatter(chart.y, (self.size.height - 2) // 2))
        for markers in (False, True):  # Draw markers last, so that no line hides them.
            for index, (series, marker, colour) in reversed(list(enumerate(styled))):
                x = np.array(_scale_values(chart.x, series.x))
                # Keep points just inside the frame, which would otherwise hide them.
                x = np.minimum(x, x_limits[1] - 1e-6 * (x_limits[1] - x_limits[0]))
                low, high = np.interp([1e-6, 1], [0, 1], y_limits)
                y = np.clip(series.y, low, high)
                if markers:
                    _draw_markers(canvas, series, x, y, marker, colour, index / len(styled))
                elif not series.marks:
                    _draw_line(canvas, series, x, y, colour, self.size.width)
        if self._cursor is not None:
            inside = np.clip(self._cursor, x_limits[0], x_limits[1] - 1e-6)
            canvas.add_v_line(float(inside), self.app.current_theme.foreground or _GUIDE_COLOUR)
        if self._has_legend:
            self.query_one(".legend", Static).update(
                _build_legend(chart, styled, self.size.width - 2)
            )

    def on_mouse_down(self, event: MouseDown) -> None:
        self._pick(event)

    def on_mouse_move(self, event: MouseMove) -> None:
        if event.button:
            self._pick(event)

    def _pick(self, event: MouseEvent) -> None:
        canvas = self.query_one(_PlotCanvas)
        column = event.screen_x - canvas.content_region.x - canvas.margin_left
        self.post_message(self.Picked(canvas.get_coordinate_from_pixel(column, 0)[0]))


def _draw_line(
    canvas: PlotWidget, series: Series, x: Floats, y: Floats, colour: str, width: int
) -> None:
    if series.dashed or series.guide:
        dots = np.linspace(x[0], x[-1], width // 2)
        heights = np.interp(dots, x, y)
        canvas.scatter(dots, heights, marker_style=colour, hires_mode=HiResMode.BRAILLE)
    else:
        canvas.plot(x, y, colour, HiResMode.BRAILLE)
    if series.points and series.low and series.high:
        for position, low, high in zip(x, series.low, series.high, strict=True):
            canvas.plot([position, position], [low, high], colour, HiResMode.BRAILLE)


def _draw_markers(
    canvas: PlotWidget, series: Series, x: Floats, y: Floats, marker: str, colour: str, shift: float
) -> None:
    """Draw a series' markers, offset by `shift` so that overlapping curves both show theirs."""
    if series.guide:
        return
    if not (series.points or series.marks) and len(x) > 1:
        shares = (np.arange(_MARKS_PER_CURVE) + 1 - shift) / _MARKS_PER_CURVE
        positions = x[0] + shares * (x[-1] - x[0])
        x, y = positions, np.interp(positions, x, y)
    canvas.scatter(x, y, marker, colour)


def _build_legend(chart: Chart, styled: Sequence[tuple[Series, str, str]], width: int) -> Text:
    entries = [
        Text.assemble((marker, colour), f" {truncate_line(series.name, min(48, width - 2))}")
        for series, marker, colour in styled
    ]
    if hidden := len(chart.series) - len(styled):
        entries.append(Text(f"and {hidden} more: mark heads to choose", "italic"))
    lines = [Text()]
    for entry in entries:
        if lines[-1] and lines[-1].cell_len + entry.cell_len > width:
            lines.append(Text())
        lines[-1].append_text(entry).append("  ")
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines)
