"""95% intervals from resampling records.

A resample can't hold a kind of record that the sample lacks, such as an error among ten right
answers. A metric's percentile interval is therefore widened by how far such records could move it.

The intervals cover the sampling of the test records, and not the variance between training seeds.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np

from decisiontool.stats import metrics
from decisiontool.stats.metrics import METRICS, Metric
from decisiontool.stats.proportions import count_effective_units
from decisiontool.stats.scores import MIN_PROBABILITY, MetricInputs
from decisiontool_runtime.arrays import Floats, Ints

Statistic = Callable[[Floats], Floats]

RESAMPLES = 1000

# From this many fields on, an interval is narrow, and a fifth of the resamples locates its ends
# well.
_MANY_FIELDS = 50_000

# Resampling in blocks bounds memory, and keeps a block's arrays in the processor's cache.
_CELLS_PER_BLOCK = 200_000
_MIN_BLOCK = 8  # Some metrics sort the fields once for each block.


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its 95% interval."""

    value: float
    low: float | None
    """None, as is `high`, where there is no interval, such as for a single record."""
    high: float | None


@dataclass(frozen=True)
class Slack:
    """How far kinds of record that the sample lacks could move a metric, and the metric's range."""

    down: float = 0.0
    up: float = 0.0
    floor: float = -math.inf
    ceiling: float = math.inf

    @classmethod
    def from_share(cls, value: float, share: float, ceiling: float = 1.0) -> "Slack":
        """Let `share` of the records score anywhere from 0 to `ceiling`."""
        return cls(share * value, share * (ceiling - value), 0.0, ceiling)

    @classmethod
    def from_sum(cls, terms: Iterable[tuple[float, "Slack"]]) -> "Slack":
        """Return the slack of a weighted sum of metrics. No weight may be 0."""
        total = np.zeros(4)
        for weight, x in terms:
            mirrored = (x.up, x.down, -x.ceiling, -x.floor)
            total += abs(weight) * np.array(astuple(x) if weight > 0 else mirrored)
        return cls(*total.tolist())


NO_SLACK = Slack()


def bound_absent_share(*sizes: float) -> float:
    """Return the largest share of cases that a sample misses entirely at least 2.5% of the time.

    For a metric that is a mean over classes, give the number of records in each class. The rarest
    class then counts for as much as any other.
    """
    return float(max(1 - 0.025 ** (1 / sum(sizes)), (1 - 0.025 ** (1 / min(sizes))) / len(sizes)))


def measure_slack(name: str, results: MetricInputs) -> Slack:
    """Return the slack of one of the `METRICS`."""
    ones, units = np.ones((1, len(results.record))), count_effective_units(results.record)
    value, share = float(METRICS[name](results, ones)[0]), bound_absent_share(units)
    if name == "brier":
        return Slack.from_share(value, share, 2.0)
    if name == "nll":
        # The loss has no useful maximum. A wrong answer leaves gold at most 1 - confidence, and
        # usually far less, so an absent record is taken to lose twice what that limit would cost.
        wrong = 2 * -np.log(np.maximum(1 - results.confidence, MIN_PROBABILITY)).mean()
        return Slack(share * value, share * max(float(wrong), value), 0.0)
    if name == "macro_f1":
        sizes = np.bincount(np.concatenate([results.gold, results.predicted]))
        sizes = sizes[sizes > 0] * units / sizes.sum()
        return Slack.from_share(value, bound_absent_share(*sizes))
    if name.startswith("aurc"):
        # An error among the most confident answers counts for more than its share of the rows.
        return Slack.from_share(value, min(2 * share, 1.0))
    if name in metrics.COVERAGE_LIMITS:
        rank, limit = metrics.COVERAGE_LIMITS[name]
        tied, errors = metrics.sum_by_tie(rank(results), ones / ones.size, 1 - results.correct)
        accepted, risked = tied.cumsum(), errors.cumsum()
        # The absent records could be the most confident, and either all wrong or all right.
        low = (accepted * (risked + share <= limit * accepted)).max()
        high = (accepted * (risked <= limit * (accepted + share) + 1e-12)).max()
        return Slack(value - low * (1 - share), high + share * (1 - high) - value, 0.0, 1.0)
    return Slack.from_share(value, share)


def estimate_metrics(results: MetricInputs, names: Iterable[str] = METRICS) -> dict[str, Estimate]:
    estimates = _estimate_weighted_sum([results], [1.0], names)
    if "ece" in estimates and estimates["ece"].low is not None:
        estimates["ece"] = replace(estimates["ece"], low=_bound_ece_below(results))
    return estimates


def _bound_ece_below(results: MetricInputs) -> float:
    """Return the low end for ECE, which sampling noise raises even for a calibrated head.

    By the triangle inequality, the noise adds at most the sum of the errors in the bins' gaps.
    """
    size, gaps = len(results.record), results.correct - results.confidence
    bins = np.eye(metrics.ECE_BINS)[metrics.confidence_bin(results.confidence)] * gaps[:, None]
    by_bin = resample_statistic(lambda n: n @ bins / n.sum(axis=1)[:, None], results.record)
    noise = np.percentile(abs(by_bin[1:] - by_bin[0]).sum(axis=1), 97.5)
    share = bound_absent_share(count_effective_units(results.record))
    return max(float(abs(bins.sum(axis=0)).sum() / size - np.hypot(noise, share)), 0.0)


def estimate_differences(
    first: Sequence[MetricInputs], second: Sequence[MetricInputs], names: Iterable[str] = METRICS
) -> dict[str, Estimate]:
    """Estimate the mean of each metric over `first`, minus its mean over `second`.

    The difference is paired, so all the evaluations must list the same records in the same order.
    """
    weights = [1 / len(first)] * len(first) + [-1 / len(second)] * len(second)
    return _estimate_weighted_sum([*first, *second], weights, names)


def estimate_mean(values: Floats, weights: Floats, record: Ints) -> Estimate:
    """Estimate the weighted mean of `values`. All three arrays are [fields]."""
    weighted = values * weights
    return estimate_statistic(lambda counts: counts @ weighted / (counts @ weights), record)


def estimate_statistic(statistic: Statistic, record: Ints, slack: Slack = NO_SLACK) -> Estimate:
    """Estimate a statistic that maps counts of shape [samples, fields] to [samples].

    `record` is each field's record, numbered from 0 with no gaps.
    """
    return summarise(resample_statistic(statistic, record), slack)


def resample_statistic(statistic: Statistic, record: Ints, stream: int = 0) -> Floats:
    """Return the statistic of the original data, followed by that of each resample."""
    return np.concatenate([statistic(counts) for counts in _draw_counts(record, stream)])


def resample_metric(results: MetricInputs, metric: Metric, stream: int = 0) -> Floats:
    """Return the metric of the original data, followed by that of each resample.

    Results of the same records get the same resamples, so their difference is paired. Give each
    independent set of records its own `stream`.
    """
    return resample_statistic(partial(metric, results), results.record, stream)


def _estimate_weighted_sum(
    evaluations: Sequence[MetricInputs], weights: Sequence[float], names: Iterable[str]
) -> dict[str, Estimate]:
    # A file of predictions has no texts, so only another evaluation shows which rows are copies.
    record = min((results.record for results in evaluations), key=np.max)
    evaluations = [replace(results, record=record) for results in evaluations]
    blocks: dict[str, list[Floats]] = {name: [] for name in names}
    for counts in _draw_counts(record):
        for name, values in blocks.items():
            samples = np.stack([METRICS[name](results, counts) for results in evaluations])
            values.append((np.asarray(weights)[:, None] * samples).sum(axis=0))
    estimates = {}
    for name, values in blocks.items():
        slacks = (measure_slack(name, results) for results in evaluations)
        slack = Slack.from_sum(zip(weights, slacks, strict=True))
        estimates[name] = summarise(np.concatenate(values), slack)
    return estimates


def _draw_counts(record: Ints, stream: int = 0) -> Iterator[Floats]:
    """Yield blocks of [samples, fields] counts: the original data first, then the resamples."""
    yield np.ones((1, len(record)))
    records = int(record.max()) + 1
    if records < 2:
        return
    # The seed is fixed, so that the same results always get the same interval.
    generator = np.random.default_rng(stream)
    block = max(_MIN_BLOCK, _CELLS_PER_BLOCK // len(record))
    resamples = RESAMPLES if len(record) < _MANY_FIELDS else RESAMPLES // 5
    for start in range(0, resamples, block):
        draws = generator.integers(records, size=(min(block, resamples - start), records))
        times = np.stack([np.bincount(row, minlength=records) for row in draws])
        yield times.take(record, axis=1).astype(np.float64)


def summarise(values: Floats, slack: Slack = NO_SLACK) -> Estimate:
    """Turn the original value and its resamples into an estimate. Any NaN leaves no interval.

    Each side's margin combines the resamples' and the slack's in quadrature. For a proportion, the
    result is close to Wilson's interval.
    """
    if len(values) == 1 or np.isnan(values).any():
        return Estimate(float(values[0]), None, None)
    value, (low, high) = float(values[0]), np.percentile(values[1:], [2.5, 97.5]).tolist()
    if slack != NO_SLACK:
        # A biased metric's resamples lie to one side of its value, and the truth to the other.
        bias = float(values[1:].mean()) - value
        low = max(
            value - math.hypot(max(value - low + 2 * max(bias, 0), 0), slack.down), slack.floor
        )
        high = min(
            value + math.hypot(max(high - value - 2 * min(bias, 0), 0), slack.up), slack.ceiling
        )
    return Estimate(value, low, high)
