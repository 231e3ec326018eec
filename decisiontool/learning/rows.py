"""Defines the training rows that a learner gets: records, and feedback on each of their fields.

A row is one field of one record. Shapes are written as in `head`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from decisiontool.stats.outcome_likelihood import Observations
from decisiontool_runtime.arrays import Ints
from decisiontool_runtime.schema.layout import Layout as Layout
from decisiontool_runtime.schema.layout import select_fields
from decisiontool_runtime.schema.records import Record

NO_CORRECTION = -1
"""The value of `Feedback.correction` for a field that nobody corrected."""

_OPTIONAL = frozenset({"gold", "propensity", "reference", "rewards"})


@dataclass(frozen=True)
class Feedback:
    """What is known about each field, as columns of shape [fields] unless another shape is given.

    An option is identified by its index within its field. `gold`, `propensity`, `reference` and
    `rewards` are None unless the learner lists them in `Learner.needs`.
    """

    action: Tensor
    """The option that was taken."""
    outcome: Tensor
    """1.0 if the action was right, and 0.0 if it was wrong. `Learner.loss` gets no pending rows."""
    correction: Tensor
    """The right option if a person supplied it, and otherwise `NO_CORRECTION`."""
    weight: Tensor
    """The row's weight in the loss. `Batch.mean` applies it."""
    gold: Tensor | None = None
    """The option that the data set gives as the label."""
    propensity: Tensor | None = None
    """The probability with which the logging policy took the action."""
    reference: Tensor | None = None
    """The starting head's logits, of shape [fields, K], with -inf beyond a field's options."""
    rewards: Tensor | None = None
    """A reward model's chance that each option would be right, of shape [fields, K]."""
    target: Tensor | None = None
    """The label as a distribution, of shape [fields, K]. It comes with `gold`, and only if some
    labels are soft."""
    separate: Tensor | None = None
    """True for a field whose options each have their own chance of success, so that their
    probabilities needn't sum to 1. It is None if there is no such field."""
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """Columns that a learner's `prepare` or `revise` adds for its own `loss`, each of shape
    [fields] or [fields, K]."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Feedback":
        """Return a copy with `change` applied to every column, including the extras."""
        columns = {name: change(v) for name, v in vars(self).items() if isinstance(v, Tensor)}
        return Feedback(**columns, extras={name: change(v) for name, v in self.extras.items()})

    def only(self, optional: Iterable[str]) -> "Feedback":
        """Return a copy that keeps only the named optional columns. `target` follows `gold`."""
        hidden: dict[str, Any] = dict.fromkeys(_OPTIONAL.difference(optional))
        if "gold" in hidden:
            hidden["target"] = None
        return replace(self, **hidden)

    def observed(self) -> Observations:
        """Return the actions, outcomes and weights as NumPy arrays. They must be on the CPU."""
        return Observations(
            self.action.numpy(),
            self.outcome.double().numpy(),
            self.weight.double().numpy(),
            separate=None if self.separate is None else self.separate.numpy(),
            target=None if self.target is None else self.target.double().numpy(),
        )


@dataclass(frozen=True)
class Rows:
    """Records with feedback on each of their fields. `len(rows)` counts the fields."""

    records: Sequence[Record]
    feedback: Feedback
    features: Tensor | None = None
    """`Head.features` of the records, of shape [records, D], if the learner needs them."""
    strata: Ints | None = None
    """A group number for each record. If set, an epoch draws equally from each group."""
    units: Ints | None = None
    """A number for each field. Fields that aren't independent, such as copies, share one."""

    def __len__(self) -> int:
        return len(self.feedback.action)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.records)

    def number_units(self) -> Ints:
        """Number each field's unit from 0. Without `units`, each record is a unit."""
        if self.units is None:
            return self.layout.records
        return np.unique(self.units, return_inverse=True)[1]

    def keep(self, wanted: Tensor) -> "Rows":
        """Return the rows where the mask `wanted` is true, dropping records left with no field."""
        if wanted.all():
            return self
        records = select_fields(self.records, wanted.tolist())
        features = None if self.features is None else self.features[list(records)]
        strata = None if self.strata is None else self.strata[list(records)]
        feedback = self.feedback.map(lambda column: column[wanted])
        units = None if self.units is None else self.units[wanted.numpy()]
        return Rows(list(records.values()), feedback, features, strata, units)

    def with_feedback(self, feedback: Feedback) -> "Rows":
        return replace(self, feedback=feedback)


@dataclass(frozen=True)
class Split:
    """The rows of one training run, divided by what they are used for."""

    train: Rows
    held_out: Rows
    """The rows that choose the checkpoint. They never have `gold`."""
    labelled: bool = False
    """Whether the rows are labels, each given as an action that was right. The likelihood of the
    outcomes is then the likelihood of the labels."""
    calibration: Rows | None = None
    """Rows that are used only to fit the chosen checkpoint's temperature."""
