"""Fits a cascade's thresholds for each of its promises, and traces accuracy against calls."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from decisiontool.evaluation.cascade_bill import CascadePoint
from decisiontool.policies.cascade.sampling import CascadeSample
from decisiontool.policies.fit_targets import (
    CascadeRiskTarget,
    CascadeTarget,
    DisagreementTarget,
    NoWorseTarget,
)
from decisiontool.policies.risk_budget import ENOUGH_COVERAGE
from decisiontool.routing import threshold_search
from decisiontool.routing.ground_truth import GradedCases
from decisiontool.routing.threshold_search import ThresholdFit, ThresholdGroup
from decisiontool.stats import risk_control
from decisiontool.stats.inference import review_design
from decisiontool.stats.inference.partial_labels import PartialValues
from decisiontool_runtime.arrays import Flags, Floats
from decisiontool_runtime.routing import router
from decisiontool_runtime.routing.rules import Rules

_CURVE_SHARES = np.arange(11) / 10
_MAX_GUESSED_SHARE = 0.1
_MIN_PROBABILITY = 1e-6
_BOUND_REASON = "The bound on a cascade's errors is a close approximation."


@dataclass(frozen=True)
class CascadeFit:
    thresholds: ThresholdFit
    risk: float | None
    """The estimate of whatever the target limits."""
    reasons: list[str]
    chosen: CascadePoint | None
    curve: list[CascadePoint]
    labels_wanted: int | None


class _Errors(NamedTuple):
    """Whether the head's answer is wrong on each row, and whether the model's is."""

    head: PartialValues
    llm: PartialValues

    def plan(self, chance: Floats) -> "_Errors":
        return _Errors(self.head.plan(chance), self.llm.plan(chance))


class _Tiers(NamedTuple):
    """The rows that the head answers, that go to the model, and that it then answers."""

    head: Flags
    called: Flags
    llm: Flags


def fit_cascade(
    base: Rules, sample: CascadeSample, target: CascadeTarget, delta: float
) -> CascadeFit:
    fitter = _Fitter(base, sample, target, delta)
    reasons, wanted = [], None
    if isinstance(target, DisagreementTarget):
        fit = fitter.fit_disagreement()
    else:
        share = fitter.find_share(fitter.errors) if sample.head.answered.any() else 0.0
        fit, wanted = fitter.describe_share(share), fitter.count_labels_wanted(share)
        reasons.append(_BOUND_REASON)
    curve = [fitter.measure(fitter.build_rules(share)) for share in _CURVE_SHARES]
    if fit.rules is None:
        return CascadeFit(fit, None, reasons, None, curve, wanted)
    tiers = fitter.route(fit.rules)
    risk = None if fitter.is_gain_guessed(tiers) else fitter.estimate_risk(tiers)
    return CascadeFit(fit, risk, reasons, fitter.measure(fit.rules), curve, wanted)


class _Fitter:
    """Tests the policies that let the head take ever larger shares of the rows."""

    def __init__(
        self, base: Rules, sample: CascadeSample, target: CascadeTarget, delta: float
    ) -> None:
        self._base, self._sample, self._target, self._delta = base, sample, target, delta
        graded = sample.calibration.graded
        self._cases, self._weight = graded.cases, graded.weight
        self._agrees = self._cases.top == sample.picks
        self._pick_probability = self._cases.probabilities[self._cases.starts + sample.picks]
        self._questions = sorted({x.question for x in self._cases.option_sets})
        self._tiers_by_share: dict[float, _Tiers] = {}
        self.errors = _Errors(*(x.replay.right.complement() for x in (sample.head, sample.llm)))

    def fit_disagreement(self) -> ThresholdFit:
        graded, limit = self._sample.calibration.graded, self._target.max_risk
        against = GradedCases.from_labels(self._cases, self._sample.picks, graded.errors.unit)
        against = replace(
            against, errors=replace(against.errors, weight=self._weight), group=graded.group
        )
        fit = threshold_search.fit_for_risk(self._base, against, limit, self._delta, False)
        promise = {"max_risk": None, "max_disagreement": limit}
        return replace(fit, rules=fit.rules and fit.rules.model_copy(update=promise))

    def find_share(self, errors: _Errors) -> float:
        """Return the largest share of the rows that the head is shown to earn, or 0."""
        limit, is_relative = self._target.max_risk, isinstance(self._target, NoWorseTarget)

        def passes(share: float, level: float) -> bool:
            tiers = self._route_share(share)
            if not tiers.head.any():
                return False
            bound = self._select_losses(tiers, errors).upper_bound(1 - level)
            return (2 * bound - 1 if is_relative else bound) <= limit

        shares = risk_control.list_passing_shares(passes, self._delta)
        if is_relative:  # The margin allows for sampling error, and isn't there to be spent.
            shares = [x for x in shares if self.estimate_risk(self._route_share(x), errors) <= 0]
        return max(shares, default=0.0)

    def describe_share(self, share: float) -> ThresholdFit:
        threshold = self._find_threshold(share) if share else None
        names = np.array([x.question for x in self._cases.option_sets])
        rows = names[self._cases.option_set_index]
        parts = [
            ThresholdGroup(q, None, int((rows == q).sum()), threshold) for q in self._questions
        ]
        return ThresholdFit(self.build_rules(share) if share else None, parts)

    def count_labels_wanted(self, share: float) -> int | None:
        """Forecast the labels that would let the head take about as much as full labels would."""
        sample = self._sample
        if sample.head.several_right:
            return 0 if share else None
        errors = _Errors(*(x.reviewable.right.complement() for x in (sample.head, sample.llm)))
        goal = ENOUGH_COVERAGE * self.find_share(errors.plan(np.ones(len(self._cases))))
        if share >= goal:
            return 0 if share else None
        unknown = errors.head
        if isinstance(self._target, NoWorseTarget):
            unknown = errors.head.minus(errors.llm, self._agrees)
        priority = review_design.prioritise_for_accuracy(unknown)
        return review_design.count_labels_needed(
            unknown,
            lambda _: priority,
            lambda planned: self.find_share(errors.plan(planned.sample.chance)) >= goal,
        )

    def build_rules(self, share: float) -> Rules:
        threshold, limit = self._find_threshold(share), self._target.max_risk
        parts = [ThresholdGroup(question, None, 0, threshold) for question in self._questions]
        rules = threshold_search.with_thresholds(self._base, parts)
        assert rules is not None
        if not isinstance(self._target, CascadeRiskTarget):
            return rules.model_copy(update={"llm_margin": limit})
        # The model's pick is taken if it is as likely to be right as the head's answers must be.
        lowest = threshold / (threshold + self._pick_odds * (1 - threshold))
        return rules.model_copy(update={"max_risk": limit, "llm_threshold": lowest})

    def route(self, rules: Rules) -> _Tiers:
        routes, cases = router.route(rules, self._cases), self._cases
        allowed = router.flag_allowed_picks(rules, cases)[cases.starts + self._sample.picks]
        called = ~routes.acts & ~routes.needs_person
        return _Tiers(routes.acts, called, called & allowed)

    def estimate_risk(self, tiers: _Tiers, errors: _Errors | None = None) -> float:
        if isinstance(self._target, DisagreementTarget):
            return float(np.average(~self._agrees[tiers.head], weights=self._weight[tiers.head]))
        losses = self._select_losses(tiers, errors or self.errors)
        mean = float(np.average(losses.fill(), weights=losses.weight))
        return round(2 * mean - 1, 12) if isinstance(self._target, NoWorseTarget) else mean

    def is_gain_guessed(self, tiers: _Tiers) -> bool:
        """Whether the lead over the model would rest on the head's own probabilities."""
        if not isinstance(self._target, NoWorseTarget):
            return False
        losses = self._select_losses(tiers, self.errors)
        guessed = self._weight @ (losses.unknown & ~losses.sampled)
        return bool(guessed > _MAX_GUESSED_SHARE * (self._weight @ (tiers.head & ~self._agrees)))

    def measure(self, rules: Rules) -> CascadePoint:
        tiers = self.route(rules)
        automated = tiers.head | tiers.llm
        head, called, people = (
            float(np.average(rows, weights=self._weight))
            for rows in (tiers.head, tiers.called, ~automated)
        )
        if not automated.any():
            return CascadePoint(head, called, people)
        weight = self._weight[automated]
        agreement = float(np.average((self._agrees | tiers.llm)[automated], weights=weight))
        if not self._sample.head.answered.any():
            return CascadePoint(head, called, people, agreement)
        right = self.errors.head.where(tiers.head, self.errors.llm).take(automated).complement()
        low, high = right.interval()
        accuracy = float(np.clip(np.average(right.fill(), weights=weight), low, high))
        return CascadePoint(head, called, people, agreement, accuracy, low, high)

    def _select_losses(self, tiers: _Tiers, errors: _Errors) -> PartialValues:
        """Return the values whose mean is limited. A difference d is given as (1 + d) / 2."""
        if isinstance(self._target, NoWorseTarget):
            return errors.head.minus(errors.llm, self._agrees | ~tiers.head)
        return errors.head.where(tiers.head, errors.llm).take(tiers.head | tiers.llm)

    def _route_share(self, share: float) -> _Tiers:
        if share not in self._tiers_by_share:
            self._tiers_by_share[share] = self.route(self.build_rules(share))
        return self._tiers_by_share[share]

    def _find_threshold(self, share: float) -> float:
        if not share:
            return 1.0
        confidence = self._cases.confidence
        return float(
            np.quantile(confidence, 1 - share, weights=self._weight, method="inverted_cdf")
        )

    @cached_property
    def _pick_odds(self) -> float:
        """The factor by which being the model's pick raises the odds that the head gives an option.

        It only orders the model's answers beside the head's, so the limit holds even if it is off.
        """
        from scipy.optimize import brentq  # Slow to import.
        from scipy.special import expit, logit

        wrong = self.errors.llm
        known = ~wrong.unknown
        odds = logit(self._pick_probability[known].clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
        # Two imaginary rows, one right and one wrong, keep the factor finite.
        odds, right = np.append(odds, [0, 0]), np.append(1 - wrong.label_low[known], [0, 1])
        return float(np.exp(max(brentq(lambda x: (expit(odds + x) - right).sum(), -50, 50), 0)))
