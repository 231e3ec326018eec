"""Divides a log's rows into folds, so that held-out rows show how a head does on new cases."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool.data.datasets.near_duplicates import find_components
from decisiontool.errors import InputError
from decisiontool.logs.units import get_split_unit, number_units
from decisiontool_store.interactions import Interaction


@dataclass(frozen=True)
class FoldAssignment:
    fold: dict[int, int]
    """Each row's fold, by seq. A row that the starting head was trained on has no fold."""
    unit: dict[int, int]
    """Each row's unit, by seq. A unit is a set of rows that must stay in one fold."""
    timed: bool
    """Whether the folds are consecutive periods, oldest first."""
    copies_split: bool
    """Whether some copies of a text are in different folds, because the log has few units."""


def assign_folds(
    rows: Sequence[Interaction], count: int, trained: Collection[int], seed: int
) -> FoldAssignment:
    """Assign `rows`, which must be oldest first, to `count` folds.

    A record, a group, or the copies of a text stay in one fold. Rows whose seq is in `trained` get
    no fold.

    Where rows have times, each fold is one period. Random folds would let a head see the days
    around every held-out row, and so hide any drift.
    """
    units, copies_split = number_units(rows, 2 * count)
    unseen = _list_unseen_units(rows, units, trained)
    if len(unseen) < count and trained:
        # The new rows only repeat texts that the starting head was trained on.
        units, copies_split = find_components([get_split_unit(row)] for row in rows), True
        unseen = _list_unseen_units(rows, units, trained)
    if len(unseen) < count:
        new = " that the starting head wasn't trained on" if trained else ""
        raise InputError(
            f"{count} folds take at least {count} records or groups{new}, and the log has "
            f"{len(unseen):,}. Log more outcomes, or lower --folds."
        )
    timed, sizes = _can_fold_by_time(rows, units, count), Counter(units)
    order = unseen if timed else np.random.default_rng(seed).permutation(unseen).tolist()
    unit_folds: dict[int, int] = {}
    for group in _group_by_questions(rows, units, order, count):
        unit_folds.update(
            zip(group, _cut_into_folds([sizes[unit] for unit in group], count), strict=True)
        )
    unit = {row.seq: number for row, number in zip(rows, units, strict=True)}
    fold = {seq: unit_folds[number] for seq, number in unit.items() if number in unit_folds}
    return FoldAssignment(fold, unit, timed, copies_split)


def _can_fold_by_time(rows: Sequence[Interaction], units: list[int], count: int) -> bool:
    """Return whether most rows have a time, and most are in a unit that fits in one period.

    A group such as a long-standing customer may span many periods.
    """
    times = [row.time for row in rows if row.time is not None]
    last = {unit: index for index, unit in enumerate(units)}
    # A unit's number is the index of its first row.
    short_lived = sum(last[unit] - unit <= len(rows) / count for unit in units)
    return 2 * min(len(times), short_lived) >= len(rows) and len(set(times)) >= count


def _cut_into_folds(sizes: list[int], count: int) -> list[int]:
    """Return a fold for each unit. The folds are consecutive, non-empty and of similar size."""
    folds, fold, done, total = [], -1, 0, sum(sizes)
    for index, size in enumerate(sizes):
        # Move on by one fold at most, and early enough to leave a unit for each later fold.
        fold = min(fold + 1, max(done * count // total, count - len(sizes) + index))
        folds.append(fold)
        done += size
    return folds


def _group_by_questions(
    rows: Sequence[Interaction], units: list[int], order: list[int], count: int
) -> list[list[int]]:
    """Group the units in `order` by the questions that they ask. Rare kinds share one group.

    Each group is divided separately, so that a recently added question is in every fold.
    """
    questions: defaultdict[int, set[tuple[str, str, str]]] = defaultdict(set)
    for row, unit in zip(rows, units, strict=True):
        questions[unit].add((row.question, row.asked.kind, row.asked.instructions))
    kinds = [frozenset(questions[unit]) for unit in order]
    sizes, groups = Counter(kinds), defaultdict(list)
    for unit, kind in zip(order, kinds, strict=True):
        groups[kind if sizes[kind] >= count else None].append(unit)
    return list(groups.values())


def _list_unseen_units(
    rows: Sequence[Interaction], units: list[int], trained: Collection[int]
) -> list[int]:
    seen = {unit for row, unit in zip(rows, units, strict=True) if row.seq in trained}
    return [unit for unit in dict.fromkeys(units) if unit not in seen]
