"""A small chart in plain characters, for a terminal that is not the dashboard."""

import numpy as np

from decisiontool.report.blocks import MARKERS, Chart

_ROWS, _MOST_COLUMNS, _MARGIN = 10, 64, 8


def render_lines(chart: Chart, width: int) -> list[str]:
    """Both axes must have limits. Where curves cross, the first is on top."""
    assert chart.x.limits and chart.y.limits
    (left, right), (bottom, top) = chart.x.limits, chart.y.limits
    columns = max(10, min(_MOST_COLUMNS, width - _MARGIN - 1))
    grid, places = [[" "] * columns for _ in range(_ROWS)], np.linspace(left, right, columns)
    marked = list(zip(MARKERS, chart.series, strict=False))
    for marker, series in reversed(marked):
        values = np.interp(places, series.x, series.y, left=np.nan)
        for column, row in enumerate((top - values) / (top - bottom) * (_ROWS - 1)):
            if row > -0.5 and not (series.dashed and column % 2):
                grid[round(row)][column] = marker
    drawn = []
    for row, cells in enumerate(grid):
        tick = (
            chart.y.format_value(top - row * (top - bottom) / (_ROWS - 1)) if row % 3 == 0 else ""
        )
        drawn.append(f"{tick:>{_MARGIN - 2}} {'┤' if tick else '│'}{''.join(cells)}")
    ends = chart.x.format_value(left), chart.x.format_value(right)
    below = ends[0] + chart.x.title.center(columns - len("".join(ends))) + ends[1]
    drawn += [" " * (_MARGIN - 1) + "└" + "─" * columns, " " * _MARGIN + below]
    return drawn + [f"{' ' * _MARGIN}{marker} {series.name}" for marker, series in marked]
