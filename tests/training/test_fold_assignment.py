from datetime import datetime, timedelta

import numpy as np
import pytest

from decisiontool.training.fold_assignment import assign_folds
from tests.fixtures.interactions import make_interaction


def test_copies_and_groups_stay_in_one_fold():
    texts = [f"message number {i}" for i in range(30)]
    rows = [make_interaction(i, text, group_id=f"g{i // 2}") for i, text in enumerate(texts)]
    rows += [make_interaction(30 + i, f"{text.upper()}!") for i, text in enumerate(texts)]
    fold = assign_folds(rows, 5, (), 0).fold
    assert all(fold[i] == fold[i + 30] == fold[i ^ 1] for i in range(30))
    assert sorted(fold.values()) == sorted(list(range(5)) * 12)


def test_rows_with_times_are_folded_by_period():
    rows = [
        make_interaction(i, f"text {i}", time=datetime(2026, 1, 1) + timedelta(i))
        for i in range(20)
    ]
    assert list(assign_folds(rows, 5, (), 0).fold.values()) == [i // 4 for i in range(20)]


def test_a_stock_phrase_does_not_chain_every_group_into_one_fold():
    rows = [make_interaction(i, f"text {i % 95}", group_id=f"g{i}") for i in range(100)]
    rows += [make_interaction(100 + i, "thanks", group_id=f"g{i}") for i in range(100)]
    folds = assign_folds(rows, 5, (), 0)
    assert folds.copies_split
    assert all(folds.fold[i] == folds.fold[i + 100] == folds.fold[i % 95] for i in range(100))
    assert np.bincount(list(folds.fold.values())) == pytest.approx([40] * 5, abs=4)
