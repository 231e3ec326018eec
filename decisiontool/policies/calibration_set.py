"""The rows that a policy is fitted on, and whatever keeps its guarantee from being exact."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context, begin_read, note
from decisiontool.errors import InputError, format_count
from decisiontool.evaluation import routing_cases
from decisiontool.evaluation.off_policy import holdout, label_noise
from decisiontool.evaluation.off_policy.holdout import HoldoutPredictions, OutcomeHistory, RowsUsed
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.learning.predictions import Predictions, number_keys
from decisiontool.learning.predictor import Predictor
from decisiontool.logs import filters, training_rows
from decisiontool.logs.option_catalog import FieldRow, OptionCatalog, hash_gold_labels
from decisiontool.policies.fit_targets import FitTarget, RiskTarget
from decisiontool.routing import ground_truth
from decisiontool.routing.cases import Cases
from decisiontool.routing.ground_truth import GradedCases
from decisiontool.routing.rules import Rules
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.schema.stored_states import unpack_state
from decisiontool.stats import risk_control
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates
from decisiontool.stats.scores import Flags
from decisiontool_store import interactions, logs, outcomes
from decisiontool_store.interactions import Interaction
from decisiontool_store.row_filters import Scope
from decisiontool_store.sql import Db
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run, RunKind

# Rows that allow an exact guarantee are used alone if they are this share of all, or this many.
_ENOUGH_SHARE, _ENOUGH = 0.25, 1000
_MANY_COPIES = 0.2

_ELSEWHERE = "The head was made elsewhere, so it may have been trained on these rows."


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
        """With fewer rows than this, no threshold could qualify."""
        if isinstance(self.target, RiskTarget):
            return risk_control.min_rows_needed(self.target.max_risk, 1 - self.target.confidence)
        return 1

    def is_met_by(self, clean: int, every: int) -> bool:
        enough = max(self.min_rows, min(_ENOUGH, _ENOUGH_SHARE * every))
        return clean > 0 and (self.exact or clean >= min(enough, every))


@dataclass(frozen=True)
class CalibrationSet:
    graded: GradedCases
    name: str
    sha256: str
    reasons: list[str]
    """Why a guarantee from these rows is only an estimate. Empty if it is exact."""
    channel: FlipRates = NO_FLIPS
    remarks: list[str] = field(default_factory=list)


def build_from_labels(
    context: Context, log: logs.Log, problem: FitProblem, labelled: LabelledSplit
) -> CalibrationSet:
    run = problem.run
    with begin_read(context) as db:
        catalogue, foreign = OptionCatalog.load(db, log.log_id), _made_elsewhere(db, run)
    seen = heads.find_seen_states(context, run, [row.state for row in labelled.rows])
    asked = [row for row in labelled.rows if _is_asked(problem, catalogue, row)]
    rows = [row for row in asked if not seen.get(row.state)]
    if len(rows) < len(asked):
        note(context, f"Leaving out {format_count(len(asked) - len(rows), 'row')} that trained it.")
    clean = [row for row in rows if row.state not in seen]
    rows = clean if problem.is_met_by(len(clean), len(rows)) or problem.exact else rows
    if not rows:
        raise InputError(f"{labelled.name} has no row that can judge {run.name}. Name others.")
    head = heads.load_predictor(context, HeadRef(run))
    grouped = heads.drop_overlong_records(head, catalogue.group_rows(rows))
    cases = routing_cases.build_cases(head.predict(grouped.records))
    gold = [f.keys.index(row.answer) for f, row in zip(grouped.fields, grouped.rows, strict=True)]
    unit = np.unique([row.id for row in grouped.rows], return_inverse=True)[1]
    cases = _with_auxiliary(problem, head, cases, [row.state for row in grouped.rows])
    reasons = [_tuned(len(rows) - len(clean))] if len(rows) > len(clean) else []
    judged = GradedCases.from_labels(cases, np.array(gold), unit)
    remarks = _about_copies(grouped.rows)
    reasons += [_ELSEWHERE] * foreign
    return CalibrationSet(
        judged, labelled.name, hash_gold_labels(grouped.rows), reasons, NO_FLIPS, remarks
    )


def _made_elsewhere(db: Db, run: Run) -> bool:
    root = run_lookup.get_lineage(db, run)[-1]
    own = (each.weights_sha256 for each in runs.list_all(db) if each.kind != RunKind.IMPORT)
    return root.weights_sha256 not in own


def _about_copies(rows: Sequence[FieldRow], trained: Collection[str] = ()) -> list[str]:
    """Real traffic repeats itself, so copies count. Only the user knows whether these are that."""
    new = {
        (row.state, row.asked.question_id, row.label) for row in rows if row.state not in trained
    }
    if (copies := len(rows) - len(new)) <= _MANY_COPIES * len(rows):
        return []
    return [
        f"{copies:,} of the {len(rows):,} rows repeat another, or one that trained the head. The "
        "guarantee holds only if traffic repeats itself as often."
    ]


def _is_asked(problem: FitProblem, catalogue: OptionCatalog, row: FieldRow) -> bool:
    return problem.question in (None, row.question) and len(catalogue.build_field(row).keys) > 1


def _with_auxiliary(problem: FitProblem, head: Predictor, cases: Cases, states: list[str]) -> Cases:
    if not problem.rules.conditions:
        return cases
    return routing_cases.with_auxiliary(head, cases, [unpack_state(state)[0] for state in states])


def _tuned(count: int) -> str:
    return f"{count:,} of the rows also served to tune or calibrate the head."


@dataclass(frozen=True)
class _HoldoutRows:
    """A log's rows that didn't train the head."""

    answered: HoldoutPredictions
    replay: OffPolicyRows
    pending: list[Interaction]
    unanswered: list[Interaction]
    """Deferred, and nobody said what was right."""

    def only(self, seqs: set[int]) -> "_HoldoutRows":
        rows: Flags = np.array([row.seq in seqs for row in self.answered.rows])
        pending, unanswered = (
            [row for row in each if row.seq in seqs] for each in (self.pending, self.unanswered)
        )
        answered = self.answered.take(np.flatnonzero(rows))
        return _HoldoutRows(answered, self.replay.take(rows), pending, unanswered)


def build_from_log(
    context: Context,
    log: logs.Log,
    problem: FitProblem,
    given: flip_spec.FlipSpec | None,
    asked: Scope | None,
) -> CalibrationSet:
    run = problem.run
    with begin_read(context) as db:
        exposure, foreign = RowsUsed.read(db, run), _made_elsewhere(db, run)
        given = label_noise.resolve_rates(db, run, given)
    scope = filters.resolve_for_learning(context, log, asked, run)
    history, waiting, untouched, own = _read(context, log, problem, exposure, scope)
    # Whenever they arrived, only its own decisions here are sure to have come after its training.
    untouched &= own if foreign else untouched
    head = heads.load_predictor(context, HeadRef(run))
    answered = holdout.predict_holdout(
        head, history.catalogue, exposure.drop_trained(history.rows), exposure
    )
    channel = label_noise.resolve_noise_model(
        context, given, history, HeadRef(run), answered
    ).channel
    one_right = answered.one_right_violation is None
    every = _HoldoutRows(
        answered,
        OffPolicyRows.from_logits(answered.logits, answered.logged, channel, one_right=one_right),
        [row for row in waiting if row.route != "defer"],
        [row for row in waiting if row.route == "defer"],
    )
    fair = (_fair_part(every.only(seqs)) for seqs in (untouched, untouched & own))
    chosen = next((x for x in fair if x and problem.is_met_by(len(x.replay), len(answered))), None)
    reasons = [] if chosen else _doubts(every, untouched)
    if problem.exact and not chosen:
        raise InputError("No rows of the log allow an exact guarantee.", reasons)
    rows = chosen or every
    if not chosen and not reasons:
        reasons = ["Too few of the rows are a fair sample of the head's own answers."]
    if reasons and foreign:
        reasons = [_ELSEWHERE, *reasons]
    trained = {row.state for row in history.rows if row.seq in exposure.trained}
    remarks = _about_copies(rows.answered.rows, trained)
    if rows.unanswered:
        remarks.append(
            f"{format_count(len(rows.unanswered), 'deferred case')} got no answer, and count as wrong. "
            "`log outcome ID --correction OPTION` gives one."
        )
    judged = _judged(head, history.catalogue, problem, rows)
    name = f"the outcomes of the log {log.name}"
    return CalibrationSet(
        judged, name, training_rows.hash_interactions(rows.answered.rows), reasons, channel, remarks
    )


def _read(
    context: Context, log: logs.Log, problem: FitProblem, exposure: RowsUsed, scope: Scope
) -> tuple[OutcomeHistory, list[Interaction], set[int], set[int]]:
    """Also the rows with no outcome; the seqs that had no role; and those that the head decided."""
    run = problem.run
    with begin_read(context) as db:
        cutoff, catalogue = outcomes.read_latest_arrival(db), OptionCatalog.load(db, log.log_id)
        rows = interactions.read(db, log.log_id, scope, cutoff=cutoff)
        source = run_lookup.get_uncorrected_run(db, run).run_id
        twins = {
            r.run_id
            for r in runs.list_all(db)
            if r.kind == RunKind.CORRECT and r.parent_id == source
        }
    elsewhere = heads.find_seen_states(context, run, [row.state for row in rows], log.log_id)
    rows = [r for r in rows if _is_asked(problem, catalogue, r) and not elsewhere.get(r.state)]
    history = OutcomeHistory(
        log, catalogue, training_rows.select_trainable(rows, catalogue), cutoff
    )
    if not exposure.drop_trained(history.rows):
        raise InputError(
            f"The log {log.name} has no outcome that {run.name} wasn't trained on. Log some, or "
            "name labels with --data FILE."
        )
    # An older row that had no role was pending then, so slow outcomes are too common among them.
    used = max((exposure.trained | exposure.tuned) - exposure.related, default=0)
    trained = max(exposure.trained - exposure.related, default=0)
    waiting = (r for r in exposure.drop_trained(rows) if r.outcome is None and r.correction is None)
    return (
        history,
        [catalogue.remap_interaction(row) for row in waiting if row.seq > trained],
        {row.seq for row in rows if row.seq > used and row.state not in elsewhere}
        - exposure.related,
        {row.seq for row in rows if row.run_id in {source, *twins}},
    )


def _fair_part(rows: _HoldoutRows) -> _HoldoutRows | None:
    """Rows that are as good as a random, labelled sample, if these hold one."""
    replay = rows.replay
    if not len(replay) or rows.pending or not replay.flip_rates.is_clean or np.ptp(replay.weight):
        return None
    if any(row.inferred for row in rows.answered.rows):
        return None
    if not np.isnan(replay.known).any():
        return rows
    acted: Flags = np.array([row.route != "defer" for row in rows.answered.rows])
    sizes = rows.answered.sizes
    if not acted.all() or rows.unanswered or not ground_truth.is_agreement_random(replay, sizes):
        return None
    return rows.only({row.seq for row in compress(rows.answered.rows, replay.agrees)})


def _doubts(rows: _HoldoutRows, untouched: set[int]) -> list[str]:
    replay, found = rows.replay, []
    if tuned := sum(row.seq not in untouched for row in rows.answered.rows):
        found.append(
            f"{tuned:,} of the rows may have had a part in making the head: they served to "
            "tune or calibrate it, or are older than it."
        )
    if rows.pending:
        found.append(
            f"{format_count(len(rows.pending), 'outcome')} pending. If failures are reported later "
            "than successes, the risk is higher than it looks."
        )
    if inferred := sum(row.inferred for row in rows.answered.rows):
        found.append(
            f"{inferred:,} of the outcomes are inferred. An error that nobody reports counts as "
            "right, so the risk is that of reported errors."
        )
    if not replay.flip_rates.is_clean:
        found.append("Some outcomes are logged wrongly, and that is allowed for only on average.")
    elif unknown := int(np.isnan(replay.known).sum()):
        found.append(
            f"On {unknown:,} of the rows another option was taken, so whether the head was right "
            "there comes from propensities or from its own probabilities."
        )
    if np.ptp(replay.weight):
        found.append("The rows have unequal weights.")
    return found


def _judged(
    head: Predictor, catalogue: OptionCatalog, problem: FitProblem, rows: _HoldoutRows
) -> GradedCases:
    parts = [rows.answered]
    if readable := _readable(head, catalogue, rows.unanswered):
        parts.append(holdout.predict_holdout(head, catalogue, readable, RowsUsed()))
    every = [row for part in parts for row in part.rows]
    cases = routing_cases.build_cases(Predictions.concatenate(parts))
    cases = _with_auxiliary(problem, head, cases, [row.state for row in every])
    unit = number_keys(map(training_rows.get_split_unit, every))
    deferred = np.array([row.route == "defer" for row in every])
    return ground_truth.grade_logged_cases(cases, rows.answered.logged, rows.replay, deferred, unit)


def _readable(
    head: Predictor, catalogue: OptionCatalog, rows: Sequence[Interaction]
) -> list[Interaction]:
    """Without those that the head itself defers as too long, whatever the policy."""
    if not rows or head.reads_all(records := catalogue.group_rows(rows).records):
        return list(rows)
    fits = head.fits(records)
    too_long = {r.id for r, fit in zip(records, fits, strict=True) if fit.deferred}
    return [row for row in rows if row.id not in too_long]
