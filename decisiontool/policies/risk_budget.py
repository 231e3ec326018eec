"""Shares a limit's chance of failure among repeated fits, and forecasts the labels that one needs.

Each fit on new rows is another chance to pass by luck. So the fits of any 90 days share one chance
of failure. Fits on the same rows count once, because more outcomes and labels only bring them
nearer to the same test on fully labelled rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from decisiontool.policies.calibration_set import CalibrationSet
from decisiontool.policies.fit_targets import RiskTarget
from decisiontool.routing import threshold_search
from decisiontool.stats import risk_control
from decisiontool.stats.inference import review_design
from decisiontool.stats.inference.partial_labels import PartialValues
from decisiontool_runtime.routing.router import route
from decisiontool_runtime.routing.rules import Rules
from decisiontool_store.sql import utc_now
from decisiontool_store.tracking.risk_tests import RiskTest

WINDOW = timedelta(days=90)

# Logged rows count as the same rows while no more than this share of them is newer.
_MAX_NEW_SHARE = 0.02
# No more labels are asked for once a policy has this share of the coverage of full labels.
ENOUGH_COVERAGE = 0.9


class RiskBudget(NamedTuple):
    delta: float
    """The chance of failure that this fit may use."""
    refits: int
    """The number of fits on other rows that came before it in the window."""
    test: RiskTest
    """The record of this fit."""


def allocate(earlier: Sequence[RiskTest], sample: CalibrationSet, target: RiskTarget) -> RiskBudget:
    now, size = utc_now(), len(sample.graded.cases)
    test = RiskTest(None, sample.sha256, target.max_risk, now, target.method)
    keys = list(dict.fromkeys(_get_key(x) for x in earlier if x.created_at > now - WINDOW))
    if sample.judged is not None:
        seqs = np.array([row.seq for row in sample.judged.rows])
        same = (k for k in keys if isinstance(k, int) and (seqs > k).mean() <= _MAX_NEW_SHARE)
        test = test._replace(last_seq=next(same, int(seqs.max())))
    refits = keys.index(_get_key(test)) if _get_key(test) in keys else len(keys)
    delta = risk_control.spend_delta(1 - target.confidence, refits, size, target.max_risk)
    return RiskBudget(delta, refits, test)


def _get_key(test: RiskTest) -> int | str:
    return test.data_sha256 if test.last_seq is None else test.last_seq


def count_labels_wanted(
    base: Rules, sample: CalibrationSet, target: RiskTarget, delta: float, coverage: float
) -> int | None:
    """Forecast the labels that would let the policy take about as much as full labels would.

    The result is 0 if it already does, and None if no number of labels would give a threshold.
    """
    judged, graded = sample.judged, sample.graded
    if judged is None or judged.several_right or not judged.replay.right.unknown.any():
        return 0 if coverage else None
    errors, limit = judged.reviewable.right.complement(), target.max_risk

    def forecast_coverage(planned: PartialValues) -> float:
        rows = replace(graded, errors=planned, replay=None)
        rules = threshold_search.fit_for_risk(base, rows, limit, delta, target.per_option).rules
        if rules is None:
            return 0.0
        return float(np.average(route(rules, graded.cases).acts, weights=graded.weight))

    goal = ENOUGH_COVERAGE * forecast_coverage(errors.plan(np.ones(len(errors))))
    if coverage >= goal:
        return 0 if coverage else None
    if (
        coverage
        and errors.sampled.any()
        and forecast_coverage(errors.plan(errors.sample.chance)) >= goal
    ):
        return 0  # The sample is large enough, so the shortfall is the head's.
    return review_design.count_labels_needed(
        errors,
        lambda n: review_design.prioritise_for_both(errors, graded.cases.confidence, limit, n),
        lambda planned: forecast_coverage(planned) >= goal,
    )
