"""Preparing a log's rows for the learner `auto`, with a warning where they may mislead it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.context import Context, caution
from decisiontool.errors import format_count
from decisiontool.logs.option_catalog import GroupedRows
from decisiontool.logs.overview import warn_if_one_sided
from decisiontool.training.fold_assignment import FoldAssignment
from decisiontool_store.interactions import Interaction

if TYPE_CHECKING:
    from decisiontool.learning.trainer.auto import StackPlan

_FEW_OUTCOMES = 30
_MIN_SUCCESS_RATE = 0.2


def plan_stack(
    context: Context,
    grouped: GroupedRows[Interaction],
    picks: Mapping[int, str],
    folds: FoldAssignment,
) -> tuple[GroupedRows[Interaction], "StackPlan"]:
    """The rows as training is to read them, and the plan that goes with them."""
    from decisiontool.learning.trainer.auto import StackPlan

    rows = grouped.rows
    outcomes = [row.outcome for row in rows if row.outcome is not None]
    pending = len(rows) - len(outcomes)
    if folds.copies_split:
        caution(
            context,
            "Copies of some texts fall in different folds, since the log has too few other rows to "
            "hold out. Out-of-fold figures hold only if texts go on recurring as often.",
            "duplicates_across_folds",
        )
    if 0 < len(outcomes) < _FEW_OUTCOMES:
        few = format_count(len(outcomes), "outcome")
        caution(
            context, f"With only {few}, the head's calibration is mostly luck.", "small_holdout"
        )
    if not pending and all(row.correction is None for row in rows):
        warn_if_one_sided(context, sum(outcomes), len(outcomes) - sum(outcomes))
    if _only_failures_are_reported(outcomes, pending):
        caution(
            context,
            f"Nearly every outcome in this log is a failure, so training and its figures take the "
            f"{pending:,} pending picks to be right. If silence does mean right, say so with "
            "`decisiontool log settle`, and every command will count them.",
            "pending_read_as_right",
        )
        rows = [row._replace(outcome=True) if row.outcome is None else row for row in rows]
    pairs = zip(grouped.fields, rows, strict=True)
    places = [field.keys.index(picks[row.seq]) if row.seq in picks else -1 for field, row in pairs]
    return GroupedRows(grouped.records, rows), StackPlan(
        fold=np.array([folds.fold.get(row.seq, -1) for row in rows]),
        unit=np.array([folds.unit[row.seq] for row in rows]),
        suggestion=np.array(places),
        propensity=np.array([row.propensity for row in rows], dtype=np.float64),
        timed=folds.timed,
    )


def _only_failures_are_reported(outcomes: Sequence[bool], pending: int) -> bool:
    """Whether most rows are pending, and the rest make the logger look too poor to be deployed.

    Taken as a random sample, such outcomes would teach a head to avoid the logger's picks.
    """
    return pending >= len(outcomes) and sum(outcomes) < _MIN_SUCCESS_RATE * len(outcomes)
