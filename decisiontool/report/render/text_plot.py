"""Draws a small chart in plain characters, for the output of a command."""

import numpy as np

from decisiontool.report.blocks import MARKERS, Chart

_ROWS, _MAX_COLUMNS, _MARGIN = 10, 64, 8


def render_lines(chart: Chart, width: int) -> list[str]:
    """Return the chart's lines. Both axes must have limits.

    Marks are drawn on top, and then the first series.
    """
    assert chart.x.limits and chart.y.limits
    (left, right), (bottom, top) = chart.x.limits, chart.y.limits
    columns = max(10, min(_MAX_COLUMNS, width - _MARGIN - 1))
    grid, x = [[" "] * columns for _ in range(_ROWS)], np.linspace(left, right, columns)
    marked = list(zip(MARKERS, chart.series, strict=False))
    for marker, series in sorted(marked, key=lambda pair: not pair[1].marks)[::-1]:
        values = np.interp(x, series.x, series.y, left=np.nan)
        if series.marks:
            values = np.full(columns, np.nan)
            values[np.abs(x[:, None] - series.x).argmin(axis=0)] = series.y
        for column, row in enumerate((top - values) / (top - bottom) * (_ROWS - 1)):
            if row > -0.5 and not (series.dashed and column % 2):
                grid[round(row)][column] = marker
    lines = []
    for row, cells in enumerate(grid):
        tick = (
            chart.y.format_value(top - row * (top - bottom) / (_ROWS - 1)) if row % 3 == 0 else ""
        )
        lines.append(f"{tick:>{_MARGIN - 2}} {'┤' if tick else '│'}{''.join(cells)}")
    ends = chart.x.format_value(left), chart.x.format_value(right)
    below = ends[0] + chart.x.title.center(columns - len("".join(ends))) + ends[1]
    lines += [" " * (_MARGIN - 1) + "└" + "─" * columns, " " * _MARGIN + below]
    return lines + [f"{' ' * _MARGIN}{marker} {series.name}" for marker, series in marked]
