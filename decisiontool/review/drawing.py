"""Draws the rows of a review, and stores each row's chance of being drawn."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from decisiontool import provenance
from decisiontool.context import Context, find_log
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.evaluation.comparison.holdout_comparison import is_external
from decisiontool.evaluation.off_policy import holdout, judged_rows, label_noise, option_evidence
from decisiontool.evaluation.off_policy.holdout import HeadProvenance, OutcomeHistory
from decisiontool.evaluation.off_policy.judged_rows import JudgedRows
from decisiontool.logs import assumptions, settling
from decisiontool.logs.filters import ALL_ROWS, RowFilter
from decisiontool.policies.fit_targets import RISK_METHODS
from decisiontool.routing.ground_truth import compute_posterior
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats.inference import review_design
from decisiontool_runtime.arrays import NO_OPTION, Floats
from decisiontool_runtime.deciding.prediction_cases import build_cases
from decisiontool_store.interactions import Interaction
from decisiontool_store.serving import policies
from decisiontool_store.sql import Db, utc_now
from decisiontool_store.tracking import reviews, risk_tests
from decisiontool_store.tracking.reviews import TRAINING, Review, ReviewRow

GENERAL, ACCURACY, POLICY = "general", "accuracy", "policy"
RECALL, LLM = "recall", "llm"
PURPOSES = (ACCURACY, POLICY, RECALL, LLM, TRAINING)

_MAX_ROWS = 100_000
# An option with fewer confirmed rows than this counts as one that the logger hasn't tried.
_MIN_CONFIRMED = 3
# A skipped row is offered once more, since the next reviewer may know it.
_MAX_SKIPS = 2


@dataclass(frozen=True, kw_only=True)
class ReviewConfig:
    """The arguments of `Workspace.start_review`, which describes each of them."""

    head: str | None = None
    n: int = 100
    purpose: str | None = None
    rows: RowFilter = ALL_ROWS

    def check(self) -> None:
        if self.purpose not in (None, *PURPOSES):
            raise build_unknown_error("purpose", str(self.purpose), PURPOSES)
        if not 1 <= self.n <= _MAX_ROWS:
            raise InputError(f"--n is {self.n:,}, but must be from 1 to {_MAX_ROWS:,}.")


class ListedRow(NamedTuple):
    index_in_log: int
    """The row's index in `ReviewDraw.judged`."""
    cut: float


@dataclass(frozen=True)
class ReviewDraw:
    """The rows to label, in order. The list is empty if no label would tell anything new."""

    history: OutcomeHistory
    head: HeadRef
    purpose: str
    judged: JudgedRows
    recent: JudgedRows
    """The last rows of `judged`, since any drift."""
    priority: Floats
    """The priority of each row of `judged`."""
    listed: Sequence[ListedRow]
    last_limit: tuple[str, float] = ("risk", review_design.DEFAULT_MAX_RISK)
    """As from `read_last_limit`."""

    @property
    def head_name(self) -> str:
        return self.head.run.name if self.head.run else run_lookup.START

    @property
    def rows(self) -> list[Interaction]:
        return [self.judged.rows[row.index_in_log] for row in self.listed]


def draw_review(context: Context, config: ReviewConfig) -> ReviewDraw:
    """Choose the rows of a review. `save_review` must store it before any label is given."""
    config.check()
    with settling.begin_settled_read(context) as (db, deferred):
        log = find_log(db, context)
        if assumptions.has_several_right(log):
            raise InputError(
                f"A review asks for each case's one right option, but the log {log.name} allows "
                "several. Report outcomes with `decisiontool log outcome` instead."
            )
        earlier = reviews.read_rows(db, log.log_id)
        interrupted = {r.number for r in earlier if r.status != reviews.WAITING and not r.recorded}
        if not interrupted:
            run = run_lookup.find_run_or_default(db, log, config.head, None)
            head = heads.resolve_head(context, log, run)
            history = holdout.read_history(deferred, db, log, run, config.rows.scope)
            if config.rows.scope and config.rows.scope.since:
                # `policy check` asks for this review when the newest answers have no outcomes.
                history = replace(history, keeps_unreported_period=True)
            rates = label_noise.resolve_rates(db, run)
            explored = label_noise.select_evidence(history.answered, rates)
            made = HeadProvenance.read(db, head, explored, history)
            limit, last = read_risk_limit(db, log.log_id), read_last_limit(db, log.log_id)
    if interrupted:
        with context.begin_write() as db:
            for number in sorted(interrupted):
                reviews.record_answers(db, log.log_id, number, watched=True)
        context.note("Recorded the answers of a review that was interrupted.")
        return draw_review(context, config)
    if config.purpose is None and last[0] == "no_worse":
        config = replace(config, purpose=LLM)
    judged = judged_rows.judge_head(context, history, made, rates)
    return replace(choose_rows(history, head, judged, config, earlier, limit), last_limit=last)


def choose_rows(
    history: OutcomeHistory,
    head: HeadRef,
    judged: JudgedRows,
    config: ReviewConfig,
    earlier: Sequence[ReviewRow],
    limit: float,
) -> ReviewDraw:
    """Choose among the judged rows, given the log's earlier reviews and its limit on risk."""
    recent, purpose = judged.keep_recent(), config.purpose or GENERAL
    if purpose == TRAINING:
        listed = [ListedRow(i, 0.0) for i in _rank_for_training(judged, earlier)[: config.n]]
        priority = np.zeros(len(judged))
    else:
        priority = _prioritise(judged, recent, purpose, limit, config.n)
        listed = _draw(judged, priority, earlier, config.n)
    return ReviewDraw(history, head, purpose, judged, recent, priority, listed)


def read_risk_limit(db: Db, log_id: int) -> float:
    """Return the risk limit that the log last tested, or that its newest policy was fitted to."""
    if tests := [x for x in risk_tests.list_all(db, log_id) if x.method in RISK_METHODS]:
        return tests[-1].max_risk
    newest_first = sorted(policies.read_by_version(db, log_id).items(), reverse=True)
    fitted = (json.loads(policy.evidence).get("max_risk") for _, policy in newest_first)
    return float(next(filter(None, fitted), review_design.DEFAULT_MAX_RISK))


def read_last_limit(db: Db, log_id: int) -> tuple[str, float]:
    """Return the method and the limit of the log's last fit to any limit."""
    tests = risk_tests.list_all(db, log_id)
    return (
        (tests[-1].method, tests[-1].max_risk) if tests else ("risk", read_risk_limit(db, log_id))
    )


def save_review(context: Context, draw: ReviewDraw) -> int:
    """Store a review that has rows, and return its number."""
    log, rows = draw.history.log, draw.judged.rows
    run = draw.head.find_run(draw.history.starts) or heads.ensure_run(context, log, draw.head)
    draft = Review(0, run.run_id, draw.purpose, 0.0, 0, provenance.get_user(), utc_now())
    frame = {rows[i].seq: float(draw.priority[i]) for i in np.flatnonzero(draw.priority).tolist()}
    listed = {rows[row.index_in_log].seq: row.cut for row in draw.listed}
    with context.begin_write() as db:
        return reviews.add(db, find_log(db, context).log_id, draft, frame, listed)


def _prioritise(
    judged: JudgedRows, recent: JudgedRows, purpose: str, limit: float, n: int
) -> Floats:
    errors, confidence = recent.reviewable.right.complement(), recent.predictions.confidence
    if purpose == ACCURACY:
        newer = review_design.prioritise_for_accuracy(errors)
    elif purpose == RECALL:
        newer = review_design.prioritise_for_accuracy(option_evidence.find_unknown_answers(recent))
    elif purpose == LLM:  # Only a row on which the two differ can show which is better.
        differs = np.array(list(map(is_external, recent.rows))) & ~recent.replay.agrees
        newer = review_design.prioritise_for_accuracy(
            replace(errors, weight=errors.weight * differs)
        )
    elif purpose == POLICY:
        newer = review_design.prioritise_for_policy(errors, confidence, limit, n)
    else:
        newer = review_design.prioritise_for_both(errors, confidence, limit, n)
    # Rows from before a drift come last. They count again if later rows show that it has passed.
    older = judged.reviewable.right.open[: len(judged) - len(recent)]
    return np.append(older * review_design.LOW_PRIORITY * newer[newer > 0].min(initial=1), newer)


def _draw(
    judged: JudgedRows, priority: Floats, earlier: Sequence[ReviewRow], n: int
) -> list[ListedRow]:
    right, rows = judged.reviewable.right, judged.rows
    skips = Counter(row.seq for row in earlier if row.status == reviews.SKIPPED)
    skipped = np.flatnonzero(right.unknown & right.sample.drawn).tolist()
    again = [ListedRow(i, 0.0) for i in skipped if skips[rows[i].seq] < _MAX_SKIPS]
    fresh = np.flatnonzero((priority > 0) & ~right.sample.drawn)
    keys = np.array([_get_random_number(rows[i]) for i in fresh.tolist()]) / priority[fresh]
    order = np.argsort(keys)
    # Stopping after a row draws every row whose key is below the next one's.
    cuts = np.append(keys[order][1:], 2 / priority[priority > 0].min(initial=1))
    listed = [*again, *map(ListedRow, fresh[order][:n].tolist(), cuts.tolist())]
    # Rows on which another option was confirmed are settled once any label has shown that a case
    # has one right option. A few of them fill a review that would otherwise give no such label.
    unassumed = judged.replay.right.unknown & ~right.unknown & ~right.sample.drawn
    extra = np.flatnonzero(unassumed)[: max(review_design.MIN_LABELS - len(listed), 0)]
    return [*listed, *(ListedRow(i, 0.0) for i in extra.tolist())][:n]


def _get_random_number(row: Interaction) -> float:
    """Return the row's permanent uniform number, which depends on nothing but its key."""
    digest = hashlib.sha256(repr((row.id, row.question, row.label)).encode()).digest()
    return (int.from_bytes(digest[:6]) + 0.5) / 2**48


def _rank_for_training(judged: JudgedRows, earlier: Sequence[ReviewRow]) -> list[int]:
    """Rank the rows whose right option is unknown, with one row for each set of copies.

    Two rankings take turns: by the chance of an option that the logger hasn't tried, and by the
    chance that the logged action was wrong and the head can't tell what was right.
    """
    replay, label, fields = judged.replay, judged.logged.right_option, judged.predictions.fields
    cases, action = (
        build_cases(judged.predictions),
        np.where(replay.pending, NO_OPTION, replay.action),
    )
    posterior = compute_posterior(cases, action, replay.outcome, label, replay.flip_rates)
    answers = np.where((label == NO_OPTION) & (replay.outcome == 1), replay.action, label)
    pairs = zip(fields, answers.tolist(), strict=True)
    confirmed = Counter((field.question, field.keys[i]) for field, i in pairs if i >= 0)
    untried = [confirmed[f.question, key] < _MIN_CONFIRMED for f in fields for key in f.keys]
    novelty = np.add.reduceat(posterior * untried, cases.starts)
    doubt = (1 - replay.action_right.fill()) * (1 - np.maximum.reduceat(posterior, cases.starts))
    skipped = {row.seq for row in earlier if row.status == reviews.SKIPPED}
    unknown = np.flatnonzero((answers == NO_OPTION) & [r.seq not in skipped for r in judged.rows])
    rankings = [
        unknown[np.argsort(-x[unknown], kind="stable")] for x in (novelty, doubt) if x.any()
    ]
    by_unit: dict[int, int] = {}
    for index in chain(*zip(*rankings, strict=True)):
        by_unit.setdefault(int(replay.record[index]), int(index))
    return list(by_unit.values())
