"""Sends one query to an OpenAI-compatible endpoint or to a Python function.

No error's own text is passed on, because a provider may quote the key or the case in it.
"""

import asyncio
import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from decisiontool.errors import InputError
from decisiontool.llm import prompts
from decisiontool.llm.prompts import LlmQuery
from decisiontool.llm.settings import LlmFunction, LlmSettings

TIMEOUT, RATE_LIMITED, ERROR = "timeout", "rate_limited", "error"
TIMEOUT_MESSAGE = "it didn't answer in time. Raise --llm-timeout, or lower --llm-concurrency"

_REFUSED_BODY = (400, 422)
# Whether to send a schema, and whether to send a temperature. Some models refuse either one.
_REQUEST_FORMS = ((True, True), (True, False), (False, True), (False, False))
_ADVICE = {
    401: "Check the API key",
    403: "Check the API key",
    429: "Lower --llm-concurrency, or check your quota",
    404: "Check --llm-url, which usually ends in /v1, and --llm-model",
}


class Completion(NamedTuple):
    reply: object
    input_tokens: int | None = None
    output_tokens: int | None = None


class LlmCallError(Exception):
    """A call gave no reply. The message is safe to show."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class LlmBackend(Protocol):
    def complete(self, query: LlmQuery) -> Completion:
        """Return the model's reply, or raise `LlmCallError`. Any thread may call this."""


class EndpointBackend:
    def __init__(self, settings: LlmSettings) -> None:
        import openai  # Slow to import.

        key = os.environ.get(settings.api_key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{settings.api_key_env} must be printable ASCII, to fit in a header.")
        self._settings, self._forms = settings, list(_REQUEST_FORMS)
        # A retry could be billed twice, and a redirect would send the case to another host.
        self._client = openai.OpenAI(
            base_url=settings.url,
            api_key=key or "none",
            timeout=settings.timeout,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def complete(self, query: LlmQuery) -> Completion:
        import openai

        try:
            response = self._send(query)
        except openai.APITimeoutError:
            raise LlmCallError(TIMEOUT, TIMEOUT_MESSAGE) from None
        except openai.APIStatusError as error:
            status = error.status_code
            message = ". ".join(filter(None, [f"it gave status {status}", _ADVICE.get(status)]))
            raise LlmCallError(RATE_LIMITED if status == 429 else ERROR, message) from None
        except openai.APIConnectionError:
            raise LlmCallError(ERROR, "it can't be reached. Check --llm-url") from None
        reply, usage = None, getattr(response, "usage", None)
        # The client doesn't validate a response, so any part of it may be missing.
        with suppress(AttributeError, LookupError, TypeError):
            reply = response.choices[0].message.content
        counts = (getattr(usage, name, None) for name in ("prompt_tokens", "completion_tokens"))
        return Completion(reply, *map(_parse_count, counts))

    def _send(self, query: LlmQuery) -> Any:
        """Try each form of request until one is accepted, and keep to it. Refusals are free."""
        import openai

        *others, last = self._forms
        for form in others:
            try:
                return self._post(query, form)
            except openai.APIStatusError as error:
                if error.status_code not in _REFUSED_BODY:
                    raise
        return self._post(query, last)

    def _post(self, query: LlmQuery, form: tuple[bool, bool]) -> Any:
        settings, (has_schema, has_temperature) = self._settings, form
        body: dict[str, Any] = {"messages": prompts.build_messages(query, settings.prompt)}
        if has_schema:
            body["response_format"] = prompts.build_response_format(query)
        if has_temperature:
            body["temperature"] = 0
        response = self._client.chat.completions.create(
            model=settings.model or "", extra_body=settings.parameters, **body
        )
        self._forms = [form, *(other for other in _REQUEST_FORMS if other != form)]
        return response


class FunctionBackend:
    """Calls `function(state, options)`, with `question` and `fields` if it names them."""

    def __init__(self, function: LlmFunction) -> None:
        self._function, self._parameters = function, set[str]()
        with suppress(ValueError):  # A built-in function may have no signature.
            self._parameters = set(list(inspect.signature(function).parameters)[2:])

    def complete(self, query: LlmQuery) -> Completion:
        described = {x.name: x.description for x in query.field.options if x.description}
        question = query.question | ({"descriptions": described} if described else {})
        extras = {"question": question, "fields": dict(query.structured)}
        extras = {name: value for name, value in extras.items() if name in self._parameters}
        reply = self._function(query.state, query.names, **extras)
        if inspect.iscoroutine(reply):
            reply = asyncio.run(reply)
        if not isinstance(reply, Mapping):
            return Completion(reply)
        counts = map(reply.get, ("input_tokens", "output_tokens"))
        return Completion(reply.get("answer"), *map(_parse_count, counts))


def _parse_count(value: object) -> int | None:
    return int(value) if isinstance(value, int) and 0 <= value < 2**31 else None
