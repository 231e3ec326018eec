"""Gathers the rows that a policy is fitted on, and the reasons why its guarantee is not exact."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context
from decisiontool.errors import InputError, format_count
from decisiontool.evaluation.off_policy import holdout, label_noise
from decisiontool.evaluation.off_policy.holdout import (
    HeadProvenance,
    HoldoutPredictions,
    OutcomeHistory,
    RowsUsed,
)
from decisiontool.evaluation.routing_cases import add_auxiliary_scores, build_cases
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.learning.predictions import Predictions
from decisiontool.learning.predictor import Predictor
from decisiontool.logs import training_rows
from decisiontool.logs.option_catalog import FieldRow, OptionCatalog, hash_gold_labels
from decisiontool.logs.units import get_split_unit
from decisiontool.policies.fit_targets import FitTarget, RiskTarget
from decisiontool.routing.cases import Cases
from decisiontool.routing.ground_truth import GradedCases, grade_logged_cases, is_agreement_random
from decisiontool.routing.rules import Rules
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.schema.stored_states import unpack_state
from decisiontool.stats import risk_control
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates
from decisiontool.stats.scores import Flags, number_keys
from decisiontool_store.interactions import Interaction
from decisiontool_store.sql import Db
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run, RunKind

# Rows that allow an exact guarantee are used alone if they reach this share or this count.
_ENOUGH_SHARE, _ENOUGH_ROWS = 0.25, 1000
# A larger share of repeated rows gets a warning.
_MAX_REPEAT_SHARE = 0.2

_IMPORTED_REASON = "The head was made elsewhere, so it may have been trained on these rows."


@dataclass(frozen=True)
class FitProblem:
    """The head, rules, question and target that rows are gathered for."""

    run: Run
    rules: Rules
    question: str | None
    target: FitTarget

    @property
    def exact(self) -> bool:
        return isinstance(self.target, RiskTarget) and self.target.exact

    @property
    def min_rows(self) -> int:
        """The smallest number of rows with which a threshold could qualify."""
        if isinstance(self.target, RiskTarget):
            return risk_control.min_rows_needed(self.target.max_risk, 1 - self.target.confidence)
        return 1

    def is_enough(self, exact_rows: int, total: int) -> bool:
        """Return whether to fit only on the `exact_rows` rows that allow an exact guarantee."""
        needed = max(self.min_rows, min(_ENOUGH_ROWS, _ENOUGH_SHARE * total))
        return exact_rows > 0 and (self.exact or exact_rows >= min(needed, total))

    def covers(self, catalog: OptionCatalog, row: FieldRow) -> bool:
        """Return whether the row asks the question to fit, and offers more than one option."""
        return self.question in (None, row.question) and len(catalog.build_field(row).keys) > 1


@dataclass(frozen=True)
class CalibrationSet:
    """The graded rows that thresholds are fitted on, with the name and hash of their source."""

    graded: GradedCases
    name: str
    sha256: str
    reasons: list[str]
    """Why a guarantee from these rows is only an estimate. Empty if it is exact."""
    warnings: list[str]
    flip_rates: FlipRates = NO_FLIPS


@dataclass(frozen=True)
class LabelInputs:
    """What a fit on labelled rows needs from the store."""

    labelled: LabelledSplit
    seen: Mapping[str, bool]
    """For each state that was used to make the head, whether it was trained on."""
    imported: bool

    @classmethod
    def read(cls, db: Db, run: Run, labelled: LabelledSplit) -> "LabelInputs":
        seen = heads.find_seen_states(db, run, [row.state for row in labelled.rows])
        return cls(labelled, seen, _is_imported(db, run))


@dataclass(frozen=True)
class LogInputs:
    """What a fit on logged outcomes needs from the store."""

    history: OutcomeHistory
    made: HeadProvenance
    rates: flip_spec.FlipSpec
    seen: Mapping[str, bool]
    """As in `LabelInputs`, but without the uses of this log's own rows."""
    imported: bool
    deciders: set[str]
    """The ids of the head's uncorrected run and of that run's corrections."""

    @classmethod
    def read(
        cls, db: Db, history: OutcomeHistory, run: Run, flips: flip_spec.FlipSpec | None
    ) -> "LogInputs":
        rates, states = label_noise.resolve_rates(db, run, flips), [r.state for r in history.logged]
        judged = label_noise.select_evidence(history.answered, rates)
        made = HeadProvenance.read(db, HeadRef(run), judged)
        seen = heads.find_seen_states(db, run, states, history.log.log_id)
        source = run_lookup.get_uncorrected_run(db, run).run_id
        corrections = (r for r in runs.list_all(db) if r.kind == RunKind.CORRECT)
        deciders = {source, *(r.run_id for r in corrections if r.parent_id == source)}
        return cls(history, made, rates, seen, _is_imported(db, run), deciders)


def build_from_labels(
    context: Context, catalog: OptionCatalog, problem: FitProblem, inputs: LabelInputs
) -> CalibrationSet:
    """Grade the head's answers on the labelled rows that didn't train it."""
    run, labelled, seen = problem.run, inputs.labelled, inputs.seen
    relevant = [row for row in labelled.rows if problem.covers(catalog, row)]
    rows = [row for row in relevant if not seen.get(row.state)]
    if dropped := len(relevant) - len(rows):
        context.note(f"Leaving out {format_count(dropped, 'row')} that trained {run.name}.")
    unseen = [row for row in rows if row.state not in seen]
    if problem.exact or problem.is_enough(len(unseen), len(rows)):
        rows = unseen
    if not rows:
        raise InputError(
            f"{labelled.name} has no row that can judge {run.name}. Name other labelled rows."
        )
    head = heads.load_predictor(context, HeadRef(run))
    grouped = heads.drop_overlong_records(head, catalog.group_rows(rows))
    cases = _build_cases(problem, head, head.predict(grouped.records), grouped.rows)
    gold = [f.keys.index(row.answer) for f, row in zip(grouped.fields, grouped.rows, strict=True)]
    unit = np.unique([row.id for row in grouped.rows], return_inverse=True)[1]
    reasons = []
    if tuned := len(rows) - len(unseen):
        reasons.append(f"{tuned:,} of the rows also served to tune or calibrate the head.")
    if inputs.imported:
        reasons.append(_IMPORTED_REASON)
    graded = GradedCases.from_labels(cases, np.array(gold), unit)
    sha256, warnings = hash_gold_labels(grouped.rows), _describe_repeats(grouped.rows)
    return CalibrationSet(graded, labelled.name, sha256, reasons, warnings)


def _is_imported(db: Db, run: Run) -> bool:
    """Return whether the run descends from weights that were trained in another workspace."""
    root = run_lookup.get_lineage(db, run)[-1]
    local = (r.weights_sha256 for r in runs.list_all(db) if r.kind != RunKind.IMPORT)
    return root.weights_sha256 not in local


def _describe_repeats(rows: Sequence[FieldRow], trained: Collection[str] = ()) -> list[str]:
    """Return a warning if many rows repeat another row or a training state.

    Repeats are kept, because real traffic repeats itself too. Only the user can tell whether it
    does so as often as these rows.
    """
    new = {
        (row.state, row.asked.question_id, row.label) for row in rows if row.state not in trained
    }
    if (copies := len(rows) - len(new)) <= _MAX_REPEAT_SHARE * len(rows):
        return []
    return [
        f"{copies:,} of the {len(rows):,} rows repeat another, or one that trained the head. The "
        "guarantee holds only if traffic repeats itself as often."
    ]


def _build_cases(
    problem: FitProblem, head: Predictor, predictions: Predictions, rows: Sequence[FieldRow]
) -> Cases:
    """Build the cases to route, with auxiliary values if the rules have conditions on them."""
    cases = build_cases(predictions)
    if not problem.rules.conditions:
        return cases
    return add_auxiliary_scores(head, cases, [unpack_state(row.state)[0] for row in rows])


@dataclass(frozen=True)
class _HoldoutRows:
    """A log's rows that didn't train the head."""

    answered: HoldoutPredictions
    replay: OffPolicyRows
    waiting: list[Interaction]
    """The rows with neither an outcome nor a correction."""

    @property
    def unanswered(self) -> list[Interaction]:
        """The deferred rows for which nobody gave the right answer."""
        return [row for row in self.waiting if row.route == "defer"]

    @property
    def n_pending(self) -> int:
        return len(self.waiting) - len(self.unanswered)

    def select(self, seqs: set[int]) -> "_HoldoutRows":
        rows: Flags = np.array([row.seq in seqs for row in self.answered.rows])
        answered = self.answered.take(np.flatnonzero(rows))
        waiting = [row for row in self.waiting if row.seq in seqs]
        return _HoldoutRows(answered, self.replay.take(rows), waiting)


def build_from_log(context: Context, problem: FitProblem, inputs: LogInputs) -> CalibrationSet:
    """Grade the head's answers on the logged outcomes that didn't train it.

    If enough of those rows form a fair sample, only they are used, and the guarantee is exact.
    """
    run, made, usage, imported = problem.run, inputs.made, inputs.made.used, inputs.imported
    history, waiting, untouched, decided = _select_rows(problem, inputs)
    if imported:
        # For an imported head, only the rows that it decided are sure to postdate its training.
        untouched &= decided
    head = heads.load_predictor(context, HeadRef(run))
    answered = holdout.predict_holdout(
        head, history.catalog, usage.drop_trained(history.rows), usage
    )
    rates = label_noise.resolve_noise_model(context, inputs.rates, history, made, answered).channel
    one_right = answered.one_right_violation is None
    replay = OffPolicyRows.from_logits(answered.logits, answered.logged, rates, one_right=one_right)
    all_rows = _HoldoutRows(answered, replay, waiting)
    fair = (_find_fair_sample(all_rows.select(seqs)) for seqs in (untouched, untouched & decided))
    chosen = next((x for x in fair if x and problem.is_enough(len(x.replay), len(answered))), None)
    reasons = [] if chosen else _list_inexact_reasons(all_rows, untouched)
    if problem.exact and not chosen:
        raise InputError("No rows of the log allow an exact guarantee.", reasons)
    rows = chosen or all_rows
    if not chosen and not reasons:
        reasons = ["Too few of the rows are a fair sample of the head's own answers."]
    if reasons and imported:
        reasons = [_IMPORTED_REASON, *reasons]
    trained = {row.state for row in history.rows if row.seq in usage.trained}
    warnings = _describe_repeats(rows.answered.rows, trained)
    if rows.unanswered:
        warnings.append(
            f"{format_count(len(rows.unanswered), 'deferred case')} got no answer, and count as "
            "wrong. Record the right answers with `log outcome ID --correction OPTION`."
        )
    graded = _grade_holdout(head, history.catalog, problem, rows)
    name = f"the outcomes of the log {history.log.name}"
    sha256 = training_rows.hash_interactions(rows.answered.rows)
    return CalibrationSet(graded, name, sha256, reasons, warnings, rates)


def _select_rows(
    problem: FitProblem, inputs: LogInputs
) -> tuple[OutcomeHistory, list[Interaction], set[int], set[int]]:
    """Select the log's rows that the fit may use.

    Returns the rows with outcomes, the rows that still wait for one, the seqs of the rows that had
    no part in making the head, and the seqs of the rows that the head or a correction of it
    decided.
    """
    run, usage, seen, whole = problem.run, inputs.made.used, inputs.seen, inputs.history
    log, catalog = whole.log, whole.catalog
    rows = [r for r in whole.logged if problem.covers(catalog, r) and not seen.get(r.state)]
    history = replace(whole, logged=rows)
    if not usage.drop_trained(history.rows):
        raise InputError(
            f"The log {log.name} has no outcome that {run.name} wasn't trained on. Log some, or "
            "name labels with --data FILE."
        )
    # An older row that the run didn't use was pending at the time, so such rows have too many
    # slow outcomes to be a fair sample.
    last_used = max((usage.trained | usage.tuned) - usage.related, default=0)
    last_trained = max(usage.trained - usage.related, default=0)
    waiting = (r for r in usage.drop_trained(rows) if r.outcome is None and r.correction is None)
    return (
        history,
        [catalog.remap_interaction(row) for row in waiting if row.seq > last_trained],
        {row.seq for row in rows if row.seq > last_used and row.state not in seen} - usage.related,
        {row.seq for row in rows if row.run_id in inputs.deciders},
    )


def _find_fair_sample(rows: _HoldoutRows) -> _HoldoutRows | None:
    """Return the rows that are as good as a random labelled sample, or None if there are none."""
    replay = rows.replay
    if not len(replay) or rows.n_pending or not replay.flip_rates.is_clean or np.ptp(replay.weight):
        return None
    if any(row.inferred for row in rows.answered.rows):
        return None
    if not np.isnan(replay.known).any():
        return rows
    acted: Flags = np.array([row.route != "defer" for row in rows.answered.rows])
    sizes = rows.answered.sizes
    if not acted.all() or rows.unanswered or not is_agreement_random(replay, sizes):
        return None
    return rows.select({row.seq for row in compress(rows.answered.rows, replay.agrees)})


def _list_inexact_reasons(rows: _HoldoutRows, untouched: set[int]) -> list[str]:
    """List the reasons why these rows give only an estimated guarantee."""
    replay, reasons = rows.replay, []
    if tuned := sum(row.seq not in untouched for row in rows.answered.rows):
        reasons.append(
            f"{tuned:,} of the rows may have had a part in making the head: they served to "
            "tune or calibrate it, or are older than it."
        )
    if rows.n_pending:
        reasons.append(
            f"{format_count(rows.n_pending, 'outcome')} pending. If failures are reported later "
            "than successes, the risk is higher than it looks."
        )
    if inferred := sum(row.inferred for row in rows.answered.rows):
        reasons.append(
            f"{inferred:,} of the outcomes are inferred. An error that nobody reports counts as "
            "right, so the risk is that of reported errors."
        )
    if not replay.flip_rates.is_clean:
        reasons.append("Some outcomes are logged wrongly, which the fit corrects only on average.")
    elif unknown := int(np.isnan(replay.known).sum()):
        reasons.append(
            f"On {unknown:,} of the rows another option was taken, so whether the head was right "
            "there comes from propensities or from its own probabilities."
        )
    if np.ptp(replay.weight):
        reasons.append("The rows have unequal weights.")
    return reasons


def _grade_holdout(
    head: Predictor, catalog: OptionCatalog, problem: FitProblem, rows: _HoldoutRows
) -> GradedCases:
    parts = [rows.answered]
    if readable := _drop_overlong(head, catalog, rows.unanswered):
        parts.append(holdout.predict_holdout(head, catalog, readable, RowsUsed()))
    all_rows = [row for part in parts for row in part.rows]
    cases = _build_cases(problem, head, Predictions.concatenate(parts), all_rows)
    unit = number_keys(map(get_split_unit, all_rows))
    deferred = np.array([row.route == "defer" for row in all_rows])
    return grade_logged_cases(cases, rows.answered.logged, rows.replay, deferred, unit)


def _drop_overlong(
    head: Predictor, catalog: OptionCatalog, rows: Sequence[Interaction]
) -> list[Interaction]:
    """Drop the rows that the head defers as too long under any policy."""
    if not rows or head.reads_all(records := catalog.group_rows(rows).records):
        return list(rows)
    fits = head.fits(records)
    too_long = {r.id for r, fit in zip(records, fits, strict=True) if fit.deferred}
    return [row for row in rows if row.id not in too_long]
