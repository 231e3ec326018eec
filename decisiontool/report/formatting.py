"""How numbers are named and written."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from decisiontool.report.blocks import Cell
from decisiontool.stats.metrics import ENTROPY_SUFFIX

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.paired_metrics import MetricDifference, SeedSpread
    from decisiontool.stats.bootstrap import Estimate
    from decisiontool.stats.proportions import Share

_TITLES = {
    **{"macro_f1": "macro F1", "ece": "ECE", "brier": "Brier", "nll": "NLL", "aurc": "AURC"},
    **{"rps": "RPS", "mae": "MAE", "pr_auc": "PR-AUC"},
    **{"soft_nll": "soft NLL", "soft_brier": "soft Brier"},
    "tbd_rate": "TBD rate",
    **{f"{name}_ece": f"{name} ECE" for name in ("channel", "mapped", "backward")},
}
_PLACES = {
    # A good head's AURC is a few thousandths, so it needs a fourth place.
    **dict.fromkeys(("aurc", f"aurc{ENTROPY_SUFFIX}"), 4),
    **dict.fromkeys(("epochs", "selected_epochs"), 1),
    **dict.fromkeys(("steps", "selected_step", "clipped", "weights"), 0),
}
_COVERAGE = "coverage_at_"


def format_metric_name(metric: str) -> str:
    if metric.endswith(ENTROPY_SUFFIX):
        return f"{format_metric_name(metric.removesuffix(ENTROPY_SUFFIX))} by entropy"
    if metric.startswith(_COVERAGE):
        return f"coverage@{float(metric.removeprefix(_COVERAGE)):.0%}"
    return _TITLES.get(metric, metric.replace("_", " "))


def format_number(value: float | None, metric: str = "", sign: str = "") -> str:
    if value is None or math.isnan(value):
        return "n/a"
    # A difference keeps a sign that rounds away: it says on which side of 0 an interval ends.
    tiny = "" if sign and abs(value) > 1e-9 else "z"
    return f"{value:{sign}{tiny}.{_PLACES.get(metric, 3)}f}"


def format_row_count(size: float) -> str:
    return f"{size:.3g}" if size < 100 else f"{size:,.0f}"


def format_interval(estimate: Estimate | MetricDifference, metric: str = "", sign: str = "") -> str:
    if estimate.low is None:
        return ""
    return f"[{format_number(estimate.low, metric, sign)}, {format_number(estimate.high, metric, sign)}]"


def format_estimate(estimate: Estimate | MetricDifference, metric: str, sign: str = "") -> Cell:
    return Cell(
        format_number(estimate.value, metric, sign), format_interval(estimate, metric, sign)
    )


def format_share(share: Share) -> Cell:
    ends = f"[{format_number(share.low)}, {format_number(share.high)}]"
    return Cell(format_number(share.value), ends if share.of else "")


def format_spread(spread: SeedSpread, metric: str, seeds: int) -> Cell:
    """One seed has no range, and is shown with none."""
    ends = f"({format_number(spread.min, metric)}-{format_number(spread.max, metric)})"
    return Cell(format_number(spread.mean, metric), ends if seeds > 1 else "")
