"""Summarises a log's states as cluster centres, and scores how familiar a new state is.

Each fold's states are clustered separately, by spherical k-means. A fold is then left out by
ignoring its centres. Every row belongs to one centre at most, so subtracting one centre from
another can't isolate a row, as it could if each fold's model had clustered all the other rows.
"""

import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from decisiontool.stacking.arrays import subsample_rows
from decisiontool_runtime.arrays import Ints, Matrix, to_unit_length
from decisiontool_runtime.schema.records import Record, as_text
from decisiontool_runtime.stack.familiarity import StateClusters, project_table
from decisiontool_runtime.stack.features import StateFeatures

MIN_CLUSTER_SIZE = 5
"""Every centre is the mean of at least this many different states."""

_MEAN_CLUSTER_SIZE = 10
_MAX_CLUSTERS_PER_FOLD = 200
_MAX_ROWS_PER_FOLD = 4000
_ITERATIONS = 4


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
    vectors = project_table(table, mean, scale)
    found = _cluster_each_fold(vectors, folds, lambda row: vectors[row].tobytes())
    return found and StateClusters(*found, mean, scale)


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
        centres = to_unit_length(members @ vectors)
    return centres
