"""Builds the fields that a request asks about."""

from typing import Any, NamedTuple

from decisiontool_runtime.deciding.option_resolver import OptionResolver
from decisiontool_runtime.parsing.suggestion_cells import parse_suggestions
from decisiontool_runtime.schema.api import DecisionRequest
from decisiontool_runtime.schema.stored_options import StoredQuestion


class RequestField(NamedTuple):
    """One field of a request, as the store keeps it."""

    id: str
    question: str
    label: str
    asked: StoredQuestion
    state: str
    suggestion: str | None = None


def build_request_fields(
    request: DecisionRequest, record_id: str, packed_state: str, catalog: OptionResolver
) -> list[RequestField]:
    """Return a field for each question and label. Raise ValueError or InputError if invalid."""
    fields = []
    for name, question in request.questions.items():
        asked = catalog.encode_request_question(name, question)
        labels = asked.option_ids if question.type == "independent" else [""]
        fields += [RequestField(record_id, name, label, asked, packed_state) for label in labels]
    if request.suggestion is None:
        return fields
    return _add_suggestions(fields, request.suggestion, catalog)


def _add_suggestions(
    fields: list[RequestField], suggestion: Any, catalog: OptionResolver
) -> list[RequestField]:
    """Return the fields, each with the id of its suggested option. Raise ValueError if invalid."""
    asked = {field.question: field.asked for field in fields}
    ids = {q: {catalog.get_name(q, key): key for key in asked[q].option_ids} for q in asked}
    offered = {question: (asked[question].kind, list(ids[question])) for question in asked}
    try:
        picked = parse_suggestions(suggestion, offered, catalog.resolve_names)
    except ValueError as error:
        raise ValueError(f"suggestion: {error}") from None
    keys = {
        (question, label and ids[question][label]): name if label else ids[question][name]
        for (question, label), name in picked.items()
    }
    return [field._replace(suggestion=keys.get((field.question, field.label))) for field in fields]
