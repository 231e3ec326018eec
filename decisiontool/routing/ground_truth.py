"""Pairs cases with what labels or logged outcomes say about their right answers.

Thresholds are fitted to these graded cases, which also give the expected cost of acting.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.routing.cases import Cases
from decisiontool.routing.rules import Costs
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates
from decisiontool.stats.proportions import Z_999
from decisiontool.stats.risk_control import RiskCurve
from decisiontool.stats.scores import NO_OPTION, Flags, Floats, Ints

_TINY = 1e-12

# The factor on the head's own probability where neither an outcome nor exploring can check it.
# With 77 options, 1 made most fits break their risk limit, and 0 left little coverage.
_TRUST = 0.75


@dataclass(frozen=True)
class GradedCases:
    cases: Cases
    truth: Floats
    """Each option's chance of being the right one, laid out like `Cases.probabilities`."""
    wrong: list[Floats]
    """One or more estimates of whether each top answer is wrong: 1 or 0 where that is known."""
    weight: Floats
    unit: Ints
    """Cases that share a number aren't independent."""
    min_confidence: float = 0.0
    """The lowest confidence that the evidence covers. No threshold is set below it."""

    @classmethod
    def from_labels(cls, cases: Cases, gold: Ints, unit: Ints) -> "GradedCases":
        none = np.full(len(cases), NO_OPTION)
        truth = compute_posterior(cases, none, np.zeros(len(cases)), gold)
        wrong = (cases.top != gold).astype(np.float64)
        return cls(cases, truth, [wrong], np.ones(len(cases)), unit)

    def take(self, rows: Flags) -> "GradedCases":
        return replace(
            self,
            cases=self.cases.take(rows),
            truth=self.truth[np.repeat(rows, self.cases.sizes)],
            wrong=[wrong[rows] for wrong in self.wrong],
            weight=self.weight[rows],
            unit=self.unit[rows],
        )

    @property
    def worst_case_wrong(self) -> Floats:
        """The estimate in `wrong` that has the most errors."""
        return max(self.wrong, key=lambda wrong: float(wrong @ self.weight))

    def build_risk_curves(self, confidence: Floats, rows: Flags | slice) -> list[RiskCurve]:
        """Return a curve of `rows`, ranked by `confidence`, for each estimate in `wrong`."""
        levels, weight, unit = confidence[rows], self.weight[rows], self.unit[rows]
        return [RiskCurve.from_errors(levels, wrong[rows], weight, unit) for wrong in self.wrong]

    def expected_costs(self, costs: Costs) -> tuple[Floats, Floats]:
        """Return each case's expected cost if its top answer is taken, and if it is deferred."""
        cases, wrong = self.cases, self.worst_case_wrong
        if not costs.matrix:
            acting = costs.right + wrong * (costs.wrong - costs.right)
            return acting, np.full(len(cases), costs.defer)
        tops = cases.starts + cases.top
        others = self.truth + _TINY * (cases.probabilities + _TINY)
        others[tops] = 0
        total = np.maximum(np.add.reduceat(others, cases.starts), _TINY**2)
        chances = others * np.repeat(wrong / total, cases.sizes)
        chances[tops] = 1 - wrong
        priced: dict[tuple[int, int], list[tuple[float, float]]] = {}
        keys = list(zip(cases.option_set_index.tolist(), cases.top.tolist(), strict=True))
        for number, top in set(keys):
            option_set = cases.option_sets[number]
            names = [option_set.rule_names(index)[0] for index in range(len(option_set.options))]
            taken = names[top]
            priced[number, top] = [(costs.lookup(x, taken), costs.lookup(x, None)) for x in names]
        table = np.concatenate([priced[key] for key in keys])
        acting, deferring = np.add.reduceat(table * chances[:, None], cases.starts).T
        return acting, deferring


def compute_posterior(
    cases: Cases, action: Ints, outcome: Floats, correction: Ints, flips: FlipRates = NO_FLIPS
) -> Floats:
    """Return the head's probabilities, updated by each case's outcome or correction, if any."""
    index = np.arange(len(cases.probabilities)) - np.repeat(cases.starts, cases.sizes)
    acted, right, corrected = (np.repeat(x, cases.sizes) for x in (action, outcome, correction))
    as_right = flips.apply((index == acted).astype(np.float64))
    likelihood = np.where(acted == NO_OPTION, 1, np.where(right == 1, as_right, 1 - as_right))
    updated = (cases.probabilities + _TINY) * likelihood
    weights = np.where(corrected == NO_OPTION, updated, index == corrected)
    totals = np.maximum(np.add.reduceat(weights, cases.starts), _TINY**2)
    truth: Floats = weights / np.repeat(totals, cases.sizes)
    return truth


def grade_logged_cases(
    cases: Cases, logged: LoggedArrays, rows: OffPolicyRows, deferred: Flags, unit: Ints
) -> GradedCases:
    """Grade cases by a log's outcomes.

    `cases` starts with the logged `rows`, followed by the deferred cases that nobody answered. The
    latter count as wrong, because they are the hard cases and leaving them out would overrate the
    head.
    """
    missing = len(cases) - len(rows)

    def padded(values: Floats | Ints, filler: float) -> Floats:
        return np.pad(values, (0, missing), constant_values=filler).astype(np.float64)

    action, correction = (
        np.pad(values, (0, missing), constant_values=NO_OPTION)
        for values in (logged.observed.action, logged.correction)
    )
    outcome = padded(rows.outcome, 0)
    truth = compute_posterior(cases, action, outcome, correction, rows.flip_rates)
    trust = np.where(rows.guessed, _TRUST, 1)
    wrong = [padded(1 - values * trust, 1) for values in rows.candidates()]
    weight = padded(rows.weight, float(rows.weight.mean()))
    unanswered = np.arange(len(cases)) >= len(rows)
    floor = _find_min_confidence(cases.confidence, deferred, unanswered)
    return GradedCases(cases, truth, wrong, weight, unit, floor)


def _find_min_confidence(confidence: Floats, deferred: Flags, unanswered: Flags) -> float:
    """Return the lowest confidence that the log covers.

    Below the lowest confidence that was acted on, the log covers only as far down as people
    answered every deferred case.
    """
    below = confidence < confidence[~deferred].min(initial=np.inf)
    if not (below & unanswered).any():
        return 0.0
    gap = confidence[below & unanswered].max()
    return float(confidence[confidence > gap].min(initial=np.inf))


def is_agreement_random(rows: OffPolicyRows, sizes: Ints) -> bool:
    """Whether the rows where the logger took the head's top option are a uniform random sample.

    That is so where the logger was uniform, or took this head's top option at one propensity.
    """
    propensity, agrees = rows.propensity, rows.agrees
    if not agrees.any() or np.isnan(propensity).any():
        return False
    chance = float(propensity[agrees][0])
    same = np.isclose(propensity, chance, rtol=1e-6, atol=0)
    uniform = same.all() and np.allclose(1 / sizes, chance, rtol=1e-2)
    spread = Z_999 * math.sqrt(chance * (1 - chance) / len(rows))
    return bool((uniform or (same == agrees).all()) and abs(agrees.mean() - chance) <= spread)
