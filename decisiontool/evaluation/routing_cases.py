"""Converts a head's predictions into the cases that a policy routes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from decisiontool.learning.predictions import Predictions
from decisiontool.learning.predictor import Predictor
from decisiontool.routing.cases import Cases, OptionSet
from decisiontool.schema.records import Content, Field, encode_json
from decisiontool.stats.scores import NO_OPTION, Ints, number_keys, tbd_probability
from decisiontool_store.content import StoredQuestion
from decisiontool_store.names import YES_NO


def build_option_set(field: Field) -> OptionSet:
    return OptionSet(field.question, "" if field.label is None else field.label.key, field.keys)


def build_stored_option_set(question: str, label: str, asked: StoredQuestion) -> OptionSet:
    return OptionSet(question, label, YES_NO if label else asked.option_ids)


def find_option_indices(cases: Cases, names: Sequence[str | None]) -> Ints:
    """Return the index of each named option in its case, or `NO_OPTION` if it isn't offered."""
    offered = (cases.option_sets[number].options for number in cases.option_set_index.tolist())
    pairs = zip(offered, names, strict=True)
    return np.array([ids.index(x) if x in ids else NO_OPTION for ids, x in pairs], dtype=np.int64)


def build_cases(predicted: Predictions) -> Cases:
    option_sets = list(map(build_option_set, predicted.fields))
    tbd = tbd_probability(predicted.defer)
    return Cases.from_padded(
        option_sets, predicted.probabilities, predicted.confidence, tbd, predicted.familiarity
    )


def add_auxiliary_scores(head: Predictor, cases: Cases, states: Sequence[Content]) -> Cases:
    """Add the head's auxiliary predictions to the cases. `states` has one state for each case."""
    if not head.channels:
        return cases
    keys = list(map(encode_json, states))
    distinct = list(dict(zip(keys, states, strict=True)).values())
    rows, scores = number_keys(keys), head.predict_auxiliary(distinct)
    values = {
        (channel, label): scores[channel][rows, column]
        for channel, labels in head.channels.items()
        for column, label in enumerate(labels)
    }
    return replace(cases, auxiliary=values)
