"""Chooses among options that have prices, by trading the chance of success against the price."""

import numpy as np

from decisiontool_runtime.arrays import Flags, Floats, Ints
from decisiontool_runtime.heads.predictions import unflatten_rows
from decisiontool_runtime.routing.cases import Cases
from decisiontool_runtime.routing.rules import Rules


def list_prices(rules: Rules, cases: Cases) -> Floats:
    """Return [cases, K]: each option's price, or NaN if it has none or isn't offered."""
    by_set = np.full((len(cases.option_sets), int(cases.sizes.max())), np.nan)
    for index in np.unique(cases.option_set_index).tolist():
        options = cases.option_sets[index].options
        by_set[index, : len(options)] = [rules.prices.get(key, np.nan) for key in options]
    return by_set[cases.option_set_index]


def choose_by_price(rules: Rules, cases: Cases, allowed: Flags | bool = True) -> Ints:
    """Return each case's best priced option among the `allowed` [cases, K], or else its top one."""
    chances, prices = unflatten_rows(cases.probabilities, cases.sizes), list_prices(rules, cases)
    usable = allowed & ~np.isnan(prices)
    values = np.where(usable, chances - rules.price_weight * prices, -np.inf)
    return np.where(np.any(usable, axis=1), values.argmax(axis=1), cases.top)
