"""The log score and positive-only training, weighted by clipped inverse propensities."""

from dataclasses import replace

from pydantic import Field
from torch import Tensor

from decisiontool.events import OnEvent
from decisiontool.learning.learner import Learner, Need
from decisiontool.learning.rows import Rows
from decisiontool.profiles import Settings
from decisiontool_plugins.learners.caps import CapsLog
from decisiontool_plugins.learners.supervised import PositiveSft


class IpsClipSettings(Settings):
    clip: float = Field(default=5.0, ge=1)
    """The largest importance weight."""


class _IpsLearner(Learner):
    """w = min(1 / propensity, clip), over its mean on all the training rows."""

    needs = frozenset({Need.PROPENSITY})
    settings_type = IpsClipSettings
    settings: IpsClipSettings
    samples = False

    def prepare(self, rows: Rows, on_event: OnEvent) -> Rows:
        # Normalised before any row is dropped, so that both learners share one weight.
        weight = rows.feedback.weight * _inverse(rows).clamp(max=self.settings.clip)
        weighted = rows.with_feedback(replace(rows.feedback, weight=weight / weight.mean()))
        kept = super().prepare(weighted, on_event)
        clipped = int((_inverse(kept) > self.settings.clip).sum())
        self.counts = {"clipped": clipped, "weights": len(kept)}
        return kept


def _inverse(rows: Rows) -> Tensor:
    assert rows.feedback.propensity is not None
    return rows.feedback.propensity.reciprocal()


class IpsCapsLog(_IpsLearner, CapsLog):
    pass


class IpsPositiveSft(_IpsLearner, PositiveSft):
    pass
