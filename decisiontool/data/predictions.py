"""Another model's predictions: a probability for each option, and the right answer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decisiontool.data import files, json_values
from decisiontool.data.cells import name_of, text_of
from decisiontool.data.columns import Columns
from decisiontool.errors import InputError
from decisiontool.events import OnEvent
from decisiontool.schema.records import DEFAULT_QUESTION
from decisiontool_store.names import among

_USUAL = {
    "probabilities": ("probabilities",),
    "label": ("label", "gold"),
    "id": ("id",),
    "question": ("question",),
}

# Hosted models round to two decimals, so their sums miss 1 by more the more options they have.
_SLACK, _SLACK_PER_OPTION, _MOST_SLACK = 0.02, 0.005, 0.1


@dataclass(frozen=True)
class Prediction:
    id: str | None
    question: str
    probabilities: dict[str, float]
    """They sum to 1."""
    label: str


def read(
    path: str | Path, on_event: OnEvent, mapped: Mapping[str, str] | None, encoding: str | None
) -> list[Prediction]:
    origin, columns = files.origin_of(path), Columns(_USUAL, mapped or {})
    predictions = []
    seen: dict[tuple[str, str], int] = {}
    for row in files.read_rows(path, columns.expected, encoding=encoding, on_event=on_event):
        where = f"{origin}, row {row.number}"
        found = columns.match(row.values, ("probabilities", "label"), where)
        values = {field: row.values[column] for field, (column,) in found.items()}
        field = "probabilities"
        try:
            probabilities = _distribution(values[field])
            field = "label"
            label = among(name_of(values[field]), probabilities, field)
        except ValueError as error:
            raise InputError(f"{where}, column {found[field][0]!r}: {error}.") from error
        own_id = text_of(values.get("id"))
        question = text_of(values.get("question")) or DEFAULT_QUESTION
        if own_id and (first := seen.setdefault((own_id, question), row.number)) != row.number:
            raise InputError(
                f"{where} repeats the id {own_id!r} of row {first}. If they are two questions "
                "about one record, name each in a `question` column."
            )
        predictions.append(Prediction(own_id, question, probabilities, label))
    if not predictions:
        raise InputError(f"{origin} has no rows.")
    return predictions


def _distribution(value: Any) -> dict[str, float]:
    if isinstance(value, str):
        value = json_values.parse(value)
    if not isinstance(value, dict):
        raise ValueError('it must map options to probabilities, as in {"a": 0.7, "b": 0.3}')
    # Parquet gives every row every key, with nulls for the options that it lacks.
    given = {name_of(name): p for name, p in value.items() if p is not None}
    for name, p in given.items():
        if isinstance(p, bool) or not isinstance(p, int | float) or not 0 <= p <= 1:
            raise ValueError(f"{name!r} has {p!r}, which isn't a number from 0 to 1")
    total = math.fsum(given.values())
    if abs(total - 1) > min(max(_SLACK, _SLACK_PER_OPTION * len(given)), _MOST_SLACK) + 1e-9:
        raise ValueError(f"they sum to {total:g}, not 1. List every option")
    # Left alone when they do sum to 1, since dividing could move one across a bin's edge.
    scale = 1.0 if math.isclose(total, 1, abs_tol=1e-9) else total
    return {name: p / scale for name, p in given.items()}
