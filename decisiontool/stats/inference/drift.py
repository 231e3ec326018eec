"""Finds where the newest rows of a log stop resembling the older ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool_runtime.arrays import Floats, Ints

# The newest shares of the rows that are each compared with the rest, from 1/2 to 1/16. With wider
# steps, a change that falls between two of them loses up to half of its statistic.
_NEWEST_SHARES = tuple(2 ** (-step / 2) for step in range(2, 9))
# The likelihood-ratio statistic of three standard errors. Over all the comparisons, about 3% of
# logs that don't drift reach it.
_CRITICAL_VALUE = 9.0
# The statistic's distribution is a poor guide where only a few errors make the difference.
_MIN_EXCESS = 4.0
_MIN_ROWS, _MIN_SHARE = 50, 0.05
_TINY = 1e-200


@dataclass(frozen=True)
class ErrorSeries:
    """A measure of error for each row, oldest first."""

    values: Floats
    """From 0 to 1, or NaN where the row says nothing."""
    rises_only: bool = False
    """Whether a fall has an innocent cause, such as a better logger, and so isn't drift."""


def find_change(series: Sequence[ErrorSeries], unit: Ints, weight: Floats) -> int:
    """Return the index at which the newest stable period starts, or 0 if there is no drift.

    This is binary segmentation: after a change is found, the rows since are tested again.
    """
    start, shortest = 0, max(_MIN_ROWS, int(_MIN_SHARE * len(unit)))
    while (size := len(unit) - start) >= 2 * shortest:
        scores = np.max([_score_splits(each, unit, weight, start) for each in series], axis=0)
        scores[:shortest] = scores[size - shortest + 1 :] = 0
        tested = [size - max(int(share * size), shortest) for share in _NEWEST_SHARES]
        if scores[tested].max() < _CRITICAL_VALUE:
            break
        start += int(scores.argmax())
    return start


def _score_splits(series: ErrorSeries, unit: Ints, weight: Floats, start: int) -> Floats:
    """Return the quasi-binomial likelihood-ratio statistic for a change just before each row."""
    from scipy.special import rel_entr  # Slow to import.

    values = np.nan_to_num(series.values[start:])
    weight = weight[start:] * ~np.isnan(series.values[start:])
    mean = weight @ values / max(weight.sum(), _TINY)
    if not 1e-9 < mean < 1 - 1e-9:
        return np.zeros(len(values))
    residuals = weight * (values - mean)
    by_unit = np.bincount(unit[start:], residuals)
    spread = max(by_unit @ by_unit, residuals @ residuals, _TINY)
    dispersion = spread / (weight @ weight * mean * (1 - mean))
    mass, squares, errors = (_sum_both_sides(x) for x in (weight, weight**2, weight * values))
    # Each side counts as its effective number of rows.
    sizes = mass**2 / np.maximum(squares, _TINY)
    rates = (errors / np.maximum(mass, _TINY)).clip(0, 1)
    pooled = np.average(rates, axis=0, weights=sizes).clip(1e-9, 1 - 1e-9)
    divergence = rel_entr(rates, pooled) + rel_entr(1 - rates, 1 - pooled)
    scores: Floats = 2 * (sizes * divergence).sum(axis=0) / dispersion
    excess = sizes[1] * (rates[1] - pooled)
    return np.where((excess if series.rises_only else np.abs(excess)) >= _MIN_EXCESS, scores, 0)


def _sum_both_sides(values: Floats) -> Floats:
    """Return [2, rows]: the sum before each row, and the sum from that row on."""
    return np.stack([np.append(0, values[:-1].cumsum()), values[::-1].cumsum()[::-1]])
