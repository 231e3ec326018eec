"""Formats metric names, numbers and intervals, so that every page writes them the same way."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, TypeAlias

from decisiontool.report.blocks import Cell
from decisiontool.stats.metrics import ENTROPY_SUFFIX

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.paired_metrics import MetricDifference, SeedSpread
    from decisiontool.stats.bootstrap import Estimate
    from decisiontool.stats.proportions import Share

    _Estimate: TypeAlias = Estimate | MetricDifference | Share

_TITLES = {
    "macro_f1": "macro F1",
    "soft_nll": "soft NLL",
    "soft_brier": "soft Brier",
    "brier": "Brier",
    "pr_auc": "PR-AUC",
    "tbd_rate": "TBD rate",
    **{name: name.upper() for name in ("ece", "nll", "aurc", "rps", "mae")},
    **{f"{name}_ece": f"{name} ECE" for name in ("channel", "mapped", "backward")},
}
_DECIMALS = {
    # A good head's AURC is a few thousandths, so it needs a fourth decimal.
    **dict.fromkeys(("aurc", f"aurc{ENTROPY_SUFFIX}"), 4),
    **dict.fromkeys(("epochs", "selected_epochs"), 1),
    **dict.fromkeys(("steps", "selected_step", "clipped", "weights"), 0),
}
_COVERAGE_PREFIX = "coverage_at_"


def format_metric_name(metric: str) -> str:
    if metric.endswith(ENTROPY_SUFFIX):
        return f"{format_metric_name(metric.removesuffix(ENTROPY_SUFFIX))} by entropy"
    if metric.startswith(_COVERAGE_PREFIX):
        return f"coverage@{float(metric.removeprefix(_COVERAGE_PREFIX)):.0%}"
    return _TITLES.get(metric, metric.replace("_", " "))


def format_number(value: float | None, metric: str = "", sign: str = "") -> str:
    """Format a value with its metric's decimals. `sign` is "+" for a difference."""
    if value is None or math.isnan(value):
        return "n/a"
    # A difference that rounds to 0 keeps its sign, which shows whether an interval includes 0.
    zero_flag = "" if sign and abs(value) > 1e-9 else "z"
    return f"{value:{sign}{zero_flag}.{_DECIMALS.get(metric, 3)}f}"


def format_row_count(size: float) -> str:
    return f"{size:.3g}" if size < 100 else f"{size:,.0f}"


def format_counts(*counts: int) -> list[str]:
    return [f"{count:,}" for count in counts]


def format_percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1%}"


def format_dollars(value: float) -> str:
    """Show cents, or two significant digits of a smaller amount."""
    decimals = max(2, 1 - math.floor(math.log10(abs(value)))) if value else 2
    return f"${value:,.{decimals}f}"


def format_confidence(value: float | None) -> str:
    """Format a probability with two significant digits of its gap to 1, where thresholds lie."""
    if value is None:
        return "none"
    decimals = next((n for n in range(3, 12) if 1 - value >= 10 ** (1 - n) or value == 1), 12)
    return f"{value:.{decimals}f}"


def format_option(prefix: str | None, option: str) -> str:
    """Return an option's name, after its question or label if there is one."""
    return f"{prefix}: {option}" if prefix else option


def format_live(name: object, live: bool) -> str:
    return f"{name} (live)" if live else str(name)


def mark_estimate(text: str, estimated: bool) -> str:
    return f"~{text}" if estimated else text


def format_bounds(low: float | None, high: float | None, metric: str = "", sign: str = "") -> str:
    """Return "[low, high]", or "" if there is no interval."""
    if low is None:
        return ""
    return f"[{format_number(low, metric, sign)}, {format_number(high, metric, sign)}]"


def format_interval(estimate: _Estimate, metric: str = "", sign: str = "") -> str:
    return format_bounds(estimate.low, estimate.high, metric, sign)


def format_estimate(estimate: _Estimate, metric: str = "", sign: str = "") -> Cell:
    """Return a value with its interval. `str()` of the cell suits a sentence."""
    return Cell(
        format_number(estimate.value, metric, sign), format_interval(estimate, metric, sign)
    )


def split_estimate(estimate: _Estimate, metric: str = "", sign: str = "") -> list[str]:
    """Return a value and its interval, for two separate columns."""
    cell = format_estimate(estimate, metric, sign)
    return [cell.text, cell.detail or "n/a"]


def format_spread(spread: SeedSpread, metric: str, seeds: int) -> Cell:
    """Return the mean over seeds, with their range if there is more than one seed."""
    ends = f"({format_number(spread.min, metric)}-{format_number(spread.max, metric)})"
    return Cell(format_number(spread.mean, metric), ends if seeds > 1 else "")
