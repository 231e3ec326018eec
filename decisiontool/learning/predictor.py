"""Defines `Predictor`, through which code outside training uses a head without importing torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from decisiontool.errors import InputError
from decisiontool.events import Caution, Note, OnEvent, ignore_event
from decisiontool.learning.predictions import Predictions
from decisiontool.schema.records import Content, Kind, Record
from decisiontool.stats.scores import Floats, Ints
from decisiontool_store.feature_cache import FeatureCache, FeatureLru, InMemoryFeatureCache

NO_FOLD = -1
"""The fold number that marks a row as belonging to no fold of an ensemble."""


@dataclass(frozen=True)
class Resources:
    """The folders and callbacks that a head may use. They aren't saved with the head."""

    cache: Path
    """The folder of the feature cache."""
    on_event: OnEvent = ignore_event
    media: Path | None = None
    """The folder where the workspace keeps its copies of media files."""
    recent: FeatureLru | None = None
    """An in-memory cache. If it is set, features are kept there and not on disk."""

    def features(self, model: str) -> FeatureCache:
        """Return a model's feature cache.

        `model` must identify everything that the features depend on, other than the text.
        """
        if self.recent is not None:
            return InMemoryFeatureCache(self.recent, model)
        return FeatureCache(self.cache, model)


@dataclass(frozen=True)
class Support:
    """The inputs that a head can read. Any other input is refused before the head sees it."""

    questions: frozenset[Kind]
    media: frozenset[str] = frozenset()
    any_length: bool = True
    """Whether the head reads every state in full. If not, `Head.fits` must report the long ones."""
    most_options: int | None = None
    """The maximum number of options in a field, or None if there is no limit."""
    training_tokens: int | None = None
    """The maximum tokens in a training state. A longer state is answered, but isn't trained on."""
    structured: bool = False
    """Whether the head reads `Record.structured`. If not, it gets those inputs in the state."""


@dataclass(frozen=True)
class Fit:
    """How a record's state fits the head's window."""

    tokens: int = 0
    overlong: Literal["chunked", "truncated", "deferred"] | None = None
    """What the head does with the state if it is too long, or None if the state fits."""

    @property
    def deferred(self) -> bool:
        return self.overlong == "deferred"


class DeviceUsage(NamedTuple):
    device: str
    threads: int
    peak_gpu_memory_mb: float | None


class Predictor(Protocol):
    """A loaded head that answers in NumPy, whichever engine runs it."""

    on_event: OnEvent
    """Receives the progress and the warnings about this predictor's work."""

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


def mask_within_window(predictor: Predictor, records: Sequence[Record]) -> list[bool]:
    """Mark the records that the head doesn't defer as too long, and report the overlong ones."""
    if predictor.reads_all(records):
        return [True] * len(records)
    fits = predictor.fits(records)
    if all(fit.deferred for fit in fits):
        raise InputError(
            f"All {len(fits):,} of these states are too long for this profile's head. Raise "
            'head.max_tokens, or use the encoder head with head.overlong set to "chunk".'
        )
    for handling, count in Counter(fit.overlong for fit in fits if fit.overlong).items():
        prefix = f"{count:,} of {len(fits):,} states are too long, and are "
        predictor.on_event(
            Caution(f"{prefix}left out, since the head defers them.", "overlong_states")
            if handling == "deferred"
            else Note(f"{prefix}{handling}.")
        )
    return [not fit.deferred for fit in fits]
