"""Another model's predictions: each option's probability, with a label or a logged outcome."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decisiontool.data import files, json_values
from decisiontool.data.cells import parse_name, parse_propensity, parse_text, parse_weight
from decisiontool.data.columns import ColumnMatcher
from decisiontool.data.logfiles.outcome_cells import OutcomeParser
from decisiontool.errors import InputError
from decisiontool.events import OnEvent
from decisiontool.schema.records import DEFAULT_QUESTION
from decisiontool_store.names import match_name, normalise_name

_USUAL = {
    "probabilities": ("probabilities",),
    "id": ("id",),
    "question": ("question",),
}
_LABELLED = {"label": ("label", "gold")}
_LOGGED = {name: (name,) for name in ("action", "propensity", "outcome", "correction", "weight")}

# Hosted models round to two decimals, so their sums miss 1 by more the more options they have.
_SLACK, _SLACK_PER_OPTION, _MAX_SLACK = 0.02, 0.005, 0.1


@dataclass(frozen=True)
class ExternalPrediction:
    id: str | None
    question: str
    probabilities: dict[str, float]
    """They sum to 1."""
    label: str | None = None
    action: str | None = None
    propensity: float | None = None
    outcome: bool | None = None
    """None while it is pending."""
    correction: str | None = None
    weight: float = 1.0


def read_predictions(
    path: str | Path,
    on_event: OnEvent,
    mapped: Mapping[str, str] | None,
    encoding: str | None,
    *,
    logged: bool = False,
) -> list[ExternalPrediction]:
    """With `logged`, an action and its outcome stand in for the label."""
    origin = files.describe_path(path)
    columns = ColumnMatcher(_USUAL | (_LOGGED if logged else _LABELLED), mapped or {})
    required = ("probabilities", "action" if logged else "label")
    outcome_of = OutcomeParser([], origin, right=["1"], wrong=["0"])
    predictions = []
    seen: dict[tuple[str, str], int] = {}
    for row in files.read_rows(path, columns.expected_names, encoding=encoding, on_event=on_event):
        where = f"{origin}, row {row.number}"
        present = set(map(normalise_name, row.values))
        if not logged and "outcome" in present and not (mapped or present & {"label", "gold"}):
            raise InputError(f"{where} has an outcome and no label. Add --off-policy.")
        found = columns.match(row.values, required, where)
        values = {field: row.values[column] for field, (column,) in found.items()}
        read: dict[str, Any] = {}
        for field, value in values.items():
            try:
                read[field] = _cell(field, value, read.get("probabilities", {}), outcome_of)
            except ValueError as error:
                raise InputError(f"{where}, column {found[field][0]!r}: {error}.") from error
        own_id, question = read.pop("id", None), read.pop("question", None) or DEFAULT_QUESTION
        if own_id and (first := seen.setdefault((own_id, question), row.number)) != row.number:
            raise InputError(
                f"{where} repeats the id {own_id!r} of row {first}. If they are two questions "
                "about one record, name each in a `question` column."
            )
        if read.get("correction") is not None:
            implied = read["correction"] == read["action"]
            if read.get("outcome") not in (None, implied):
                raise InputError(f"{where}: its outcome and its correction disagree.")
            read["outcome"] = implied
        predictions.append(ExternalPrediction(own_id, question, **read))
    if not predictions:
        raise InputError(f"{origin} has no rows.")
    return predictions


def _cell(field: str, value: Any, offered: Mapping[str, float], outcome_of: OutcomeParser) -> Any:
    if field == "correction" and parse_text(value) is None:
        return None
    if field in ("label", "action", "correction"):
        return match_name(parse_name(value), offered, field)
    readers: dict[str, Callable[[Any], Any]] = {
        "probabilities": _distribution,
        "propensity": parse_propensity,
        "outcome": outcome_of,
        "weight": parse_weight,
    }
    return readers[field](value) if field in readers else parse_text(value)


def _distribution(value: Any) -> dict[str, float]:
    if isinstance(value, str):
        value = json_values.parse(value)
    if not isinstance(value, dict):
        raise ValueError('it must map options to probabilities, as in {"a": 0.7, "b": 0.3}')
    # Parquet gives every row every key, with nulls for the options that it lacks.
    given = {parse_name(name): p for name, p in value.items() if p is not None}
    for name, p in given.items():
        if isinstance(p, bool) or not isinstance(p, int | float) or not 0 <= p <= 1:
            raise ValueError(f"{name!r} has {p!r}, which isn't a number from 0 to 1")
    total = math.fsum(given.values())
    if abs(total - 1) > min(max(_SLACK, _SLACK_PER_OPTION * len(given)), _MAX_SLACK) + 1e-9:
        raise ValueError(f"they sum to {total:g}, not 1. List every option")
    # Left alone when they do sum to 1, since dividing could move one across a bin's edge.
    scale = 1.0 if math.isclose(total, 1, abs_tol=1e-9) else total
    return {name: p / scale for name, p in given.items()}
