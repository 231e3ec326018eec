"""From a body's JSON to a request or to outcomes, or to the error that the API gives for it."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails, to_json

from decisiontool import limits
from decisiontool.data.logfiles import request_parser
from decisiontool.logs import outcome_import
from decisiontool.schema.api import DecisionRequest
from decisiontool.server import http_errors, schemas
from decisiontool.server.http_errors import ApiError
from decisiontool_store.outcomes import OutcomeEvent

_WORDS = ("right", "wrong")
_KEYS = tuple(schemas.SystemOneRequest.model_fields)


def validate_request(
    value: Any, most_options: int, most_characters: int
) -> schemas.SystemOneRequest:
    if isinstance(value, dict):
        if unknown := [key for key in value if key not in _KEYS]:
            raise http_errors.make_usage_error(
                f"unknown field {unknown[0][:100]!r}. Known: {', '.join(_KEYS)}"
            )
        if isinstance(value.get("questions"), dict):
            _check_counts(value["questions"], most_options)
        text = to_json([own for key, own in value.items() if key != "assets"])
        if len(text) > most_characters and len(text.decode()) > most_characters:
            raise http_errors.make_too_long_error(most_characters)
    try:
        return schemas.SystemOneRequest.model_validate(value)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False, include_input=False)) from None


def _check_counts(questions: Mapping[str, Any], most_options: int) -> None:
    if len(questions) > limits.SERVED_QUESTIONS:
        raise http_errors.make_error(f"there are more than {limits.SERVED_QUESTIONS:,} questions")
    total = 0
    for name, question in questions.items():
        if not name.strip():
            raise http_errors.make_error("a question's id can't be empty")
        criteria = question.get("criteria") if isinstance(question, dict) else None
        total += (count := len(criteria) if isinstance(criteria, dict | list) else 0)
        if count > most_options:
            raise http_errors.make_error(
                f"{name[:100]} has {count:,} options or levels, and this server takes at most "
                f"{most_options:,} (--max-options)"
            )
    if total > limits.SERVED_OPTIONS_PER_REQUEST:
        most = limits.SERVED_OPTIONS_PER_REQUEST
        raise http_errors.make_error(f"the questions have more than {most:,} options between them")


def _refusal(errors: list[ErrorDetails]) -> ApiError:
    """The API answers a few faults of meaning with 400, and every fault of form with 422."""
    for error in errors:
        place, kind = error["loc"], error["type"]
        if place[:1] != ("questions",) or len(place) < 2:
            continue
        if kind == "union_tag_invalid":
            why = "its type must be choice, noul, score or independent"
            return http_errors.make_usage_error(f"{place[1]}: {why}")
        if kind == "too_short" and place[2] != "score":
            return http_errors.make_error(f"{place[1]}: it needs at least one option")
        if kind == "value_error":
            return http_errors.make_error(
                f"{place[1]}: {error['msg'].removeprefix('Value error, ')}"
            )
    return http_errors.make_validation_error(
        (each["loc"], each["msg"], each["type"]) for each in errors
    )


def convert_request(sent: schemas.SystemOneRequest) -> DecisionRequest:
    """By the same rules as a line for `decide`."""
    try:
        return request_parser.parse_request(
            {k: v for k, v in vars(sent).items() if k != "assets"}, None
        )
    except ValueError as error:
        raise http_errors.make_error(str(error)) from None


def locate_error(value: Any, number: int, *rest: str | int) -> tuple[str | int, ...]:
    return (number, *rest) if isinstance(value, list) else rest


def parse_outcomes(value: Any) -> list[OutcomeEvent]:
    """From one outcome, or a list of them."""
    rows = value if isinstance(value, list) else [value]
    if len(rows) > limits.SERVED_OUTCOMES:
        raise http_errors.make_error(f"send at most {limits.SERVED_OUTCOMES:,} outcomes at once")
    events, problems = [], []
    for number, row in enumerate(rows):
        try:
            if not isinstance(row, dict):
                raise ValueError('an outcome is an object, as in {"id": ..., "outcome": true}')
            if not isinstance(said := row.get("outcome"), bool | None) and said not in _WORDS:
                why = 'it must be true or false, or else "right" or "wrong"'
                problems.append((locate_error(value, number, "outcome"), why, "value_error"))
                continue
            sent = schemas.Outcome.model_validate(row)
            if (sent.outcome, sent.correction, sent.action) == (None, None, None):
                raise ValueError("give an outcome, a correction or an action")
            events.append(outcome_import.parse_outcome_event(**vars(sent)))
        except ValidationError as error:
            found = error.errors(include_url=False, include_input=False)
            problems += [
                (locate_error(value, number, *e["loc"]), e["msg"], e["type"]) for e in found
            ]
        except ValueError as error:
            problems.append((locate_error(value, number), str(error), "value_error"))
    if problems:
        raise http_errors.make_validation_error(problems)
    return events
