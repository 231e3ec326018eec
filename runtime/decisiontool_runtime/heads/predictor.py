"""Defines `Predictor`, through which all code outside training uses a head."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from decisiontool_runtime.arrays import FieldLogits, Floats, Ints, Logits, sigmoid
from decisiontool_runtime.engine.text_encoder import DeviceUsage
from decisiontool_runtime.heads.predictions import Predictions
from decisiontool_runtime.heads.scorer import Scorer
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Content, Field, Record, unmerge_options

NO_FOLD = -1
"""The fold number that marks a row as belonging to no fold of an ensemble."""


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


class ScorerPredictor:
    """Implements `Predictor` for any scorer."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    @property
    def supports(self) -> Support:
        return self.scorer.supports

    @property
    def calibration_status(self) -> str:
        return self.scorer.calibration_status

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        return self.scorer.channels

    def check(self, records: Sequence[Record]) -> None:
        for part, part_records in self.scorer.parts(records):
            part.check(part_records)

    def reads_all(self, records: Sequence[Record]) -> bool:
        return all(part.supports.any_length for part, _ in self.scorer.parts(records))

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        return self.scorer.fits(records)

    def predict(self, records: Sequence[Record], folds: Ints | None = None) -> Predictions:
        scorer, fields = self.scorer, [field for record in records for field in record.fields]
        logits, defer, familiarity = self.score(records, folds)
        separate = np.array([f.kind == "choice" for f in fields]) if scorer.separate else None
        return Predictions.from_logits(
            fields, logits, defer, separate, scorer.confidence, familiarity
        )

    def score(self, records: Sequence[Record], folds: Ints | None = None) -> FieldLogits:
        """Like `predict`, without the memory that a large log's probabilities take."""
        unmerged = unmerge_options(records)
        self.check(unmerged)
        answers = (
            self.scorer.score(unmerged) if folds is None else self._score_folds(unmerged, folds)
        )
        if unmerged is records:
            return answers
        fields = [field for record in records for field in record.fields]
        return answers._replace(logits=_merge_logits(answers.logits, fields))

    def _score_folds(self, records: Sequence[Record], folds: Ints) -> FieldLogits:
        owners = Layout(records).records
        width = max(len(field.options) for record in records for field in record.fields)
        answers = FieldLogits.create(len(folds), width)
        for fold in np.unique(folds).tolist():
            indices = np.unique(owners[in_fold := folds == fold])
            member = self.scorer if fold == NO_FOLD else self.scorer.without_fold(fold)
            scored = member.score([records[i] for i in indices])
            selected = in_fold[np.isin(owners, indices)]
            answers.fill(in_fold, FieldLogits(*(column[selected] for column in scored)))
        return answers

    def predict_auxiliary(self, states: Sequence[Content]) -> dict[str, Floats]:
        return {name: sigmoid(x) for name, x in self.scorer.score_auxiliary(states).items()}

    def measure_device(self) -> DeviceUsage:
        return self.scorer.measure_device()


def _merge_logits(logits: Logits, fields: Sequence[Field]) -> Logits:
    """Add the probability of each merged option to the option that absorbed it."""
    merged = logits.copy()
    for row, field in zip(merged, fields, strict=True):
        for column, target in enumerate(field.absorbers, len(field.options)):
            row[target], row[column] = np.logaddexp(row[target], row[column]), -np.inf
    return merged[:, : max(len(field.options) for field in fields)]
