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

from decisiontool_runtime.arrays import Flags, Floats, Ints, deduplicate, log_softmax

MIN_QUESTIONS = 40

_MAX_OPTIONS = 20_000
_MAX_QUESTIONS = 2_000
_SHUFFLES = 3
_STANDARD_ERRORS = 3
_MIN_GROUP_SIZE = 10
_MAX_OPTION_SETS = 3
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
    """Run the probe. It fails if its lead over the null exceeds both `margin` and noise."""
    random = np.random.default_rng(0)
    width = max(len(item.options) for item in questions)
    max_questions = min(max(_MAX_OPTIONS // width, 10 * MIN_QUESTIONS), _MAX_QUESTIONS)
    questions = [questions[i] for i in random.permutation(len(questions))[:max_questions]]
    accuracy = _ProbeModel(questions, width).accuracy
    observed = accuracy(np.array([item.gold for item in questions]))
    nulls = [accuracy(_shuffle_gold(questions, sampled, random)) for _ in range(_SHUFFLES)]
    null = float(np.mean(nulls))
    noise = _STANDARD_ERRORS * math.sqrt(null * (1 - null) / len(questions))
    return ProbeResult(len(questions), observed, null, observed - null <= max(margin, noise))


def _shuffle_gold(
    questions: Sequence[ProbeQuestion], sampled: bool, random: np.random.Generator
) -> Ints:
    """Draw null targets that keep only each label's base rate, which is not a leak.

    Where a question has fixed options, targets are permuted among its rows. Where the wrong options
    were `sampled` uniformly, a target is drawn by how common each label is. Any other set of
    options may itself reveal the answer, so its target is drawn uniformly.
    """
    targets = [item.options[item.gold] for item in questions]
    rates = Counter(targets)
    gold = random.integers([len(item.options) for item in questions])
    members: defaultdict[frozenset[str], list[int]] = defaultdict(list)
    option_sets: defaultdict[str, set[frozenset[str]]] = defaultdict(set)
    for i, item in enumerate(questions):
        members[frozenset(item.options)].append(i)
        option_sets[item.question].add(frozenset(item.options))
        if sampled:
            weights = np.array([rates[option] for option in item.options])
            gold[i] = random.choice(len(weights), p=weights / weights.sum())
    for group in members.values():
        fixed = all(len(option_sets[questions[i].question]) <= _MAX_OPTION_SETS for i in group)
        if fixed and len(group) >= _MIN_GROUP_SIZE and len({targets[i] for i in group}) > 1:
            for i, j in zip(group, random.permutation(group), strict=True):
                gold[i] = questions[i].options.index(targets[j])
    return np.asarray(gold, dtype=np.int64)


def _features(item: ProbeQuestion) -> Iterator[list[Hashable]]:
    """Yield the features of each option."""
    question_words = set(re.findall(r"[^\W_]+", item.question.casefold()))
    lengths = [len(option) for option in item.options]
    longest, shortest = max(lengths), min(lengths)
    for position, option in enumerate(item.options):
        words = set(re.findall(r"[^\W_]+", option.casefold()))
        yield [
            ("place", position),
            ("place of", position, len(lengths)),
            ("last", position == len(lengths) - 1),
            ("length", len(option) == longest, len(option) == shortest),
            ("echoed", min(len(words & question_words), 3)),
            ("asked as", item.question, option),
            *(("word", word) for word in sorted(words)),
            *(("asked with", word, option) for word in sorted(question_words)),
        ]


class _ProbeModel:
    def __init__(self, questions: Sequence[ProbeQuestion], width: int) -> None:
        from scipy.sparse import csr_array  # Slow to import, and seldom needed.

        rows, all_features = [], []
        for i, item in enumerate(questions):
            for position, features in enumerate(_features(item)):
                rows += [i * width + position] * len(features)
                all_features += features
        distinct, columns = deduplicate(all_features)
        shape = (len(questions) * width, len(distinct))
        matrix = csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)
        # A feature that one option alone has can't carry over from one half to the other.
        self._matrix: Any = matrix[:, np.flatnonzero(np.bincount(columns) > 1)]
        sizes = np.array([len(item.options) for item in questions])
        self._absent = np.where(np.arange(width) < sizes[:, None], 0, -np.inf)

    def accuracy(self, gold: Ints) -> float:
        first = np.arange(len(gold)) % 2 == 0
        top = np.where(first, self._predict(gold, ~first), self._predict(gold, first))
        return float((top == gold).mean())

    def _predict(self, gold: Ints, train: Flags) -> Ints:
        from scipy.optimize import minimize

        width = self._absent.shape[1]
        matrix, absent = self._matrix[np.repeat(train, width)], self._absent[train]
        transposed, targets = matrix.T.tocsr(), np.arange(width) == gold[train, None]

        def loss(weights: Floats) -> tuple[float, Floats]:
            log_p = log_softmax((matrix @ weights).reshape(-1, width) + absent)
            value = weights @ weights / 2 - log_p[targets].sum()
            return float(value), transposed @ (np.exp(log_p) - targets).ravel() + weights

        start = np.zeros(matrix.shape[1])
        fit = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS})
        answers: Ints = ((self._matrix @ fit.x).reshape(-1, width) + self._absent).argmax(axis=1)
        return answers
