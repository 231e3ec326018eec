"""Dividing a log's rows into folds, so that a held-out row tells how a head does on new cases."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool.data.datasets.near_duplicates import find_components, fingerprint
from decisiontool.errors import InputError
from decisiontool.logs.training_rows import get_split_unit
from decisiontool.schema.records import encode_json
from decisiontool.schema.stored_states import unpack_state
from decisiontool_store.interactions import Interaction

_STOCK_PHRASE_COPIES = 10


@dataclass(frozen=True)
class FoldAssignment:
    fold: dict[int, int]
    """By seq. A row that the starting head was trained on has none."""
    unit: dict[int, int]
    """By seq, a number that is shared by the rows which must stay in one fold."""
    timed: bool
    """Whether the folds are consecutive periods, oldest first."""
    copies_split: bool
    """Whether some copies of a text are in different folds, since the log left no other way."""


def assign_folds(
    rows: Sequence[Interaction], count: int, trained: Collection[int], seed: int
) -> FoldAssignment:
    """Records, groups and copies of a text stay whole. `rows` must be oldest first.

    Where rows have times, each fold is one period. Random folds would let a head see the days
    around every held-out row, and so hide any drift.
    """
    units, copies_split = _units(rows, count)
    free = _free_units(rows, units, trained)
    if len(free) < count and trained:
        # The new rows only repeat texts that the starting head was trained on.
        units, copies_split = find_components([get_split_unit(row)] for row in rows), True
        free = _free_units(rows, units, trained)
    if len(free) < count:
        new = " that the starting head wasn't trained on" if trained else ""
        raise InputError(
            f"{count} folds take at least {count} records or groups{new}, and the log has "
            f"{len(free):,}. Log more outcomes, or lower --folds."
        )
    timed, sizes = _can_fold_by_time(rows, units, count), Counter(units)
    order = free if timed else np.random.default_rng(seed).permutation(free).tolist()
    fold_of: dict[int, int] = {}
    for group in _by_questions(rows, units, order, count):
        fold_of.update(zip(group, _cut([sizes[unit] for unit in group], count), strict=True))
    unit = {row.seq: own for row, own in zip(rows, units, strict=True)}
    fold = {seq: fold_of[own] for seq, own in unit.items() if own in fold_of}
    return FoldAssignment(fold, unit, timed, copies_split)


def _units(rows: Sequence[Interaction], count: int) -> tuple[list[int], bool]:
    """Number the sets of rows that stay together, and say whether any copies had to be parted.

    A text such as "thanks" can chain most groups into one. The commonest texts then stop linking
    groups, and failing that all texts do, since only the user knows why a group must stay whole.
    """
    keys = {state: _copy_key(state) for state in {row.state for row in rows}}
    copies = Counter(key for row in rows for key in keys[row.state])
    for most in (len(rows), _STOCK_PHRASE_COPIES, 1):
        linking = {state: [k for k in own if copies[k] <= most] for state, own in keys.items()}
        units = find_components([get_split_unit(row), *linking[row.state]] for row in rows)
        sizes = Counter(units)
        if len(sizes) >= 2 * count and 2 * max(sizes.values()) <= len(rows):
            break
    return units, max(copies.values(), default=0) > most


def _can_fold_by_time(rows: Sequence[Interaction], units: list[int], count: int) -> bool:
    """Most rows need a time, and a group that doesn't reach across periods as a customer may."""
    times = [row.time for row in rows if row.time is not None]
    last = {unit: place for place, unit in enumerate(units)}
    # A unit's number is the place of its first row.
    brief = sum(last[unit] - unit <= len(rows) / count for unit in units)
    return 2 * min(len(times), brief) >= len(rows) and len(set(times)) >= count


def _cut(sizes: list[int], count: int) -> list[int]:
    """Consecutive folds for units of these sizes, about equal in rows, and none of them empty."""
    folds, fold, done, total = [], -1, 0, sum(sizes)
    for place, size in enumerate(sizes):
        # Move on by one fold at most, and early enough to leave a unit for each later fold.
        fold = min(fold + 1, max(done * count // total, count - len(sizes) + place))
        folds.append(fold)
        done += size
    return folds


def _by_questions(
    rows: Sequence[Interaction], units: list[int], order: list[int], count: int
) -> list[list[int]]:
    """The units in `order`, grouped by the questions that they ask, with the rare kinds together.

    Each group is divided by itself, so that a question which was added lately is in every fold.
    """
    asked: defaultdict[int, set[tuple[str, str, str]]] = defaultdict(set)
    for row, unit in zip(rows, units, strict=True):
        asked[unit].add((row.question, row.asked.kind, row.asked.instructions))
    kinds = [frozenset(asked[unit]) for unit in order]
    sizes, groups = Counter(kinds), defaultdict(list)
    for unit, kind in zip(order, kinds, strict=True):
        groups[kind if sizes[kind] >= count else None].append(unit)
    return list(groups.values())


def _copy_key(stored: str) -> list[tuple[str, str]]:
    """A row with no text has no key, since unrelated cases often have the same fields."""
    state, fields = unpack_state(stored)
    return [("text", fingerprint(state) + encode_json(fields))] if state else []


def _free_units(
    rows: Sequence[Interaction], units: list[int], trained: Collection[int]
) -> list[int]:
    seen = {unit for row, unit in zip(rows, units, strict=True) if row.seq in trained}
    return [unit for unit in dict.fromkeys(units) if unit not in seen]
