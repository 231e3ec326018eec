"""A head that wraps another, and changes its confidence but never its answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from decisiontool.events import Caution, OnEvent
from decisiontool.learning.head import Answers, AnyHead
from decisiontool.learning.wrappers.base import WrapperHead
from decisiontool.profiles import Settings
from decisiontool.schema.records import Record
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates, Observations, fit_temperature
from decisiontool.stats.scores import Floats, Ints, Logits


class CalibrationSettings(Settings):
    temperature: float = Field(default=1.0, gt=0)
    false_right: float = Field(default=0.0, ge=0, lt=1)
    false_wrong: float = Field(default=0.0, ge=0, lt=1)
    backward: bool = False
    """Whether to undo those flip rates on the top probability."""

    @property
    def channel(self) -> FlipRates:
        return FlipRates(self.false_right, self.false_wrong)


class CalibratedHead(WrapperHead[CalibrationSettings, Any]):
    name = "calibrated"
    settings_type = CalibrationSettings

    def prepare(self, records: Sequence[Record]) -> Any:
        return self.inner.prepare(records)

    def lengths(self, prepared: Any) -> Ints | None:
        return self.inner.lengths(prepared)

    def forward(self, prepared: Any, records: Ints) -> Answers:
        answers: Answers = self.inner(prepared, records)
        temperature = self.settings.temperature
        defer = None if answers.defer is None else answers.defer / temperature
        return replace(answers, logits=answers.logits / temperature, defer=defer)

    def confidence(self, top_probability: Floats) -> Floats:
        confidence = self.inner.confidence(top_probability)
        return (
            self.settings.channel.correct_backward(confidence)
            if self.settings.backward
            else confidence
        )

    @property
    def calibration_status(self) -> str:
        return "backward" if self.settings.backward else "temperature"


def strip_calibration(head: AnyHead) -> AnyHead:
    """A calibration describes the weights that it was fitted to, so it goes when they change."""
    return strip_calibration(head.inner) if isinstance(head, CalibratedHead) else head


def calibrate_temperature(
    head: AnyHead,
    logits: Logits,
    observed: Observations,
    on_event: OnEvent,
    channel: FlipRates = NO_FLIPS,
) -> CalibratedHead:
    """`head` at the temperature that best explains outcomes, given its `logits` for them."""
    fitted = fit_temperature(logits, observed, channel)
    if fitted.at_bound:
        on_event(
            Caution(
                f"The temperature stopped at its bound of {fitted.value:g}: these outcomes set no "
                "limit on it. Don't trust the confidences until there are more, of both kinds.",
                "temperature_at_bound",
            )
        )
    settings = CalibrationSettings(temperature=fitted.value, **vars(channel))
    return CalibratedHead(settings, head.resources, head)
