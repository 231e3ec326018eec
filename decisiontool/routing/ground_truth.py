"""Cases with what is known of their right answers, and what acting on each would cost.

Logged outcomes as evidence for a threshold, and whether they are a fair sample for it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.routing.cases import Cases
from decisiontool.routing.rules import Costs
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates
from decisiontool.stats.scores import Flags, Floats, Ints

NO_OPTION = -1
"""In place of an option."""

_TINY = 1e-12


@dataclass(frozen=True)
class GradedCases:
    cases: Cases
    truth: Floats
    """Laid out like the probabilities: each option's chance of being the right one."""
    wrong: list[Floats]
    """Whether each top answer is wrong: 1 or 0 where that is known, or else estimates of it."""
    weight: Floats
    unit: Ints
    """Cases that share a number aren't independent."""
    min_confidence: float = 0.0
    """Nothing is known of the confidences below it."""

    @classmethod
    def from_labels(cls, cases: Cases, gold: Ints, unit: Ints) -> "GradedCases":
        none = np.full(len(cases), NO_OPTION)
        truth = compute_posterior(cases, none, np.zeros(len(cases)), gold)
        return cls(
            cases, truth, [(cases.top != gold).astype(np.float64)], np.ones(len(cases)), unit
        )

    def take(self, rows: Flags) -> "GradedCases":
        return replace(
            self,
            cases=self.cases.take(rows),
            truth=self.truth[np.repeat(rows, self.cases.sizes)],
            wrong=[each[rows] for each in self.wrong],
            weight=self.weight[rows],
            unit=self.unit[rows],
        )

    @property
    def worst_case_wrong(self) -> Floats:
        """The estimate with the most errors."""
        return max(self.wrong, key=lambda each: float(each @ self.weight))

    def expected_costs(self, costs: Costs) -> tuple[Floats, Floats]:
        """Each case's expected cost if its top answer is taken, and if it is deferred."""
        cases, wrong = self.cases, self.worst_case_wrong
        if not costs.matrix:
            return costs.right + wrong * (costs.wrong - costs.right), np.full(
                len(cases), costs.defer
            )
        tops = cases.starts + cases.top
        others = self.truth + _TINY * (cases.probabilities + _TINY)
        others[tops] = 0
        total = np.maximum(np.add.reduceat(others, cases.starts), _TINY**2)
        chances = others * np.repeat(wrong / total, cases.sizes)
        chances[tops] = 1 - wrong
        priced: dict[tuple[int, int], list[tuple[float, float]]] = {}
        keys = list(zip(cases.option_set_index.tolist(), cases.top.tolist(), strict=True))
        for number, top in set(keys):
            menu = cases.option_sets[number]
            names = [menu.names(place)[0] for place in range(len(menu.options))]
            priced[number, top] = [
                (costs.lookup(x, names[top]), costs.lookup(x, None)) for x in names
            ]
        table = np.concatenate([priced[key] for key in keys])
        acting, deferring = np.add.reduceat(table * chances[:, None], cases.starts).T
        return acting, deferring


def compute_posterior(
    cases: Cases, action: Ints, outcome: Floats, correction: Ints, channel: FlipRates = NO_FLIPS
) -> Floats:
    """The head's own probabilities, updated by each case's outcome or correction, if any."""
    place = np.arange(len(cases.probabilities)) - np.repeat(cases.starts, cases.sizes)
    acted, right, given = (np.repeat(each, cases.sizes) for each in (action, outcome, correction))
    as_right = channel.apply((place == acted).astype(np.float64))
    likelihood = np.where(acted == NO_OPTION, 1, np.where(right == 1, as_right, 1 - as_right))
    weights = np.where(
        given == NO_OPTION, (cases.probabilities + _TINY) * likelihood, place == given
    )
    totals = np.maximum(np.add.reduceat(weights, cases.starts), _TINY**2)
    truth: Floats = weights / np.repeat(totals, cases.sizes)
    return truth


_TRUST = 0.75
"""What the head's own word counts for, where no outcome and no exploring can check it. Taken in
full, it made most fits break their limit with 77 options; taken as 0, it left little coverage."""

_SURELY = 3.3
"""Standard errors, at which a fair log fails the check once in a thousand times."""


def grade_logged_cases(
    cases: Cases, logged: LoggedArrays, replay: OffPolicyRows, deferred: Flags, unit: Ints
) -> GradedCases:
    """`cases` has the replayed rows, and after them the deferred ones that nobody answered.

    Those count as wrong: they are the hard cases, and leaving them out would flatter the head.
    """
    missing = len(cases) - len(replay)

    def padded(values: Floats | Ints, filler: float) -> Floats:
        return np.pad(values, (0, missing), constant_values=filler).astype(np.float64)

    action, correction = (
        np.pad(each, (0, missing), constant_values=NO_OPTION)
        for each in (logged.observed.action, logged.correction)
    )
    truth = compute_posterior(
        cases, action, padded(replay.outcome, 0), correction, replay.flip_rates
    )
    trust = np.where(replay.guessed, _TRUST, 1)
    wrong = [padded(1 - each * trust, 1) for each in replay.candidates()]
    weight = padded(replay.weight, float(replay.weight.mean()))
    unanswered = np.arange(len(cases)) >= len(replay)
    return GradedCases(
        cases, truth, wrong, weight, unit, _floor(cases.confidence, deferred, unanswered)
    )


def _floor(confidence: Floats, deferred: Flags, unanswered: Flags) -> float:
    """Below the least confidence that was acted on, it goes only as far as people answered all."""
    below = confidence < confidence[~deferred].min(initial=np.inf)
    if not (below & unanswered).any():
        return 0.0
    gap = confidence[below & unanswered].max()
    return float(confidence[confidence > gap].min(initial=np.inf))


def is_agreement_random(replay: OffPolicyRows, sizes: Ints) -> bool:
    """Whether a coin that ignored the case chose the rows that took the head's top option.

    That is so where the logger was uniform, or took this head's top option at one propensity.
    """
    propensity, agrees = replay.propensity, replay.agrees
    if not agrees.any() or np.isnan(propensity).any():
        return False
    chance = float(propensity[agrees][0])
    same = np.isclose(propensity, chance, rtol=1e-6, atol=0)
    uniform = same.all() and np.allclose(1 / sizes, chance, rtol=1e-2)
    spread = _SURELY * math.sqrt(chance * (1 - chance) / len(replay))
    return bool((uniform or (same == agrees).all()) and abs(agrees.mean() - chance) <= spread)
