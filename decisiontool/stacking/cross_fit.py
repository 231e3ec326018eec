"""Fitting the experts once without each fold, and once on every row."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool

import numpy as np
from threadpoolctl import threadpool_limits

from decisiontool.stacking.arrays import Matrix, normalize
from decisiontool.stacking.baseline import fit_baseline
from decisiontool.stacking.examples import QuestionExamples
from decisiontool.stacking.experts import Experts, fit_experts
from decisiontool.stacking.linear import LinearModel
from decisiontool.stacking.soft_labels import NearestNeighbours, infer_labels
from decisiontool.stats.scores import Flags, Ints

# Soft labels are inferred within pools of consecutive rows, so time grows linearly with the log.
_MAX_POOL = 8000
# Each thread copies its rows, so a large log gets fewer threads.
_MAX_ROWS_AT_ONCE = 400_000


@dataclass(frozen=True)
class FoldModels:
    """What was fitted to one set of rows. Nothing in it depends on a left-out row's feedback."""

    experts: Experts
    baseline: LinearModel


@dataclass(frozen=True)
class CrossFitPlan:
    examples: QuestionExamples
    likelihood: Matrix
    folds: int
    timed: bool
    word_columns: int

    def fit_folds(self) -> Iterator[FoldModels]:
        """The member that leaves out each fold in turn, and last the one that leaves out none."""
        size = len(self.examples)
        pools = np.array_split(np.arange(size), -(-size // _MAX_POOL))
        threads = max(1, min(os.cpu_count() or 1, self.folds + 1, _MAX_ROWS_AT_ONCE // size))
        # One BLAS thread each is quicker here, and gives the same bits on any number of cores.
        with threadpool_limits(1), ThreadPool(threads) as workers:
            neighbours = workers.map(self._find_neighbours, pools)
            fit = partial(self._member, pools=pools, neighbours=neighbours)
            yield from workers.imap(fit, range(self.folds + 1))

    def _find_neighbours(self, pool: Ints) -> NearestNeighbours | None:
        """None where the outcomes already settle every label, as for a yes-or-no question."""
        if (np.count_nonzero(self.likelihood[pool], axis=1) == 1).all():
            return None
        return NearestNeighbours.find(self.examples.features.take(pool))

    def _member(
        self, fold: int, pools: list[Ints], neighbours: list[NearestNeighbours | None]
    ) -> FoldModels:
        kept: Flags = self.examples.feedback.fold != fold
        labels = normalize(self.likelihood)
        for pool, near in zip(pools, neighbours, strict=True):
            if near is not None and len(rows := pool[kept[pool]]):
                graph = near.build_graph(np.flatnonzero(kept[pool]))
                labels[rows] = infer_labels(self.examples.take(rows), self.likelihood[rows], graph)
        own = self.examples if kept.all() else self.examples.take(kept)
        age = _age(kept) if self.timed else None
        labels = labels[kept]
        experts = fit_experts(own, labels, self.likelihood[kept], age)
        return FoldModels(experts, fit_baseline(own, self.word_columns))


def _age(kept: Flags) -> Matrix:
    """How long before the left-out rows each kept row came. Later rows count as infinitely old.

    A deployed head has only the past to go by, so the folds must not learn the mix from the future.
    """
    start = len(kept) if kept.all() else np.flatnonzero(~kept)[0]
    age = start - np.flatnonzero(kept)
    return np.where(age > 0, age, np.inf)
