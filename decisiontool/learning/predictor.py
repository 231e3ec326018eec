"""What code outside training needs from a head. Nothing here imports torch."""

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
"""The fold of a row that no member of an ensemble held out."""


@dataclass(frozen=True)
class Resources:
    """What a head may use that is no part of it."""

    cache: Path
    on_event: OnEvent = ignore_event
    media: Path | None = None
    """Where the workspace keeps its copies of media files."""
    recent: FeatureLru | None = None
    """If given, features are kept here and not on disk."""

    def features(self, model: str) -> FeatureCache:
        """`model` must name everything that the features depend on, other than the text."""
        if self.recent is not None:
            return InMemoryFeatureCache(self.recent, model)
        return FeatureCache(self.cache, model)


@dataclass(frozen=True)
class Support:
    questions: frozenset[Kind]
    media: frozenset[str] = frozenset()
    any_length: bool = True
    """Whether it reads all of every state. If not, `fits` must say which it doesn't."""
    most_options: int | None = None
    """The most that a field may have, if there is a limit."""
    training_tokens: int | None = None
    """A longer state is answered, but isn't trained on."""
    structured: bool = False
    """Whether it reads `Record.structured`. Other heads get those inputs as part of the state."""


@dataclass(frozen=True)
class Fit:
    """How a record's state fits the head's window."""

    tokens: int = 0
    overlong: Literal["chunked", "truncated", "deferred"] | None = None
    """What the head does about a state that is too long."""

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
            f"The profile defers all {len(fits):,} of these states as too long. Raise "
            'head.max_tokens, or use the encoder head with head.overlong set to "chunk".'
        )
    for way, count in Counter(fit.overlong for fit in fits if fit.overlong).items():
        said = f"{count:,} of {len(fits):,} states are too long, and are "
        predictor.on_event(
            Caution(f"{said}left out, since the head defers them.", "overlong_states")
            if way == "deferred"
            else Note(f"{said}{way}.")
        )
    return [not fit.deferred for fit in fits]
