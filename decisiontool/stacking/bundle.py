"""Everything that the learner `auto` learned from a log: how it answers records, and its files."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from decisiontool.schema.records import Field, Record
from decisiontool.stacking.arrays import NO_OPTION, Matrix
from decisiontool.stacking.featurizer import Featurizer
from decisiontool.stacking.model import QuestionModel, Tensors, select_tensors
from decisiontool.stacking.questions import FieldIndex, QuestionKey, StackQuestion, find_question
from decisiontool.stacking.stack import Stack
from decisiontool.stacking.structured_fields import StructuredEncoder
from decisiontool.stacking.tfidf import TfidfVocabulary
from decisiontool.stats.scores import log_softmax

_WEIGHTS, _QUESTIONS = "weights.safetensors", "questions.json"


@dataclass(frozen=True)
class StackBundle:
    """For each question, a model of all its rows and one without each fold.

    It holds weights, hashes, and the names of questions and options. It holds no state, word or
    per-row vector.
    """

    questions: Sequence[StackQuestion]
    tensors: Tensors
    _models: dict[str, QuestionModel] = field(default_factory=dict)

    @classmethod
    def from_stacks(
        cls, featurizer: Featurizer, questions: Sequence[StackQuestion], stacks: Sequence[Stack]
    ) -> "StackBundle":
        parts = {"vocabulary": vars(featurizer.vocabulary), "schema": vars(featurizer.schema)}
        for place, stack in enumerate(stacks):
            for fold, model in [(None, stack.model), *enumerate(stack.fold_models)]:
                parts[_prefix(place, fold)] = model.to_tensors()
        tensors = {f"{part}.{k}": v for part, own in parts.items() for k, v in own.items()}
        return cls(questions, {name: np.array(v, order="C") for name, v in tensors.items()})

    def has_question(self, asked: Field) -> bool:
        return find_question(self.questions, asked) is not None

    def logits(
        self, records: Sequence[Record], embeddings: Matrix, base: Matrix, fold: int | None = None
    ) -> Matrix:
        """[fields, K], from the encoder's vector for each record and the starting head's logits.

        A question that wasn't trained keeps the starting head's logits. With `fold`, the models
        that left out that fold answer.
        """
        index, asking, logits = FieldIndex(records), defaultdict(list), base.copy()
        for place, each in enumerate(index.distinct):
            if (question := find_question(self.questions, each)) is not None:
                asking[question].append(place)
        if not asking:
            return logits
        features = self._featurizer.transform(records, embeddings)
        suggestions = np.array([_suggestion(r, each) for r in records for each in r.fields])
        for question, distinct in asking.items():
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

    @cached_property
    def _featurizer(self) -> Featurizer:
        return Featurizer(
            TfidfVocabulary(**select_tensors(self.tensors, "vocabulary")),
            StructuredEncoder(**select_tensors(self.tensors, "schema")),
        )

    def _model(self, question: int, fold: int | None) -> QuestionModel:
        if (prefix := _prefix(question, fold)) not in self._models:
            self._models[prefix] = QuestionModel.from_tensors(select_tensors(self.tensors, prefix))
        return self._models[prefix]

    def save(self, folder: Path) -> None:
        save_file(self.tensors, folder / _WEIGHTS)
        listed = [asdict(question) for question in self.questions]
        (folder / _QUESTIONS).write_text(json.dumps(listed), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "StackBundle":
        listed = json.loads((folder / _QUESTIONS).read_text(encoding="utf-8"))
        questions = [StackQuestion(QuestionKey(**each["key"]), each["options"]) for each in listed]
        return cls(questions, load_file(folder / _WEIGHTS))


def _prefix(question: int, fold: int | None) -> str:
    return f"question-{question}." + ("all" if fold is None else f"fold-{fold}")


def _suggestion(record: Record, asked: Field) -> int:
    key = record.suggestions.get((asked.question, asked.label.key if asked.label else ""))
    return asked.keys.index(key) if key is not None and key in asked.keys else NO_OPTION
