"""Finds the logged rows that a head wasn't trained on, and has the head answer them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from decisiontool.context import Context
from decisiontool.evaluation.labelled import results
from decisiontool.learning.predictions import RowPredictions
from decisiontool.learning.predictor import NO_FOLD, Predictor
from decisiontool.logs import filters, training_rows
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.logs.units import get_split_unit
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats import off_policy
from decisiontool.stats.flip_estimation import FlipEvidence
from decisiontool.stats.off_policy_rows import LoggedArrays
from decisiontool.stats.outcome_likelihood import Observations
from decisiontool.stats.scores import number_keys
from decisiontool_store import interactions, outcomes
from decisiontool_store.interactions import Interaction
from decisiontool_store.logs import Log
from decisiontool_store.row_filters import WHOLE_LOG, Scope
from decisiontool_store.sql import Db
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run, RunKind

_MAX_CONTRADICTED_SHARE = 0.01


@dataclass(frozen=True)
class OutcomeHistory:
    """A log's settled interactions, oldest first, including those that are still pending."""

    log: Log
    catalog: OptionCatalog
    logged: Sequence[Interaction]
    cutoff: int
    scope: Scope = WHOLE_LOG
    starts: Sequence[Run] = ()
    """The untrained heads that the log has stored."""

    @cached_property
    def answered(self) -> list[Interaction]:
        return [row for row in self.logged if row.outcome is not None or row.correction is not None]

    @cached_property
    def rows(self) -> list[Interaction]:
        """The answered rows that a head can learn from, with merged options remapped."""
        return training_rows.select_trainable(self.answered, self.catalog)


def read_history(
    context: Context, db: Db, log: Log, run: Run | None = None, asked: Scope | None = None
) -> OutcomeHistory:
    """Read the settled rows in the scope `asked`, or else in the scope of the run's training.

    `context` and `db` come from `settling.begin_settled_read`.
    """
    scope = filters.resolve_for_learning(context, db, log, asked, run)
    cutoff, catalog = outcomes.read_latest_arrival(db), OptionCatalog.load(db, log.log_id)
    logged = interactions.read(db, log.log_id, scope, cutoff=cutoff)
    return OutcomeHistory(log, catalog, logged, cutoff, scope, run_lookup.list_start_runs(db, log))


@dataclass(frozen=True)
class RowsUsed:
    """The `seq` numbers of the rows that were used to make a head."""

    trained: set[int] = field(default_factory=set)
    folds: Mapping[int, int] = field(default_factory=dict)
    """For each row that one member of an ensemble wasn't trained on, that member's index."""
    tuned: set[int] = field(default_factory=set)
    """The rows that chose a checkpoint or a temperature."""
    related: set[int] = field(default_factory=set)
    """The rows that count above only because they share a record or a group with a used row."""

    @classmethod
    def read(cls, db: Db, run: Run | None) -> "RowsUsed":
        if run is None:
            return cls()
        trained = runs.read_rows_used(db, run.run_id, "train")
        folds = runs.read_folds(db, run.run_id)
        tuned = runs.read_rows_used(db, run.run_id, "select", "calibrate", "fold")
        related = runs.find_related_rows(db, run.run_id)
        for seq, role, fold in related:
            (trained if role == "train" else tuned).add(seq)
            if fold is not None:
                folds[seq] = fold
        return cls(trained, folds, tuned, {seq for seq, _, _ in related})

    def drop_trained(self, rows: Sequence[Interaction]) -> list[Interaction]:
        return [row for row in rows if row.seq not in self.trained]


@dataclass(frozen=True)
class HeadProvenance:
    """What the store records about how a head was made. An untrained head needs only `head`."""

    head: HeadRef
    used: RowsUsed = field(default_factory=RowsUsed)
    lineage: Sequence[Run] = ()
    """The head's run followed by its ancestors, nearest first."""
    ancestors: Sequence["HeadProvenance"] = ()
    """The nearest ancestors, as far as the first that was trained on none of the judged rows."""
    seen: Collection[str] = ()
    """The audited states that helped to make the head in another log or as labels."""

    @classmethod
    def read(
        cls,
        db: Db,
        head: HeadRef,
        judged: Sequence[Interaction] = (),
        audited: OutcomeHistory | None = None,
    ) -> "HeadProvenance":
        """Read what `predict_out_of_sample` needs for `judged`, and `warn_if_leaked` for `audited`.

        A subset of either can be used later.
        """
        if (run := head.run) is None:
            return cls(head)
        used, lineage = RowsUsed.read(db, run), run_lookup.get_lineage(db, run)
        ancestors: list[HeadProvenance] = []
        overlap = trained = used.trained.intersection(row.seq for row in judged)
        for ancestor in lineage[1:]:
            if overlap:
                ancestors.append(cls(HeadRef(ancestor), RowsUsed.read(db, ancestor)))
                overlap = trained & ancestors[-1].used.trained
        seen: Collection[str] = ()
        if audited and any(
            other.log_id != audited.log.log_id or other.kind == RunKind.LABELS for other in lineage
        ):
            states = [r.state for r in used.drop_trained(audited.answered)]
            seen = runs.find_seen_states(db, run.run_id, states)
        return cls(head, used, lineage, ancestors, seen)

    @property
    def original(self) -> Run | None:
        """The head's run, or the run that it corrects."""
        return next((run for run in self.lineage if run.kind != RunKind.CORRECT), None)


class HoldoutPredictions(RowPredictions[Interaction]):
    """A model's answers to logged rows that it didn't train on."""

    def select_seqs(self, seqs: Collection[int]) -> "HoldoutPredictions":
        """Keep the rows with these `seq` numbers in log order, so that any two heads line up."""
        pairs = sorted((row.seq, i) for i, row in enumerate(self.rows) if row.seq in seqs)
        return self.take(np.array([index for _, index in pairs], dtype=np.int64))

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
            record=number_keys(map(get_split_unit, self.rows)),
        )

    @property
    def one_right_violation(self) -> str | None:
        """The evidence against clean outcomes with exactly one right option, or None."""
        if self.separate is not None:
            return "several options can be right"
        if not off_policy.is_one_right_plausible(self.logged):
            return "the outcomes don't fit exactly one option being right"
        if _count_contradictions(self.rows) > _MAX_CONTRADICTED_SHARE * len(self):
            return "repeats of a state disagree on which option is right"
        return None

    @property
    def noise_input(self) -> FlipEvidence:
        return FlipEvidence(self.logits, self.logged.observed, self.logged.propensity)


def predict_holdout(
    head: Predictor, catalogue: OptionCatalog, rows: Sequence[Interaction], used: RowsUsed
) -> HoldoutPredictions:
    """Answer rows that the head wasn't trained on. An ensemble uses each row's held-out member."""
    grouped = heads.drop_overlong_records(head, catalogue.group_rows(rows))
    fold = np.array([used.folds.get(row.seq, NO_FOLD) for row in grouped.rows])
    return HoldoutPredictions.attach(grouped.rows, head.predict(grouped.records, fold))


def warn_if_leaked(
    context: Context, made: HeadProvenance, rows: Sequence[Interaction], purpose: str
) -> None:
    """Warn if the head may have seen these rows before an import, in another log or as labels.

    `RowsUsed` can't show any of those. `purpose` names what is affected, such as "this estimate".
    """
    if not (lineage := made.lineage):
        return
    imported_at = max(ancestor.info.last_seq for ancestor in lineage)
    if older := sum(row.seq <= imported_at for row in rows):
        context.caution(
            f"{lineage[-1].name} was imported after {older:,} of these rows were logged. If it was "
            f"trained on them, {purpose} is too favourable to it.",
            "leaked_rows",
        )
    seen = {row.state for row in rows if row.state in made.seen and row.seq not in made.used.tuned}
    heads.warn_if_seen(context, lineage[0], seen, purpose)


def _count_contradictions(rows: Sequence[Interaction]) -> int:
    """Count the rows whose outcome rules out an option that was confirmed for the same case."""
    keys = [(r.state, r.question, r.label, r.asked.question_id, r.suggestion) for r in rows]
    confirmed = defaultdict(set)
    for key, row in zip(keys, rows, strict=True):
        if row.outcome and row.state != results.NO_STATE:
            confirmed[key].add(row.action)
    return sum(
        len(confirmed[key]) > 1 if row.outcome else row.action in confirmed[key]
        for key, row in zip(keys, rows, strict=True)
    )
