"""Prepares a log's rows for the learner `auto`, and warns if they may mislead it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.context import Context
from decisiontool.errors import format_count
from decisiontool.learning.predictor import NO_FOLD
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
    """Return the rows to train on, and the stack's plan for those rows.

    `picks` maps a seq to the option that an outside system picked. If the log reports only
    failures, the returned rows count pending picks as right.
    """
    from decisiontool.learning.trainer.auto import StackPlan

    rows = grouped.rows
    outcomes = [row.outcome for row in rows if row.outcome is not None]
    pending = len(rows) - len(outcomes)
    if folds.copies_split:
        context.caution(
            "Copies of some texts fall in different folds, since the log has too few other rows to "
            "hold out. Out-of-fold figures hold only if texts go on recurring as often.",
            "duplicates_across_folds",
        )
    if 0 < len(outcomes) < _FEW_OUTCOMES:
        few = format_count(len(outcomes), "outcome")
        text = f"With only {few}, the head's calibration is unreliable. Use more if you can."
        context.caution(text, "small_holdout")
    if not pending and all(row.correction is None for row in rows):
        warn_if_one_sided(context, sum(outcomes), len(outcomes) - sum(outcomes))
    if _only_failures_are_reported(outcomes, pending):
        context.caution(
            f"Nearly every outcome in this log is a failure, so training and its figures count the "
            f"{pending:,} pending picks as right. If no report does mean right, record that with "
            "`decisiontool log settle`, so that every command counts them.",
            "pending_read_as_right",
        )
        rows = [row._replace(outcome=True) if row.outcome is None else row for row in rows]
    pairs = zip(grouped.fields, rows, strict=True)
    picked = [field.keys.index(picks[row.seq]) if row.seq in picks else -1 for field, row in pairs]
    return GroupedRows(grouped.records, rows), StackPlan(
        fold=np.array([folds.fold.get(row.seq, NO_FOLD) for row in rows]),
        unit=np.array([folds.unit[row.seq] for row in rows]),
        suggestion=np.array(picked),
        propensity=np.array([row.propensity for row in rows], dtype=np.float64),
        timed=folds.timed,
    )


def _only_failures_are_reported(outcomes: Sequence[bool], pending: int) -> bool:
    """Return whether most rows are pending and the rest fail too often for a deployed system.

    If such outcomes were taken as a random sample, a head would learn to avoid the logged picks.
    """
    return pending >= len(outcomes) and sum(outcomes) < _MIN_SUCCESS_RATE * len(outcomes)
