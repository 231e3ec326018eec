"""The trained stacks of the learner `auto`: how they answer records, and how they are saved."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from decisiontool_runtime.arrays import NO_OPTION, Floats, Matrix, log_softmax
from decisiontool_runtime.schema.records import Field, Record
from decisiontool_runtime.stack.familiarity import StateClusters
from decisiontool_runtime.stack.featurizer import Featurizer
from decisiontool_runtime.stack.model import QuestionModel, Tensors, select_tensors
from decisiontool_runtime.stack.questions import (
    FieldIndex,
    QuestionKey,
    StackQuestion,
    find_question,
)
from decisiontool_runtime.stack.structured_fields import StructuredEncoder
from decisiontool_runtime.stack.tfidf import TfidfVocabulary

_WEIGHTS, _QUESTIONS = "weights.safetensors", "questions.json"


@dataclass(frozen=True)
class StackBundle:
    """For each question, one model trained on all its rows and one trained without each fold.

    A bundle holds weights, cluster centres, hashes, and the names of questions and options. It
    holds no state, word or per-row vector.
    """

    questions: Sequence[StackQuestion]
    tensors: Tensors
    _models: dict[str, QuestionModel] = dataclasses.field(default_factory=dict)

    def has_question(self, field: Field) -> bool:
        return find_question(self.questions, field) is not None

    def logits(
        self, records: Sequence[Record], embeddings: Matrix, base: Matrix, fold: int | None = None
    ) -> Matrix:
        """Return [fields, K] logits, from each record's embedding and the starting head's logits.

        A question that wasn't trained keeps the starting head's logits. With `fold`, the models
        that left out that fold answer.
        """
        index, by_question, logits = FieldIndex(records), defaultdict(list), base.copy()
        for number, field in enumerate(index.distinct):
            if (question := find_question(self.questions, field)) is not None:
                by_question[question].append(number)
        if not by_question:
            return logits
        features = self._featurizer.transform(records, embeddings)
        suggestions = np.array([_find_suggestion(r, field) for r in records for field in r.fields])
        for question, distinct in by_question.items():
            rows = index.rows(distinct)
            columns = index.columns(self.questions[question], rows)
            cells = rows, slice(columns.shape[1])
            logits[cells] = self._model(question, fold).logits(
                features.take(index.record_index[rows]),
                columns,
                log_softmax(base[cells]),
                suggestions[rows],
            )
        return logits

    def familiarity(
        self, records: Sequence[Record], embeddings: Matrix, fold: int | None = None
    ) -> Floats | None:
        """Return each record's familiarity, or None if the log had too few different states."""
        if (clusters := self._clusters) is None:
            return None
        if clusters.reads_table:
            return clusters.familiarity(self._featurizer.transform(records, embeddings).table, fold)
        return clusters.familiarity(embeddings, fold)

    @cached_property
    def _clusters(self) -> StateClusters | None:
        tensors = select_tensors(self.tensors, "clusters")
        return StateClusters(**tensors) if tensors else None

    @cached_property
    def _featurizer(self) -> Featurizer:
        return Featurizer(
            TfidfVocabulary(**select_tensors(self.tensors, "vocabulary")),
            StructuredEncoder(**select_tensors(self.tensors, "schema")),
        )

    def _model(self, question: int, fold: int | None) -> QuestionModel:
        if (prefix := get_tensor_prefix(question, fold)) not in self._models:
            self._models[prefix] = QuestionModel.from_tensors(select_tensors(self.tensors, prefix))
        return self._models[prefix]

    def save(self, folder: Path) -> None:
        save_file(self.tensors, folder / _WEIGHTS)
        entries = [asdict(question) for question in self.questions]
        (folder / _QUESTIONS).write_text(json.dumps(entries), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "StackBundle":
        entries = json.loads((folder / _QUESTIONS).read_text(encoding="utf-8"))
        questions = [StackQuestion(QuestionKey(**x["key"]), x["options"]) for x in entries]
        return cls(questions, load_file(folder / _WEIGHTS))


def get_tensor_prefix(question: int, fold: int | None) -> str:
    return f"question-{question}." + ("all" if fold is None else f"fold-{fold}")


def _find_suggestion(record: Record, field: Field) -> int:
    key = record.suggestions.get((field.question, field.label.key if field.label else ""))
    return field.keys.index(key) if key is not None and key in field.keys else NO_OPTION
