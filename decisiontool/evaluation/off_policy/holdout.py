"""Finds the logged rows that a head wasn't trained on, and has the head answer them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

import numpy as np

from decisiontool.context import Context
from decisiontool.errors import format_count
from decisiontool.evaluation.labelled import results
from decisiontool.events import OnEvent
from decisiontool.logs import assumptions, filters, training_rows, units
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats.flip_estimation import FlipEvidence
from decisiontool.stats.inference.partial_labels import Interval
from decisiontool.stats.off_policy_rows import UNOFFERED, LoggedArrays
from decisiontool.stats.outcome_likelihood import Observations
from decisiontool_runtime.arrays import NO_OPTION, Ints, number_keys
from decisiontool_runtime.heads.predictions import RowPredictions
from decisiontool_runtime.heads.predictor import NO_FOLD, Predictor
from decisiontool_store import interactions, outcomes
from decisiontool_store.interactions import Interaction
from decisiontool_store.logs import Log
from decisiontool_store.row_filters import WHOLE_LOG, Scope
from decisiontool_store.sql import Db
from decisiontool_store.tracking import reviews, runs
from decisiontool_store.tracking.reviews import ReviewDraws
from decisiontool_store.tracking.runs import Run, RunKind

_MAX_CONTRADICTED_SHARE = 0.01
_OUTSIDE_KINDS = (RunKind.LABELS, RunKind.IMPORT)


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
    draws: ReviewDraws = field(default_factory=ReviewDraws)
    one_right: bool | None = None
    """Whether a choice has exactly one right option, or None if nothing says."""
    keeps_unreported_period: bool = False
    """Whether `judgeable` includes the rows that are dated after every outcome and review."""

    @cached_property
    def answered(self) -> list[Interaction]:
        return [row for row in self.logged if _is_answered(row)]

    @cached_property
    def rows(self) -> list[Interaction]:
        """The answered rows that a head can learn from, with merged options remapped."""
        return training_rows.select_trainable(self.answered, self.catalog)

    @cached_property
    def judgeable(self) -> list[Interaction]:
        """The rows that stand for the log's traffic, without the labels of random reviews.

        Pending rows are among them, because the rows with outcomes may not be typical.
        """
        remapped = (self.catalog.remap_interaction(self._hide_review(row)) for row in self.logged)
        rows = [row for row in remapped if len(self.catalog.build_field(row).keys) > 1]
        if not self.keeps_unreported_period:
            rows = self._drop_unreported_period(rows)
        return _drop_pending(rows) if assumptions.has_random_outcomes(self.log) else rows

    @cached_property
    def review_labels(self) -> dict[int, str | None]:
        """The right option of each row that a random review drew, or None if it was skipped."""
        rows = (row for row in self.logged if row.seq in self.draws.drawn)
        return {row.seq: self.catalog.remap_interaction(row).correction for row in rows}

    @cached_property
    def units(self) -> dict[int, int]:
        """The number of each row's unit, by seq."""
        numbers = units.number_units(self.logged).numbers
        return {row.seq: number for row, number in zip(self.logged, numbers, strict=True)}

    def _hide_review(self, row: Interaction) -> Interaction:
        if (drawn := self.draws.drawn.get(row.seq)) is None:
            return row
        row = row._replace(
            outcome=drawn.outcome, correction=drawn.correction, inferred=drawn.inferred
        )
        if self.log.settings.get("infer_right") and row.action and row.outcome is None:
            return row._replace(outcome=True, inferred=True)  # As the rows that weren't drawn are.
        return row

    def _drop_unreported_period(self, rows: list[Interaction]) -> list[Interaction]:
        """Drop the rows that are dated after every outcome and review.

        Time alone selects them, so the others are still a fair sample of their own period.
        """
        told = [row for row in rows if _is_answered(row) or row.seq in self.draws.chance]
        last = max((row.time or datetime.min for row in told), default=datetime.max)
        return [row for row in rows if row.time is None or row.time <= last]


def _is_answered(row: Interaction) -> bool:
    return row.outcome is not None or row.correction is not None


def _drop_pending(rows: list[Interaction]) -> list[Interaction]:
    """Let a random sample of outcomes stand for the pending rows, but not for deferred ones."""
    acted = [row for row in rows if row.route != "defer"]
    if not (answered := sum(map(_is_answered, acted))):
        return rows
    scale = len(acted) / answered if len(acted) < len(rows) else 1
    return [
        row if row.route == "defer" else row._replace(weight=row.weight * scale)
        for row in rows
        if row.route == "defer" or _is_answered(row)
    ]


def read_history(
    context: Context, db: Db, log: Log, run: Run | None = None, asked: Scope | None = None
) -> OutcomeHistory:
    """Read the settled rows in the scope `asked`, or else in the scope of the run's training.

    `context` and `db` come from `settling.begin_settled_read`.
    """
    scope = filters.resolve_for_learning(context, db, log, asked, run)
    cutoff, catalog = outcomes.read_latest_arrival(db), OptionCatalog.load(db, log.log_id)
    logged = interactions.read(db, log.log_id, scope, cutoff=cutoff)
    starts, draws = run_lookup.list_start_runs(db, log), reviews.read_draws(db, log.log_id)
    one_right = log.settings.get("one_right", assumptions.is_one_right_supported(db, log) or None)
    return OutcomeHistory(log, catalog, logged, cutoff, scope, starts, draws, one_right)


@dataclass(frozen=True)
class RowsUsed:
    """The `seq` numbers of the rows that were used to make a head."""

    trained: set[int] = field(default_factory=set)
    folds: Mapping[int, int] = field(default_factory=dict)
    """For each row that one member of an ensemble wasn't trained on, that member's index."""
    tuned: set[int] = field(default_factory=set)
    """The rows that chose a checkpoint or a temperature."""
    related: set[int] = field(default_factory=set)
    """The rows that count above only because they share a unit with a used row."""
    barred: set[int] = field(default_factory=set)
    """The rows that may have trained the head as labels, in another log or before its import."""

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

    def include_copies(self, history: OutcomeHistory) -> "RowsUsed":
        """Treat an imported copy of a used row as that row, since it may be the same case again.

        A repeat that a head decided in this workspace is real traffic, so it stays a new row.
        """
        used = self.trained | self.tuned
        new = [row.seq for row in history.logged if row.route is None and row.seq not in used]
        if not (used and new):
            return self
        order = sorted(used & history.units.keys(), key=self.trained.__contains__)
        originals = {history.units[seq]: seq for seq in order}  # A trained row overrides others.
        copies = {s: originals[history.units[s]] for s in new if history.units[s] in originals}
        return RowsUsed(
            self.trained | {seq for seq, first in copies.items() if first in self.trained},
            {**self.folds, **{s: self.folds[x] for s, x in copies.items() if x in self.folds}},
            self.tuned | {seq for seq, first in copies.items() if first not in self.trained},
            self.related | copies.keys(),
            self.barred,
        )

    def drop_trained(self, rows: Sequence[Interaction]) -> list[Interaction]:
        return [row for row in rows if row.seq not in self.trained and row.seq not in self.barred]


@dataclass(frozen=True)
class HeadProvenance:
    """What the store records about how a head was made. An untrained head needs only `head`."""

    head: HeadRef
    stored: RowsUsed = field(default_factory=RowsUsed)
    lineage: Sequence[Run] = ()
    """The head's run followed by its ancestors, nearest first."""
    ancestors: Sequence["HeadProvenance"] = ()
    """The nearest ancestors, as far as the first that was trained on none of the judged rows."""
    exclusions: Sequence[str] = ()
    """A sentence for each reason why rows are in `used.barred`."""
    audited: OutcomeHistory | None = None

    @cached_property
    def used(self) -> RowsUsed:
        """`stored`, with the copies of its rows. Finding them is slow, so close the store first."""
        return self.stored.include_copies(self.audited) if self.audited else self.stored

    @classmethod
    def read(
        cls,
        db: Db,
        head: HeadRef,
        judged: Sequence[Interaction] = (),
        audited: OutcomeHistory | None = None,
    ) -> "HeadProvenance":
        """Read what `predict_out_of_sample` needs for `judged`, and the barred rows of `audited`.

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
                overlap = trained & ancestors[-1].stored.trained
        made = cls(head, used, lineage, ancestors, audited=audited)
        return made._bar_rows(db, audited) if audited else made

    def _bar_rows(self, db: Db, history: OutcomeHistory) -> "HeadProvenance":
        """Find the rows that the head met, or may have met, outside this log."""
        run, log_id = self.lineage[0], history.log.log_id
        if all(r.log_id == log_id and r.kind not in _OUTSIDE_KINDS for r in self.lineage):
            return self
        rows, exclusions = self.stored.drop_trained(history.logged), []
        seen = heads.find_seen_states(db, run, [row.state for row in rows], log_id)
        if trained := {row.seq for row in rows if seen.get(row.state)}:
            exclusions.append(
                f"Leaving out {format_count(len(trained), 'row')} whose text trained {run.name} as "
                "labels or in another log."
            )
        root = self.lineage[-1]
        if older := {row.seq for row in rows if _predates_import(row, root)}:
            exclusions.append(
                f"Leaving out {format_count(len(older), 'row')} from before {root.name} was "
                "imported, since it may have trained on them. If it didn't, import it with "
                "`decisiontool runs import FOLDER --independent`."
            )
        tuned = self.stored.tuned | {row.seq for row in rows if seen.get(row.state) is False}
        related = self.stored.related | (tuned - self.stored.tuned)
        used = replace(self.stored, barred=trained | older, tuned=tuned, related=related)
        return replace(self, stored=used, exclusions=exclusions)

    @property
    def original(self) -> Run | None:
        """The head's run, or the run that it corrects."""
        return next((run for run in self.lineage if run.kind != RunKind.CORRECT), None)


class HoldoutPredictions(RowPredictions[Interaction]):
    """A model's answers to logged rows that it didn't train on."""

    def select_rows(self, rows: Sequence[Interaction]) -> "HoldoutPredictions":
        """Return the answers to those of `rows` that have one, in their order and their form."""
        index = {row.seq: i for i, row in enumerate(self.rows)}
        rows = [row for row in rows if row.seq in index]
        return self.attach(rows, self.take(np.array([index[row.seq] for row in rows], np.int64)))

    def find_options(self, keys: Sequence[str | None]) -> Ints:
        """Return the index of one option for each row, given its id or None."""
        return np.array(
            [
                NO_OPTION if key is None else f.keys.index(key) if key in f.keys else UNOFFERED
                for f, key in zip(self.fields, keys, strict=True)
            ],
            dtype=np.int64,
        )

    @cached_property
    def logged(self) -> LoggedArrays:
        action = self.find_options([row.action for row in self.rows]).clip(NO_OPTION)
        outcome = np.array([row.outcome for row in self.rows], dtype=np.float64)
        weight = np.array([row.weight for row in self.rows], dtype=np.float64)
        return LoggedArrays(
            Observations(action, np.where(action < 0, np.nan, outcome), weight, self.separate),
            propensity=np.array([row.propensity for row in self.rows], dtype=np.float64),
            correction=self.find_options([row.correction for row in self.rows]),
            record=number_keys(map(units.get_split_unit, self.rows)),
        )

    def find_one_right_violation(self, right_options: Interval) -> str | None:
        """Return the evidence against clean outcomes with exactly one right option, or None."""
        if not right_options.low <= 1 <= right_options.high:
            return "the outcomes don't fit exactly one option being right"
        answered = [row for row in self.rows if row.outcome is not None]
        if _count_contradictions(answered) > _MAX_CONTRADICTED_SHARE * len(answered):
            return "repeats of a state disagree on which option is right"
        return None

    @property
    def noise_input(self) -> FlipEvidence:
        return FlipEvidence(self.logits, self.logged.observed, self.logged.propensity)


def predict_holdout(
    head: Predictor,
    catalogue: OptionCatalog,
    rows: Sequence[Interaction],
    used: RowsUsed,
    on_event: OnEvent,
) -> HoldoutPredictions:
    """Answer rows that the head wasn't trained on. An ensemble uses each row's held-out member."""
    grouped = heads.drop_overlong_records(head, catalogue.group_rows(rows), on_event)
    fold = np.array([used.folds.get(row.seq, NO_FOLD) for row in grouped.rows])
    return HoldoutPredictions.attach(grouped.rows, head.predict(grouped.records, fold))


def _predates_import(row: Interaction, run: Run) -> bool:
    """Whether the run was imported with unknown training rows, and this row existed by then."""
    if "last_seq" not in run.diagnostics:
        return False
    return row.seq <= run.info.last_seq or (row.time is not None and row.time < run.created_at)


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
