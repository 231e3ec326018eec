"""Dividing a log's rows into folds, so that a held-out row tells how a head does on new cases."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool.data.likeness import components, fingerprint
from decisiontool.errors import InputError
from decisiontool.schema.records import encoded
from decisiontool.schema.structured import unpack
from decisiontool.workflows.feedback import unit_of
from decisiontool_store.interactions import Interaction


@dataclass(frozen=True)
class Folds:
    fold: dict[int, int]
    """By seq. A row that the starting head was trained on has none."""
    unit: dict[int, int]
    """By seq, a number that is shared by the rows which must stay in one fold."""
    timed: bool
    """Whether the folds are consecutive periods, oldest first."""


def assign_folds(
    rows: Sequence[Interaction], count: int, trained: Collection[int], seed: int
) -> Folds:
    """Records, groups and copies of a text stay whole. `rows` must be oldest first.

    Where rows have times, each fold is one period. Random folds would let a head see the days
    around every held-out row, and so hide any drift.
    """
    copies = {state: _copy_key(state) for state in {row.state for row in rows}}
    units = components([unit_of(row), *copies[row.state]] for row in rows)
    free = _free_units(rows, units, trained)
    if len(free) < 2 * count:
        # A log of a few texts that always recur has no new texts to hold out.
        units = components([unit_of(row)] for row in rows)
        free = _free_units(rows, units, trained)
    if len(free) < count:
        new = " that the starting head wasn't trained on" if trained else ""
        raise InputError(
            f"{count} folds take at least {count} records or groups{new}, and the log has "
            f"{len(free):,}. Log more outcomes, or lower --folds."
        )
    times = [row.time for row in rows if row.time is not None]
    timed = 2 * len(times) >= len(rows) and len(set(times)) >= count
    order = free if timed else np.random.default_rng(seed).permutation(free).tolist()
    fold_of = {
        unit: place * count // len(stratum)
        for stratum in _by_questions(rows, units, order, count)
        for place, unit in enumerate(stratum)
    }
    unit = {row.seq: own for row, own in zip(rows, units, strict=True)}
    return Folds({seq: fold_of[own] for seq, own in unit.items() if own in fold_of}, unit, timed)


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
    state, fields = unpack(stored)
    return [("text", fingerprint(state) + encoded(fields))] if state else []


def _free_units(
    rows: Sequence[Interaction], units: list[int], trained: Collection[int]
) -> list[int]:
    seen = {unit for row, unit in zip(rows, units, strict=True) if row.seq in trained}
    return [unit for unit in dict.fromkeys(units) if unit not in seen]
