"""How numbers are named and written."""

from __future__ import annotations

from typing import TYPE_CHECKING

from decisiontool.report.blocks import Cell

if TYPE_CHECKING:
    from decisiontool.stats.bootstrap import Estimate
    from decisiontool.workflows.compare import Difference, Spread

_TITLES = {"macro_f1": "macro F1", "ece": "ECE", "brier": "Brier", "nll": "NLL", "aurc": "AURC"}
_COVERAGE = "coverage_at_"


def title(metric: str) -> str:
    if metric.startswith(_COVERAGE):
        return f"coverage@{float(metric.removeprefix(_COVERAGE)):.0%}"
    return _TITLES.get(metric, metric)


def number(value: float | None, metric: str = "", sign: str = "") -> str:
    # A good head's AURC is a few thousandths, so it needs a fourth place.
    return "n/a" if value is None else f"{value:{sign}z.{4 if metric == 'aurc' else 3}f}"


def interval(estimate: Estimate | Difference, metric: str = "", sign: str = "") -> str:
    if estimate.low is None:
        return ""
    return f"[{number(estimate.low, metric, sign)}, {number(estimate.high, metric, sign)}]"


def estimate_cell(estimate: Estimate | Difference, metric: str, sign: str = "") -> Cell:
    return Cell(number(estimate.value, metric, sign), interval(estimate, metric, sign))


def spread_cell(spread: Spread, metric: str, seeds: int) -> Cell:
    """One seed has no range, and is shown with none."""
    ends = f"({number(spread.min, metric)}-{number(spread.max, metric)})"
    return Cell(number(spread.mean, metric), ends if seeds > 1 else "")
