"""Defines `Predictor`, through which all code outside training uses a head."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from decisiontool_runtime.arrays import Floats, Ints
from decisiontool_runtime.heads.predictions import Predictions
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.records import Content, Record

NO_FOLD = -1
"""The fold number that marks a row as belonging to no fold of an ensemble."""


class DeviceUsage(NamedTuple):
    device: str
    threads: int
    peak_gpu_memory_mb: float | None


class Predictor(Protocol):
    """A loaded head that answers in NumPy, whichever engine runs it."""

    @property
    def supports(self) -> Support: ...

    @property
    def calibration_status(self) -> str:
        """One of `uncalibrated`, `temperature` and `backward`."""

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        """The labels of each auxiliary channel that the head has learned."""

    def check(self, records: Sequence[Record]) -> None:
        """Raise InputError, naming the record, if the head can't read one of them."""

    def reads_all(self, records: Sequence[Record]) -> bool:
        """Whether the head is sure to read these states whole. No tokens are counted."""

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        """Count each record's tokens, and say what happens to a state that is too long."""

    def predict(self, records: Sequence[Record], folds: Ints | None = None) -> Predictions:
        """Answer every field of one or more records, in order.

        `folds` has a number for each field. The member that held out that fold answers the
        field, and the whole head answers a field marked `NO_FOLD`.
        """

    def predict_auxiliary(self, states: Sequence[Content]) -> dict[str, Floats]:
        """Return each channel's probabilities, of shape [states, labels]."""

    def measure_device(self) -> DeviceUsage:
        """Report where the head runs, and the most GPU memory that this process has used."""
