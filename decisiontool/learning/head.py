"""Defines `Head`, the contract for a model that gives a logit to each option of a question.

A record holds one state and one or more fields. A field is one question with its options. In tensor
shapes, `fields` counts the fields of all the records in order, and `K` is at least the number of
options of the widest field.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from decisiontool.errors import InputError
from decisiontool.learning.resources import Resources as Resources
from decisiontool.profiles import Settings
from decisiontool.schema.channels import ChannelRows
from decisiontool_runtime.arrays import Floats, Ints
from decisiontool_runtime.heads.scorer import inline_structured
from decisiontool_runtime.heads.support import Fit as Fit
from decisiontool_runtime.heads.support import Support as Support
from decisiontool_runtime.heads.support import check_record
from decisiontool_runtime.schema.records import Content, Record


@dataclass(frozen=True)
class Answers:
    """A head's output for a batch, with one row for each field, in the order of the records."""

    logits: Tensor
    """The logits, of shape [fields, K]. Column k belongs to the field's k-th option."""
    mask: Tensor
    """True where the field has an option in that column, of shape [fields, K]. The other logits are
    ignored, so they may have any value."""
    defer: Tensor | None = None
    """The log-odds of a learned "can't tell" against the top option, of shape [fields]. It is -inf
    for a field that has no such answer, and None if no field has one."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that are trained at the same learning rate."""

    parameters: Sequence[nn.Parameter]
    rate: float = 1.0
    """The group's learning rate, as a multiple of the profile's `train.learning_rate`."""
    depth: int | None = None
    """The number of backbone layers above this one, or None if the group isn't a backbone layer. It
    is the group's index into `train.layer_rates`."""


S = TypeVar("S", bound=Settings)
Prepared = TypeVar("Prepared")


class Head(nn.Module, ABC, Generic[S, Prepared]):
    """A model that gives a logit to each option of each field, in one forward pass.

    A subclass sets `name` and `settings_type`, and implements `supports`, `prepare`, `forward`,
    `parameter_groups`, `save` and `load`. The other members are optional. The type parameters are
    the class of its settings and the type that `prepare` returns.

    Training calls `check`, `adopt` and `parameter_groups` first. It then calls `prepare` once for
    each set of records, `forward` for each batch, and `save` at checkpoints.

    Every head must follow two rules:

    - Options are inputs, so the head must answer for options that it never saw in training.
    - A field's answer must not depend on the other records in the batch.
    """

    name: ClassVar[str]
    """The name of the head's entry point in the group `decisiontool.heads`."""
    settings_type: ClassVar[type[Settings]]
    """The model that defines and validates the keys of a profile's `[head]` table."""
    has_reference: ClassVar[bool] = False
    """Whether every evaluation shows the untrained head beside the trained one."""

    def __init__(self, settings: S, resources: Resources) -> None:
        """Create an untrained head.

        `self.settings` is saved with the head. Replace it with a copy that pins anything that could
        change later, such as the revision of a pretrained model.
        """
        super().__init__()
        self.settings = settings
        self.resources = resources

    @property
    @abstractmethod
    def supports(self) -> Support:
        """The question types and media that the head reads, and its limits."""

    @property
    def precision(self) -> torch.dtype:
        """The type that `forward` computes in. Training scales a float16 loss against underflow."""
        return torch.float32

    @property
    def separate(self) -> bool:
        """Whether a choice's logits are independent log-odds of success, not softmax inputs."""
        return False

    @property
    def calibration_status(self) -> str:
        """One of `uncalibrated`, `temperature` and `backward`.

        The temperature alone can't show this, because a fitted temperature may be 1.
        """
        return "uncalibrated"

    def parts(self, records: Sequence[Record]) -> list[tuple["AnyHead", Sequence[Record]]]:
        """Return each underlying head with the records that it answers, cut down to its fields.

        Only a head that wraps other heads overrides this method.
        """
        return [(self, records)]

    def without_fold(self, fold: int) -> "AnyHead":
        """Return the head as it was trained without this fold. Only a wrapper overrides this."""
        return self

    def check(self, records: Sequence[Record]) -> None:
        """Raise InputError, naming the record, if a record can't be read, as with a bad file.

        The records have already been checked against `supports`.
        """

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        """Return each record's token count, and what the head does if the state is too long.

        A head must override this method if `supports` sets `any_length=False` or `training_tokens`.
        """
        return [Fit()] * len(records)

    def adopt(self, records: Sequence[Record]) -> None:
        """Create any parameters that these training records need, such as one for each option.

        The head's answers must be the same before and after the call.
        """

    @abstractmethod
    def prepare(self, records: Sequence[Record]) -> Prepared:
        """Compute the inputs of `forward` that training doesn't change, such as tokens.

        The result is reused at every step, so it must not depend on a trainable parameter.
        """

    def lengths(self, prepared: Prepared) -> Ints | None:
        """Return each record's length, so that a batch can hold records of similar length.

        Return None if padding costs the head nothing.
        """
        return None

    @abstractmethod
    def forward(self, prepared: Prepared, records: Ints) -> Answers:
        """Answer one batch of records.

        Args:
            prepared: What `prepare` returned.
            records: The batch, as indices into the records that `prepare` was given.

        Returns:
            One row for each field of those records, in order, on the head's device.
        """

    def features(self, records: Sequence[Record]) -> Tensor | None:
        """Return a unit vector for each state, of shape [records, D], or None if there is none.

        Similar states must have similar vectors. The learner `auto` and `Need.FEATURES` use them.
        """
        return None

    def familiarity(self, prepared: Prepared) -> Floats | None:
        """Return how like the training states each record is, from 0 to 1, or None if unknown."""
        return None

    def confidence(self, top_probability: Floats) -> Floats:
        """Return the chance that each field's top option is right, given its probability."""
        return top_probability

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        """The labels of each auxiliary channel that the head has learned, by channel name."""
        return {}

    def adopt_channel(self, rows: ChannelRows) -> None:
        """Create the parameters that predict this auxiliary channel's labels.

        Raises:
            InputError: The head doesn't support auxiliary channels, which is the default.
        """
        raise InputError(
            f"The {self.name} head has no auxiliary heads. Try --profile deferral, or leave out "
            "--auxiliary."
        )

    def auxiliary(self, states: Sequence[Content]) -> Mapping[str, Tensor]:
        """Return each channel's log-odds that each label applies, of shape [states, labels]."""
        return {}

    @abstractmethod
    def parameter_groups(self) -> list[ParameterGroup]:
        """Return the parameters to train, grouped by learning rate.

        Training freezes each group whose rate is 0 after `train.layer_rates` is applied, and
        unfreezes the other groups.
        """

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the learned weights into the empty `folder`, as safetensors and never as pickles.

        The caller saves `settings`.
        """

    @classmethod
    @abstractmethod
    def load(cls, settings: S, folder: Path, resources: Resources) -> Self:
        """Return the head that `save` wrote into `folder`, given the settings saved with it.

        Missing weights must raise an error. Never return an untrained head in their place.
        """


AnyHead = Head[Any, Any]


def records_for(head: AnyHead, records: Sequence[Record]) -> Sequence[Record]:
    """Return the records in the form that this head reads.

    If the head doesn't read `Record.structured`, those inputs are moved into the state as text.
    Records that need no change are returned as the same object, so a second call does nothing.
    """
    return inline_structured(head.supports, records)


def check_support(head: AnyHead, records: Sequence[Record]) -> None:
    """Raise InputError if a record holds anything that the head would ignore or can't read."""
    for part, part_records in head.parts(records_for(head, records)):
        supports = part.supports
        for record in part_records:
            check_record(part.name, supports, record)
        part.check(part_records)
