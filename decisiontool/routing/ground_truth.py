"""Pairs cases with what labels or logged outcomes say about their right answers.

Thresholds are fitted to these graded cases, which also give the expected cost of acting.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.inference.partial_labels import PartialValues
from decisiontool.stats.inference.risk_curve import RiskCurve
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates
from decisiontool.stats.proportions import Z_999
from decisiontool_runtime.arrays import NO_OPTION, Flags, Floats, Ints
from decisiontool_runtime.routing.cases import Cases
from decisiontool_runtime.routing.rules import Costs

_TINY = 1e-12

# The factor on the head's own probability in expected costs, where nothing in the log checks it.
# A head tends to be overconfident where it disagrees with the logger.
_TRUST = 0.75


@dataclass(frozen=True)
class GradedCases:
    cases: Cases
    truth: Floats
    """Each option's chance of being the right one, laid out like `Cases.probabilities`."""
    wrong: Floats
    """Whether each top answer is wrong: 1 or 0 where that is known, and an estimate elsewhere."""
    errors: PartialValues
    """What is known of the same, without the estimates. Limits on risk rest on this."""
    replay: OffPolicyRows | None = None
    """The logged rows, whose propensities may bound the risk more tightly than `errors` does."""
    noise: FlipRateEstimate | None = None
    min_confidence: float = 0.0
    """The lowest confidence that the estimates cover. No threshold for costs is set below it."""
    group: Ints | None = None
    """Each case's record or group. Unlike the units of `errors`, it doesn't join copies."""

    @classmethod
    def from_labels(cls, cases: Cases, gold: Ints, unit: Ints) -> "GradedCases":
        none = np.full(len(cases), NO_OPTION)
        truth = compute_posterior(cases, none, np.zeros(len(cases)), gold)
        return cls.from_known(cases, truth, (cases.top != gold).astype(np.float64), unit)

    @classmethod
    def from_known(cls, cases: Cases, truth: Floats, wrong: Floats, unit: Ints) -> "GradedCases":
        return cls(cases, truth, wrong, PartialValues.from_known(wrong, np.ones(len(cases)), unit))

    @property
    def weight(self) -> Floats:
        return self.errors.weight

    def take(self, rows: Flags) -> "GradedCases":
        return replace(
            self,
            cases=self.cases.take(rows),
            truth=self.truth[np.repeat(rows, self.cases.sizes)],
            wrong=self.wrong[rows],
            errors=self.errors.take(rows),
            group=None if self.group is None else self.group[rows],
            replay=None if self.replay is None else self.replay.take(rows),
        )

    def estimate_risk_curve(self, rows: Flags) -> RiskCurve:
        """Return the estimated risk of `rows` at each confidence. Bounds need known answers."""
        confidence, unit = self.cases.confidence[rows], self.errors.unit[rows]
        return RiskCurve.from_errors(confidence, self.wrong[rows], self.weight[rows], unit)

    def expected_costs(self, costs: Costs) -> tuple[Floats, Floats]:
        """Return each case's expected cost if its top answer is taken, and if it is deferred."""
        cases, wrong = self.cases, self.wrong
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
    cases: Cases,
    logged: LoggedArrays,
    rows: OffPolicyRows,
    deferred: Flags,
    noise: FlipRateEstimate | None = None,
) -> GradedCases:
    """Grade cases by a log's outcomes and reviews.

    In the estimates, a deferred case that nobody answered counts as wrong. Those are the hard
    cases, and leaving them out would overrate the head.
    """
    action = np.where(rows.pending, NO_OPTION, rows.action)
    truth = compute_posterior(cases, action, rows.outcome, logged.right_option, rows.flip_rates)
    unanswered = deferred & rows.pending & rows.guessed
    wrong = np.where(unanswered, 1, 1 - rows.scores() * np.where(rows.guessed, _TRUST, 1))
    floor = _find_min_confidence(cases.confidence, deferred, unanswered)
    return GradedCases(cases, truth, wrong, rows.right.complement(), rows, noise, floor)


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
