"""Detects corrupted feedback, by how often the newest outcomes contradict the live head."""

import numpy as np

from decisiontool.context import Context
from decisiontool.evaluation.off_policy import holdout
from decisiontool.evaluation.off_policy.holdout import (
    HoldoutPredictions,
    OutcomeHistory,
    RowsUsed,
)
from decisiontool.logs import training_rows
from decisiontool.runs import heads
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool_store import interactions
from decisiontool_store.interactions import Interaction
from decisiontool_store.row_filters import Scope
from decisiontool_store.sql import Db
from decisiontool_store.tracking.runs import Run

_BASELINE_ROWS = 2000
_MIN_SUDDEN_RISE = 0.2
"""Traffic seldom drifts this far between two trainings. A broken export does at once."""


def read_baseline(db: Db, history: OutcomeHistory, live: Run, used: RowsUsed) -> list[Interaction]:
    """Read the newest rows that tuned the live head, with the outcomes that they had then."""
    seqs = sorted(used.tuned - used.related)
    if live.log_id != history.log.log_id or not seqs:
        return []
    scope = Scope(seqs=(seqs[-_BASELINE_ROWS:][0], seqs[-1]))
    rows = interactions.read(db, live.log_id, scope, cutoff=live.outcome_cutoff, answered=True)
    return [row for row in used.drop_trained(rows) if row.seq in used.tuned]


def detect_feedback_drift(
    context: Context,
    history: OutcomeHistory,
    live: Run,
    used: RowsUsed,
    baseline: list[Interaction],
    recent: HoldoutPredictions,
) -> str | None:
    """Return a reason to refuse a promotion if the newest outcomes look corrupted, or else None.

    `recent` holds the live head's answers to the rows that the candidate was compared on. That
    comparison can't reveal corruption, because a head that learned from corrupted feedback explains
    it better than a sound head does.
    """
    if not (rows := training_rows.select_trainable(baseline, history.catalog)):
        return None
    before = holdout.predict_holdout(
        heads.load_predictor(context, HeadRef(live)), history.catalog, rows, used, context.on_event
    )
    # The live head is expected to miss options that were added after it was trained.
    offered = {key for field in before.fields for key in field.keys}
    last = max(used.tuned - used.related)
    newer = [r.seq > last and (r.correction or r.action) in offered for r in recent.rows]
    if not any(newer):
        return None
    then = _estimate_contradicted_share(before)
    now = _estimate_contradicted_share(recent.take(np.flatnonzero(newer)))
    if not (now.of and then.of) or (now.low or 0) <= (then.high or 1):
        return None
    if (now.value or 0) - (then.value or 0) < _MIN_SUDDEN_RISE:
        return None
    return (
        f"the newest outcomes contradict {live.name} in {now.value:.0%} of cases, against "
        f"{then.value:.0%} when it was trained, so the feedback may be corrupted. See `log "
        "suspects live`. If the right answers have really changed, use `select --promote` without "
        "--require"
    )


def _estimate_contradicted_share(answers: HoldoutPredictions) -> Share:
    known = OffPolicyRows.from_logits(answers.logits, answers.logged).known
    return estimate_share(int((known == 0).sum()), int((~np.isnan(known)).sum()))
