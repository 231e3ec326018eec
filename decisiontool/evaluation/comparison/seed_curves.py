"""Each recipe's spread over seeds, against N and against the flip rate of its log."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from decisiontool import flip_spec
from decisiontool.context import Context, begin_read
from decisiontool.evaluation.comparison import paired_metrics
from decisiontool.evaluation.comparison.leaderboard import Leaderboard, LeaderboardEntry
from decisiontool.evaluation.comparison.paired_metrics import MetricDifference, SeedSpread
from decisiontool.evaluation.labelled import results
from decisiontool.runs import seed_groups
from decisiontool_store import logs
from decisiontool_store.tracking import evaluations, runs
from decisiontool_store.tracking.evaluations import Evaluation

_MAY_DIFFER = ("flip", "n", "data_sha256")


@dataclass(frozen=True)
class SeedPoint:
    recipe: str
    """Without its N."""
    n: int
    flip: float
    """The mean of the two rates at which its log was simulated."""
    evaluations: list[Evaluation]
    """One for each seed."""

    def values(self, metric: str) -> list[float]:
        return [results.read_metrics(each)[metric].value for each in self.evaluations]

    def spread(self, metric: str) -> SeedSpread:
        return SeedSpread.from_values(self.values(metric))


def load_points(context: Context, board: Leaderboard) -> list[SeedPoint]:
    """On the board's labelled rows, from its log and those that differ only in flips or size."""
    hashes = {
        e.evaluation.data_sha256
        for e in board.entries.values()
        if e.evaluation and not e.is_estimate
    }
    if board.log is None or not hashes:
        return []
    with begin_read(context) as db:
        family = [
            log for log in logs.list_all(db) if log == board.log or _are_siblings(log, board.log)
        ]
        by_id = {run.run_id: run for run in runs.list_all(db)}
    found: dict[tuple[str, float, int], SeedPoint] = {}
    for log in sorted(family, key=lambda each: each == board.log):
        with begin_read(context) as db:
            own = [e for e in evaluations.list_all(db, log.log_id) if e.data_sha256 in hashes]
        flip = fmean(flip_spec.parse_flip_pair(log.settings.get("flip", 0.0)))
        for group in seed_groups.group_seeds(own, by_id):
            if group.run is not None and group.run.learner:
                name = re.sub(r",n=\d+", "", group.name)
                point = SeedPoint(name, group.run.n, flip, list(group.by_seed.values()))
                found[name, flip, point.n] = point
    return [found[key] for key in sorted(found, key=lambda key: (key[1], -key[2], key[0]))]


def filter_by_heads(every: list[SeedPoint], heads: Sequence[LeaderboardEntry]) -> list[SeedPoint]:
    """Only the recipes of these heads, unless none of them has one."""
    ids = {entry.evaluation.evaluation_id for entry in heads if entry.evaluation}
    names = {p.recipe for p in every if any(e.evaluation_id in ids for e in p.evaluations)}
    return [point for point in every if point.recipe in names] or every


def _are_siblings(first: logs.Log, second: logs.Log) -> bool:
    ours, theirs = (
        {k: v for k, v in x.settings.items() if k not in _MAY_DIFFER} for x in (first, second)
    )
    return first.simulated and second.simulated and ours == theirs


def find_default_baseline(every: Sequence[SeedPoint]) -> str:
    """As in `report`: the first recipe to be trained, among those with enough seeds."""
    oldest_first = sorted(every, key=lambda point: point.evaluations[0].created_at)
    return seed_groups.choose_baseline(oldest_first, lambda point: len(point.evaluations)).recipe


def find_baseline_point(
    every: Sequence[SeedPoint], point: SeedPoint, baseline: str
) -> SeedPoint | None:
    """The baseline at the same N and flip rate."""
    wanted = (baseline, point.n, point.flip)
    return next((p for p in every if (p.recipe, p.n, p.flip) == wanted and p is not point), None)


def compare_points(
    context: Context, point: SeedPoint, other: SeedPoint, metric: str
) -> MetricDifference:
    _, gaps = paired_metrics.compare_evaluations(
        context, point.evaluations, other.evaluations, [metric]
    )
    return gaps[metric]
