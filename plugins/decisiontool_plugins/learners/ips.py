"""Learners that weight each row by its clipped inverse propensity (IPS)."""

from dataclasses import replace

from decisiontool.events import OnEvent
from decisiontool.learning.learner import Learner, Need
from decisiontool.learning.rows import Rows
from decisiontool_plugins.learners.caps import CapsLog
from decisiontool_plugins.learners.importance import ClipSettings, count_clipped, inverse_propensity
from decisiontool_plugins.learners.supervised import PositiveSft


class _IpsLearner(Learner):
    """Weights a row by min(1 / propensity, clip), divided by the mean over all training rows."""

    needs = frozenset({Need.PROPENSITY})
    settings_type = ClipSettings
    settings: ClipSettings
    samples = False

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        # Weights are normalised before rows are dropped, so both learners weight a row the same.
        feedback, clip = rows.feedback, self.settings.clip
        weight = feedback.weight * inverse_propensity(feedback).clamp(max=clip)
        weighted = rows.with_feedback(replace(feedback, weight=weight / weight.mean()))
        rows = super().prepare(weighted, on_event)
        self.counts = count_clipped(inverse_propensity(rows.feedback), clip)
        return rows


class IpsCapsLog(_IpsLearner, CapsLog):
    """`caps-log` with inverse propensity weights."""


class IpsPositiveSft(_IpsLearner, PositiveSft):
    """`positive-sft` with inverse propensity weights."""
