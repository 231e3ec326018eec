"""Prepares a log's rows for the learner `auto`, and warns if they may mislead it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.context import Context
from decisiontool.errors import format_count
from decisiontool.logs.option_catalog import GroupedRows
from decisiontool.logs.overview import warn_if_one_sided
from decisiontool.stacking.baseline import OutcomeSupport
from decisiontool.training.fold_assignment import FoldAssignment
from decisiontool_runtime.arrays import NO_OPTION, Ints
from decisiontool_runtime.heads.predictor import NO_FOLD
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
    support: OutcomeSupport,
) -> tuple[GroupedRows[Interaction], "StackPlan"]:
    """Return the rows to train on, and the stack's plan for those rows.

    `picks` maps a seq to the option that an outside system picked. If the log seems to report only
    failures, the returned rows count pending picks as right, and the plan marks those guesses.
    """
    from decisiontool.learning.trainer.auto import StackPlan
    from decisiontool.stacking.examples import FeedbackArrays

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
    guessed = np.zeros(len(rows), dtype=bool)
    if not support.random_outcomes and _only_failures_are_reported(outcomes, pending):
        guessed = np.array([row.outcome is None for row in rows])
        context.caution(
            f"Nearly every outcome in this log is a failure, so the head learns the {pending:,} "
            "pending picks as right, but no figure counts them. If silence does mean right, say "
            "so: `decisiontool log settle 3d --infer-right`.",
            "pending_read_as_right",
        )
        rows = [row._replace(outcome=True) if row.outcome is None else row for row in rows]
    fields = grouped.fields

    def index(keys: Iterable[str | None]) -> Ints:
        pairs = zip(fields, keys, strict=True)
        return np.array(
            [NO_OPTION if key is None else field.keys.index(key) for field, key in pairs]
        )

    sizes = np.array([len(field.options) for field in fields])
    weight = np.array([row.weight for row in rows], dtype=np.float64)
    feedback = FeedbackArrays(
        offered=np.arange(sizes.max()) < sizes[:, None],
        action=index(row.action for row in rows),
        outcome=np.array([row.outcome for row in rows], dtype=np.float32),
        correction=index(row.correction for row in rows),
        suggestion=index(picks.get(row.seq) for row in rows),
        weight=(weight / weight.mean()).astype(np.float32),
        fold=np.array([folds.fold.get(row.seq, NO_FOLD) for row in rows]),
        unit=np.array([folds.unit[row.seq] for row in rows]),
    )
    return GroupedRows(grouped.records, rows), StackPlan(
        feedback,
        propensity=np.array([row.propensity for row in rows], dtype=np.float64),
        timed=folds.timed,
        guessed=guessed,
        support=support,
    )


def measure_missing_share(
    logged: Sequence[Interaction], usable: Sequence[Interaction], random_outcomes: bool
) -> float:
    """Return the share of the log's cases that have no outcome and that training never sees.

    With random outcomes, the answered rows stand for all that were acted on, so only the
    unanswered deferrals are missing.
    """
    seqs = {row.seq for row in usable}
    missing = (row for row in logged if row.seq not in seqs and row.outcome is None)
    return sum(not random_outcomes or row.route == "defer" for row in missing) / len(logged)


def _only_failures_are_reported(outcomes: Sequence[bool], pending: int) -> bool:
    """Return whether most rows are pending and the rest fail too often for a deployed system.

    If such outcomes were taken as a random sample, a head would learn to avoid the logged picks.
    """
    return pending >= len(outcomes) and sum(outcomes) < _MIN_SUCCESS_RATE * len(outcomes)
