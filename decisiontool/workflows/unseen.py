"""A head's answers to logged rows that it didn't learn from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.schema.records import Field
from decisiontool.stats.noise import Witness
from decisiontool.stats.outcomes import Observed
from decisiontool.stats.replay import Logged
from decisiontool.stats.scores import Flags, Floats, Logits, log_softmax
from decisiontool.workflows import feedback, heads
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import Context, reading
from decisiontool_store import interactions, logs, outcomes, runs
from decisiontool_store.interactions import Interaction
from decisiontool_store.runs import Run

if TYPE_CHECKING:
    from decisiontool.learning.head import AnyHead


@dataclass(frozen=True)
class History:
    """A log's answered interactions, oldest first."""

    log: logs.Log
    catalogue: Catalogue
    rows: list[Interaction]
    cutoff: int


def history(context: Context, log: logs.Log) -> History:
    with reading(context) as db:
        cutoff, catalogue = outcomes.cutoff(db), Catalogue.of(db, log.log_id)
        answered = interactions.read(db, log.log_id, cutoff=cutoff, answered=True)
    return History(log, catalogue, feedback.teachable(answered, catalogue), cutoff)


@dataclass(frozen=True)
class Exposure:
    """The rows that had a part in making a head, by seq."""

    trained: set[int] = field(default_factory=set)
    folds: Mapping[int, int] = field(default_factory=dict)
    """For a row that one member of an ensemble didn't train on: that member."""
    tuned: set[int] = field(default_factory=set)
    """Those that chose a checkpoint or a temperature."""

    @classmethod
    def of(cls, context: Context, run: Run | None) -> "Exposure":
        if run is None:
            return cls()
        with reading(context) as db:
            trained, folds = runs.rows_used(db, run.run_id, "train"), runs.folds(db, run.run_id)
            tuned = runs.rows_used(db, run.run_id, "select", "calibrate", "fold")
        return cls(trained, folds, tuned)

    def unseen(self, rows: Sequence[Interaction]) -> list[Interaction]:
        return [row for row in rows if row.seq not in self.trained]


@dataclass(frozen=True)
class Replayed:
    """Each member has one entry for each field."""

    rows: Sequence[Interaction]
    fields: Sequence[Field]
    logits: Logits
    confidence: Floats

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, wanted: Flags) -> "Replayed":
        rows, fields = list(compress(self.rows, wanted)), list(compress(self.fields, wanted))
        return Replayed(rows, fields, self.logits[wanted], self.confidence[wanted])

    def only(self, seqs: Collection[int]) -> "Replayed":
        return self.take(np.array([row.seq in seqs for row in self.rows]))

    @cached_property
    def logged(self) -> Logged:
        pairs = list(zip(self.fields, self.rows, strict=True))
        units: dict[tuple[str, str], int] = {}
        return Logged(
            Observed(
                np.array([f.keys.index(row.action) for f, row in pairs]),
                np.array([row.outcome for row in self.rows], dtype=np.float64),
                np.array([row.weight for row in self.rows], dtype=np.float64),
            ),
            propensity=np.array([row.propensity for row in self.rows], dtype=np.float64),
            correction=np.array(
                [f.keys.index(r.correction) if r.correction else -1 for f, r in pairs]
            ),
            record=np.array([units.setdefault(feedback.unit_of(r), len(units)) for r in self.rows]),
        )

    @property
    def witness(self) -> Witness:
        return Witness(self.logits, self.logged.observed, self.logged.propensity)


def replay(
    head: "AnyHead", catalogue: Catalogue, rows: Sequence[Interaction], exposure: Exposure
) -> Replayed:
    """`rows` must all be unseen. In an ensemble, a row's own fold answers it."""
    from decisiontool.learning.folds import NO_FOLD, out_of_fold

    grouped = heads.readable(head, catalogue.group(rows))
    fold = np.array([exposure.folds.get(row.seq, NO_FOLD) for row in grouped.rows])
    logits = out_of_fold(head, grouped.records, fold)
    confidence = head.confidence(np.exp(log_softmax(logits).max(axis=1)))
    return Replayed(grouped.rows, grouped.fields, logits, confidence)
