"""A head's answers to logged rows that it didn't learn from."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.schema.records import Field
from decisiontool.stats import off_policy
from decisiontool.stats.noise import Witness
from decisiontool.stats.outcomes import Observed
from decisiontool.stats.replay import Logged
from decisiontool.stats.scores import Flags, Floats, Ints, Logits, chances
from decisiontool.workflows import feedback, heads, naming, results, scoping
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import Context, caution, reading
from decisiontool_store import interactions, logs, outcomes, runs
from decisiontool_store.interactions import Interaction
from decisiontool_store.runs import Run
from decisiontool_store.scopes import EVERYTHING, Scope

if TYPE_CHECKING:
    from decisiontool.learning.head import AnyHead

IMPORTED_AT = "last_seq"
"""In an imported run's diagnostics: the newest interaction when it came."""

_MANY_CONTRADICTED = 0.01


@dataclass(frozen=True)
class History:
    """A log's answered interactions, oldest first."""

    log: logs.Log
    catalogue: Catalogue
    rows: list[Interaction]
    cutoff: int
    scope: Scope = EVERYTHING


def history(
    context: Context, log: logs.Log, run: Run | None = None, asked: Scope | None = None
) -> History:
    """The settled rows that were `asked` for, or else those that go with the head."""
    scope = scoping.for_learning(context, log, asked, run)
    with reading(context) as db:
        cutoff, catalogue = outcomes.cutoff(db), Catalogue.of(db, log.log_id)
        answered = interactions.read(db, log.log_id, scope, cutoff=cutoff, answered=True)
    return History(log, catalogue, feedback.teachable(answered, catalogue), cutoff, scope)


@dataclass(frozen=True)
class Exposure:
    """The rows that had a part in making a head, by seq."""

    trained: set[int] = field(default_factory=set)
    folds: Mapping[int, int] = field(default_factory=dict)
    """For a row that one member of an ensemble didn't train on: that member."""
    tuned: set[int] = field(default_factory=set)
    """Those that chose a checkpoint or a temperature."""
    kin: set[int] = field(default_factory=set)
    """Those that are counted above only because their record or their group is."""

    @classmethod
    def of(cls, context: Context, run: Run | None) -> "Exposure":
        if run is None:
            return cls()
        with reading(context) as db:
            trained, folds = runs.rows_used(db, run.run_id, "train"), runs.folds(db, run.run_id)
            tuned = runs.rows_used(db, run.run_id, "select", "calibrate", "fold")
            kin = runs.kin(db, run.run_id)
        for seq, role, fold in kin:
            (trained if role == "train" else tuned).add(seq)
            if fold is not None:
                folds[seq] = fold
        return cls(trained, folds, tuned, {seq for seq, _, _ in kin})

    def unseen(self, rows: Sequence[Interaction]) -> list[Interaction]:
        return [row for row in rows if row.seq not in self.trained]


@dataclass(frozen=True)
class Replayed:
    """Each member has one entry for each field."""

    rows: Sequence[Interaction]
    fields: Sequence[Field]
    logits: Logits
    confidence: Floats
    defer: Logits | None = None
    separate: Flags | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Ints) -> "Replayed":
        rows, fields = [self.rows[i] for i in places], [self.fields[i] for i in places]
        defer = None if self.defer is None else self.defer[places]
        separate = None if self.separate is None else self.separate[places]
        return Replayed(rows, fields, self.logits[places], self.confidence[places], defer, separate)

    def only(self, seqs: Collection[int]) -> "Replayed":
        """In the order of the log, so that any two heads' rows line up."""
        places = sorted((row.seq, i) for i, row in enumerate(self.rows) if row.seq in seqs)
        return self.take(np.array([place for _, place in places], dtype=np.int64))

    @cached_property
    def logged(self) -> Logged:
        pairs = list(zip(self.fields, self.rows, strict=True))
        units: dict[tuple[str, str], int] = {}
        return Logged(
            Observed(
                np.array([f.keys.index(row.action) for f, row in pairs]),
                np.array([row.outcome for row in self.rows], dtype=np.float64),
                np.array([row.weight for row in self.rows], dtype=np.float64),
                self.separate,
            ),
            propensity=np.array([row.propensity for row in self.rows], dtype=np.float64),
            correction=np.array(
                [f.keys.index(r.correction) if r.correction else -1 for f, r in pairs]
            ),
            record=np.array([units.setdefault(feedback.unit_of(r), len(units)) for r in self.rows]),
        )

    @property
    def against_one_right(self) -> str | None:
        """What shows that not exactly one option is right, or that outcomes aren't clean."""
        if self.separate is not None:
            return "several options can be right"
        if not off_policy.one_right_is_plausible(self.logged):
            return "the outcomes don't fit exactly one option being right"
        if _contradicted(self.rows) > _MANY_CONTRADICTED * len(self):
            return "repeats of a state disagree on which option is right"
        return None

    @property
    def witness(self) -> Witness:
        return Witness(self.logits, self.logged.observed, self.logged.propensity)


def replay(
    head: "AnyHead", catalogue: Catalogue, rows: Sequence[Interaction], exposure: Exposure
) -> Replayed:
    """`rows` must all be unseen. In an ensemble, a row's own fold answers it."""
    from decisiontool.learning.folds import NO_FOLD, out_of_fold
    from decisiontool.learning.inference import separate_fields

    grouped = heads.readable(head, catalogue.group(rows))
    fold = np.array([exposure.folds.get(row.seq, NO_FOLD) for row in grouped.rows])
    logits, defer = out_of_fold(head, grouped.records, fold)
    separate = separate_fields(head, grouped.fields)
    confidence = head.confidence(chances(logits, separate).max(axis=1))
    return Replayed(grouped.rows, grouped.fields, logits, confidence, defer, separate)


def warn_if_flattered(
    context: Context, log: logs.Log, run: Run, rows: Sequence[Interaction], judge: str
) -> None:
    """For a head that was partly made elsewhere, where roles don't say which rows it saw."""
    with reading(context) as db:
        line = naming.line_of(db, run)
    imported_at = max(each.diagnostics.get(IMPORTED_AT, 0) for each in line)
    if older := sum(row.seq <= imported_at for row in rows):
        caution(
            context,
            f"{line[-1].name} was imported after {older:,} of these rows were logged. If it was "
            f"trained on them, {judge} will flatter it.",
        )
    if any(each.log_id != log.log_id or each.kind == "labels" for each in line):
        tuned = Exposure.of(context, run).tuned
        heads.warn_if_seen(context, run, [r.state for r in rows if r.seq not in tuned], judge)


def _contradicted(rows: Sequence[Interaction]) -> int:
    """The rows whose outcome rules out an option that was confirmed for the same case."""
    keys = [(r.state, r.question, r.label, r.asked.question_id, r.suggestion) for r in rows]
    confirmed = defaultdict(set)
    for key, row in zip(keys, rows, strict=True):
        if row.outcome and row.state != results.NO_STATE:
            confirmed[key].add(row.action)
    return sum(
        len(confirmed[key]) > 1 if row.outcome else row.action in confirmed[key]
        for key, row in zip(keys, rows, strict=True)
    )
