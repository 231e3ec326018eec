"""Calibrates a head with a temperature, which changes its confidence but never its top option."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from decisiontool.events import Caution, OnEvent
from decisiontool.learning.head import Answers, AnyHead
from decisiontool.learning.wrappers.base import WrapperHead
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates, Observations, fit_temperature
from decisiontool_runtime.arrays import Floats, Ints, Logits
from decisiontool_runtime.heads.wrapper_settings import CalibrationSettings
from decisiontool_runtime.schema.records import Record


class CalibratedHead(WrapperHead[CalibrationSettings, Any]):
    name = "calibrated"
    settings_type = CalibrationSettings

    def without_fold(self, fold: int) -> AnyHead:
        return CalibratedHead(self.settings, self.resources, self.inner.without_fold(fold))

    def prepare(self, records: Sequence[Record]) -> Any:
        return self.inner.prepare(records)

    def lengths(self, prepared: Any) -> Ints | None:
        return self.inner.lengths(prepared)

    def familiarity(self, prepared: Any) -> Floats | None:
        return self.inner.familiarity(prepared)

    def forward(self, prepared: Any, records: Ints) -> Answers:
        answers: Answers = self.inner(prepared, records)
        temperature = self.settings.temperature
        defer = None if answers.defer is None else answers.defer / temperature
        return replace(answers, logits=answers.logits / temperature, defer=defer)

    def confidence(self, top_probability: Floats) -> Floats:
        return self.settings.correct_confidence(self.inner.confidence(top_probability))

    @property
    def calibration_status(self) -> str:
        return self.settings.status


def strip_calibration(head: AnyHead) -> AnyHead:
    """Return the head without its calibration, which is invalid once the weights change."""
    return strip_calibration(head.inner) if isinstance(head, CalibratedHead) else head


def calibrate_temperature(
    head: AnyHead,
    logits: Logits,
    observed: Observations,
    on_event: OnEvent,
    channel: FlipRates = NO_FLIPS,
) -> CalibratedHead:
    """Wrap `head` with the temperature at which its `logits` best explain the outcomes."""
    fitted = fit_temperature(logits, observed, channel)
    if fitted.at_bound:
        warning = (
            f"The temperature stopped at its bound of {fitted.value:g}, so the confidences are "
            "unreliable. Log more outcomes, both right and wrong, and calibrate again."
        )
        on_event(Caution(warning, "temperature_at_bound"))
    settings = CalibrationSettings(
        temperature=fitted.value, false_right=channel.false_right, false_wrong=channel.false_wrong
    )
    return CalibratedHead(settings, head.resources, head)
