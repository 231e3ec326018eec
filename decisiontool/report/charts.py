"""What each chart shows, apart from how it is drawn: in the dashboard, as text or by matplotlib."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.report import formatting
from decisiontool.report.blocks import Axis, Chart, Series

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.seed_curves import SeedPoint
    from decisiontool.evaluation.inspection import EvaluationCurves
    from decisiontool.logs.activity import LogActivity
    from decisiontool.stats.risk_control import RiskCurve
    from decisiontool_store.tracking.runs import Run, StoredCheckpoint

_MOST_POINTS = 200
_FEWEST_KEPT = 20


def build_risk_coverage(shapes: Mapping[str, EvaluationCurves]) -> Chart:
    series, highest = [], 0.0
    for name, shape in shapes.items():
        size = len(shape.risk)
        rows = np.unique(np.linspace(0, size - 1, _MOST_POINTS).round().astype(int))
        low, high = (each[rows].tolist() for each in shape.ends) if shape.ends else (None, None)
        x, y = shape.coverage[rows].tolist(), shape.risk[rows].tolist()
        series.append(Series(name, x, y, low, high, dashed=shape.estimated))
        # One error among the first few answers would flatten every curve.
        steady = shape.risk[min(_FEWEST_KEPT, size - 1) * (not shape.estimated) :]
        highest = max(highest, float(steady[steady.size // 20 :].max()))
    x_axis = Axis("share answered", (0, 1), percent=True)
    y_axis = Axis("error rate", (0, min(1.0, 1.08 * highest or 0.01)), percent=True)
    return Chart("Risk against coverage", x_axis, y_axis, series)


def build_reliability(shapes: Mapping[str, EvaluationCurves]) -> Chart:
    series = [
        Series(
            name,
            [each.confidence for each in shape.bins],
            [each.accuracy.value for each in shape.bins],
            dashed=shape.estimated,
            points=True,
            counts=[each.n for each in shape.bins],
        )
        for name, shape in shapes.items()
    ]
    low = np.floor(10 * min(each.x[0] for each in series)) / 10 - 0.1 if series else 0
    ideal = Series("perfect", [max(low, 0), 1], [max(low, 0), 1], guide=True)
    x_axis = Axis("confidence", (max(low, 0), 1), percent=True)
    return Chart("Reliability", x_axis, Axis("accuracy", (0, 1), percent=True), [ideal, *series])


def build_threshold_charts(curve: RiskCurve | None, estimated: bool) -> tuple[Chart, Chart]:
    """The share that is automated and its error rate, along the stops of a threshold."""
    from decisiontool.policies.manual_thresholds import THRESHOLD_STEPS

    taken, wrong, highest = [], [], 0.01
    if curve is not None:
        # For each stop, the last point that it still takes.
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
    series = []
    for run, points in curves:
        x, y = [float(p.step) for p in points], [p.criterion for p in points]
        series.append(Series(run.name, x, y))
    kept = [
        (p.step, p.criterion) for run, own in curves for p in own if p.step == run.selected_step
    ]
    chosen = Series("chosen step", [x for x, _ in kept], [y for _, y in kept], marks=True)
    return Chart("Selection", Axis("step"), Axis("held-out log-likelihood"), [*series, chosen])


def build_learning_curve(points: Sequence[SeedPoint], metric: str, flip: float) -> Chart:
    own = [point for point in points if point.flip == flip]
    sizes = sorted({point.n for point in own})
    axis = Axis("interactions", ticks={n: f"{n:,}" for n in sizes}, log=True)
    title = f"Against N{f', at a flip rate of {flip:g}' * bool(flip)}"
    return _ranges(title, axis, own, lambda point: point.n, metric)


def build_noise_curve(points: Sequence[SeedPoint], metric: str, n: int) -> Chart:
    own = [point for point in points if point.n == n]
    axis = Axis("flip rate", ticks={x: f"{x:g}" for x in sorted({point.flip for point in own})})
    return _ranges(f"Against the flip rate, at N {n:,}", axis, own, lambda p: p.flip, metric)


def find_fullest_slices(points: Sequence[SeedPoint]) -> tuple[float, int]:
    """The flip rate that has the most sizes, and the size that has the most flip rates."""
    pairs = {(point.flip, point.n) for point in points}
    flip = min((f for f, _ in pairs), key=lambda f: (-sum(x == f for x, _ in pairs), f))
    return flip, max((n for _, n in pairs), key=lambda n: (sum(x == n for _, x in pairs), n))


def _ranges(
    title: str,
    axis: Axis,
    points: Sequence[SeedPoint],
    place: Callable[[SeedPoint], float],
    metric: str,
) -> Chart:
    by_recipe: defaultdict[str, list[SeedPoint]] = defaultdict(list)
    for point in sorted(points, key=lambda each: (each.recipe, place(each))):
        by_recipe[point.recipe].append(point)
    series = []
    for name, own in by_recipe.items():
        spreads = [point.spread(metric) for point in own]
        y, low, high = ([getattr(s, key) for s in spreads] for key in ("mean", "min", "max"))
        series.append(Series(name, list(map(place, own)), y, low, high, points=True))
    return Chart(title, axis, Axis(formatting.format_metric_name(metric)), series)


def build_outcome_timeline(found: LogActivity) -> Chart:
    periods = found.over_time
    places = list(map(float, range(len(periods))))
    rates = [np.nan if p.success_rate is None else p.success_rate for p in periods]
    series = [
        Series("right, of those answered", places, rates, points=True),
        Series("pending", places, [p.pending_share for p in periods], points=True),
    ]
    if found.total.deferred:
        deferred = [p.deferred / p.interactions for p in periods]
        series.append(Series("deferred", places, deferred, points=True))
    every = -(-len(periods) // 5)
    ticks = {float(i): period.name for i, period in enumerate(periods) if i % every == 0}
    axis = Axis("from row" if found.unit == "rows" else found.unit, ticks=ticks)
    return Chart("Outcomes over time", axis, Axis("share", (0, 1), percent=True), series)
