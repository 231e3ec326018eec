"""Builds the data of each chart. The dashboard, `text_plot` and `plotting` draw the charts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.report import formatting
from decisiontool.report.blocks import Axis, Chart, Series

if TYPE_CHECKING:
    from decisiontool.evaluation.cascade_bill import CascadeBill
    from decisiontool.evaluation.comparison.seed_curves import SeedPoint
    from decisiontool.evaluation.inspection import EvaluationCurves
    from decisiontool.logs.activity import LogActivity
    from decisiontool.stats.inference.risk_curve import RiskCurve
    from decisiontool_store.tracking.runs import Run, StoredCheckpoint

_MAX_POINTS = 200
_MIN_ANSWERS = 20


def build_risk_coverage(by_head: Mapping[str, EvaluationCurves]) -> Chart:
    series, highest = [], 0.0
    for name, curves in by_head.items():
        size = len(curves.risk)
        rows = np.unique(np.linspace(0, size - 1, _MAX_POINTS).round().astype(int))
        low, high = (end[rows].tolist() for end in curves.ends) if curves.ends else (None, None)
        x, y = curves.coverage[rows].tolist(), curves.risk[rows].tolist()
        series.append(Series(name, x, y, low, high, dashed=curves.estimated))
        # Scale without the first few answers, where a single error would flatten every curve.
        steady = curves.risk if curves.estimated else curves.risk[min(_MIN_ANSWERS, size - 1) :]
        highest = max(highest, float(steady[steady.size // 20 :].max()))
    x_axis = Axis("share answered", (0, 1), percent=True)
    y_axis = Axis("error rate", (0, min(1.0, 1.08 * highest or 0.01)), percent=True)
    return Chart("Risk against coverage", x_axis, y_axis, series)


def build_cost_curve(bill: CascadeBill) -> Chart:
    """Plot a cascade's accuracy against its cost, or its agreement if there are no outcomes."""
    assert bill.chosen is not None
    has_accuracy, price = bill.chosen.accuracy is not None, 1000 * (bill.cost_per_call or 0)
    points = [x for x in (*bill.curve, bill.chosen) if x.agreement is not None]
    x = [point.called * (price or 1) for point in points]
    y = [(point.accuracy if has_accuracy else point.agreement) or 0.0 for point in points]
    order = np.argsort(x, kind="stable").tolist()
    low, high = ([getattr(points[i], end) for i in order] for end in ("low", "high"))
    ends = (low, high) if has_accuracy else (None, None)
    series = [
        Series("other thresholds", [x[i] for i in order], [y[i] for i in order], *ends),
        Series(f"policy {bill.policy}", x[-1:], y[-1:], marks=True),
    ]
    title = "dollars for 1,000 cases" if price else "share sent to the model"
    x_axis = Axis(title, (0, price or 1), percent=not price)
    bottom, top = np.floor(20 * min(y) - 0.2) / 20, np.ceil(20 * max(y) + 0.2) / 20
    measure, share = ("Accuracy", "right") if has_accuracy else ("Agreement", "like the model's")
    y_axis = Axis(f"share {share}", (max(float(bottom), 0), min(float(top), 1)), percent=True)
    return Chart(f"{measure} against cost", x_axis, y_axis, series)


def build_reliability(by_head: Mapping[str, EvaluationCurves]) -> Chart:
    series = [
        Series(
            name,
            [b.confidence for b in curves.bins],
            [b.accuracy.value for b in curves.bins],
            dashed=curves.estimated,
            points=True,
            counts=[b.n for b in curves.bins],
        )
        for name, curves in by_head.items()
    ]
    low = max(0, np.floor(10 * min(line.x[0] for line in series)) / 10 - 0.1) if series else 0
    ideal = Series("perfect", [low, 1], [low, 1], guide=True)
    x_axis = Axis("confidence", (low, 1), percent=True)
    return Chart("Reliability", x_axis, Axis("accuracy", (0, 1), percent=True), [ideal, *series])


def build_threshold_charts(curve: RiskCurve | None, estimated: bool) -> tuple[Chart, Chart]:
    """Return charts of the automated share and its error rate, at each step of the threshold."""
    from decisiontool.policies.manual_thresholds import THRESHOLD_STEPS

    taken, wrong, highest = [], [], 0.01
    if curve is not None:
        # For each step, find the last point of the curve whose confidence reaches that step.
        points = np.searchsorted(-curve.thresholds, -np.array(THRESHOLD_STEPS), side="right") - 1
        x = np.flatnonzero(points >= 0).tolist()
        taken = [Series("automated", x, (curve.kept[points[x]] / curve.kept[-1]).tolist())]
        wrong = [Series("wrong", x, curve.risk[points[x]].tolist(), dashed=estimated)]
        highest = max(highest, min(1.0, 1.1 * max(wrong[0].y)))
    ticks = {float(THRESHOLD_STEPS.index(t)): f"{t:g}" for t in (0.0, 0.25, 0.5, 0.75, 0.9, 0.99)}
    axis = Axis("threshold", (0, len(THRESHOLD_STEPS) - 1), ticks)
    return (
        Chart("Automated", axis, Axis("share", (0, 1), percent=True), taken),
        Chart("Among those", axis, Axis("error rate", (0, highest), percent=True), wrong),
    )


def build_selection_curves(curves: Sequence[tuple[Run, Sequence[StoredCheckpoint]]]) -> Chart:
    series, selected = [], []
    for run, points in curves:
        series.append(
            Series(run.name, [float(p.step) for p in points], [p.criterion for p in points])
        )
        selected += [point for point in points if point.step == run.selected_step]
    chosen = Series(
        "chosen step", [p.step for p in selected], [p.criterion for p in selected], marks=True
    )
    return Chart("Selection", Axis("step"), Axis("held-out log-likelihood"), [*series, chosen])


def build_learning_curve(points: Sequence[SeedPoint], metric: str, flip: float) -> Chart:
    subset = [point for point in points if point.flip == flip]
    sizes = sorted({point.n for point in subset})
    axis = Axis("interactions", ticks={n: f"{n:,}" for n in sizes}, log=True)
    title = f"Against N, at a flip rate of {flip:g}" if flip else "Against N"
    return _build_range_chart(title, axis, subset, lambda point: point.n, metric)


def build_noise_curve(points: Sequence[SeedPoint], metric: str, n: int) -> Chart:
    subset = [point for point in points if point.n == n]
    axis = Axis("flip rate", ticks={x: f"{x:g}" for x in sorted({point.flip for point in subset})})
    return _build_range_chart(
        f"Against the flip rate, at N {n:,}", axis, subset, lambda p: p.flip, metric
    )


def find_fullest_slices(points: Sequence[SeedPoint]) -> tuple[float, int]:
    """Return the flip rate that has the most sizes, and the size that has the most flip rates."""
    pairs = {(point.flip, point.n) for point in points}
    flip = min((f for f, _ in pairs), key=lambda f: (-sum(x == f for x, _ in pairs), f))
    return flip, max((n for _, n in pairs), key=lambda n: (sum(x == n for _, x in pairs), n))


def _build_range_chart(
    title: str,
    axis: Axis,
    points: Sequence[SeedPoint],
    get_x: Callable[[SeedPoint], float],
    metric: str,
) -> Chart:
    by_recipe: defaultdict[str, list[SeedPoint]] = defaultdict(list)
    for point in sorted(points, key=lambda p: (p.recipe, get_x(p))):
        by_recipe[point.recipe].append(point)
    series = []
    for name, subset in by_recipe.items():
        spreads = [point.spread(metric) for point in subset]
        y, low, high = zip(*((s.mean, s.min, s.max) for s in spreads), strict=True)
        series.append(Series(name, list(map(get_x, subset)), y, low, high, points=True))
    return Chart(title, axis, Axis(formatting.format_metric_name(metric)), series)


def build_outcome_timeline(activity: LogActivity) -> Chart:
    periods = activity.over_time
    x = list(map(float, range(len(periods))))
    rates = [np.nan if p.success_rate is None else p.success_rate for p in periods]
    series = [
        Series("right, of those answered", x, rates, points=True),
        Series("pending", x, [p.pending_share for p in periods], points=True),
    ]
    if activity.total.deferred:
        deferred = [p.deferred / p.interactions for p in periods]
        series.append(Series("deferred", x, deferred, points=True))
    stride = -(-len(periods) // 5)
    ticks = {float(i): period.name for i, period in enumerate(periods) if i % stride == 0}
    axis = Axis("from row" if activity.unit == "rows" else activity.unit, ticks=ticks)
    return Chart("Outcomes over time", axis, Axis("share", (0, 1), percent=True), series)
