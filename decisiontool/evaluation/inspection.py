"""An evaluation's stored rows, for looking into: curves, single records and confusions."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from decisiontool.context import Context, begin_read
from decisiontool.errors import DecisionToolError
from decisiontool.evaluation import routing_cases
from decisiontool.learning.predictions import unflatten_rows
from decisiontool.routing import ground_truth
from decisiontool.routing.cases import Cases
from decisiontool.routing.ground_truth import NO_OPTION, GradedCases
from decisiontool.schema.records import as_text
from decisiontool.schema.stored_states import unpack_inline
from decisiontool.stats import off_policy_curves
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import FlipRates, Observations
from decisiontool.stats.risk_control import RiskCurve
from decisiontool.stats.scores import Floats, Ints, tbd_probability, to_probabilities
from decisiontool_store import content
from decisiontool_store.content import StoredQuestion
from decisiontool_store.sql import convert_arrow_columns
from decisiontool_store.tracking import evaluations
from decisiontool_store.tracking.evaluations import OFF_POLICY, Evaluation

# The store is let go between pages, so that nobody waits long for it.
_ROWS_PER_PAGE = 10_000
_SCORES_PER_PAGE = 200_000


@dataclass(frozen=True)
class EvaluationCurves:
    """Risk against coverage, from the most confident answer down, and the reliability bins."""

    estimated: bool
    threshold: Floats
    coverage: Floats
    risk: Floats
    ends: tuple[Floats, Floats] | None
    """Of an estimate's 95% intervals."""
    bins: list[off_policy_curves.CalibrationBin]

    def index_at_coverage(self, coverage: float) -> int:
        """The first point that covers that much."""
        return min(int(np.searchsorted(self.coverage, coverage - 1e-9)), len(self.coverage) - 1)


def load_curves(context: Context, evaluation: Evaluation) -> EvaluationCurves:
    if evaluation.kind == OFF_POLICY:
        points, bins = (evaluation.summary[key] for key in ("risk_coverage", "calibration"))
        rows = [[p["threshold"], p["coverage"], *p["risk"].values()] for p in points]
        threshold, coverage, risk, low, high = np.array(rows, dtype=np.float64).T
        found = [
            off_policy_curves.CalibrationBin(b["n"], b["confidence"], Estimate(**b["accuracy"]))
            for b in bins
        ]
        return EvaluationCurves(True, threshold, coverage, risk, (low, high), found)
    pages = _pages(context, evaluation, ("confidence", "correct"), _SCORES_PER_PAGE)
    confidence, correct = pages["confidence"], pages["correct"]
    own = RiskCurve.from_errors(
        confidence, 1 - correct, np.ones(len(correct)), np.arange(len(correct))
    )
    bins = off_policy_curves.measure_calibration(confidence, correct)
    return EvaluationCurves(False, own.thresholds, own.kept / len(correct), own.risk, None, bins)


def _pages(
    context: Context, evaluation: Evaluation, names: tuple[str, ...], size: int
) -> dict[str, Any]:
    pages = []
    for start in range(0, evaluation.n, size):
        with begin_read(context) as db:
            pages.append(
                evaluations.read_results_page(db, evaluation.evaluation_id, names, start, size)
            )
    if sum(map(len, pages)) < evaluation.n:
        raise DecisionToolError(f"{evaluation.name} has just been evaluated again, or removed.")
    return convert_arrow_columns(pages)


@dataclass(frozen=True)
class RecordDetail:
    id: str
    question: str
    state: str
    answer: str
    confidence: float
    right: bool | None
    """None where the log doesn't settle it."""
    gold: str | None
    probabilities: dict[str, float]
    """The likeliest first."""


@dataclass(frozen=True)
class EvaluationRecords:
    graded: GradedCases
    estimated: bool
    ids: list[str]
    states: list[str]
    gold: Ints
    """NONE where the right option isn't known."""
    known: Floats
    """1 where the top answer is right, 0 where it is wrong, and NaN where nobody knows."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Today's name for each id that differs from it."""

    def name(self, key: str) -> str:
        """Also of `LABEL/true`."""
        label, _, side = key.rpartition("/")
        if key not in self.renamed and label in self.renamed:
            return f"{self.renamed[label]}/{side}"
        return self.renamed.get(key, key)

    @cached_property
    def _names(self) -> list[list[str]]:
        """By menu. Among several questions, true or 2 means nothing without its question."""
        menus = self.graded.cases.option_sets
        several = len({menu.question for menu in menus}) > 1
        return [
            [
                f"{m.question}: " * several + self.name(m.rule_names(k)[0])
                for k in range(len(m.options))
            ]
            for m in menus
        ]

    def record(self, row: int) -> RecordDetail:
        cases = self.graded.cases
        menu, known = cases.option_sets[cases.option_set_index[row]], self.known[row]
        names = self._names[cases.option_set_index[row]]
        ranked = sorted(
            zip(names, cases.case_probabilities(row).tolist(), strict=True), key=lambda x: -x[1]
        )
        return RecordDetail(
            id=self.ids[row],
            question=menu.question,
            state=self.states[row],
            answer=names[cases.top[row]],
            confidence=float(cases.confidence[row]),
            right=None if np.isnan(known) else bool(known),
            gold=None if self.gold[row] == NO_OPTION else names[self.gold[row]],
            probabilities=dict(ranked),
        )

    @cached_property
    def _keys(self) -> list[tuple[str, str, str]]:
        menus = self.graded.cases.option_sets
        pairs = zip(self.ids, self.graded.cases.option_set_index, strict=True)
        return [(record_id, menus[i].question, menus[i].label) for record_id, i in pairs]

    def find_matching_record(self, other: "EvaluationRecords", row: int) -> RecordDetail | None:
        """Our own answer to that row of another evaluation."""
        key = other._keys[row]
        return self.record(self._keys.index(key)) if key in self._keys else None

    @cached_property
    def gold_and_answer(self) -> list[tuple[str | None, str]]:
        """Each row's right option, if it is known, and its answer."""
        cases = self.graded.cases
        menus = (self._names[number] for number in cases.option_set_index.tolist())
        rows = zip(menus, self.gold.tolist(), cases.top.tolist(), strict=True)
        return [(None if g == NO_OPTION else m[g], m[t]) for m, g, t in rows]

    def confusions(self) -> Counter[tuple[str, str]]:
        """By right option and answer, right answers included."""
        return Counter((gold, answer) for gold, answer in self.gold_and_answer if gold is not None)

    def confused_pairs(self) -> list[tuple[str, str, int]]:
        return [(a, b, count) for (a, b), count in self.confusions().most_common() if a != b]

    @cached_property
    def _searched(self) -> list[str]:
        rows = zip(self.ids, self.states, self.gold_and_answer, strict=True)
        return [
            f"{i} {state} {gold or ''} {answer}".casefold() for i, state, (gold, answer) in rows
        ]

    def search(self, words: str = "", pair: tuple[str, str] | None = None) -> list[int]:
        """The rows that hold all the words: errors first, and the most confident first."""
        order = np.lexsort((-self.graded.cases.confidence, np.nan_to_num(self.known, nan=0.5)))
        rows: list[int] = order.tolist()
        for word in words.casefold().split():
            rows = [row for row in rows if word in self._searched[row]]
        return rows if pair is None else [row for row in rows if self.gold_and_answer[row] == pair]


def load_records(context: Context, evaluation: Evaluation) -> EvaluationRecords:
    texts = ("id", "question", "label", "question_id", "content", "gold", "action")
    numbers = ("confidence", "defer_logit", "outcome", "weight", "propensity", "separate")
    columns = _pages(context, evaluation, (*texts, *numbers, "logits"), _ROWS_PER_PAGE)
    wanted, asked = list(set(columns["question_id"])), dict[str, StoredQuestion]()
    for start in range(0, len(wanted), _ROWS_PER_PAGE):
        with begin_read(context) as db:
            asked |= content.read_questions(db, wanted[start : start + _ROWS_PER_PAGE])
    with begin_read(context) as db:
        options = content.read_options(db, evaluation.log_id or 0)
    renamed = {each.option_id: each.name for each in options if each.former_names}
    keys = zip(columns["question"], columns["label"], columns["question_id"], strict=True)
    menus = [
        routing_cases.build_stored_option_set(question, label, asked[i])
        for question, label, i in keys
    ]
    sizes = np.array([len(menu.options) for menu in menus])
    logits = unflatten_rows(columns["logits"].astype(np.float32), sizes, -np.inf)
    tbd = tbd_probability(np.nan_to_num(columns["defer_logit"], nan=-np.inf, neginf=-np.inf))
    separate = columns["separate"] == 1 if (columns["separate"] == 1).any() else None
    cases = Cases.from_padded(menus, to_probabilities(logits, separate), columns["confidence"], tbd)
    gold, action = (
        routing_cases.find_option_indices(cases, columns[key]) for key in ("gold", "action")
    )
    unit = np.unique(columns["id"], return_inverse=True)[1]
    states = [as_text(unpack_inline(each)) if each else "" for each in columns["content"]]
    if evaluation.kind != OFF_POLICY:
        judged = GradedCases.from_labels(cases, gold, unit)
        return EvaluationRecords(
            judged, False, columns["id"], states, gold, 1 - judged.worst_case_wrong, renamed
        )
    summary = evaluation.summary
    observed = Observations(action, columns["outcome"], columns["weight"], separate)
    known = LoggedArrays(observed, columns["propensity"], gold, unit)
    channel = FlipRates(summary["false_right"], summary["false_wrong"])
    replay = OffPolicyRows.from_logits(
        logits, known, channel, one_right=summary["bounds"]["withheld"] is None
    )
    judged = ground_truth.grade_logged_cases(
        cases, known, replay, np.zeros(len(cases), dtype=bool), unit
    )
    gold = np.where((gold == NO_OPTION) & (observed.outcome == 1), action, gold)
    # As logged, flips or not: the records are there to be looked at.
    as_logged = np.where(replay.agrees, observed.outcome, np.nan)
    right = np.where(gold == NO_OPTION, as_logged, gold == cases.top)
    return EvaluationRecords(judged, True, columns["id"], states, gold, right, renamed)
