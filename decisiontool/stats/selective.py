"""Risk against coverage, when answers are accepted from the most confident down.

Answers of equal confidence are a tie group: a threshold takes all of them or none, and no figure
here depends on their order. `counts` is [samples, fields], as in `metrics`.
"""

import numpy as np

from decisiontool.stats.scores import Floats


def _tie_groups(confidence: Floats, correct: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """The size of each tie group and its errors, most confident first: two of [samples, groups]."""
    order = np.argsort(-confidence, kind="stable")
    starts = np.flatnonzero(np.diff(confidence[order], prepend=np.inf))
    sizes = counts.take(order, axis=1)
    errors = sizes * (1 - correct[order])
    if len(starts) == len(order):
        return sizes, errors
    return np.add.reduceat(sizes, starts, axis=1), np.add.reduceat(errors, starts, axis=1)


def aurc(confidence: Floats, correct: Floats, counts: Floats) -> Floats:
    """The mean over k of the error rate among the k most confident answers.

    A group of m answers with e errors, after k0 answers with e0 errors, has on average
    e0 + j e/m errors at its j-th member. Summing that over k0 + j gives
    e + (e0 - k0 e/m) (H(k0 + m) - H(k0)), where H is the harmonic number.
    """
    sizes, errors = _tie_groups(confidence, correct, counts)
    kept = sizes.cumsum(axis=1)
    harmonic = np.concatenate([[0.0], np.cumsum(1 / np.arange(1, int(kept.max()) + 1))])
    spans = np.diff(harmonic[kept.astype(np.int64)], axis=1, prepend=0.0)
    offsets = errors.cumsum(axis=1) - kept * errors / np.maximum(sizes, 1)
    result: Floats = (errors + offsets * spans).sum(axis=1) / kept[:, -1]
    return result


def coverage_at(confidence: Floats, correct: Floats, counts: Floats, limit: float) -> Floats:
    """The largest share that some threshold keeps with an error rate of at most `limit`, or 0."""
    sizes, errors = _tie_groups(confidence, correct, counts)
    kept = sizes.cumsum(axis=1)
    # The slack keeps a rate that equals the limit from failing on rounding.
    within = errors.cumsum(axis=1) <= limit * kept + 1e-9
    result: Floats = (kept * within).max(axis=1) / kept[:, -1]
    return result
