"""From a log's answered interactions to training rows."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from decisiontool import provenance
from decisiontool.errors import InputError, format_count
from decisiontool.logs.option_catalog import GroupedRows, OptionCatalog
from decisiontool_store.gold import GoldLabel
from decisiontool_store.interactions import Interaction

if TYPE_CHECKING:
    from decisiontool.learning.rows import Rows


def select_trainable(rows: Sequence[Interaction], catalogue: OptionCatalog) -> list[Interaction]:
    """Without the rows that say nothing: one option only, or an action that wasn't offered."""
    kept = []
    for row in map(catalogue.remap_interaction, rows):
        keys = catalogue.build_field(row).keys
        if row.correction is not None and row.correction not in keys:
            row = row._replace(correction=None)
        if row.action not in keys:
            # A person decided with no action of ours to judge: their answer was taken, and right.
            row = row._replace(action=row.correction, outcome=True, propensity=None)
            row = row._replace(route="defer") if row.route == "shadow" else row
        if len(keys) > 1 and row.action is not None and row.outcome is not None:
            kept.append(row)
    return kept


def get_external_pick(row: Interaction) -> str | None:
    """The option that a person or another system picked, who may know more than the state shows.

    Our own head's pick would only teach it what it already believes, and an action that was drawn
    with a propensity under one half is more chance than choice.
    """
    if row.suggestion is not None:
        return row.suggestion
    if row.route is None:
        ours = row.recommendation is not None
    else:
        # A person who overrides a decision leaves it with another action and no propensity.
        ours = row.route == "act" and (row.action == row.recommendation or bool(row.propensity))
    return None if ours or (row.propensity or 1) < 0.5 else row.action


def select_with_external_picks(
    rows: Sequence[Interaction], catalogue: OptionCatalog
) -> tuple[list[Interaction], dict[int, str]]:
    """The teachable rows and the pending ones with an outside pick, and every such pick by seq."""
    kept, picks = [], {}
    for row in map(catalogue.remap_interaction, rows):
        keys, pick = catalogue.build_field(row).keys, get_external_pick(row)
        if pick is not None and pick in keys:
            picks[row.seq] = pick
        if row.outcome is not None or row.correction is not None:
            kept += select_trainable([row], catalogue)
        elif row.seq in picks and len(keys) > 1:
            kept.append(row._replace(action=pick))
    return kept, picks


def get_split_unit(row: Interaction) -> tuple[str, str]:
    """Rows of one record or one group aren't independent, and are never split up."""
    return ("id", row.id) if row.group_id is None else ("group", row.group_id)


def split_holdout(
    rows: Sequence[Interaction], share: float, trained: Collection[int] = ()
) -> tuple[list[Interaction], list[Interaction]]:
    """The older rows to train on, and the newest `share` to choose a checkpoint with.

    Rows of one record or one group stay on the same side. Those that the starting head was
    `trained` on would flatter its early checkpoints, so they are never held out.
    """
    units = list(map(get_split_unit, rows))
    sizes: dict[tuple[str, str], int] = {}
    for unit in reversed(units):
        sizes[unit] = sizes.get(unit, 0) + 1
    seen = {unit for unit, row in zip(units, rows, strict=True) if row.seq in trained}
    wanted = math.floor(len(rows) * share + 1e-9)
    held, size = set(), 0
    free = {unit: n for unit, n in sizes.items() if unit not in seen and n < len(rows)}
    for unit, members in free.items():
        if size >= wanted:
            break
        if size + members <= 2 * wanted:  # One huge group mustn't take most of the log with it.
            held.add(unit)
            size += members
    if wanted and free and not held:
        held.add(min(free, key=free.__getitem__))
    if not held:
        if not wanted:
            why = f"holding out {share:.0%} takes at least {math.ceil(1 / share - 1e-9)}"
        elif seen:
            why = "the head that this starts from was trained on them"
        else:
            why = "they all belong to one record or group"
        raise InputError(
            f"With {format_count(len(rows), 'answered interaction')}, there are too few to hold any out "
            f"for choosing a checkpoint: {why}. Log more outcomes."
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
    """`answers` is gold by (id, question, label), for the learners that need it.

    Where several options can be right, a correction rules out no other, so it isn't used.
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
    """Each label as an action that was right, and with `gold` as that column too."""
    import torch

    from decisiontool.learning.rows import NO_CORRECTION, Feedback, Rows

    pairs = zip(grouped.fields, grouped.rows, strict=True)
    action = torch.tensor([field.keys.index(row.answer) for field, row in pairs])
    ones, none = torch.ones(len(action)), torch.full_like(action, NO_CORRECTION)
    target = None
    if any(row.soft_target for row in grouped.rows):
        width = max(len(field.keys) for field in grouped.fields)
        target = torch.nn.functional.one_hot(action, width).float()
        for place, row in enumerate(grouped.rows):
            if row.soft_target:
                target[place, : len(row.soft_target)] = torch.tensor(row.soft_target)
    known = Feedback(action, ones, none, ones, action if gold else None, target=target)
    return Rows(grouped.records, known)


def hash_interactions(
    rows: Sequence[Interaction], answers: Mapping[tuple[str, str, str], str] | None = None
) -> str:
    """Covers what a run read of these rows, and so gold only where it was given."""
    return provenance.hash_rows(
        (
            *(row.id, row.question, row.label, row.asked.question_id, row.state, row.action),
            *(row.outcome, row.correction, row.weight),
            answers.get((row.id, row.question, row.label)) if answers else None,
            *([] if row.suggestion is None else [row.suggestion]),
        )
        for row in rows
    )
