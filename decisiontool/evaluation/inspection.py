"""Loads an evaluation's stored rows for inspection: curves, single records and confusions."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from decisiontool.context import Context
from decisiontool.errors import DecisionToolError
from decisiontool.evaluation.routing_cases import build_stored_option_set, find_option_indices
from decisiontool.routing.ground_truth import GradedCases, grade_logged_cases
from decisiontool.stats import off_policy_curves
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.inference.risk_curve import RiskCurve
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import FlipRates, Observations
from decisiontool_runtime.arrays import NO_OPTION, Floats, Ints, tbd_probability, to_probabilities
from decisiontool_runtime.heads.predictions import unflatten_rows
from decisiontool_runtime.routing.cases import Cases
from decisiontool_runtime.schema.records import as_text
from decisiontool_runtime.schema.stored_options import StoredQuestion
from decisiontool_runtime.schema.stored_states import unpack_inline
from decisiontool_store import content
from decisiontool_store.sql import convert_arrow_columns
from decisiontool_store.tracking import evaluations
from decisiontool_store.tracking.evaluations import OFF_POLICY, Evaluation

# Each page has its own transaction, so that other processes never wait long for the store.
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
    """The lower and upper ends of the risk's 95% intervals, or None on labelled rows."""
    bins: list[off_policy_curves.CalibrationBin]

    def index_at_coverage(self, coverage: float) -> int:
        """Return the index of the first point that reaches this coverage, or else of the last."""
        return min(int(np.searchsorted(self.coverage, coverage - 1e-9)), len(self.coverage) - 1)


def load_curves(context: Context, evaluation: Evaluation) -> EvaluationCurves:
    if evaluation.kind == OFF_POLICY:
        points = evaluation.summary["risk_coverage"]
        rows = [[p["threshold"], p["coverage"], *p["risk"].values()] for p in points]
        threshold, coverage, risk, low, high = np.array(rows, dtype=np.float64).T
        calibration = [
            off_policy_curves.CalibrationBin(b["n"], b["confidence"], Estimate(**b["accuracy"]))
            for b in evaluation.summary["calibration"]
        ]
        return EvaluationCurves(True, threshold, coverage, risk, (low, high), calibration)
    columns = _read_columns(context, evaluation, ("confidence", "correct"), _SCORES_PER_PAGE)
    confidence, correct = columns["confidence"], columns["correct"]
    curve = RiskCurve.from_errors(
        confidence, 1 - correct, np.ones(len(correct)), np.arange(len(correct))
    )
    bins = off_policy_curves.measure_calibration(confidence, correct)
    return EvaluationCurves(
        False, curve.thresholds, curve.kept / len(correct), curve.risk, None, bins
    )


def _read_columns(
    context: Context, evaluation: Evaluation, names: tuple[str, ...], size: int
) -> dict[str, Any]:
    pages = []
    for start in range(0, evaluation.n, size):
        with context.begin_read() as db:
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
    """Whether the answer is right, or None if the logged outcome doesn't show it."""
    gold: str | None
    probabilities: dict[str, float]
    """Each option's probability by name, the likeliest first."""


@dataclass(frozen=True)
class EvaluationRecords:
    graded: GradedCases
    estimated: bool
    ids: list[str]
    states: list[str]
    gold: Ints
    """The index of each row's right option, or `NO_OPTION` if it isn't known."""
    known: Floats
    """1 where the top answer is right, 0 where it is wrong, and NaN where that isn't known."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The current name of each option that has been renamed, by id."""

    def name(self, key: str) -> str:
        """Return the current name for an option's id, or for a key such as `LABEL/true`."""
        label, _, side = key.rpartition("/")
        if key not in self.renamed and label in self.renamed:
            return f"{self.renamed[label]}/{side}"
        return self.renamed.get(key, key)

    @cached_property
    def _option_names(self) -> list[list[str]]:
        """The names in each option set. Among several questions, "true" needs its question."""
        option_sets, names = self.graded.cases.option_sets, []
        several = len({options.question for options in option_sets}) > 1
        for options in option_sets:
            prefix = f"{options.question}: " if several else ""
            keys = (options.rule_names(i)[0] for i in range(len(options.options)))
            names.append([prefix + self.name(key) for key in keys])
        return names

    def record(self, row: int) -> RecordDetail:
        cases = self.graded.cases
        option_set, known = cases.option_sets[cases.option_set_index[row]], self.known[row]
        names = self._option_names[cases.option_set_index[row]]
        pairs = zip(names, cases.case_probabilities(row).tolist(), strict=True)
        return RecordDetail(
            id=self.ids[row],
            question=option_set.question,
            state=self.states[row],
            answer=names[cases.top[row]],
            confidence=float(cases.confidence[row]),
            right=None if np.isnan(known) else bool(known),
            gold=None if self.gold[row] == NO_OPTION else names[self.gold[row]],
            probabilities=dict(sorted(pairs, key=lambda pair: -pair[1])),
        )

    @cached_property
    def _keys(self) -> list[tuple[str, str, str]]:
        option_sets = self.graded.cases.option_sets
        pairs = zip(self.ids, self.graded.cases.option_set_index, strict=True)
        return [(row_id, option_sets[i].question, option_sets[i].label) for row_id, i in pairs]

    def find_matching_record(self, other: "EvaluationRecords", row: int) -> RecordDetail | None:
        """Find this evaluation's record for a row of another evaluation."""
        key = other._keys[row]
        return self.record(self._keys.index(key)) if key in self._keys else None

    @cached_property
    def gold_and_answer(self) -> list[tuple[str | None, str]]:
        """Each row's right option, if it is known, and its answer."""
        cases = self.graded.cases
        row_names = (self._option_names[number] for number in cases.option_set_index.tolist())
        rows = zip(row_names, self.gold.tolist(), cases.top.tolist(), strict=True)
        return [
            (None if gold == NO_OPTION else names[gold], names[top]) for names, gold, top in rows
        ]

    def confusions(self) -> Counter[tuple[str, str]]:
        """Count the rows for each pair of right option and answer, right answers included."""
        return Counter((gold, answer) for gold, answer in self.gold_and_answer if gold is not None)

    def confused_pairs(self) -> list[tuple[str, str, int]]:
        return [(a, b, count) for (a, b), count in self.confusions().most_common() if a != b]

    @cached_property
    def _search_texts(self) -> list[str]:
        rows = zip(self.ids, self.states, self.gold_and_answer, strict=True)
        return [
            f"{i} {state} {gold or ''} {answer}".casefold() for i, state, (gold, answer) in rows
        ]

    def search(self, words: str = "", pair: tuple[str, str] | None = None) -> list[int]:
        """Return the rows that contain all the words: errors first, then by falling confidence."""
        order = np.lexsort((-self.graded.cases.confidence, np.nan_to_num(self.known, nan=0.5)))
        rows: list[int] = order.tolist()
        for word in words.casefold().split():
            rows = [row for row in rows if word in self._search_texts[row]]
        return rows if pair is None else [row for row in rows if self.gold_and_answer[row] == pair]


def load_records(context: Context, evaluation: Evaluation) -> EvaluationRecords:
    texts = ("id", "question", "label", "question_id", "content", "gold", "action")
    numbers = ("confidence", "defer_logit", "outcome", "weight", "propensity", "separate")
    columns = _read_columns(context, evaluation, (*texts, *numbers, "logits"), _ROWS_PER_PAGE)
    ids, questions = list(set(columns["question_id"])), dict[str, StoredQuestion]()
    for start in range(0, len(ids), _ROWS_PER_PAGE):
        with context.begin_read() as db:
            questions |= content.read_questions(db, ids[start : start + _ROWS_PER_PAGE])
    with context.begin_read() as db:
        options = content.read_options(db, evaluation.log_id or 0)
    renamed = {option.option_id: option.name for option in options if option.former_names}
    keys = zip(columns["question"], columns["label"], columns["question_id"], strict=True)
    option_sets = [build_stored_option_set(name, label, questions[i]) for name, label, i in keys]
    sizes = np.array([len(option_set.options) for option_set in option_sets])
    logits = unflatten_rows(columns["logits"].astype(np.float32), sizes, -np.inf)
    tbd = tbd_probability(np.nan_to_num(columns["defer_logit"], nan=-np.inf, neginf=-np.inf))
    separate = columns["separate"] == 1 if (columns["separate"] == 1).any() else None
    probabilities = to_probabilities(logits, separate)
    cases = Cases.from_padded(option_sets, probabilities, columns["confidence"], tbd)
    gold, action = (find_option_indices(cases, columns[key]) for key in ("gold", "action"))
    unit = np.unique(columns["id"], return_inverse=True)[1]
    states = [as_text(unpack_inline(state)) if state else "" for state in columns["content"]]
    if evaluation.kind != OFF_POLICY:
        graded = GradedCases.from_labels(cases, gold, unit)
        right = 1 - graded.wrong
        return EvaluationRecords(graded, False, columns["id"], states, gold, right, renamed)
    summary = evaluation.summary
    observed = Observations(action, columns["outcome"], columns["weight"], separate)
    logged = LoggedArrays(observed, columns["propensity"], gold, unit)
    rates = FlipRates(summary["false_right"], summary["false_wrong"])
    fits, one_right = summary["bounds"]["withheld"] is None, summary.get("one_right", False)
    replay = OffPolicyRows.from_logits(
        logits,
        logged,
        rates,
        one_right=one_right,
        softmax_fits=fits,
        several_right=False if separate is None else separate,
    )
    graded = grade_logged_cases(cases, logged, replay, np.zeros(len(cases), bool))
    gold = np.where((gold == NO_OPTION) & (observed.outcome == 1), action, gold)
    # A single record shows its outcome as logged, with no correction for flips.
    as_logged = np.where(replay.agrees, observed.outcome, np.nan)
    right = np.where(gold == NO_OPTION, as_logged, gold == cases.top)
    return EvaluationRecords(graded, True, columns["id"], states, gold, right, renamed)
