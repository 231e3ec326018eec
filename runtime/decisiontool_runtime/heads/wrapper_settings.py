"""The saved settings of the heads that wrap other heads."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import ConfigDict, Field

from decisiontool_runtime.arrays import Floats
from decisiontool_runtime.heads.support import Support
from decisiontool_runtime.schema.media import MEDIA_KEYS
from decisiontool_runtime.settings import Settings as Settings

INNER = "inner"
"""The subfolder of the head that a wrapper wraps."""


class CalibrationSettings(Settings):
    temperature: float = Field(default=1.0, gt=0)
    false_right: float = Field(default=0.0, ge=0, lt=1)
    false_wrong: float = Field(default=0.0, ge=0, lt=1)
    backward: bool = False
    """Whether to apply the backward correction for the flip rates to the top probability."""

    @property
    def status(self) -> str:
        return "backward" if self.backward else "temperature"

    def correct_confidence(self, confidence: Floats) -> Floats:
        if not self.backward:
            return confidence
        gain = 1 - self.false_right - self.false_wrong
        return np.clip((confidence - self.false_right) / gain, 0, 1)


class EnsembleSettings(Settings):
    members: int = Field(ge=2)


class OneVsRestSettings(Settings):
    centre: float
    """The mean starting logit of the actions that were taken."""


class StackedSettings(Settings):
    inner_has_folds: bool = False
    """Whether the inner head is an ensemble that was trained on the same folds."""
    inner_reads_fields: bool = False
    """Whether the inner head is an earlier run's, which may have learned from structured fields."""
    has_encoder: bool = False
    """Whether the embeddings come from a separate head, and not from the inner head."""
    adapted: bool = False
    """Whether the head has been trained further by gradient."""

    @property
    def status(self) -> str:
        """The stack's weights hold its temperature, which further training undoes."""
        return "uncalibrated" if self.adapted else "temperature"


class QuestionHeadSettings(Settings):
    """A table such as `[head.noul]`, which gives one question type a head of its own.

    Its other keys are that head's settings.
    """

    model_config = ConfigDict(extra="allow")

    type: str
    """The kind of head that answers this type of question."""
    rate: float = Field(default=1.0, ge=0)
    """This head's learning rate, as a multiple of `train.learning_rate`."""

    @property
    def head_settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ByTypeSettings(Settings):
    others: dict[str, QuestionHeadSettings]
    """The table of each question type that the inner head doesn't answer."""
    made: list[str] = []  # noqa: RUF012
    """The question types whose heads have been created, and so have saved weights."""

    def add_media(self, inner: Support) -> Support:
        """Return the inner head's support, with the media that the other heads read."""
        tables = [table.head_settings for table in self.others.values()]
        media = {medium for medium in MEDIA_KEYS if any(table.get(medium) for table in tables)}
        return replace(inner, media=inner.media | media)
