"""Logged rows paired with a head's answers, and what each row says about the head's answer."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from decisiontool.stats import outcome_likelihood
from decisiontool.stats.empirical_likelihood import MAX_IMPORTANCE, is_explored
from decisiontool.stats.inference.partial_labels import PartialValues, ReviewSample
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates, Observations
from decisiontool_runtime.arrays import (
    NO_OPTION,
    Flags,
    Floats,
    Ints,
    Logits,
    RowArrays,
    to_probabilities,
)

UNOFFERED = -2
"""The index of a right option that the row didn't offer, so that every answer to it is wrong."""


@dataclass(frozen=True)
class LoggedArrays(RowArrays):
    """What a log records about its rows. Every array is [fields]."""

    observed: Observations
    """An action is NO_OPTION if none was taken, and an outcome is NaN while it is pending."""
    propensity: Floats
    """The logger's probability of each action, or NaN where it is unknown."""
    correction: Ints
    """The right option where a person gave it outside a random review, and NO_OPTION elsewhere."""
    record: Ints
    """Rows that share a number aren't independent."""
    sample: ReviewSample | None = None
    label: Ints | None = None
    """The right option of each row that a random review labelled, and NO_OPTION elsewhere."""

    @property
    def right_option(self) -> Ints:
        """The right option where a correction or a review gave it, and NO_OPTION elsewhere."""
        if self.label is None:
            return self.correction
        return np.where(self.label == NO_OPTION, self.correction, self.label)

    @property
    def feedback(self) -> Observations:
        """The outcomes, counting a correction of a row with no action as a right action."""
        corrected = (self.observed.action == NO_OPTION) & (self.correction >= 0)
        action = np.where(corrected, self.correction, self.observed.action)
        outcome = np.where(corrected, 1, self.observed.outcome)
        return replace(self.observed, action=action, outcome=outcome)


@dataclass(frozen=True)
class OffPolicyRows(RowArrays):
    """Logged rows for evaluating the policy that takes the top option. Every array is [fields]."""

    top: Ints
    action: Ints
    outcome: Floats
    propensity: Floats
    top_prior: Floats
    """The reward model: the chance that the top option is right."""
    top_posterior: Floats
    """The chance that the top option is right, given the row's outcome and the reviews."""
    right: PartialValues
    """Whether the top option is right, as far as outcomes, corrections and reviews show."""
    action_right: PartialValues
    """The same for the logged action."""
    max_importance: float
    """The largest importance weight that the logger could have given."""
    flip_rates: FlipRates
    softmax_fits: bool
    """Whether nothing in the log contradicts exactly one option being right."""

    @classmethod
    def from_logits(
        cls,
        logits: Logits,
        logged: LoggedArrays,
        flips: FlipRates = NO_FLIPS,
        *,
        one_right: Flags | bool = True,
        softmax_fits: bool = True,
        several_right: Flags | bool = False,
        pick: Ints | None = None,
    ) -> "OffPolicyRows":
        """Pair a head's logits with a log. The reward model is the head, recalibrated out of fold.

        `one_right` marks the rows on which bounds may assume that exactly one option is right.
        Without it, an outcome says nothing about the options that weren't taken. Point estimates
        assume it wherever `softmax_fits`. A label rules out the other options, except on rows that
        are known to have `several_right`. A `pick` is judged in place of the top option.
        """
        observed, rows = logged.observed, np.arange(len(logits))
        top = logits.argmax(axis=1) if pick is None else pick
        p = to_probabilities(_calibrate(logits, logged, flips), observed.separate)
        q, prior = p[rows, observed.action], p[rows, top]
        softmax_fits = (softmax_fits or not flips.is_clean) and observed.separate is None

        # The chance of what was logged, if the action was right and if it wasn't.
        if_right, if_wrong = (
            np.nan_to_num(1 - np.abs(observed.outcome - flips.apply(truth)), nan=1)
            for truth in (1.0, 0.0)
        )
        evidence = np.maximum(q * if_right + (1 - q) * if_wrong, 1e-12)
        action_posterior = q * if_right / evidence
        other = np.minimum(prior * if_wrong / evidence, 1) if softmax_fits else prior
        posterior = np.where(top == observed.action, action_posterior, other)

        judge = PickJudge(logged, flips, np.isfinite(logits).sum(axis=1), one_right, several_right)
        right = judge.grade(top, posterior)
        propensity = np.maximum(logged.propensity, 1 / MAX_IMPORTANCE)
        return cls(
            top=top,
            action=observed.action,
            outcome=observed.outcome,
            propensity=propensity,
            top_prior=prior,
            top_posterior=right.fill(),
            right=right,
            action_right=judge.grade(observed.action, action_posterior),
            max_importance=float(1 / np.nanmin(propensity, initial=1.0)),
            flip_rates=flips,
            softmax_fits=softmax_fits,
        )

    def __len__(self) -> int:
        return len(self.top)

    @property
    def weight(self) -> Floats:
        return self.right.weight

    @property
    def record(self) -> Ints:
        return self.right.unit

    @cached_property
    def agrees(self) -> Flags:
        return np.asarray(self.top == self.action)

    @cached_property
    def pending(self) -> Flags:
        return np.isnan(self.outcome)

    @cached_property
    def known(self) -> Floats:
        """1 or 0 where it is known whether the top option is right, and NaN elsewhere."""
        return np.where(self.right.unknown, np.nan, self.right.label_low)

    @cached_property
    def explored(self) -> Flags:
        """Whether the logger drew each action at random, and recorded its propensity."""
        return is_explored(self.propensity)

    @cached_property
    def importance(self) -> Floats:
        """Each row's importance weight, or NaN if it has no propensity."""
        return self.agrees / self.propensity

    @property
    def guessed(self) -> Flags:
        """Whether the head's own probability is the only evidence about each answer."""
        unchecked = self.pending | (~self.explored & ~self.agrees)
        return unchecked & self.right.unknown & ~self.right.sampled

    def fill_pending(self, outcome: float) -> "OffPolicyRows":
        return replace(self, outcome=np.nan_to_num(self.outcome, nan=outcome))

    def mean(self, values: Floats | Flags) -> float:
        return float(np.average(values, weights=self.weight))

    def doubly_robust(self, cap: float = np.inf) -> Floats:
        """Return each row's score on the scale of logged outcomes, with weights at most `cap`."""
        modelled = self.flip_rates.apply(self.top_prior)
        return modelled + np.minimum(self.importance, cap) * (self.outcome - modelled)

    def scores(self) -> Floats:
        """Estimate whether each row's top option is right. Only means of these are meaningful.

        With exploration there are two estimates. Both err high, so the one with the lower mean is
        used. `top_posterior` trusts the head where a row settles nothing. Doubly robust scores need
        their weights capped, which understates the head's rare confident errors.
        """
        weighted = self.explored & ~self.pending
        if not weighted.any() or not self.right.unknown.any() or self.right.sampled.any():
            return self.top_posterior
        if not self.softmax_fits:
            return np.where(weighted, self._self_normalised(weighted), self.top_posterior)
        cap = max(np.sqrt(weighted.sum()) / 2, 2.0)
        robust = self.flip_rates.debias(self.doubly_robust(cap))
        return min(
            self.top_posterior, np.where(weighted, robust, self.top_posterior), key=self.mean
        )

    def _self_normalised(self, weighted: Flags) -> Floats:
        """Return scores whose mean over the `weighted` rows is SNIPS.

        These need no reward model, which a softmax can't provide where several options can succeed.
        """
        importance = np.where(weighted, self.importance, 0)
        outcome = self.flip_rates.debias(np.nan_to_num(self.outcome))
        if not importance.any():
            return self.top_posterior
        value = self.mean(importance * outcome) / self.mean(importance)
        scale = self.mean(weighted) / self.mean(importance)
        return value + scale * importance * (outcome - value)


def _calibrate(logits: Logits, logged: LoggedArrays, flips: FlipRates) -> Floats:
    """Divide the logits by temperatures that are fitted on the outcomes of other rows."""
    feedback = logged.feedback
    pending = np.isnan(feedback.outcome)
    if pending.all():
        return logits.astype(np.float64)
    observed = replace(
        feedback,
        action=np.where(pending, 0, feedback.action),
        outcome=np.nan_to_num(feedback.outcome),
        weight=feedback.weight * ~pending,
    )
    return outcome_likelihood.cross_fit_temperature(logits, observed, logged.record, flips)


@dataclass(frozen=True)
class PickJudge:
    """Works out what a log shows about any pick on its rows."""

    logged: LoggedArrays
    flips: FlipRates
    sizes: Ints
    one_right: Flags | bool
    several_right: Flags | bool

    def grade(self, pick: Ints, guess: Floats) -> PartialValues:
        logged, observed = self.logged, self.logged.observed
        known = np.full(len(pick), np.nan)
        if self.flips.is_clean:  # A flipped outcome settles nothing about its own row.
            other = (pick != observed.action) & self.one_right
            known = np.where(pick == observed.action, observed.outcome, known)
            known[other & (observed.outcome == 1)] = 0
            known[other & (observed.outcome == 0) & (self.sizes == 2)] = 1
        known = self._apply_labels(known, pick, logged.correction)
        after = known if logged.label is None else self._apply_labels(known, pick, logged.label)
        known = np.where(np.isnan(known), np.nan, after)
        return PartialValues(
            low=np.nan_to_num(known, nan=0),
            high=np.nan_to_num(known, nan=1),
            label_low=np.nan_to_num(after, nan=0),
            label_high=np.nan_to_num(after, nan=1),
            guess=np.where(np.isnan(known), guess, known),
            weight=observed.weight,
            unit=logged.record,
            sample=logged.sample or ReviewSample.empty(len(pick)),
        )

    def _apply_labels(self, known: Floats, pick: Ints, label: Ints) -> Floats:
        settles = (label != NO_OPTION) & (np.logical_not(self.several_right) | (pick == label))
        return np.where(settles, pick == label, known)
