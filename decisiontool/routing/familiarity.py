"""Fits the cutoff below which a policy defers an input as unfamiliar. It reads no outcomes."""

import math

import numpy as np

from decisiontool_runtime.routing.cases import Cases
from decisiontool_runtime.routing.rules import Rules

DEFERRED_SHARE = 0.02
"""The share of ordinary cases that the cutoff gives up."""

# A new case falls below the least of n scores with chance 1 / (n + 1), which is 5% at this size.
_MIN_SCORES = 19
_DECIMALS = 3


def with_familiarity_cutoff(rules: Rules, cases: Cases) -> Rules:
    """Return the rules with `min_familiarity` fitted to cases that didn't train the head.

    A new case that is like these falls below the cutoff with a chance of at most `DEFERRED_SHARE`,
    or at most 5% if there are under 49 cases. With too few scores, as for a head that gives none,
    the rules get no cutoff.
    """
    scores = np.sort(cases.familiarity[~np.isnan(cases.familiarity)])
    cutoff = None
    # The fields of one record share a score, so they are no more evidence than one case.
    if len(np.unique(scores)) >= _MIN_SCORES:
        score = scores[cutoff_rank(len(scores)) - 1]
        cutoff = math.floor(score * 10**_DECIMALS) / 10**_DECIMALS
    return rules.model_copy(update={"min_familiarity": cutoff})


def cutoff_rank(size: int) -> int:
    """Return which of `size` scores is the cutoff, counting from 1 for the lowest."""
    return max(1, math.floor(DEFERRED_SHARE * (size + 1)))
