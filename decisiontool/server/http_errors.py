"""Errors, in the three forms that the System One API gives its `detail`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from decisiontool.errors import DecisionToolError, InputError
from decisiontool.serving.pipeline import TokenLimitError
from decisiontool.serving.service import UnknownModelError

_MAX_PROBLEMS = 20
_MAX_MESSAGE_CHARACTERS = 1000
RETRY_HEADERS = {"retry-after": "1"}


class ApiError(Exception):
    def __init__(self, status: int, detail: Any, headers: Mapping[str, str] | None = None) -> None:
        self.status, self.detail, self.headers = status, detail, dict(headers or {})


def make_error(why: str, status: int = 400) -> ApiError:
    return ApiError(status, why[:_MAX_MESSAGE_CHARACTERS])


def make_typed_error(
    status: int, kind: str, why: str, headers: Mapping[str, str] | None = None
) -> ApiError:
    return ApiError(status, {"error_type": kind, "message": why[:_MAX_MESSAGE_CHARACTERS]}, headers)


def make_usage_error(why: str, status: int = 400) -> ApiError:
    return make_typed_error(status, "api_usage_error", why)


def make_too_long_error(most: int) -> ApiError:
    why = f"the state and the questions come to more than {most:,} characters"
    return make_typed_error(400, "max_tokens_exceeded", why)


def make_rate_limit_error(why: str) -> ApiError:
    return make_typed_error(429, "rate_limit_error", why, RETRY_HEADERS)


def make_validation_error(problems: Iterable[tuple[Sequence[str | int], str, str]]) -> ApiError:
    """Each problem has its place in the body, its message and its type. Input is never echoed."""
    listed = [
        {
            "loc": [
                "body",
                *(x[:_MAX_MESSAGE_CHARACTERS] if isinstance(x, str) else x for x in place),
            ]
        }
        | {"msg": why[:_MAX_MESSAGE_CHARACTERS], "type": kind}
        for (place, why, kind), _ in zip(problems, range(_MAX_PROBLEMS), strict=False)
    ]
    return ApiError(422, listed)


def translate_exception(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UnknownModelError):
        return make_usage_error(error.summary)
    if isinstance(error, TokenLimitError):
        return make_typed_error(400, "max_tokens_exceeded", error.summary)
    if isinstance(error, InputError):
        return make_error(error.summary)
    if isinstance(error, DecisionToolError):
        return make_typed_error(503, "api_error", error.summary, RETRY_HEADERS)
    return make_typed_error(
        500, "api_error", f"unexpected {type(error).__name__}; see the server's stderr"
    )
