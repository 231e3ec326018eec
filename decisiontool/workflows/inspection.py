"""An evaluation's stored rows, for looking into: curves, single records and confusions."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from decisiontool.errors import DecisionToolError
from decisiontool.policy import logged
from decisiontool.policy.cases import Cases
from decisiontool.policy.judged import NONE, Judged
from decisiontool.schema.records import as_text
from decisiontool.schema.structured import readable_state
from decisiontool.stats import curves
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.outcomes import Channel, Observed
from decisiontool.stats.replay import Logged, Replay
from decisiontool.stats.risk_control import Curve
from decisiontool.stats.scores import Floats, Ints, chances, tbd_of
from decisiontool.workflows import policy_cases
from decisiontool.workflows.context import Context, reading
from decisiontool_store import content, evaluations
from decisiontool_store.content import StoredQuestion
from decisiontool_store.evaluations import OFF_POLICY, Evaluation
from decisiontool_store.sql import plain_columns

# The store is let go between pages, so that nobody waits long for it.
_ROWS_PER_PAGE = 10_000
_SCORES_PER_PAGE = 200_000


@dataclass(frozen=True)
class Shape:
    """Risk against coverage, from the most confident answer down, and the reliability bins."""

    estimated: bool
    threshold: Floats
    coverage: Floats
    risk: Floats
    ends: tuple[Floats, Floats] | None
    """Of an estimate's 95% intervals."""
    bins: list[curves.Bin]

    def at(self, coverage: float) -> int:
        """The first point that covers that much."""
        return min(int(np.searchsorted(self.coverage, coverage - 1e-9)), len(self.coverage) - 1)


def shape(context: Context, evaluation: Evaluation) -> Shape:
    if evaluation.kind == OFF_POLICY:
        points, bins = (evaluation.summary[key] for key in ("risk_coverage", "calibration"))
        rows = [[p["threshold"], p["coverage"], *p["risk"].values()] for p in points]
        threshold, coverage, risk, low, high = np.array(rows, dtype=np.float64).T
        found = [curves.Bin(b["n"], b["confidence"], Estimate(**b["accuracy"])) for b in bins]
        return Shape(True, threshold, coverage, risk, (low, high), found)
    pages = _pages(context, evaluation, ("confidence", "correct"), _SCORES_PER_PAGE)
    confidence, correct = pages["confidence"], pages["correct"]
    own = Curve.of(confidence, 1 - correct, np.ones(len(correct)), np.arange(len(correct)))
    bins = curves.observed_calibration(confidence, correct)
    return Shape(False, own.thresholds, own.kept / len(correct), own.risk, None, bins)


def _pages(
    context: Context, evaluation: Evaluation, names: tuple[str, ...], size: int
) -> dict[str, Any]:
    pages = []
    for start in range(0, evaluation.n, size):
        with reading(context) as db:
            pages.append(evaluations.page(db, evaluation.evaluation_id, names, start, size))
    if sum(map(len, pages)) < evaluation.n:
        raise DecisionToolError(f"{evaluation.name} has just been evaluated again, or removed.")
    return plain_columns(pages)


@dataclass(frozen=True)
class Record:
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
class Inspected:
    judged: Judged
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
        menus = self.judged.cases.menus
        several = len({menu.question for menu in menus}) > 1
        return [
            [f"{m.question}: " * several + self.name(m.names(k)[0]) for k in range(len(m.options))]
            for m in menus
        ]

    def record(self, row: int) -> Record:
        cases = self.judged.cases
        menu, known = cases.menus[cases.menu_of[row]], self.known[row]
        names = self._names[cases.menu_of[row]]
        ranked = sorted(zip(names, cases.row(row).tolist(), strict=True), key=lambda x: -x[1])
        return Record(
            id=self.ids[row],
            question=menu.question,
            state=self.states[row],
            answer=names[cases.top[row]],
            confidence=float(cases.confidence[row]),
            right=None if np.isnan(known) else bool(known),
            gold=None if self.gold[row] == NONE else names[self.gold[row]],
            probabilities=dict(ranked),
        )

    @cached_property
    def _keys(self) -> list[tuple[str, str, str]]:
        menus, pairs = (
            self.judged.cases.menus,
            zip(self.ids, self.judged.cases.menu_of, strict=True),
        )
        return [(record_id, menus[i].question, menus[i].label) for record_id, i in pairs]

    def counterpart(self, other: "Inspected", row: int) -> Record | None:
        """Our own answer to that row of another evaluation."""
        key = other._keys[row]
        return self.record(self._keys.index(key)) if key in self._keys else None

    @cached_property
    def named(self) -> list[tuple[str | None, str]]:
        """Each row's right option, if it is known, and its answer."""
        cases = self.judged.cases
        menus = (self._names[number] for number in cases.menu_of.tolist())
        rows = zip(menus, self.gold.tolist(), cases.top.tolist(), strict=True)
        return [(None if g == NONE else m[g], m[t]) for m, g, t in rows]

    def confusions(self) -> Counter[tuple[str, str]]:
        """By right option and answer, right answers included."""
        return Counter((gold, answer) for gold, answer in self.named if gold is not None)

    def confused_pairs(self) -> list[tuple[str, str, int]]:
        return [(a, b, count) for (a, b), count in self.confusions().most_common() if a != b]

    @cached_property
    def _searched(self) -> list[str]:
        rows = zip(self.ids, self.states, self.named, strict=True)
        return [
            f"{i} {state} {gold or ''} {answer}".casefold() for i, state, (gold, answer) in rows
        ]

    def search(self, words: str = "", pair: tuple[str, str] | None = None) -> list[int]:
        """The rows that hold all the words: errors first, and the most confident first."""
        order = np.lexsort((-self.judged.cases.confidence, np.nan_to_num(self.known, nan=0.5)))
        rows: list[int] = order.tolist()
        for word in words.casefold().split():
            rows = [row for row in rows if word in self._searched[row]]
        return rows if pair is None else [row for row in rows if self.named[row] == pair]


def inspect(context: Context, evaluation: Evaluation) -> Inspected:
    texts = ("id", "question", "label", "question_id", "content", "gold", "action")
    numbers = ("confidence", "defer_logit", "outcome", "weight", "propensity", "separate")
    columns = _pages(context, evaluation, (*texts, *numbers, "logits"), _ROWS_PER_PAGE)
    wanted, asked = list(set(columns["question_id"])), dict[str, StoredQuestion]()
    for start in range(0, len(wanted), _ROWS_PER_PAGE):
        with reading(context) as db:
            asked |= content.questions(db, wanted[start : start + _ROWS_PER_PAGE])
    with reading(context) as db:
        options = content.options(db, evaluation.log_id or 0)
    renamed = {each.option_id: each.name for each in options if each.former_names}
    keys = zip(columns["question"], columns["label"], columns["question_id"], strict=True)
    menus = [policy_cases.stored_menu(question, label, asked[i]) for question, label, i in keys]
    sizes = np.array([len(menu.options) for menu in menus])
    logits = np.full((len(sizes), sizes.max()), -np.inf, dtype=np.float32)
    logits[np.arange(sizes.max()) < sizes[:, None]] = columns["logits"]
    tbd = tbd_of(np.nan_to_num(columns["defer_logit"], nan=-np.inf, neginf=-np.inf))
    separate = columns["separate"] == 1 if (columns["separate"] == 1).any() else None
    cases = Cases.of(menus, chances(logits, separate), columns["confidence"], tbd)
    gold, action = (policy_cases.places(cases, columns[key]) for key in ("gold", "action"))
    unit = np.unique(columns["id"], return_inverse=True)[1]
    states = [as_text(readable_state(each)) if each else "" for each in columns["content"]]
    if evaluation.kind != OFF_POLICY:
        judged = Judged.labelled(cases, gold, unit)
        return Inspected(judged, False, columns["id"], states, gold, 1 - judged.worst, renamed)
    summary, observed = (
        evaluation.summary,
        Observed(action, columns["outcome"], columns["weight"], separate),
    )
    known = Logged(observed, columns["propensity"], gold, unit)
    channel = Channel(summary["false_right"], summary["false_wrong"])
    replay = Replay.of(logits, known, channel, one_right=summary["bounds"]["withheld"] is None)
    judged = logged.judged(cases, known, replay, np.zeros(len(cases), dtype=bool), unit)
    gold = np.where((gold == NONE) & (observed.outcome == 1), action, gold)
    # As logged, flips or not: the records are there to be looked at.
    as_logged = np.where(replay.agrees, observed.outcome, np.nan)
    right = np.where(gold == NONE, as_logged, gold == cases.top)
    return Inspected(judged, True, columns["id"], states, gold, right, renamed)
