"""Training rows: records, with what is known about each of their fields."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from decisiontool.schema.records import Record
from decisiontool.stats.outcome_likelihood import Observations
from decisiontool.stats.scores import Ints

NO_CORRECTION = -1

_OPTIONAL = frozenset({"gold", "target", "propensity", "reference", "rewards"})


@dataclass(frozen=True)
class Feedback:
    """One entry for each field. Options are given by their index in the field.

    The optional ones are None unless the learner `needs` them.
    """

    action: Tensor
    outcome: Tensor
    """1.0 for right and 0.0 for wrong. A learner's `loss` never gets a pending row."""
    correction: Tensor
    """The right option where a person supplied it, and NO_CORRECTION elsewhere."""
    weight: Tensor
    gold: Tensor | None = None
    propensity: Tensor | None = None
    reference: Tensor | None = None
    """[fields, K]: the starting head's logits, -inf beyond a field's options."""
    rewards: Tensor | None = None
    """[fields, K]: a reward model's chance that each option would be right."""
    target: Tensor | None = None
    """[fields, K]: gold as a distribution, where some labels are soft. It comes with `gold`."""
    separate: Tensor | None = None
    """True where each option has its own chance of success. None if that is nowhere so."""
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """Columns that a learner's `prepare` adds for its own `loss`."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Feedback":
        columns = {name: change(v) for name, v in vars(self).items() if isinstance(v, Tensor)}
        return Feedback(**columns, extras={name: change(v) for name, v in self.extras.items()})

    def only(self, optional: Iterable[str]) -> "Feedback":
        """Without the optional columns that aren't named."""
        kept = set(optional)
        hidden: dict[str, Any] = dict.fromkeys(_OPTIONAL - kept - {"target" * ("gold" in kept)})
        return replace(self, **hidden)

    def observed(self) -> Observations:
        return Observations(
            *(self.action.numpy(), self.outcome.double().numpy(), self.weight.double().numpy()),
            separate=None if self.separate is None else self.separate.numpy(),
            target=None if self.target is None else self.target.double().numpy(),
        )


class Layout:
    """Where each record's fields lie in a flat list of all fields."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.counts: Ints = np.array([len(record.fields) for record in records], dtype=np.int64)
        self.starts: Ints = self.counts.cumsum() - self.counts

    @property
    def records(self) -> Ints:
        """Each field's record."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def fields(self, records: Ints) -> Ints:
        counts = self.counts[records]
        shifts = self.starts[records] - (counts.cumsum() - counts)
        positions: Ints = np.repeat(shifts, counts) + np.arange(counts.sum())
        return positions


@dataclass(frozen=True)
class Rows:
    records: Sequence[Record]
    feedback: Feedback
    features: Tensor | None = None
    """[records, D], from `Head.features`, for a learner that needs them."""
    strata: Ints | None = None
    """[records]: if given, an epoch draws equally many records from each of these groups."""

    def __len__(self) -> int:
        return len(self.feedback.action)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.records)

    def keep(self, wanted: Tensor) -> "Rows":
        """Only the fields where `wanted` is true, and the records that still have one."""
        flags = iter(wanted.tolist())
        records = {}
        for place, record in enumerate(self.records):
            if fields := tuple(f for f in record.fields if next(flags)):
                records[place] = replace(record, fields=fields)
        features = None if self.features is None else self.features[list(records)]
        strata = None if self.strata is None else self.strata[list(records)]
        feedback = self.feedback.map(lambda column: column[wanted])
        return Rows(list(records.values()), feedback, features, strata)

    def with_feedback(self, feedback: Feedback) -> "Rows":
        return replace(self, feedback=feedback)


@dataclass(frozen=True)
class Split:
    train: Rows
    held_out: Rows
    """Chooses the checkpoint. It never carries gold."""
    labelled: bool = False
    """Whether the rows are labels, each given as an action that was right. The likelihood of
    those outcomes is then that of the labels."""
    calibration: Rows | None = None
    """Sets the chosen checkpoint's temperature, and nothing else."""
