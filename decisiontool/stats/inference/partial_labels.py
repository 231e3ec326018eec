"""Bounds the mean of a value that a log settles on some rows, and a review on a sample of the rest.

A row that the log leaves open counts as its worst case, unless a review had a chance of drawing it.
Such a row gets the prediction-powered score of active inference (Zrnic and Candès, 2024):

    guess + drawn * (label - guess) / chance

The score is unbiased whatever the guess, so a poor model only widens the interval. A drawn row that
was skipped keeps its worst case as its label.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from decisiontool.stats.inference.risk_curve import RiskCurve
from decisiontool_runtime.arrays import Flags, Floats, Ints, RowArrays

_MAX_INFLATION = 1.5
_MIN_GUESS = 0.002
# Rows with fewer expected draws than this get a tighter bound from their worst case.
_MIN_EXPECTED_DRAWS = 2.0


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class ReviewSample(RowArrays):
    """Which rows the reviews could draw, and which they drew. Arrays are [rows]."""

    chance: Floats
    drawn: Flags
    looks: int = 0
    """How often the reviewer could see a result and then decide whether to go on."""

    @classmethod
    def empty(cls, rows: int) -> "ReviewSample":
        return cls(np.zeros(rows), np.zeros(rows, dtype=np.bool_))

    @property
    def inflation(self) -> float:
        """The factor on the sample's standard error that allows for stopping at a chosen moment.

        It stays above Pocock's group-sequential boundary for up to a hundred looks.
        """
        return float(min(max(self.looks, 1) ** 0.25, _MAX_INFLATION))


@dataclass(frozen=True)
class PartialValues(RowArrays):
    """A value from 0 to 1 for each row, which is known to lie in a range. Arrays are [rows]."""

    low: Floats
    high: Floats
    """With `low`, the range that the log alone allows."""
    label_low: Floats
    label_high: Floats
    """With `label_low`, the range after any review of the row."""
    guess: Floats
    """A model's prediction, which must not depend on the row's own review."""
    weight: Floats
    unit: Ints
    sample: ReviewSample
    planned: bool = False
    """Whether the sample is yet to be drawn, so that every figure is a forecast from `guess`."""

    @classmethod
    def from_known(cls, values: Floats, weight: Floats, unit: Ints) -> "PartialValues":
        return cls(
            values, values, values, values, values, weight, unit, ReviewSample.empty(len(unit))
        )

    def __len__(self) -> int:
        return len(self.low)

    @property
    def open(self) -> Flags:
        """Whether the log alone leaves each value unknown."""
        return self.low < self.high

    @property
    def unknown(self) -> Flags:
        """Whether each value is still unknown after the reviews."""
        return self.label_low < self.label_high

    @cached_property
    def sampled(self) -> Flags:
        """Whether each row is open, and the reviews' sample stands for it."""
        chances = np.sort(self.sample.chance[self.open])
        enough = chances[(chances.cumsum() >= _MIN_EXPECTED_DRAWS) | (chances == 1)]
        return np.asarray(self.open & (self.sample.chance >= enough.min(initial=np.inf)))

    def complement(self) -> "PartialValues":
        return replace(
            self,
            low=1 - self.high,
            high=1 - self.low,
            label_low=1 - self.label_high,
            label_high=1 - self.label_low,
            guess=1 - self.guess,
        )

    def minus(self, other: "PartialValues", same: Flags) -> "PartialValues":
        """Return (1 + self - other) / 2, given that the two values are equal where `same`."""

        def gap(ours: Floats, theirs: Floats) -> Floats:
            return np.where(same, 0.5, (1 + ours - theirs) / 2)

        return replace(
            self,
            low=gap(self.low, other.high),
            high=gap(self.high, other.low),
            label_low=gap(self.label_low, other.label_high),
            label_high=gap(self.label_high, other.label_low),
            guess=gap(self.guess, other.guess),
        )

    def where(self, rows: Flags, other: "PartialValues") -> "PartialValues":
        """Return these values on `rows`, and those of `other` elsewhere."""
        names = ("low", "high", "label_low", "label_high", "guess")
        mixed: dict[str, Any] = {
            name: np.where(rows, getattr(self, name), getattr(other, name)) for name in names
        }
        return replace(self, **mixed)

    @cached_property
    def corrected_guess(self) -> Floats:
        """The guesses, shifted so that on average they match the labels so far."""
        return self._shift_guess(self.guess.clip(self.label_low, self.label_high))

    def fill(self) -> Floats:
        """Return the best estimate of each value."""
        return self.corrected_guess.clip(self.label_low, self.label_high)

    def plan(self, chance: Floats) -> "PartialValues":
        """Return a forecast of these values after one more review, which gives these chances."""
        sample = replace(self.sample, chance=chance, looks=self.sample.looks + 1)
        return replace(self, guess=self.fill(), sample=sample, planned=True)

    def build_forecast_curve(self, confidence: Floats) -> RiskCurve:
        """Return the curve that a sample like this one would be expected to give."""
        return replace(self, guess=self.corrected_guess, planned=True).build_sampled_curve(
            confidence
        )

    def build_worst_case_curve(self, confidence: Floats) -> RiskCurve:
        """Bound the mean with every unknown value at its highest. This needs no random sample."""
        return RiskCurve.from_errors(confidence, self.label_high, self.weight, self.unit)

    def build_sampled_curve(self, confidence: Floats) -> RiskCurve:
        """Bound the mean from the reviews' sample."""
        sampled, inflation = self.sampled, self.sample.inflation
        chance = np.where(sampled, self.sample.chance, 1)
        odds = 1 / chance - 1
        if self.planned:
            guess = scores = np.where(
                sampled, self.guess.clip(self.low, self.high), self.label_high
            )
            spread = sampled * (guess - self.low) * (self.high - guess)
            extra = spread * (1 + odds * inflation**2)
        else:
            guess = np.where(sampled, self._shift_guess(self.label_high), self.label_high)
            residual = self.sample.drawn * (self.label_high - guess) / chance
            scores, extra = guess + residual, (inflation**2 - 1) * (1 - chance) * residual**2
        ceiling = self.high + (self.high - guess) * odds
        return RiskCurve.from_errors(confidence, scores, self.weight, self.unit, ceiling, extra)

    def upper_bound(self, confidence: float) -> float:
        together = np.zeros(len(self))
        curves = [self.build_worst_case_curve(together)]
        if self.sampled.any():
            curves.append(self.build_sampled_curve(together))
        return min(float(curve.upper_bound(confidence)[0]) for curve in curves)

    def interval(self) -> Interval:
        """Return the 95% interval for the mean over the population that the rows came from."""
        return Interval(1 - self.complement().upper_bound(0.975), self.upper_bound(0.975))

    def _shift_guess(self, labels: Floats) -> Floats:
        """Shift the guesses' log-odds to match the sample, so that a biased model adds no noise."""
        from scipy.optimize import brentq  # Slow to import.
        from scipy.special import expit, logit

        drawn = self.sampled & self.sample.drawn & ~np.bool_(self.planned)
        if not drawn.any():
            return self.guess.clip(self.low, self.high)
        span = np.where(self.open, self.high - self.low, 1)
        odds = logit(((self.guess - self.low) / span).clip(_MIN_GUESS, 1 - _MIN_GUESS))
        weight = (self.weight * span)[drawn] / self.sample.chance[drawn]
        # One imaginary row that matches its guess keeps a few labels from explaining themselves.
        typical = np.average(expit(odds[drawn]), weights=weight)
        targets = np.append(((labels - self.low) / span)[drawn], typical)
        sample, weight = np.append(odds[drawn], logit(typical)), np.append(weight, weight.max())
        shift = brentq(lambda x: weight @ (expit(sample + x) - targets), -50, 50)
        shifted: Floats = self.low + self.open * span * expit(odds + shift)
        return shifted
