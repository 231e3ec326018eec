"""95% percentile intervals from resampling records. They hold no training-seed variance."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool.stats.metrics import METRICS, Metric
from decisiontool.stats.scores import Floats, Ints, MetricInputs

RESAMPLES = 1000

# With this many fields an interval is narrow, and a fifth of the resamples places its ends well.
_MANY_FIELDS = 50_000

# Bounds memory at any size, and keeps a block's arrays in the processor's cache.
_CELLS_PER_BLOCK = 200_000
_LEAST_BLOCK = 8  # Some metrics sort the fields once for each block.


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    """None where a single record leaves nothing to resample."""
    high: float | None


def estimate_metrics(results: MetricInputs, names: Iterable[str] = METRICS) -> dict[str, Estimate]:
    return _weighted_sum([results], [1.0], names)


def estimate_differences(
    first: Sequence[MetricInputs], second: Sequence[MetricInputs], names: Iterable[str] = METRICS
) -> dict[str, Estimate]:
    """The mean of `first` less that of `second`, paired: all must list the same records."""
    weights = [1 / len(first)] * len(first) + [-1 / len(second)] * len(second)
    return _weighted_sum([*first, *second], weights, names)


def estimate_mean(values: Floats, weights: Floats, record: Ints) -> Estimate:
    """The weighted mean of one value for each field."""
    return estimate_statistic(
        lambda counts: counts @ (values * weights) / (counts @ weights), record
    )


def estimate_statistic(figure: Callable[[Floats], Floats], record: Ints) -> Estimate:
    """Any figure of `counts`, as in `metrics`. Records are numbered from 0, with no gaps."""
    return summarise(resample_statistic(figure, record))


def resample_statistic(figure: Callable[[Floats], Floats], record: Ints) -> Floats:
    """The figure on the data as they are, and then on each resample."""
    return np.concatenate([figure(counts) for counts in _samples(record)])


def resample_metric(results: MetricInputs, metric: Metric, stream: int = 0) -> Floats:
    """The metric on the data as they are, and then on each resample.

    Results of the same records meet the same resamples, so a difference of these is paired. Give
    each independent set of records its own `stream`.
    """
    return np.concatenate([metric(results, counts) for counts in _samples(results.record, stream)])


def _weighted_sum(
    evaluations: Sequence[MetricInputs], weights: Sequence[float], names: Iterable[str]
) -> dict[str, Estimate]:
    record = evaluations[0].record
    blocks: dict[str, list[Floats]] = {name: [] for name in names}
    for counts in _samples(record):
        for name, values in blocks.items():
            each = np.stack([METRICS[name](results, counts) for results in evaluations])
            values.append((np.asarray(weights)[:, None] * each).sum(axis=0))
    return {name: summarise(np.concatenate(values)) for name, values in blocks.items()}


def _samples(record: Ints, stream: int = 0) -> Iterator[Floats]:
    """Blocks of counts: first the data as they are, then the resamples."""
    yield np.ones((1, len(record)))
    records = int(record.max()) + 1
    if records < 2:
        return
    # A fixed seed, so that the same results always print the same interval.
    generator = np.random.default_rng(stream)
    block = max(_LEAST_BLOCK, _CELLS_PER_BLOCK // len(record))
    resamples = RESAMPLES if len(record) < _MANY_FIELDS else RESAMPLES // 5
    for start in range(0, resamples, block):
        draws = generator.integers(records, size=(min(block, resamples - start), records))
        times = np.stack([np.bincount(row, minlength=records) for row in draws])
        yield times.take(record, axis=1).astype(np.float64)


def summarise(values: Floats) -> Estimate:
    """From what `resampled` gives. A figure that some resample lacks has no interval."""
    if len(values) == 1 or np.isnan(values).any():
        return Estimate(float(values[0]), None, None)
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return Estimate(float(values[0]), float(low), float(high))
