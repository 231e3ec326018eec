"""Converts a head's predictions into the cases that a policy routes."""

from collections.abc import Sequence
from dataclasses import replace

from decisiontool_runtime.arrays import number_keys, tbd_probability
from decisiontool_runtime.heads.predictions import Predictions
from decisiontool_runtime.heads.predictor import Predictor
from decisiontool_runtime.routing.cases import Cases, OptionSet
from decisiontool_runtime.schema.records import Content, Field, encode_json


def build_option_set(field: Field) -> OptionSet:
    return OptionSet(field.question, "" if field.label is None else field.label.key, field.keys)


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
