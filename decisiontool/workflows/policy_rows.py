"""The rows that a policy is fitted on, and whatever keeps its guarantee from being exact."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from decisiontool import flips
from decisiontool.errors import InputError, counted
from decisiontool.policy import logged
from decisiontool.policy.cases import Cases
from decisiontool.policy.judged import Judged
from decisiontool.policy.rules import Rules
from decisiontool.schema.structured import unpack
from decisiontool.stats import risk_control
from decisiontool.stats.outcomes import CLEAN, Channel
from decisiontool.stats.replay import Replay
from decisiontool.stats.scores import Flags, Predicted
from decisiontool.workflows import feedback, flipped, heads, naming, policy_cases, scoping, unseen
from decisiontool.workflows.catalogue import Catalogue, FieldRow, sha256_of_gold
from decisiontool.workflows.context import Context, note, reading
from decisiontool.workflows.policy_targets import FitTarget, RiskTarget
from decisiontool.workflows.splits import Labelled
from decisiontool.workflows.unseen import Exposure, History, Replayed
from decisiontool_store import interactions, logs, outcomes, runs
from decisiontool_store.interactions import Interaction
from decisiontool_store.runs import Run
from decisiontool_store.scopes import Scope
from decisiontool_store.sql import Db

if TYPE_CHECKING:
    from decisiontool.learning.head import AnyHead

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
            return risk_control.fewest_rows(self.target.max_risk, 1 - self.target.confidence)
        return 1

    def is_met_by(self, clean: int, every: int) -> bool:
        enough = max(self.min_rows, min(_ENOUGH, _ENOUGH_SHARE * every))
        return clean > 0 and (self.exact or clean >= min(enough, every))


@dataclass(frozen=True)
class Sample:
    judged: Judged
    name: str
    sha256: str
    reasons: list[str]
    """Why a guarantee from these rows is only an estimate. Empty if it is exact."""
    channel: Channel = CLEAN
    remarks: list[str] = field(default_factory=list)


def of_labels(context: Context, log: logs.Log, problem: FitProblem, labelled: Labelled) -> Sample:
    from decisiontool.learning.inference import answer

    run = problem.run
    with reading(context) as db:
        catalogue, foreign = Catalogue.of(db, log.log_id), _made_elsewhere(db, run)
    seen = heads.seen_states(context, run, [row.state for row in labelled.rows])
    asked = [row for row in labelled.rows if _is_asked(problem, catalogue, row)]
    rows = [row for row in asked if not seen.get(row.state)]
    if len(rows) < len(asked):
        note(context, f"Leaving out {counted(len(asked) - len(rows), 'row')} that trained it.")
    clean = [row for row in rows if row.state not in seen]
    rows = clean if problem.is_met_by(len(clean), len(rows)) or problem.exact else rows
    if not rows:
        raise InputError(f"{labelled.name} has no row that can judge {run.name}. Name others.")
    head = heads.load(context, run)
    grouped = heads.readable(head, catalogue.group(rows))
    cases = policy_cases.of_answers(head, grouped.fields, answer(head, grouped.records))
    gold = [f.keys.index(row.answer) for f, row in zip(grouped.fields, grouped.rows, strict=True)]
    unit = np.unique([row.id for row in grouped.rows], return_inverse=True)[1]
    cases = _with_auxiliary(problem, head, cases, [row.state for row in grouped.rows])
    reasons = [_tuned(len(rows) - len(clean))] if len(rows) > len(clean) else []
    judged = Judged.labelled(cases, np.array(gold), unit)
    remarks = _about_copies(grouped.rows)
    reasons += [_ELSEWHERE] * foreign
    return Sample(judged, labelled.name, sha256_of_gold(grouped.rows), reasons, CLEAN, remarks)


def _made_elsewhere(db: Db, run: Run) -> bool:
    root = naming.line_of(db, run)[-1]
    own = (each.weights_sha256 for each in runs.every(db) if each.kind != "import")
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


def _is_asked(problem: FitProblem, catalogue: Catalogue, row: FieldRow) -> bool:
    return problem.question in (None, row.question) and len(catalogue.field(row).keys) > 1


def _with_auxiliary(problem: FitProblem, head: "AnyHead", cases: Cases, states: list[str]) -> Cases:
    if not problem.rules.conditions:
        return cases
    return policy_cases.with_auxiliary(head, cases, [unpack(state)[0] for state in states])


def _tuned(count: int) -> str:
    return f"{count:,} of the rows also served to tune or calibrate the head."


@dataclass(frozen=True)
class _Logged:
    """A log's rows that didn't train the head."""

    answered: Replayed
    replay: Replay
    pending: list[Interaction]
    unanswered: list[Interaction]
    """Deferred, and nobody said what was right."""

    def only(self, seqs: set[int]) -> "_Logged":
        rows: Flags = np.array([row.seq in seqs for row in self.answered.rows])
        pending, unanswered = (
            [row for row in each if row.seq in seqs] for each in (self.pending, self.unanswered)
        )
        answered = self.answered.take(np.flatnonzero(rows))
        return _Logged(answered, self.replay.take(rows), pending, unanswered)


def of_log(
    context: Context,
    log: logs.Log,
    problem: FitProblem,
    given: flips.Given | None,
    asked: Scope | None,
) -> Sample:
    run, exposure = problem.run, Exposure.of(context, problem.run)
    scope = scoping.for_learning(context, log, asked, run)
    history, waiting, untouched, own = _read(context, log, problem, exposure, scope)
    with reading(context) as db:
        foreign = _made_elsewhere(db, run)
    # Whenever they arrived, only its own decisions here are sure to have come after its training.
    untouched &= own if foreign else untouched
    head = heads.load(context, run)
    answered = unseen.replay(head, history.catalogue, exposure.unseen(history.rows), exposure)
    given = flipped.stated(context, run) if given is None else given
    channel = flipped.resolve(context, given, history, run, answered).channel
    one_right = answered.against_one_right is None
    every = _Logged(
        answered,
        Replay.of(answered.logits, answered.logged, channel, one_right=one_right),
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
            f"{counted(len(rows.unanswered), 'deferred case')} got no answer, and count as wrong. "
            "`log outcome ID --correction OPTION` gives one."
        )
    judged = _judged(head, history.catalogue, problem, rows)
    name = f"the outcomes of the log {log.name}"
    return Sample(judged, name, feedback.sha256_of(rows.answered.rows), reasons, channel, remarks)


def _read(
    context: Context, log: logs.Log, problem: FitProblem, exposure: Exposure, scope: Scope
) -> tuple[History, list[Interaction], set[int], set[int]]:
    """Also the rows with no outcome; the seqs that had no role; and those that the head decided."""
    run = problem.run
    with reading(context) as db:
        cutoff, catalogue = outcomes.cutoff(db), Catalogue.of(db, log.log_id)
        rows = interactions.read(db, log.log_id, scope, cutoff=cutoff)
        source = naming.uncorrected(db, run).run_id
        twins = {r.run_id for r in runs.every(db) if r.kind == "correct" and r.parent_id == source}
    elsewhere = heads.seen_states(context, run, [row.state for row in rows], log.log_id)
    rows = [r for r in rows if _is_asked(problem, catalogue, r) and not elsewhere.get(r.state)]
    history = History(log, catalogue, feedback.teachable(rows, catalogue), cutoff)
    if not exposure.unseen(history.rows):
        raise InputError(
            f"The log {log.name} has no outcome that {run.name} wasn't trained on. Log some, or "
            "name labels with --data FILE."
        )
    # An older row that had no role was pending then, so slow outcomes are too common among them.
    used = max((exposure.trained | exposure.tuned) - exposure.kin, default=0)
    trained = max(exposure.trained - exposure.kin, default=0)
    waiting = (r for r in exposure.unseen(rows) if r.outcome is None and r.correction is None)
    return (
        history,
        [catalogue.current(row) for row in waiting if row.seq > trained],
        {row.seq for row in rows if row.seq > used and row.state not in elsewhere} - exposure.kin,
        {row.seq for row in rows if row.run_id in {source, *twins}},
    )


def _fair_part(rows: _Logged) -> _Logged | None:
    """Rows that are as good as a random, labelled sample, if these hold one."""
    replay = rows.replay
    if not len(replay) or rows.pending or not replay.channel.is_clean or np.ptp(replay.weight):
        return None
    if any(row.inferred for row in rows.answered.rows):
        return None
    if not np.isnan(replay.known).any():
        return rows
    acted: Flags = np.array([row.route != "defer" for row in rows.answered.rows])
    sizes = np.array([len(each.keys) for each in rows.answered.fields])
    if not acted.all() or rows.unanswered or not logged.own_choices_are_fair(replay, sizes):
        return None
    return rows.only({row.seq for row in compress(rows.answered.rows, replay.agrees)})


def _doubts(rows: _Logged, untouched: set[int]) -> list[str]:
    replay, found = rows.replay, []
    if tuned := sum(row.seq not in untouched for row in rows.answered.rows):
        found.append(
            f"{tuned:,} of the rows may have had a part in making the head: they served to "
            "tune or calibrate it, or are older than it."
        )
    if rows.pending:
        found.append(
            f"{counted(len(rows.pending), 'outcome')} pending. If failures are reported later "
            "than successes, the risk is higher than it looks."
        )
    if inferred := sum(row.inferred for row in rows.answered.rows):
        found.append(
            f"{inferred:,} of the outcomes are inferred. An error that nobody reports counts as "
            "right, so the risk is that of reported errors."
        )
    if not replay.channel.is_clean:
        found.append("Some outcomes are logged wrongly, and that is allowed for only on average.")
    elif unknown := int(np.isnan(replay.known).sum()):
        found.append(
            f"On {unknown:,} of the rows another option was taken, so whether the head was right "
            "there comes from propensities or from its own probabilities."
        )
    if np.ptp(replay.weight):
        found.append("The rows have unequal weights.")
    return found


def _judged(head: "AnyHead", catalogue: Catalogue, problem: FitProblem, rows: _Logged) -> Judged:
    parts = [rows.answered]
    if readable := _readable(head, catalogue, rows.unanswered):
        parts.append(unseen.replay(head, catalogue, readable, Exposure()))
    width, every = max(p.logits.shape[1] for p in parts), [r for p in parts for r in p.rows]
    logits = [
        np.pad(p.logits, ((0, 0), (0, width - p.logits.shape[1])), constant_values=-np.inf)
        for p in parts
    ]
    defer = [p.defer for p in parts if p.defer is not None]
    predicted = Predicted(np.concatenate(logits), np.concatenate(defer))
    cases = policy_cases.of_answers(head, [f for p in parts for f in p.fields], predicted)
    cases = _with_auxiliary(problem, head, cases, [row.state for row in every])
    units: dict[tuple[str, str], int] = {}
    unit = np.array([units.setdefault(feedback.unit_of(row), len(units)) for row in every])
    deferred = np.array([row.route == "defer" for row in every])
    return logged.judged(cases, rows.answered.logged, rows.replay, deferred, unit)


def _readable(
    head: "AnyHead", catalogue: Catalogue, rows: Sequence[Interaction]
) -> list[Interaction]:
    """Without those that the head itself defers as too long, whatever the policy."""
    from decisiontool.learning.head import reads_all, records_for

    if not rows or reads_all(head, records := catalogue.group(rows).records):
        return list(rows)
    fits = head.fits(records_for(head, records))
    too_long = {r.id for r, fit in zip(records, fits, strict=True) if fit.deferred}
    return [row for row in rows if row.id not in too_long]
