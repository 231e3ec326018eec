"""The leak probe: can the right answer be told from a question alone, with no state?

The probe is a conditional logit on each option's position, words and length, and on the question's
words. It is fitted to one half of the questions and scored on the other, both ways round.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decisiontool.stats.scores import Floats, Ints, log_softmax

MIN_QUESTIONS = 40

_MOST_OPTIONS = 20_000
_MOST_QUESTIONS = 2_000
_SHUFFLES = 3
_STANDARD_ERRORS = 3
_SHARED_MENU = 10
_FIXED_MENUS = 3
_ITERATIONS = 30


class ProbeQuestion(NamedTuple):
    question: str
    options: tuple[str, ...]
    gold: int


@dataclass(frozen=True)
class ProbeResult:
    n: int
    accuracy: float
    null: float
    """The probe's mean accuracy when the targets are shuffled."""
    passed: bool


def run_probe(
    questions: Sequence[ProbeQuestion], margin: float, sampled: bool = False
) -> ProbeResult:
    """It fails on a lead over the null that is more than `margin`, and too large to be luck."""
    random = np.random.default_rng(0)
    width = max(len(each.options) for each in questions)
    most = min(max(_MOST_OPTIONS // width, 10 * MIN_QUESTIONS), _MOST_QUESTIONS)
    questions = [questions[i] for i in random.permutation(len(questions))[:most]]
    accuracy = _ProbeModel(questions, width).accuracy
    found = accuracy(np.array([each.gold for each in questions]))
    null = float(
        np.mean([accuracy(_shuffled(questions, sampled, random)) for _ in range(_SHUFFLES)])
    )
    luck = _STANDARD_ERRORS * math.sqrt(null * (1 - null) / len(questions))
    return ProbeResult(len(questions), found, null, found - null <= max(margin, luck))


def _shuffled(
    questions: Sequence[ProbeQuestion], sampled: bool, random: np.random.Generator
) -> Ints:
    """Targets that keep each label's base rate, which is no leak, and nothing else.

    Where a question has a fixed menu, targets change places. Where the wrong options were `sampled`
    uniformly, a target is drawn by how common each label is. Any other menu may itself give the
    answer away, so its target is drawn uniformly.
    """
    targets = [each.options[each.gold] for each in questions]
    rates = Counter(targets)
    gold = random.integers([len(each.options) for each in questions])
    members: defaultdict[frozenset[str], list[int]] = defaultdict(list)
    menus: defaultdict[str, set[frozenset[str]]] = defaultdict(set)
    for i, each in enumerate(questions):
        members[frozenset(each.options)].append(i)
        menus[each.question].add(frozenset(each.options))
        if sampled:
            weights = np.array([rates[option] for option in each.options])
            gold[i] = random.choice(len(weights), p=weights / weights.sum())
    for group in members.values():
        fixed = all(len(menus[questions[i].question]) <= _FIXED_MENUS for i in group)
        if fixed and len(group) >= _SHARED_MENU and len({targets[i] for i in group}) > 1:
            for i, j in zip(group, random.permutation(group), strict=True):
                gold[i] = questions[i].options.index(targets[j])
    return np.asarray(gold, dtype=np.int64)


def _features(posed: ProbeQuestion) -> Iterator[list[Hashable]]:
    asked = set(re.findall(r"[^\W_]+", posed.question.casefold()))
    lengths = [len(option) for option in posed.options]
    longest, shortest = max(lengths), min(lengths)
    for place, option in enumerate(posed.options):
        words = set(re.findall(r"[^\W_]+", option.casefold()))
        yield [
            ("place", place),
            ("place of", place, len(lengths)),
            ("last", place == len(lengths) - 1),
            ("length", len(option) == longest, len(option) == shortest),
            ("echoed", min(len(words & asked), 3)),
            ("asked as", posed.question, option),
            *(("word", word) for word in sorted(words)),
            *(("asked with", word, option) for word in sorted(asked)),
        ]


class _ProbeModel:
    def __init__(self, questions: Sequence[ProbeQuestion], width: int) -> None:
        from scipy.sparse import csr_array  # Slow to import, and seldom needed.

        places: dict[Hashable, int] = {}
        rows, columns = [], []
        for i, each in enumerate(questions):
            for place, features in enumerate(_features(each)):
                rows += [i * width + place] * len(features)
                columns += [places.setdefault(feature, len(places)) for feature in features]
        shape = (len(questions) * width, len(places))
        matrix = csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)
        # A feature that one option alone has can't carry over from one half to the other.
        self._matrix: Any = matrix[:, np.flatnonzero(np.bincount(columns) > 1)]
        sizes = np.array([len(each.options) for each in questions])
        self._absent = np.where(np.arange(width) < sizes[:, None], 0, -np.inf)

    def accuracy(self, gold: Ints) -> float:
        first = np.arange(len(gold)) % 2 == 0
        top = np.where(first, self._answers(gold, ~first), self._answers(gold, first))
        return float((top == gold).mean())

    def _answers(self, gold: Ints, taught: NDArray[np.bool_]) -> Ints:
        from scipy.optimize import minimize

        width = self._absent.shape[1]
        matrix, absent = self._matrix[np.repeat(taught, width)], self._absent[taught]
        transposed, targets = matrix.T.tocsr(), np.arange(width) == gold[taught, None]

        def loss(weights: Floats) -> tuple[float, Floats]:
            log_p = log_softmax((matrix @ weights).reshape(-1, width) + absent)
            value = weights @ weights / 2 - log_p[targets].sum()
            return float(value), transposed @ (np.exp(log_p) - targets).ravel() + weights

        start = np.zeros(matrix.shape[1])
        found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS})
        answers: Ints = ((self._matrix @ found.x).reshape(-1, width) + self._absent).argmax(axis=1)
        return answers
