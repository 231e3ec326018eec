"""95% percentile intervals from resampling records.

The intervals cover the sampling of the test records, and not the variance between training seeds.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from decisiontool.stats.metrics import METRICS, Metric
from decisiontool.stats.scores import Floats, Ints, MetricInputs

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


def estimate_metrics(results: MetricInputs, names: Iterable[str] = METRICS) -> dict[str, Estimate]:
    return _estimate_weighted_sum([results], [1.0], names)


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


def estimate_statistic(statistic: Statistic, record: Ints) -> Estimate:
    """Estimate a statistic that maps counts of shape [samples, fields] to [samples].

    `record` is each field's record, numbered from 0 with no gaps.
    """
    return summarise(resample_statistic(statistic, record))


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
    record = evaluations[0].record
    blocks: dict[str, list[Floats]] = {name: [] for name in names}
    for counts in _draw_counts(record):
        for name, values in blocks.items():
            samples = np.stack([METRICS[name](results, counts) for results in evaluations])
            values.append((np.asarray(weights)[:, None] * samples).sum(axis=0))
    return {name: summarise(np.concatenate(values)) for name, values in blocks.items()}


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


def summarise(values: Floats) -> Estimate:
    """Turn the original value and its resamples into an estimate. Any NaN leaves no interval."""
    if len(values) == 1 or np.isnan(values).any():
        return Estimate(float(values[0]), None, None)
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return Estimate(float(values[0]), float(low), float(high))
