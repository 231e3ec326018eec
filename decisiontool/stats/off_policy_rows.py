"""Logged rows beside the answers that a head would have given, and what each says about those."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from decisiontool.stats.empirical_likelihood import MAX_IMPORTANCE
from decisiontool.stats.outcome_likelihood import (
    NO_FLIPS,
    FlipRates,
    Observations,
    cross_fit_temperature,
)
from decisiontool.stats.scores import Flags, Floats, Ints, Logits, to_probabilities


@dataclass(frozen=True)
class LoggedArrays:
    """What a log knows. Each is of shape [fields]."""

    observed: Observations
    propensity: Floats
    """NaN where unknown."""
    correction: Ints
    """The right option where a person gave it, and -1 elsewhere."""
    record: Ints
    """Rows that share a number aren't independent."""


@dataclass(frozen=True)
class OffPolicyRows:
    """The policy is to take the top option. Each array is of shape [fields]."""

    top: Ints
    agrees: Flags
    outcome: Floats
    propensity: Floats
    weight: Floats
    record: Ints
    top_prior: Floats
    """The reward model: the chance that the top option is right."""
    top_posterior: Floats
    """The same, given what was logged."""
    known: Floats
    """1 or 0 where a row settles whether the top option is right, and NaN elsewhere."""
    max_importance: float
    """The largest importance weight that the logger could have given."""
    flip_rates: FlipRates
    one_right: bool

    @classmethod
    def from_logits(
        cls,
        logits: Logits,
        logged: LoggedArrays,
        channel: FlipRates = NO_FLIPS,
        *,
        one_right: bool = True,
    ) -> "OffPolicyRows":
        """The reward model is the head itself, recalibrated out of fold.

        Unless exactly `one_right` option is assumed, an outcome says nothing about the others.
        """
        observed, rows, top = logged.observed, np.arange(len(logits)), logits.argmax(axis=1)
        p = to_probabilities(
            cross_fit_temperature(logits, observed, logged.record, channel), observed.separate
        )
        agrees, right = top == observed.action, observed.outcome == 1
        q, for_top = p[rows, observed.action], p[rows, top]

        # The chance of what was logged, if the action was right and if it wasn't.
        if_right = np.where(right, 1 - channel.false_wrong, channel.false_wrong)
        if_wrong = np.where(right, channel.false_right, 1 - channel.false_right)
        evidence = np.maximum(q * if_right + (1 - q) * if_wrong, 1e-12)
        after = np.minimum(for_top * np.where(agrees, if_right, if_wrong) / evidence, 1)

        known = np.where(agrees, observed.outcome, np.nan)
        one_right = one_right or not channel.is_clean  # Flips are defined by it.
        one_right = one_right and observed.separate is None
        if one_right:
            known[~agrees & right] = 0
            known[~agrees & ~right & (np.isfinite(logits).sum(axis=1) == 2)] = 1
        else:
            after = np.where(agrees, after, for_top)
        if not channel.is_clean:
            known[:] = np.nan
        settles = logged.correction >= 0
        if observed.separate is not None:  # Another option's success doesn't rule out the top's.
            settles &= ~observed.separate
        known = np.where(settles, top == logged.correction, known)
        propensity = np.maximum(logged.propensity, 1 / MAX_IMPORTANCE)
        least = np.nanmin(propensity, initial=1.0)
        return cls(
            *(top, agrees, observed.outcome, propensity, observed.weight, logged.record),
            top_prior=for_top,
            top_posterior=np.where(np.isnan(known), after, known),
            known=known,
            max_importance=float(1 / least),
            flip_rates=channel,
            one_right=one_right,
        )

    def __len__(self) -> int:
        return len(self.top)

    def take(self, rows: Flags) -> "OffPolicyRows":
        columns = {column.name: getattr(self, column.name) for column in fields(self)}
        return replace(self, **{k: v[rows] for k, v in columns.items() if np.ndim(v)})

    @cached_property
    def explored(self) -> Flags:
        """Where the logger might have acted otherwise, and said how likely its action was."""
        return self.propensity < 1

    @cached_property
    def importance(self) -> Floats:
        """For rows that have a propensity."""
        return self.agrees / self.propensity

    @property
    def guessed(self) -> Flags:
        """Where nothing but the head's own word says whether it is right."""
        return ~self.explored & ~self.agrees & np.isnan(self.known)

    def mean(self, values: Floats | Flags) -> float:
        return float(np.average(values, weights=self.weight))

    def doubly_robust(self, cap: float = np.inf) -> Floats:
        """Each row's score, on the scale of logged outcomes, with its weight at most `cap`."""
        modelled = self.flip_rates.apply(self.top_prior)
        return modelled + np.minimum(self.importance, cap) * (self.outcome - modelled)

    def scores(self) -> Floats:
        """Each row's best estimate of whether the top option is right. Only means make sense.

        There are two candidates, and each errs high in its own way, so the lower is taken. `after`
        trusts the head where a row settles nothing. Doubly robust scores need their weights
        capped, here at half the root of the rows' number, and that mutes the head's rare blunders.
        """
        return min(self.candidates(), key=self.mean)

    def candidates(self) -> list[Floats]:
        if not self.explored.any() or not np.isnan(self.known).any():
            return [self.top_posterior]
        if not self.one_right:
            return [np.where(self.explored, self._self_normalised(), self.top_posterior)]
        cap = max(np.sqrt(self.explored.sum()) / 2, 2.0)
        weighted = self.flip_rates.debias(self.doubly_robust(cap))
        return [self.top_posterior, np.where(self.explored, weighted, self.top_posterior)]

    def _self_normalised(self) -> Floats:
        """Scores whose mean is SNIPS. A softmax is no reward model where any option can succeed."""
        importance, outcome = (
            np.where(self.explored, self.importance, 0),
            self.flip_rates.debias(self.outcome),
        )
        if not importance.any():
            return self.top_posterior
        value = self.mean(importance * outcome) / self.mean(importance)
        scale = self.mean(self.explored) / self.mean(importance)
        return value + scale * importance * (outcome - value)
