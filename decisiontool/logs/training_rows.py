"""Selects, splits and hashes a log's interactions, and converts them to tensors for training."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from decisiontool import provenance
from decisiontool.data.datasets.near_duplicates import find_components
from decisiontool.errors import InputError, format_count
from decisiontool.logs.option_catalog import GroupedRows, OptionCatalog
from decisiontool.logs.units import get_split_unit, number_units
from decisiontool_store.gold import GoldLabel
from decisiontool_store.interactions import Interaction

if TYPE_CHECKING:
    from decisiontool.learning.rows import Rows


def select_trainable(rows: Sequence[Interaction], catalog: OptionCatalog) -> list[Interaction]:
    """Return the rows that a head can learn from, with merged options remapped.

    A row needs at least two options, and either a correction or an outcome for an offered action.
    """
    selected = []
    for row in map(catalog.remap_interaction, rows):
        keys = catalog.build_field(row).keys
        if row.correction is not None and row.correction not in keys:
            row = row._replace(correction=None)
        if row.action not in keys:
            # With no offered action to judge, treat the person's correction as a right action.
            row = row._replace(action=row.correction, outcome=True, propensity=None)
            row = row._replace(route="defer") if row.route == "shadow" else row
        if len(keys) > 1 and row.action is not None and row.outcome is not None:
            selected.append(row)
    return selected


def get_external_pick(row: Interaction) -> str | None:
    """Return the option that a person or another system picked, or None.

    Such a pick may reflect more than the state shows. The head's own pick is left out, since it
    would only teach the head what it already believes. So is an action drawn with a propensity
    under one half, which is mostly chance.
    """
    if row.suggestion is not None:
        return row.suggestion
    if row.route is None:
        by_head = row.recommendation is not None
    else:
        # A person who overrides a decision leaves it with another action and no propensity.
        by_head = row.route == "act" and (row.action == row.recommendation or bool(row.propensity))
    return None if by_head or (row.propensity or 1) < 0.5 else row.action


def select_with_external_picks(
    rows: Sequence[Interaction], catalog: OptionCatalog
) -> tuple[list[Interaction], dict[int, str]]:
    """Return the trainable rows plus the pending rows with an external pick, and picks by seq."""
    selected, picks = [], {}
    for row in map(catalog.remap_interaction, rows):
        keys, pick = catalog.build_field(row).keys, get_external_pick(row)
        if pick is not None and pick in keys:
            picks[row.seq] = pick
        if row.outcome is not None or row.correction is not None:
            selected += select_trainable([row], catalog)
        elif row.seq in picks and len(keys) > 1:
            selected.append(row._replace(action=pick))
    return selected, picks


def split_holdout(
    rows: Sequence[Interaction], share: float, trained: Collection[int] = ()
) -> tuple[list[Interaction], list[Interaction]]:
    """Return the older rows for training, and the newest `share` for choosing a checkpoint.

    A record, a group, or the copies of a text stay on one side. `trained` holds the seqs that the
    starting head was trained on. Those rows would overrate early checkpoints, so they are never
    held out.
    """
    units = number_units(rows).numbers
    seen = {unit for unit, row in zip(units, rows, strict=True) if row.seq in trained}
    if seen.issuperset(units):
        # The new rows, if there are any, only repeat texts that the starting head was trained on.
        units = find_components([get_split_unit(row)] for row in rows)
        seen = {unit for unit, row in zip(units, rows, strict=True) if row.seq in trained}
    sizes = Counter(reversed(units))  # The newest unit comes first.
    target = math.floor(len(rows) * share + 1e-9)
    held, size = set(), 0
    eligible = {unit: n for unit, n in sizes.items() if unit not in seen and n < len(rows)}
    for unit, members in eligible.items():
        if size >= target:
            break
        # Skip a group so large that it would take most of the log out of training.
        if size + members <= 2 * target:
            held.add(unit)
            size += members
    if target and eligible and not held:
        held.add(min(eligible, key=eligible.__getitem__))
    if not held:
        if not target:
            reason = f"holding out {share:.0%} takes at least {math.ceil(1 / share - 1e-9)}"
        elif seen:
            reason = "the head that this starts from was trained on them"
        else:
            reason = "they all belong to one record or group"
        raise InputError(
            f"With {format_count(len(rows), 'answered interaction')}, there are too few to hold "
            f"any out for choosing a checkpoint: {reason}. Log more outcomes."
        )
    sides: tuple[list[Interaction], list[Interaction]] = ([], [])
    for unit, row in zip(units, rows, strict=True):
        sides[unit in held].append(row)
    return sides


def build_feedback_rows(
    grouped: GroupedRows[Interaction],
    answers: Mapping[tuple[str, str, str], str] | None = None,
    several_right: bool = False,
) -> "Rows":
    """Convert logged interactions to training rows.

    `answers` holds gold labels by (id, question, label), for the learners that need them. With
    `several_right`, the corrections of choice questions are dropped, since they rule out no other
    option.
    """
    import torch

    from decisiontool.learning.rows import NO_CORRECTION, Feedback, Rows

    rows, fields = grouped.rows, grouped.fields

    def indices(keys: Sequence[str | None]) -> torch.Tensor:
        pairs = zip(fields, keys, strict=True)
        return torch.tensor([NO_CORRECTION if k is None else f.keys.index(k) for f, k in pairs])

    weight = torch.tensor([row.weight for row in rows], dtype=torch.float64)
    propensities = [row.propensity for row in rows]
    separate = torch.tensor([several_right and field.kind == "choice" for field in fields])
    feedback = Feedback(
        action=indices([row.action for row in rows]),
        outcome=torch.tensor([math.nan if r.outcome is None else float(r.outcome) for r in rows]),
        correction=indices([row.correction for row in rows]).masked_fill(separate, NO_CORRECTION),
        separate=separate if several_right else None,
        weight=(weight / weight.mean()).float(),
        gold=indices([answers[r.id, r.question, r.label] for r in rows]) if answers else None,
        propensity=None if None in propensities else torch.tensor(propensities),
    )
    return Rows(grouped.records, feedback)


def build_labelled_rows(grouped: GroupedRows[GoldLabel], *, gold: bool = False) -> "Rows":
    """Convert gold labels to training rows, treating each label as an action that was right.

    With `gold`, the labels also fill the feedback's `gold` column.
    """
    import torch

    from decisiontool.learning.rows import NO_CORRECTION, Feedback, Rows

    pairs = zip(grouped.fields, grouped.rows, strict=True)
    action = torch.tensor([field.keys.index(row.answer) for field, row in pairs])
    ones, none = torch.ones(len(action)), torch.full_like(action, NO_CORRECTION)
    target = None
    if any(row.soft_target for row in grouped.rows):
        width = max(len(field.keys) for field in grouped.fields)
        target = torch.nn.functional.one_hot(action, width).float()
        for i, row in enumerate(grouped.rows):
            if row.soft_target:
                target[i, : len(row.soft_target)] = torch.tensor(row.soft_target)
    feedback = Feedback(action, ones, none, ones, action if gold else None, target=target)
    return Rows(grouped.records, feedback)


def hash_interactions(
    rows: Sequence[Interaction], answers: Mapping[tuple[str, str, str], str] | None = None
) -> str:
    """Hash what a run reads from these rows. Gold labels count only if `answers` is given."""
    return provenance.hash_rows(
        (
            row.id,
            row.question,
            row.label,
            row.asked.question_id,
            row.state,
            row.action,
            row.outcome,
            row.correction,
            row.weight,
            answers.get((row.id, row.question, row.label)) if answers else None,
            *([] if row.suggestion is None else [row.suggestion]),
        )
        for row in rows
    )
