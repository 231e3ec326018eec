"""Summarises a log's states as cluster centres, and scores how familiar a new state is.

Each fold's states are clustered separately, by spherical k-means. A fold is then left out by
ignoring its centres. Every row belongs to one centre at most, so subtracting one centre from
another can't isolate a row, as it could if each fold's model had clustered all the other rows.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from decisiontool.schema.records import Record, as_text
from decisiontool.stacking.arrays import Matrix, StateFeatures, subsample_rows
from decisiontool.stats.scores import Floats, Ints

MIN_CLUSTER_SIZE = 5
"""Every centre is the mean of at least this many different states."""

_MEAN_CLUSTER_SIZE = 10
_MAX_CLUSTERS_PER_FOLD = 200
_MAX_ROWS_PER_FOLD = 4000
_ITERATIONS = 4
_ROWS_PER_BATCH = 4096
_DECIMALS = 4


@dataclass(frozen=True)
class StateClusters:
    centres: Matrix
    """[clusters, D]: unit vectors, in float16."""
    folds: Ints
    """The fold that each centre's states came from."""
    mean: Floats
    """[F]: the mean of each structured column, or empty if the centres are of embeddings."""
    scale: Floats

    @property
    def reads_table(self) -> bool:
        return bool(len(self.mean))

    def familiarity(self, features: Matrix, fold: int | None = None) -> Floats:
        """Return each state's cosine to its nearest centre, from 0 to 1, ignoring `fold`'s centres.

        `features` holds the structured table if `reads_table`, and otherwise the embeddings.
        """
        vectors = _project(features, self.mean, self.scale) if self.reads_table else features
        centres = self._centres if fold is None else self._centres[self.folds != fold]
        batches = (
            vectors[i : i + _ROWS_PER_BATCH] for i in range(0, len(vectors), _ROWS_PER_BATCH)
        )
        cosines = np.concatenate([(batch @ centres.T).max(axis=1) for batch in batches])
        return cosines.astype(np.float64).clip(0, 1).round(_DECIMALS)

    @cached_property
    def _centres(self) -> Matrix:
        return self.centres.astype(np.float32)


def fit_clusters(
    records: Sequence[Record], features: StateFeatures, folds: Ints
) -> StateClusters | None:
    """Cluster the records' texts or, if the texts barely vary, their structured fields.

    `folds` has each record's fold. The result is None if the log has too few different states.
    """
    table, none = features.table, np.zeros(0)

    def list_words(row: int) -> Hashable:
        return tuple(re.findall(r"\w+", as_text(records[row].state).casefold()))

    if found := _cluster_each_fold(features.embeddings, folds, list_words):
        return StateClusters(*found, none, none)
    if not table.shape[1]:
        return None
    precise = table.astype(np.float64)
    mean, deviation = np.nanmean(precise, axis=0), np.nanstd(precise, axis=0)
    # A rare category would be many deviations from its mean, so a 0-or-1 column isn't stretched.
    is_flag = ((table == 0) | (table == 1) | np.isnan(table)).all(axis=0)
    scale = np.where(is_flag, 0.5, np.where(deviation > 0, deviation, 1))
    vectors = _project(table, mean, scale)
    found = _cluster_each_fold(vectors, folds, lambda row: vectors[row].tobytes())
    return found and StateClusters(*found, mean, scale)


def _project(table: Matrix, mean: Floats, scale: Floats) -> Matrix:
    """Map structured rows to unit vectors, so that extreme values point away from ordinary ones."""
    standard = np.nan_to_num((table - mean) / scale)
    # Without a constant coordinate, a row and a thousand times that row would share a direction.
    constant = np.full((len(table), 1), 2 * np.sqrt(len(mean)))
    return _to_unit_length(np.hstack([standard, constant]))


def _to_unit_length(vectors: Matrix) -> Matrix:
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return np.asarray(vectors / lengths, dtype=np.float32)


def _cluster_each_fold(
    vectors: Matrix, folds: Ints, identify: Callable[[int], Hashable]
) -> tuple[Matrix, Ints] | None:
    """Return the centres and their folds, or None unless two folds have enough different rows.

    Rows to which `identify` gives the same value are copies, and count once.
    """
    if not vectors.shape[1]:
        return None
    centres = {}
    for fold in np.unique(folds).tolist():
        sample = subsample_rows(np.flatnonzero(folds == fold), _MAX_ROWS_PER_FOLD)
        distinct = list({identify(row): row for row in sample.tolist()}.values())
        if len(distinct) >= MIN_CLUSTER_SIZE:
            # One BLAS thread gives the same bits on any number of cores.
            with threadpool_limits(1):
                centres[fold] = _fit_centres(vectors[distinct])
    if len(centres) < 2:
        return None
    sizes = list(map(len, centres.values()))
    return np.concatenate(list(centres.values()), dtype=np.float16), np.repeat(list(centres), sizes)


def _fit_centres(vectors: Matrix) -> Matrix:
    """Run spherical k-means. At the end, the rows of a small cluster join their next nearest."""
    size = len(vectors)
    count = np.clip(size // _MEAN_CLUSTER_SIZE, 1, _MAX_CLUSTERS_PER_FOLD)
    centres: Matrix = vectors[np.random.default_rng(0).choice(size, count, replace=False)]
    for iteration in range(1, _ITERATIONS + 1):
        cosines = vectors @ centres.T
        if iteration == _ITERATIONS:
            sizes = np.bincount(cosines.argmax(axis=1), minlength=len(centres))
            cosines = cosines[:, sizes >= MIN_CLUSTER_SIZE]
        cluster = np.unique(cosines.argmax(axis=1), return_inverse=True)[1]
        members = csr_array((np.ones(size, np.float32), (cluster, np.arange(size))))
        centres = _to_unit_length(members @ vectors)
    return centres
