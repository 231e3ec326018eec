"""Converts a head's predictions into the cases that a policy routes."""

from collections.abc import Sequence

import numpy as np

from decisiontool_runtime.arrays import NO_OPTION, Ints
from decisiontool_runtime.names import YES_NO
from decisiontool_runtime.routing.cases import Cases, OptionSet
from decisiontool_runtime.schema.stored_options import StoredQuestion


def build_stored_option_set(question: str, label: str, asked: StoredQuestion) -> OptionSet:
    return OptionSet(question, label, YES_NO if label else asked.option_ids)


def find_option_indices(cases: Cases, names: Sequence[str | None]) -> Ints:
    """Return the index of each named option in its case, or `NO_OPTION` if it isn't offered."""
    offered = (cases.option_sets[number].options for number in cases.option_set_index.tolist())
    pairs = zip(offered, names, strict=True)
    return np.array([ids.index(x) if x in ids else NO_OPTION for ids, x in pairs], dtype=np.int64)
