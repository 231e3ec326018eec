"""From a head's answers to the cases that a policy routes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.routing.cases import Cases, OptionSet
from decisiontool.routing.ground_truth import NO_OPTION
from decisiontool.schema.records import Content, Field, encode_json
from decisiontool.stats.scores import FieldLogits, Ints, tbd_probability
from decisiontool_store.content import StoredQuestion
from decisiontool_store.names import YES_NO

if TYPE_CHECKING:
    from decisiontool.learning.head import AnyHead


def build_option_set(field: Field) -> OptionSet:
    return OptionSet(field.question, "" if field.label is None else field.label.key, field.keys)


def build_stored_option_set(question: str, label: str, asked: StoredQuestion) -> OptionSet:
    return OptionSet(question, label, YES_NO if label else asked.option_ids)


def find_option_indices(cases: Cases, names: Sequence[str | None]) -> Ints:
    """Where each case offers the option of that name, or NONE."""
    offered = (cases.option_sets[number].options for number in cases.option_set_index.tolist())
    pairs = zip(offered, names, strict=True)
    return np.array([own.index(x) if x in own else NO_OPTION for own, x in pairs], dtype=np.int64)


def build_cases(head: "AnyHead", fields: Sequence[Field], predicted: FieldLogits) -> Cases:
    from decisiontool.learning.inference import compute_probabilities

    probabilities = compute_probabilities(head, fields, predicted.logits)
    confidence = head.confidence(probabilities.max(axis=1))
    return Cases.from_padded(
        list(map(build_option_set, fields)),
        probabilities,
        confidence,
        tbd_probability(predicted.defer),
    )


def with_auxiliary(head: "AnyHead", cases: Cases, states: Sequence[Content]) -> Cases:
    """`states` has one for each case."""
    from decisiontool.learning.trainer import auxiliary

    if not head.channels:
        return cases
    keys = list(map(encode_json, states))
    distinct = dict(zip(keys, states, strict=True))
    place = {key: i for i, key in enumerate(distinct)}
    rows, found = (
        [place[key] for key in keys],
        auxiliary.predict_auxiliary(head, list(distinct.values())),
    )
    values = {
        (channel, label): found[channel][rows, column]
        for channel, labels in head.channels.items()
        for column, label in enumerate(labels)
    }
    return replace(cases, auxiliary=values)
