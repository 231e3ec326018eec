"""Tests whether the share of unfamiliar inputs has risen, for `policy check`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool.routing.familiarity import cutoff_rank
from decisiontool.runs import policy_lookup
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool_store.serving.policies import Policy

# Several windows are tested, so that a sudden rise and a slow one both show.
_WINDOWS = (30, 300, 3000)
_FALSE_ALARM_RATE = 0.001
# A smaller rise isn't worth a warning, however many decisions show it.
_MIN_RATIO = 2
_MAX_REFERENCE_DECISIONS = 500


@dataclass(frozen=True)
class UnfamiliarShareCheck:
    cutoff: float
    """The policy's `min_familiarity`."""
    expected: Share
    """The unfamiliar inputs among the rows of the fit. For a policy that was set by hand, they are
    counted among the head's first decisions."""
    recent: Share
    """The unfamiliar inputs among the newest decisions."""
    risen: bool

    @property
    def warning(self) -> str:
        return (
            f"Unfamiliar inputs have risen to {self.recent.count:,} of the last {self.recent.of:,} "
            f"decisions, where {self.expected.value or 0:.1%} were expected. The policy defers "
            "them. To automate such cases, record their right answers and train again."
        )


def check_unfamiliar_share(policy: Policy, scores: Sequence[float]) -> UnfamiliarShareCheck | None:
    """Compare the newest decisions with the expected share, by one-sided Fisher's exact tests.

    `scores` has the familiarity of each decision of the policy's head, oldest first. The result is
    None if the policy has no cutoff or the head has made no decision.
    """
    cutoff = policy_lookup.parse_rules(policy).min_familiarity
    if cutoff is None or not scores:
        return None
    unfamiliar = np.array(scores) < cutoff
    if fitted := json.loads(policy.evidence).get("n"):
        expected = estimate_share(cutoff_rank(fitted), fitted)
    else:
        size = min(len(scores) // 2, _MAX_REFERENCE_DECISIONS)
        expected, unfamiliar = estimate_share(int(unfamiliar[:size].sum()), size), unfamiliar[size:]

    def has_risen(recent: Share) -> bool:
        if not recent.count or recent.count * expected.of < _MIN_RATIO * expected.count * recent.of:
            return False
        from scipy.stats import hypergeom  # Slow to import, and seldom needed.

        totals = (expected.of + recent.of, expected.count + recent.count)
        chance = hypergeom.sf(recent.count - 1, *totals, recent.of)
        return bool(chance * len(_WINDOWS) <= _FALSE_ALARM_RATE)

    windows = (unfamiliar[-size:] for size in _WINDOWS)
    shares = [estimate_share(int(window.sum()), len(window)) for window in windows]
    risen = max(filter(has_risen, shares), key=lambda share: share.value or 0, default=None)
    return UnfamiliarShareCheck(cutoff, expected, risen or shares[-1], risen is not None)
