"""Fits the experts once without each fold, and once on every row."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool

import numpy as np
from threadpoolctl import threadpool_limits

from decisiontool.stacking.arrays import normalize
from decisiontool.stacking.baseline import fit_baseline
from decisiontool.stacking.examples import QuestionExamples
from decisiontool.stacking.experts import Experts, fit_experts
from decisiontool.stacking.soft_labels import NearestNeighbours, infer_labels
from decisiontool_runtime.arrays import Flags, Ints, Matrix
from decisiontool_runtime.stack.linear_model import LinearModel

# Soft labels are inferred within pools of consecutive rows, so time grows linearly with the log.
_MAX_POOL = 8000
# Each thread copies its rows, so a large log gets fewer threads.
_MAX_ROWS_AT_ONCE = 400_000


@dataclass(frozen=True)
class FoldModels:
    """The models fitted to one set of rows. None of them depends on a left-out row's feedback."""

    experts: Experts
    baseline: LinearModel


@dataclass(frozen=True)
class CrossFitPlan:
    """One question's rows and the settings for cross-fitting them."""

    examples: QuestionExamples
    likelihood: Matrix
    folds: int
    timed: bool
    """Whether the rows have times, so that the folds are consecutive periods."""
    word_columns: int

    def fit_folds(self) -> Iterator[FoldModels]:
        """Yield the models that leave out each fold in turn, and then those fitted to every row."""
        size = len(self.examples)
        pools = np.array_split(np.arange(size), -(-size // _MAX_POOL))
        threads = max(1, min(os.cpu_count() or 1, self.folds + 1, _MAX_ROWS_AT_ONCE // size))
        # One BLAS thread per worker is faster, and gives the same bits on any number of cores.
        with threadpool_limits(1), ThreadPool(threads) as workers:
            neighbours = workers.map(self._find_neighbours, pools)
            fit = partial(self._fit_fold, pools=pools, neighbours=neighbours)
            yield from workers.imap(fit, range(self.folds + 1))

    def _find_neighbours(self, pool: Ints) -> NearestNeighbours | None:
        """Return None if the outcomes already settle every label, as for a yes-or-no question."""
        if (np.count_nonzero(self.likelihood[pool], axis=1) == 1).all():
            return None
        return NearestNeighbours.find(self.examples.features.take(pool))

    def _fit_fold(
        self, fold: int, pools: list[Ints], neighbours: list[NearestNeighbours | None]
    ) -> FoldModels:
        training: Flags = self.examples.feedback.fold != fold
        labels = normalize(self.likelihood)
        for pool, nearest in zip(pools, neighbours, strict=True):
            if nearest is not None and len(rows := pool[training[pool]]):
                graph = nearest.build_graph(np.flatnonzero(training[pool]))
                labels[rows] = infer_labels(self.examples.take(rows), self.likelihood[rows], graph)
        examples = self.examples if training.all() else self.examples.take(training)
        age = _row_ages(training) if self.timed else None
        labels = labels[training]
        experts = fit_experts(examples, labels, self.likelihood[training], age)
        return FoldModels(experts, fit_baseline(examples, self.word_columns))


def _row_ages(training: Flags) -> Matrix:
    """Return how many rows before the left-out fold each training row came, or inf if after it.

    A deployed head knows only the past, so a fold must not learn the options' shares from the
    future.
    """
    start = len(training) if training.all() else np.flatnonzero(~training)[0]
    age = start - np.flatnonzero(training)
    return np.where(age > 0, age, np.inf)
