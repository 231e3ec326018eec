"""The head contract: records in, one row of logits for each field out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from decisiontool.errors import InputError
from decisiontool.learning.predictor import Fit as Fit
from decisiontool.learning.predictor import Resources as Resources
from decisiontool.learning.predictor import Support as Support
from decisiontool.profiles import Settings
from decisiontool.schema.channels import ChannelRows
from decisiontool.schema.media import list_media_keys
from decisiontool.schema.records import Content, Record
from decisiontool.schema.stored_states import inline_fields
from decisiontool.stats.scores import Floats, Ints


@dataclass(frozen=True)
class Answers:
    """One row for each field of the records asked for, in their order."""

    logits: Tensor
    """[fields, K]. Column k is the field's k-th option."""
    mask: Tensor
    """[fields, K], true where the field has that option. Other logits are ignored."""
    defer: Tensor | None = None
    """[fields]: the log-odds of a learned "can't tell" against the top option, or -inf."""


@dataclass(frozen=True)
class ParameterGroup:
    parameters: Sequence[nn.Parameter]
    rate: float = 1.0
    """A multiple of the profile's `train.learning_rate`."""
    depth: int | None = None
    """For a layer of the backbone, how many lie above it. `train.layer_rates` goes by this."""


S = TypeVar("S", bound=Settings)
Prepared = TypeVar("Prepared")


class Head(nn.Module, ABC, Generic[S, Prepared]):
    """A model that gives a probability for each option in one pass.

    Options are inputs: a head must answer ones that it never saw, and a field's answer must not
    depend on what else is in the batch.
    """

    name: ClassVar[str]
    """Its entry point in the group `decisiontool.heads`."""
    settings_type: ClassVar[type[Settings]]
    """The keys of a profile's `[head]` table."""
    has_reference: ClassVar[bool] = False
    """Whether every evaluation must show its untrained self beside it."""

    def __init__(self, settings: S, resources: Resources) -> None:
        """An untrained head. `self.settings` is saved with it, so pin in it whatever can drift."""
        super().__init__()
        self.settings = settings
        self.resources = resources

    @property
    @abstractmethod
    def supports(self) -> Support: ...

    @property
    def precision(self) -> torch.dtype:
        """What `forward` computes in. For float16, the loop scales the loss against underflow."""
        return torch.float32

    @property
    def separate(self) -> bool:
        """Whether each option of a choice has its own log-odds, in place of a softmax's logit."""
        return False

    @property
    def calibration_status(self) -> str:
        """Kept apart from the temperature, since a fitted one may well be 1."""
        return "uncalibrated"

    def parts(self, records: Sequence[Record]) -> list[tuple["AnyHead", Sequence[Record]]]:
        """The plain heads that answer these records, each with its own fields of them."""
        return [(self, records)]

    def check(self, records: Sequence[Record]) -> None:
        """Raise InputError, naming the record, for one that it supports but still can't read."""

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        return [Fit()] * len(records)

    def adopt(self, records: Sequence[Record]) -> None:
        """Make any parameters that these training records call for, changing no answer."""

    @abstractmethod
    def prepare(self, records: Sequence[Record]) -> Prepared:
        """Do once what training doesn't change, such as tokens or frozen features."""

    def lengths(self, prepared: Prepared) -> Ints | None:
        """Each record's length, if batches of similar lengths are quicker."""
        return None

    @abstractmethod
    def forward(self, prepared: Prepared, records: Ints) -> Answers:
        """Answer the prepared records at these positions, on the head's own device."""

    def features(self, records: Sequence[Record]) -> Tensor | None:
        """[records, D] unit vectors that are close for similar states, if the head has such."""
        return None

    def confidence(self, top_probability: Floats) -> Floats:
        """The chance that the top option is right."""
        return top_probability

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        """The labels of each auxiliary channel that it has learned."""
        return {}

    def adopt_channel(self, rows: ChannelRows) -> None:
        """Make the parameters for learning these labels too."""
        raise InputError(
            f"The {self.name} head has no auxiliary heads. Try --profile deferral, or leave out "
            "--auxiliary."
        )

    def auxiliary(self, states: Sequence[Content]) -> Mapping[str, Tensor]:
        """By channel, [states, labels]: the logit that each label applies."""
        return {}

    @abstractmethod
    def parameter_groups(self) -> list[ParameterGroup]:
        """The loop freezes those whose rate comes to 0, and unfreezes the rest."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write what was learned into an empty folder, as safetensors and never as pickles."""

    @classmethod
    @abstractmethod
    def load(cls, settings: S, folder: Path, resources: Resources) -> Self:
        """The head that `save` wrote. Missing weights are an error, never a fresh start."""


AnyHead = Head[Any, Any]


def records_for(head: AnyHead, records: Sequence[Record]) -> Sequence[Record]:
    """The records as this head must get them. Applying it twice changes nothing more.

    A head that doesn't read `Record.structured` gets those inputs as text in the state.
    """
    if not any(record.structured for record in records) or head.supports.structured:
        return records
    return [replace(r, state=inline_fields(r.state, r.structured), structured={}) for r in records]


def check_support(head: AnyHead, records: Sequence[Record]) -> None:
    """Refuse what the head would otherwise ignore."""
    for part, own in head.parts(records_for(head, records)):
        supports = part.supports
        for record in own:
            _check_record(part.name, supports, record)
        part.check(own)


def _check_record(name: str, supports: Support, record: Record) -> None:
    kinds = [f"{f.kind} questions" for f in record.fields if f.kind not in supports.questions]
    unread = [medium for medium in list_media_keys(record.state) if medium not in supports.media]
    if lacking := kinds + unread:
        advice = "Choose a profile with another head." if kinds else "Try --profile media."
        raise InputError(
            f"The {name} head can't read {lacking[0]}, which record {record.id!r} has. {advice}"
        )
    widest = max(len(f.options) for f in record.fields)
    if widest > (supports.most_options or widest):
        raise InputError(
            f"The {name} head reads at most {supports.most_options} options, and record "
            f"{record.id!r} offers {widest}. Offer fewer, or use the encoder head "
            "(--profile default or tuned), which has no limit."
        )
