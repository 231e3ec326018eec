"""Fits how much a price counts against a chance of success, so that a policy keeps to a budget."""

import numpy as np

from decisiontool.errors import InputError, join_names
from decisiontool.evaluation.off_policy.priced_options import measure_spend
from decisiontool.routing import threshold_search
from decisiontool.routing.ground_truth import GradedCases
from decisiontool.routing.threshold_search import ThresholdFit
from decisiontool_runtime.routing import pricing
from decisiontool_runtime.routing.rules import Rules

_BISECTIONS = 50


def fit_for_spend(rules: Rules, graded: GradedCases, max_spend: float) -> ThresholdFit:
    """Fit the lowest `price_weight` at which the mean price is at most `max_spend`."""
    cases, prices = graded.cases, rules.prices
    offered = dict.fromkeys(key for option_set in cases.option_sets for key in option_set.options)
    if missing := [key for key in offered if key not in prices]:
        raise InputError(
            f"--prices needs a price for every option, and lacks {join_names(missing)}."
        )
    table = pricing.list_prices(rules, cases)

    def with_weight(weight: float) -> Rules:
        return rules.model_copy(update={"price_weight": weight})

    def spend(weight: float) -> float:
        pick = pricing.choose_by_price(with_weight(weight), cases)
        return measure_spend(table, pick, graded.weight)

    # At the first weight tried, no chance of success makes up for the smallest step in price.
    low, high = 0.0, 2 / float(np.diff(np.unique(list(prices.values()))).min(initial=np.inf))
    if (cheapest := spend(high)) > max_spend * (1 + 1e-9):
        raise InputError(
            f"--max-spend is {max_spend:g}, but the cheapest options cost {cheapest:g}."
        )
    high = 0.0 if spend(0) <= max_spend else high
    for _ in range(_BISECTIONS if high else 0):
        middle = (low + high) / 2
        low, high = (low, middle) if spend(middle) <= max_spend * (1 + 1e-9) else (middle, high)
    return threshold_search.fit_without_threshold(with_weight(high), graded)
