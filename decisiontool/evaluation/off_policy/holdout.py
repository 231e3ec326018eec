"""A head's answers to logged rows that it didn't learn from."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from decisiontool.context import Context, begin_read, caution
from decisiontool.evaluation.labelled import results
from decisiontool.learning.predictions import RowPredictions, number_keys
from decisiontool.learning.predictor import NO_FOLD, Predictor
from decisiontool.logs import filters, training_rows
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs import heads, run_lookup
from decisiontool.stats import off_policy
from decisiontool.stats.flip_estimation import FlipEvidence
from decisiontool.stats.off_policy_rows import LoggedArrays
from decisiontool.stats.outcome_likelihood import Observations
from decisiontool_store import interactions, logs, outcomes
from decisiontool_store.interactions import Interaction
from decisiontool_store.row_filters import WHOLE_LOG, Scope
from decisiontool_store.sql import Db
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run, RunKind

_MANY_CONTRADICTED = 0.01


@dataclass(frozen=True)
class OutcomeHistory:
    """A log's answered interactions, oldest first."""

    log: logs.Log
    catalogue: OptionCatalog
    rows: list[Interaction]
    cutoff: int
    scope: Scope = WHOLE_LOG


def load_history(
    context: Context, log: logs.Log, run: Run | None = None, asked: Scope | None = None
) -> OutcomeHistory:
    """The settled rows that were `asked` for, or else those that go with the head."""
    scope = filters.resolve_for_learning(context, log, asked, run)
    with begin_read(context) as db:
        cutoff, catalogue = outcomes.read_latest_arrival(db), OptionCatalog.load(db, log.log_id)
        answered = interactions.read(db, log.log_id, scope, cutoff=cutoff, answered=True)
    return OutcomeHistory(
        log, catalogue, training_rows.select_trainable(answered, catalogue), cutoff, scope
    )


@dataclass(frozen=True)
class RowsUsed:
    """The rows that had a part in making a head, by seq."""

    trained: set[int] = field(default_factory=set)
    folds: Mapping[int, int] = field(default_factory=dict)
    """For a row that one member of an ensemble didn't train on: that member."""
    tuned: set[int] = field(default_factory=set)
    """Those that chose a checkpoint or a temperature."""
    related: set[int] = field(default_factory=set)
    """Those that are counted above only because their record or their group is."""

    @classmethod
    def read(cls, db: Db, run: Run | None) -> "RowsUsed":
        if run is None:
            return cls()
        trained = runs.read_rows_used(db, run.run_id, "train")
        folds = runs.read_folds(db, run.run_id)
        tuned = runs.read_rows_used(db, run.run_id, "select", "calibrate", "fold")
        kin = runs.find_related_rows(db, run.run_id)
        for seq, role, fold in kin:
            (trained if role == "train" else tuned).add(seq)
            if fold is not None:
                folds[seq] = fold
        return cls(trained, folds, tuned, {seq for seq, _, _ in kin})

    def drop_trained(self, rows: Sequence[Interaction]) -> list[Interaction]:
        return [row for row in rows if row.seq not in self.trained]


class HoldoutPredictions(RowPredictions[Interaction]):
    """A model's answers to logged rows that it didn't train on."""

    def select_seqs(self, seqs: Collection[int]) -> "HoldoutPredictions":
        """In the order of the log, so that any two heads' rows line up."""
        places = sorted((row.seq, i) for i, row in enumerate(self.rows) if row.seq in seqs)
        return self.take(np.array([place for _, place in places], dtype=np.int64))

    @cached_property
    def logged(self) -> LoggedArrays:
        pairs = list(zip(self.fields, self.rows, strict=True))
        return LoggedArrays(
            Observations(
                np.array([f.keys.index(row.action) for f, row in pairs]),
                np.array([row.outcome for row in self.rows], dtype=np.float64),
                np.array([row.weight for row in self.rows], dtype=np.float64),
                self.separate,
            ),
            propensity=np.array([row.propensity for row in self.rows], dtype=np.float64),
            correction=np.array(
                [f.keys.index(r.correction) if r.correction else -1 for f, r in pairs]
            ),
            record=number_keys(map(training_rows.get_split_unit, self.rows)),
        )

    @property
    def one_right_violation(self) -> str | None:
        """What shows that not exactly one option is right, or that outcomes aren't clean."""
        if self.separate is not None:
            return "several options can be right"
        if not off_policy.is_one_right_plausible(self.logged):
            return "the outcomes don't fit exactly one option being right"
        if _contradicted(self.rows) > _MANY_CONTRADICTED * len(self):
            return "repeats of a state disagree on which option is right"
        return None

    @property
    def noise_input(self) -> FlipEvidence:
        return FlipEvidence(self.logits, self.logged.observed, self.logged.propensity)


def predict_holdout(
    head: Predictor, catalogue: OptionCatalog, rows: Sequence[Interaction], exposure: RowsUsed
) -> HoldoutPredictions:
    """`rows` must all be unseen. In an ensemble, a row's own fold answers it."""
    grouped = heads.drop_overlong_records(head, catalogue.group_rows(rows))
    fold = np.array([exposure.folds.get(row.seq, NO_FOLD) for row in grouped.rows])
    return HoldoutPredictions.attach(grouped.rows, head.predict(grouped.records, fold))


def warn_if_leaked(
    context: Context,
    log: logs.Log,
    run: Run,
    rows: Sequence[Interaction],
    exposure: RowsUsed,
    judge: str,
) -> None:
    """For a head that was partly made elsewhere, where roles don't say which rows it saw."""
    with begin_read(context) as db:
        line = run_lookup.get_lineage(db, run)
    imported_at = max(each.info.last_seq for each in line)
    if older := sum(row.seq <= imported_at for row in rows):
        caution(
            context,
            f"{line[-1].name} was imported after {older:,} of these rows were logged. If it was "
            f"trained on them, {judge} will flatter it.",
            "leaked_rows",
        )
    if any(each.log_id != log.log_id or each.kind == RunKind.LABELS for each in line):
        states = [row.state for row in rows if row.seq not in exposure.tuned]
        heads.warn_if_seen(context, run, states, judge)


def _contradicted(rows: Sequence[Interaction]) -> int:
    """The rows whose outcome rules out an option that was confirmed for the same case."""
    keys = [(r.state, r.question, r.label, r.asked.question_id, r.suggestion) for r in rows]
    confirmed = defaultdict(set)
    for key, row in zip(keys, rows, strict=True):
        if row.outcome and row.state != results.NO_STATE:
            confirmed[key].add(row.action)
    return sum(
        len(confirmed[key]) > 1 if row.outcome else row.action in confirmed[key]
        for key, row in zip(keys, rows, strict=True)
    )
