"""Gives each recipe's spread over seeds, by training size and by the flip rate of its log."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from decisiontool import flip_spec
from decisiontool.context import Context
from decisiontool.evaluation.comparison import paired_metrics
from decisiontool.evaluation.comparison.leaderboard import Leaderboard, LeaderboardEntry
from decisiontool.evaluation.comparison.log_evaluations import LogEvaluations
from decisiontool.evaluation.comparison.paired_metrics import MetricDifference, SeedSpread
from decisiontool.evaluation.labelled import results
from decisiontool.runs import seed_groups
from decisiontool_store import logs
from decisiontool_store.tracking.evaluations import Evaluation

_VARIED_SETTINGS = ("flip", "n", "data_sha256")


@dataclass(frozen=True)
class SeedPoint:
    recipe: str
    """The recipe's name without its training size."""
    n: int
    flip: float
    """The mean of the two rates at which its log was simulated."""
    evaluations: list[Evaluation]
    """One evaluation for each seed."""

    def values(self, metric: str) -> list[float]:
        return [results.read_metrics(each)[metric].value for each in self.evaluations]

    def spread(self, metric: str) -> SeedSpread:
        return paired_metrics.summarise_seeds(self.evaluations)[metric]


def load_points(context: Context, board: Leaderboard) -> list[SeedPoint]:
    """Load the points on the board's labelled rows, from its log and from that log's siblings."""
    labelled = (entry for entry in board.entries.values() if not entry.is_estimate)
    hashes = {entry.evaluation.asked_sha256 for entry in labelled if entry.evaluation}
    if board.log is None or not hashes:
        return []
    with context.begin_read() as db:
        siblings = [x for x in logs.list_all(db) if x != board.log and _are_siblings(x, board.log)]
    points: dict[tuple[float, int, str], SeedPoint] = {}
    for log in (*siblings, board.log):  # The board's own log comes last, so that its points win.
        with context.begin_read() as db:
            stored = LogEvaluations.read(db, log)
        flip = fmean(flip_spec.parse_flip_pair(log.settings.get("flip", 0.0)))
        same_rows = [e for e in stored.labelled if e.asked_sha256 in hashes]
        for group in seed_groups.group_seeds(same_rows, stored.runs):
            if group.run is not None and group.run.learner:
                name, n = re.sub(r",n=\d+", "", group.name), group.run.n
                points[flip, -n, name] = SeedPoint(name, n, flip, list(group.by_seed.values()))
    return [points[key] for key in sorted(points)]


def filter_by_heads(points: list[SeedPoint], heads: Sequence[LeaderboardEntry]) -> list[SeedPoint]:
    """Keep the points of these heads' recipes, or all points if no head has a recipe."""
    ids = {entry.evaluation.evaluation_id for entry in heads if entry.evaluation}
    names = {p.recipe for p in points if any(e.evaluation_id in ids for e in p.evaluations)}
    return [point for point in points if point.recipe in names] or points


def _are_siblings(first: logs.Log, second: logs.Log) -> bool:
    """Whether both logs were simulated with the same settings, apart from flips and size."""
    a, b = ({**log.settings, **dict.fromkeys(_VARIED_SETTINGS)} for log in (first, second))
    return first.simulated and second.simulated and a == b


def find_default_baseline(points: Sequence[SeedPoint]) -> str:
    """Return the oldest recipe among those with enough seeds, as `report` does."""
    oldest_first = sorted(points, key=lambda point: point.evaluations[0].created_at)
    return seed_groups.choose_baseline(oldest_first, lambda point: len(point.evaluations)).recipe


def find_baseline_point(
    points: Sequence[SeedPoint], point: SeedPoint, baseline: str
) -> SeedPoint | None:
    """Find the baseline's point at the same training size and flip rate."""
    key = (baseline, point.n, point.flip)
    return next((p for p in points if (p.recipe, p.n, p.flip) == key and p is not point), None)


def compare_points(
    context: Context, point: SeedPoint, other: SeedPoint, metric: str
) -> MetricDifference:
    left, right = point.evaluations, other.evaluations
    return paired_metrics.compare_evaluations(context, left, right, [metric])[1][metric]
