"""Computes the answers of heads that wrap other heads."""

from collections.abc import Mapping, Sequence

import numpy as np

from decisiontool_runtime.arrays import FieldLogits, Floats, Matrix
from decisiontool_runtime.engine.text_encoder import DeviceUsage
from decisiontool_runtime.heads.scorer import Scorer
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.heads.wrapper_settings import CalibrationSettings
from decisiontool_runtime.schema.records import Content, Record

LINE_FILE = "line.safetensors"


class WrapperScorer(Scorer):
    """A scorer that delegates to `inner` whatever its subclass doesn't override."""

    def __init__(self, inner: Scorer) -> None:
        self.inner = inner

    @property
    def supports(self) -> Support:
        return self.inner.supports

    @property
    def separate(self) -> bool:
        return self.inner.separate

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        return self.inner.channels

    def parts(self, records: Sequence[Record]) -> list[tuple[Scorer, Sequence[Record]]]:
        return self.inner.parts(records)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        return self.inner.fits(records)

    def embed(self, records: Sequence[Record]) -> Matrix:
        return self.inner.embed(records)

    def confidence(self, top_probability: Floats) -> Floats:
        return self.inner.confidence(top_probability)

    def score_auxiliary(self, states: Sequence[Content]) -> dict[str, Floats]:
        return self.inner.score_auxiliary(states)

    def measure_device(self) -> DeviceUsage:
        return self.inner.measure_device()


class CalibratedScorer(WrapperScorer):
    name = "calibrated"

    def __init__(self, inner: Scorer, settings: CalibrationSettings) -> None:
        super().__init__(inner)
        self._settings = settings

    @property
    def calibration_status(self) -> str:
        return self._settings.status

    def without_fold(self, fold: int) -> Scorer:
        return CalibratedScorer(self.inner.without_fold(fold), self._settings)

    def score(self, records: Sequence[Record]) -> FieldLogits:
        logits, defer, familiarity = self.inner.score(records)
        temperature = self._settings.temperature
        return FieldLogits(logits / temperature, defer / temperature, familiarity)

    def confidence(self, top_probability: Floats) -> Floats:
        return self._settings.correct_confidence(self.inner.confidence(top_probability))


class EnsembleScorer(WrapperScorer):
    """Averages its members' logits. Gradient training leaves their familiarity the same."""

    name = "ensemble"

    def __init__(self, members: Sequence[Scorer]) -> None:
        super().__init__(members[0])
        self._members = members

    def without_fold(self, fold: int) -> Scorer:
        return self._members[fold % len(self._members)]

    def score(self, records: Sequence[Record]) -> FieldLogits:
        logits, defer, familiarity = zip(*(x.score(records) for x in self._members), strict=True)
        return FieldLogits(np.mean(logits, axis=0), np.mean(defer, axis=0), familiarity[0])

    def score_auxiliary(self, states: Sequence[Content]) -> dict[str, Floats]:
        outputs = [member.score_auxiliary(states) for member in self._members]
        return {name: np.mean([x[name] for x in outputs], axis=0) for name in outputs[0]}


class OneVsRestScorer(WrapperScorer):
    """Maps a choice's logits to each option's own log-odds of success."""

    name = "separate"

    def __init__(self, inner: Scorer, centre: float, line: Matrix) -> None:
        """`line` holds the log of the slope, and the log-odds at the centre."""
        super().__init__(inner)
        self._centre, self._slope, self._level = centre, np.exp(line[0]), line[1]

    @property
    def separate(self) -> bool:
        return True

    def score(self, records: Sequence[Record]) -> FieldLogits:
        inner = self.inner.score(records)
        is_choice = np.array([f.kind == "choice" for record in records for f in record.fields])
        odds = self._slope * (inner.logits - self._centre) + self._level
        return inner._replace(logits=np.where(is_choice[:, None], odds, inner.logits))
