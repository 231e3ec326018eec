"""Defines the API's errors. Their `detail` is a sentence, a typed message or a list of problems."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from decisiontool.errors import DecisionToolError, InputError
from decisiontool.serving.request_size import TokenLimitError
from decisiontool.serving.scheduler import UnknownModelError

USAGE_ERROR = "api_usage_error"

_MAX_PROBLEMS = 20
_MAX_MESSAGE_CHARACTERS = 1000
_RETRY_SOON = {"retry-after": "1"}
_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY_SOON, 503: _RETRY_SOON}


class ApiError(Exception):
    """An error response. Its `detail` is the message, or with `error_type` an object with both."""

    def __init__(self, message: str, status: int = 400, error_type: str | None = None) -> None:
        self.status, self.headers = status, _HEADERS_BY_STATUS.get(status)
        self.detail: Any = _shorten(message)
        if error_type is not None:
            self.detail = {"error_type": error_type, "message": self.detail}


class InvalidBodyError(ApiError):
    """A body doesn't fit the schema. The response never echoes the values that were sent."""

    def __init__(self, problems: Iterable[tuple[Sequence[str | int], str, str]]) -> None:
        """Each problem is its location in the body, its message and its type."""
        super().__init__("", 422)
        self.detail = [
            {"loc": ["body", *map(_shorten, location)], "msg": _shorten(message), "type": kind}
            for location, message, kind in islice(problems, _MAX_PROBLEMS)
        ]


def _shorten(value: str | int) -> str | int:
    return value[:_MAX_MESSAGE_CHARACTERS] if isinstance(value, str) else value


def make_too_long_error(max_characters: int) -> ApiError:
    message = f"the state and the questions come to more than {max_characters:,} characters"
    return ApiError(message, 400, "max_tokens_exceeded")


def translate_exception(error: Exception) -> ApiError:
    """Return the response for any error. An unexpected error's message is not disclosed."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UnknownModelError):
        return ApiError(error.summary, 400, USAGE_ERROR)
    if isinstance(error, TokenLimitError):
        return ApiError(error.summary, 400, "max_tokens_exceeded")
    if isinstance(error, InputError):
        return ApiError(error.summary)
    if isinstance(error, DecisionToolError):
        return ApiError(error.summary, 503, "api_error")
    return ApiError(f"unexpected {type(error).__name__}; see the server's stderr", 500, "api_error")
