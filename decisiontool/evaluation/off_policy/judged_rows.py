"""Gathers everything that a log shows about one head's answers, and all that it leaves unknown.

`eval`, `select`, `policy fit` and `review` all judge a head through this module.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context
from decisiontool.errors import InputError
from decisiontool.evaluation.off_policy import holdout, label_noise
from decisiontool.evaluation.off_policy.holdout import (
    HeadProvenance,
    HoldoutPredictions,
    OutcomeHistory,
    RowsUsed,
)
from decisiontool.evaluation.off_policy.label_noise import NoiseModel
from decisiontool.runs import heads
from decisiontool.stats import off_policy
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.inference.partial_labels import ReviewSample
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool_runtime.arrays import NO_OPTION, Flags, Ints, number_keys
from decisiontool_store.interactions import Interaction

_SEVERAL_RIGHT = "several options can be right"
# Explored rows support one right option if they put the number of right options within this of 1.
_RIGHT_OPTIONS_TOLERANCE = 0.5
_NOTABLE_CHANGE = 0.03


@dataclass(frozen=True)
class Drift:
    """A change in the head's error rate. Every figure then comes from the rows since the change."""

    since: datetime
    rows: int
    older_rows: int
    accuracy: float
    """The estimated accuracy on the rows since the change."""
    older_accuracy: float

    @property
    def overall_accuracy(self) -> float:
        parts = [self.accuracy, self.older_accuracy]
        return float(np.average(parts, weights=[self.rows, self.older_rows]))

    def describe(self) -> str:
        text = f"The log drifts: the head's errors changed around {self.since:%Y-%m-%d}."
        # The change may be the end of a bad period, or affect only the confident answers.
        if abs(self.accuracy - self.older_accuracy) >= _NOTABLE_CHANGE:
            text += (
                f" Its accuracy went from about {self.older_accuracy:.0%} to {self.accuracy:.0%}."
            )
        return f"{text} Estimates and thresholds use only the {self.rows:,} rows since then."


@dataclass(frozen=True)
class JudgedRows:
    """A head's answers to logged rows that it didn't train on, oldest first."""

    predictions: HoldoutPredictions
    """Its rows lack the labels of random reviews, which are in `logged`."""
    logged: LoggedArrays
    replay: OffPolicyRows
    noise_model: NoiseModel
    one_right: bool
    """Whether the bounds assume that a choice has exactly one right option."""
    violation: str | None
    """The evidence against clean outcomes with exactly one right option, if there is any."""
    drift: Drift | None = None

    @classmethod
    def grade(
        cls,
        predictions: HoldoutPredictions,
        noise_model: NoiseModel,
        logged: LoggedArrays,
        one_right: bool | None,
        pick: Ints | None = None,
    ) -> "JudgedRows":
        """`one_right` is what the user or the log's corrections say, or None if neither does."""
        count = off_policy.count_right_options(logged)
        several = one_right is False or predictions.separate is not None
        violation = None if several else predictions.find_one_right_violation(count)
        if not noise_model.channel.is_clean:
            violation = None  # The flip model explains it, and assumes one right option.
        measured = max(1 - count.low, count.high - 1) < _RIGHT_OPTIONS_TOLERANCE
        assumed = not (several or violation) and bool(one_right or measured)
        # Only a choice can have several right options.
        exclusive = np.array([field.kind != "choice" for field in predictions.fields])
        replay = OffPolicyRows.from_logits(
            predictions.logits,
            logged,
            noise_model.channel,
            one_right=assumed | (exclusive & (violation is None)),
            softmax_fits=not (several or violation),
            several_right=several & ~exclusive,
            pick=pick,
        )
        violation = _SEVERAL_RIGHT if several else violation
        assumed |= bool(exclusive.all()) and violation is None
        return cls(predictions, logged, replay, noise_model, assumed, violation)

    def __len__(self) -> int:
        return len(self.replay)

    @property
    def rows(self) -> Sequence[Interaction]:
        return self.predictions.rows

    @property
    def several_right(self) -> bool:
        """Whether the user or the head's training says so, in which case labels settle little."""
        return self.violation == _SEVERAL_RIGHT

    @property
    def noise(self) -> FlipRateEstimate | None:
        """The estimate of the flip rates, if the figures allow for them."""
        return None if self.noise_model.channel.is_clean else self.noise_model.noise

    @property
    def answered(self) -> Flags:
        """Whether each row has an outcome, a correction or a review's label."""
        return np.asarray(~self.replay.pending | (self.logged.right_option != NO_OPTION))

    @property
    def has_times(self) -> bool:
        """Whether at least half of the rows have times, and those times aren't all the same."""
        times = [row.time for row in self.rows if row.time is not None]
        return 2 * len(times) >= len(self) and len(set(times)) > 1

    @cached_property
    def reviewable(self) -> OffPolicyRows:
        """The rows as they will stand once a review has named any row's one right option."""
        if self.one_right or self.violation:
            return self.replay
        logits, flips = self.predictions.logits, self.noise_model.channel
        return OffPolicyRows.from_logits(logits, self.logged, flips, pick=self.replay.top)

    def judge_picks(self, pick: Ints) -> "JudgedRows":
        """Judge these options, one for each row, in place of the head's top options."""
        one_right = False if self.several_right else self.one_right or None
        return self.grade(self.predictions, self.noise_model, self.logged, one_right, pick)

    def take(self, rows: Flags | Ints) -> "JudgedRows":
        indices = np.arange(len(self))[rows]
        return replace(
            self,
            predictions=self.predictions.take(indices),
            logged=self.logged.take(indices),
            replay=self.replay.take(indices),
        )

    def keep_recent(self) -> "JudgedRows":
        """Return the rows since the last change in the head's error rate, if rows have times."""
        if not self.has_times:
            return self
        if not (start := off_policy.find_drift(self.replay, self.predictions.confidence)):
            return self
        # If no row since the change has a time, the last time before the change stands in.
        since = next(r.time for r in (*self.rows[start:], *reversed(self.rows[:start])) if r.time)
        is_new = np.arange(len(self)) >= start
        scores, weight = self.replay.scores(), self.replay.weight
        new, old = (float(np.average(scores[x], weights=weight[x])) for x in (is_new, ~is_new))
        drift = Drift(since.replace(tzinfo=UTC), len(self) - start, start, new, old)
        return replace(self.take(is_new), drift=drift)


def select_rows(history: OutcomeHistory, used: RowsUsed) -> list[Interaction]:
    """Return the log's rows that can judge a head, whether or not they have an outcome."""
    rows = history.judgeable
    own = used.trained - used.related
    trained = [i for i, row in enumerate(rows) if row.seq in own]
    # A row among the training rows that training left out was pending then, so such rows are not a
    # fair sample.
    span = range(trained[0], trained[-1] + 1) if trained else range(0)
    excluded = used.trained | used.barred
    return [
        row
        for i, row in enumerate(rows)
        if row.seq not in excluded and (i not in span or row.seq in used.tuned)
    ]


def judge_predictions(
    history: OutcomeHistory, predictions: HoldoutPredictions, noise_model: NoiseModel
) -> JudgedRows:
    """Pair a head's answers to rows from `select_rows` with the log's reviews and stated facts."""
    rows, draws = predictions.rows, history.draws
    drawn = [draws.drawn.get(row.seq) for row in rows]
    numbers = {number for row in drawn if row for number in row.reviews}
    sample = ReviewSample(
        np.array([draws.chance.get(row.seq, 0.0) for row in rows]),
        np.array([row is not None for row in drawn]),
        sum(draws.looks.get(number, 0) for number in numbers),
    )
    logged = replace(
        predictions.logged,
        record=number_keys(history.units[row.seq] for row in rows),
        sample=sample,
        label=predictions.find_options([history.review_labels.get(row.seq) for row in rows]),
    )
    return JudgedRows.grade(predictions, noise_model, logged, history.one_right)


def judge_head(
    context: Context,
    history: OutcomeHistory,
    made: HeadProvenance,
    rates: flip_spec.FlipSpec,
) -> JudgedRows:
    """Have a head answer the rows that can judge it."""
    rows = select_rows(history, made.used)
    for text in made.exclusions:
        context.note(text)
    if rows:
        model = heads.load_predictor(context, made.head, history.starts)
        predictions = holdout.predict_holdout(
            model, history.catalog, rows, made.used, context.on_event
        )
    if not rows or not len(predictions):
        raise InputError(
            f"The log {history.log.name!r} has no row that this head wasn't trained on. "
            "Log some, or name labels with --data FILE."
        )
    noise_model = label_noise.resolve_noise_model(context, rates, history, made, predictions)
    return judge_predictions(history, predictions, noise_model)
