"""Decides how likely each row is to be drawn for a review, and how many labels a goal needs.

Reviews use sequential Poisson sampling with permanent random numbers (Ohlsson, 1998). Each row has
a fixed uniform number u, and a review lists rows by u / priority. Wherever the reviewer stops, at
some value `cut`, a row's chance of having been drawn is cut * priority. Over several reviews, it is
the highest of those chances, so a later review extends the earlier ones and never repeats a row.
"""

from collections.abc import Callable

import numpy as np

from decisiontool.stats.inference.partial_labels import PartialValues
from decisiontool_runtime.arrays import Floats

DEFAULT_MAX_RISK = 0.05

USEFUL_WIDTH = 0.05
"""The width of an accuracy's interval at which no more labels are asked for."""

MIN_LABELS = 10

LOW_PRIORITY = 0.004
"""The relative priority of rows that matter little. They are drawn once the others run out."""

# The share of a general review's labels that go to the rows that a policy could act on.
_POLICY_SHARE = 0.4
# A risk that should clear its limit by this many standard errors passes four times in five.
_POWER_MARGIN = 2.3
# A threshold may turn out lower, so rows down to this multiple of the limit are drawn too.
_RISK_MARGIN, _MARGIN_PRIORITY = 1.1, 0.2
# An interval within this factor of the width that a label for every row would give.
_NEAR_ENOUGH = 1.3
_LABEL_COUNTS = (
    MIN_LABELS,
    25,
    50,
    75,
    100,
    150,
    200,
    300,
    400,
    600,
    1000,
    1500,
    2500,
    5000,
    10_000,
)


def prioritise_for_accuracy(errors: PartialValues) -> Floats:
    """Give every open row a priority in proportion to its weight, and other rows none.

    Favouring the rows that the head is unsure of would lower the variance a little. But the bound
    must allow for confident errors, and would grow by more with the weight of the least drawn row.
    """
    return _normalise(errors.open * errors.weight)


def prioritise_for_policy(
    errors: PartialValues, confidence: Floats, limit: float, labels: int
) -> Floats:
    """Favour the open rows above the lowest threshold that this many more labels could support."""
    order = np.argsort(-confidence, kind="stable")
    guess, is_open = errors.corrected_guess[order], errors.open[order]
    kept = np.arange(1, len(order) + 1)
    risk, budget = guess.cumsum() / kept, labels + errors.sample.chance[order] @ is_open
    rows_per_label = np.maximum(is_open.cumsum() / budget, 1)
    variance = risk * kept + (guess * (1 - guess)).cumsum() * (rows_per_label - 1)
    bound = risk + (rows_per_label + _POWER_MARGIN * np.sqrt(variance)) / kept
    likely = max(bound.argmin(), np.flatnonzero(bound <= limit).max(initial=0))
    possible = np.flatnonzero(risk <= limit * _RISK_MARGIN).max(initial=-1)
    tiers = [kept <= min(likely, possible) + 1, kept <= possible + 1]
    priority = np.empty(len(order))
    priority[order] = np.select(tiers, [1, _MARGIN_PRIORITY], LOW_PRIORITY)
    return _normalise(errors.open * errors.weight * priority)


def prioritise_for_both(
    errors: PartialValues, confidence: Floats, limit: float, labels: int
) -> Floats:
    policy = prioritise_for_policy(errors, confidence, limit, labels)
    return (1 - _POLICY_SHARE) * prioritise_for_accuracy(errors) + _POLICY_SHARE * policy


def extend_chances(chance: Floats, priority: Floats, labels: int) -> Floats:
    """Return the chances after a review that is expected to draw this many more rows."""
    from scipy.optimize import brentq  # Slow to import.

    def raise_to(cut: float) -> Floats:
        return np.maximum(chance, np.minimum(cut * priority, 1))

    census = 2 / priority[priority > 0].min(initial=np.inf)
    if (raise_to(census) - chance).sum() <= labels:
        return raise_to(census)
    return raise_to(brentq(lambda cut: (raise_to(cut) - chance).sum() - labels, 0, census))


def count_labels_needed(
    values: PartialValues,
    prioritise: Callable[[int], Floats],
    is_met: Callable[[PartialValues], bool],
) -> int | None:
    """Forecast how many more labels would meet a goal, or return None if no number would.

    `prioritise` gives the rows' priorities in a review of a given size.
    """
    if not (available := int(values.unknown.sum())):
        # `values` assume one right option, which the log may lack only a first label to support.
        return MIN_LABELS if is_met(values.plan(values.sample.chance)) else None
    # A forecast can't know how the present sample fell, and a few more labels would change little.
    fewest = (values.open & values.sample.drawn).sum() / 2
    counts = [count for count in _LABEL_COUNTS if fewest <= count < available]
    for count in [*counts, available]:
        labels = len(values) if count == available else count
        if is_met(values.plan(extend_chances(values.sample.chance, prioritise(count), labels))):
            return count
    return None


def count_labels_for_width(values: PartialValues, width: float) -> int:
    """Forecast the labels that make an interval of this `width` useful, or nearly the narrowest."""
    priority = prioritise_for_accuracy(values)

    def measure(planned: PartialValues) -> float:
        low, high = planned.interval()
        return high - low

    goal = max(USEFUL_WIDTH, _NEAR_ENOUGH * measure(values.plan(np.ones(len(values)))))
    if width <= goal:
        return 0
    return count_labels_needed(values, lambda _: priority, lambda x: measure(x) <= goal) or 0


def _normalise(priority: Floats) -> Floats:
    return priority / priority.sum() if priority.any() else priority
