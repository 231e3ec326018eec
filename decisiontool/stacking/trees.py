"""Gradient-boosted trees over structured fields.

scikit-learn grows each tree. The boosting is written here because its loss is the likelihood of
outcomes, which scikit-learn's classifiers don't offer, and because prediction must need only NumPy.
"""

from dataclasses import astuple

import numpy as np

from decisiontool.stacking.arrays import normalize, softmax, subsample_rows
from decisiontool_runtime.arrays import Matrix
from decisiontool_runtime.stack.boosted_trees import TREE_DEPTH, BoostedTrees

_TREES = 60
_LEARNING_RATE = 0.3
_LEAF_PENALTY = 1.0
_MIN_ROWS_PER_LEAF = 5
_MAX_ROWS = 30_000


def fit_trees(table: Matrix, offset: Matrix, likelihood: Matrix, weight: Matrix) -> BoostedTrees:
    """Fit trees whose sum, added to the logits `offset`, explains the outcomes in `likelihood`."""
    from sklearn.tree import DecisionTreeRegressor  # It takes a second to import.

    rows = subsample_rows(np.arange(len(table)), _MAX_ROWS)
    table, logits, likelihood, weight = table[rows], offset[rows], likelihood[rows], weight[rows]
    grown, size = [], 0
    for number in range(_TREES):
        chances = softmax(logits)
        errors = normalize((chances + 1e-12) * likelihood) - chances
        learner = DecisionTreeRegressor(
            max_depth=TREE_DEPTH, min_samples_leaf=_MIN_ROWS_PER_LEAF, random_state=number
        )
        tree = learner.fit(table, errors, sample_weight=weight).tree_
        leaves, nodes = learner.apply(table), np.arange(tree.node_count)
        members = (leaves == nodes[:, None]) * weight
        newton = members @ errors / (members @ (chances * (1 - chances)) + _LEAF_PENALTY)
        values = (_LEARNING_RATE * newton.clip(-4, 4)).astype(np.float32)
        logits += values[leaves]
        children = np.stack([tree.children_left, tree.children_right], axis=1)
        grown.append(
            BoostedTrees(
                roots=np.array([size], dtype=np.int32),
                column=tree.feature.clip(0).astype(np.int32),
                threshold=tree.threshold,
                missing_goes_left=tree.missing_go_to_left.astype(bool),
                children=(size + np.where(children < 0, nodes[:, None], children)).astype(np.int32),
                values=values,
            )
        )
        size += tree.node_count
    columns = zip(*map(astuple, grown), strict=True)
    return BoostedTrees(*map(np.concatenate, columns))
