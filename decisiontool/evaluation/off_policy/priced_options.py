"""Estimates the success and the spend of a policy whose options have prices."""

from dataclasses import dataclass

import numpy as np

from decisiontool.evaluation.off_policy.judged_rows import JudgedRows
from decisiontool.stats import off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool_runtime.arrays import NO_OPTION, Floats, Ints
from decisiontool_runtime.deciding.prediction_cases import build_cases
from decisiontool_runtime.routing import pricing
from decisiontool_runtime.routing.rules import Rules

_MAX_OPTIONS_COMPARED = 30


@dataclass(frozen=True)
class PricedResult:
    success: Estimate
    spend: float
    """The mean price of a case."""


@dataclass(frozen=True)
class PricedEvaluation:
    policy: int
    chosen: PricedResult
    """The policy's own result."""
    shares: dict[str, float]
    """The share of cases that the policy gives each option."""
    logger: PricedResult | None
    always: dict[str, PricedResult]
    """The result of always taking one option, for each that every row offers."""


def estimate_priced_policy(judged: JudgedRows, rules: Rules, version: int) -> PricedEvaluation:
    cases, fields = build_cases(judged.predictions), judged.predictions.fields
    prices, pick = pricing.list_prices(rules, cases), pricing.choose_by_price(rules, cases)
    names = {option.key: option.name for field in fields for option in field.options}
    always, shares = dict[str, PricedResult](), {}
    for key in sorted(rules.prices.keys() & names.keys(), key=lambda x: (rules.prices[x], x)):
        option = judged.predictions.find_options([key] * len(judged))
        shares[names[key]] = judged.replay.mean(pick == option)
        if (option >= 0).all() and len(always) < _MAX_OPTIONS_COMPARED:
            always[names[key]] = estimate_picks(judged, option, prices)
    logger, acted = None, judged.replay.action != NO_OPTION
    if acted.any():
        rows = judged.replay.take(acted)
        success = Estimate(rows.mean(rows.action_right.fill()), *rows.action_right.interval())
        logger = PricedResult(success, measure_spend(prices[acted], rows.action, rows.weight))
    return PricedEvaluation(version, estimate_picks(judged, pick, prices), shares, logger, always)


def estimate_picks(judged: JudgedRows, pick: Ints, prices: Floats) -> PricedResult:
    replay = judged.judge_picks(pick).replay
    success = off_policy.estimate_accuracy(replay, noise=judged.noise)
    return PricedResult(success, measure_spend(prices, pick, replay.weight))


def measure_spend(prices: Floats, pick: Ints, weight: Floats) -> float:
    """Return the mean price of the picks. An option with no price counts as free."""
    return float(np.average(np.nan_to_num(prices[np.arange(len(pick)), pick]), weights=weight))
