"""Logged rows paired with a head's answers, and what each row says about the head's answer."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decisiontool.stats import outcome_likelihood
from decisiontool.stats.empirical_likelihood import MAX_IMPORTANCE, is_explored
from decisiontool.stats.scores import Flags, Floats, Ints, Logits, RowArrays, to_probabilities


@dataclass(frozen=True)
class LoggedArrays:
    """What a log records about its rows. Every array is [fields]."""

    observed: outcome_likelihood.Observations
    propensity: Floats
    """The logger's probability of each action, or NaN where it is unknown."""
    correction: Ints
    """The right option where a person gave it, and -1 elsewhere."""
    record: Ints
    """Rows that share a number aren't independent."""


@dataclass(frozen=True)
class OffPolicyRows(RowArrays):
    """Logged rows for evaluating the policy that takes the top option. Every array is [fields]."""

    top: Ints
    agrees: Flags
    outcome: Floats
    propensity: Floats
    weight: Floats
    record: Ints
    top_prior: Floats
    """The reward model: the chance that the top option is right."""
    top_posterior: Floats
    """The chance that the top option is right, given the row's logged outcome."""
    known: Floats
    """1 or 0 where a row settles whether the top option is right, and NaN elsewhere."""
    max_importance: float
    """The largest importance weight that the logger could have given."""
    flip_rates: outcome_likelihood.FlipRates
    one_right: bool

    @classmethod
    def from_logits(
        cls,
        logits: Logits,
        logged: LoggedArrays,
        flips: outcome_likelihood.FlipRates = outcome_likelihood.NO_FLIPS,
        *,
        one_right: bool = True,
    ) -> "OffPolicyRows":
        """Pair a head's logits with a log. The reward model is the head, recalibrated out of fold.

        `one_right` assumes that exactly one option is right. Without it, an outcome says nothing
        about the options that weren't taken.
        """
        observed, rows, top = logged.observed, np.arange(len(logits)), logits.argmax(axis=1)
        calibrated = outcome_likelihood.cross_fit_temperature(
            logits, observed, logged.record, flips
        )
        p = to_probabilities(calibrated, observed.separate)
        agrees, right = top == observed.action, observed.outcome == 1
        q, prior = p[rows, observed.action], p[rows, top]

        # The chance of what was logged, if the action was right and if it wasn't.
        if_right = np.where(right, 1 - flips.false_wrong, flips.false_wrong)
        if_wrong = np.where(right, flips.false_right, 1 - flips.false_right)
        evidence = np.maximum(q * if_right + (1 - q) * if_wrong, 1e-12)
        posterior = np.minimum(prior * np.where(agrees, if_right, if_wrong) / evidence, 1)

        known = np.where(agrees, observed.outcome, np.nan)
        one_right = one_right or not flips.is_clean  # The flip model assumes one right option.
        one_right = one_right and observed.separate is None
        if one_right:
            known[~agrees & right] = 0
            known[~agrees & ~right & (np.isfinite(logits).sum(axis=1) == 2)] = 1
        else:
            posterior = np.where(agrees, posterior, prior)
        if not flips.is_clean:
            known[:] = np.nan
        settles = logged.correction >= 0
        if observed.separate is not None:  # Another option's success doesn't rule out the top's.
            settles &= ~observed.separate
        known = np.where(settles, top == logged.correction, known)
        propensity = np.maximum(logged.propensity, 1 / MAX_IMPORTANCE)
        return cls(
            top=top,
            agrees=agrees,
            outcome=observed.outcome,
            propensity=propensity,
            weight=observed.weight,
            record=logged.record,
            top_prior=prior,
            top_posterior=np.where(np.isnan(known), posterior, known),
            known=known,
            max_importance=float(1 / np.nanmin(propensity, initial=1.0)),
            flip_rates=flips,
            one_right=one_right,
        )

    def __len__(self) -> int:
        return len(self.top)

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
        return ~self.explored & ~self.agrees & np.isnan(self.known)

    def mean(self, values: Floats | Flags) -> float:
        return float(np.average(values, weights=self.weight))

    def doubly_robust(self, cap: float = np.inf) -> Floats:
        """Return each row's score on the scale of logged outcomes, with weights at most `cap`."""
        modelled = self.flip_rates.apply(self.top_prior)
        return modelled + np.minimum(self.importance, cap) * (self.outcome - modelled)

    def scores(self) -> Floats:
        """Estimate whether each row's top option is right. Only means of these are meaningful.

        Both candidates err high, so the one with the lower mean is used. `top_posterior` trusts the
        head where a row settles nothing. Doubly robust scores need their weights capped, which
        understates the head's rare confident errors.
        """
        return min(self.candidates(), key=self.mean)

    def candidates(self) -> list[Floats]:
        """Return the one or two estimates that `scores` chooses between."""
        if not self.explored.any() or not np.isnan(self.known).any():
            return [self.top_posterior]
        if not self.one_right:
            return [np.where(self.explored, self._self_normalised(), self.top_posterior)]
        cap = max(np.sqrt(self.explored.sum()) / 2, 2.0)
        weighted = self.flip_rates.debias(self.doubly_robust(cap))
        return [self.top_posterior, np.where(self.explored, weighted, self.top_posterior)]

    def _self_normalised(self) -> Floats:
        """Return scores whose mean is SNIPS.

        These need no reward model, which a softmax can't provide where several options can succeed.
        """
        importance = np.where(self.explored, self.importance, 0)
        outcome = self.flip_rates.debias(self.outcome)
        if not importance.any():
            return self.top_posterior
        value = self.mean(importance * outcome) / self.mean(importance)
        scale = self.mean(self.explored) / self.mean(importance)
        return value + scale * importance * (outcome - value)
