"""What every request passes first and last: who may ask, how many at once, and the request id."""

import hashlib
import hmac
import ipaddress
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from decisiontool import limits
from decisiontool.errors import shorten_error
from decisiontool.server import http_errors
from decisiontool.server.http_errors import ApiError

REQUEST_ID_HEADER = "x-typesafe-request-id"
COUNT_BYTES_KEY = "decisiontool.weigh"
"""In a request's scope: call it with the size of anything else that the request holds."""
PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")
"""They show nothing of the workspace, so they need no key, and never wait for a turn."""


def make_json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


def make_error_response(refusal: ApiError) -> Response:
    return make_json_response({"detail": refusal.detail}, refusal.status, refusal.headers)


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


class AdmissionMiddleware:
    def __init__(
        self, app: ASGIApp, key: str | None, most_waiting: int, warn: Callable[[str], None]
    ) -> None:
        self._app, self._most_waiting, self._warn = app, most_waiting, warn
        self._key = None if key is None else _digest(key)
        self._waiting = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def identified(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = Headers(raw=message["headers"])
                if REQUEST_ID_HEADER not in own:
                    made = (REQUEST_ID_HEADER.encode(), secrets.token_hex(8).encode())
                    message["headers"] = [*own.raw, made]
            await send(message)

        try:
            if scope["path"] in PUBLIC_PATHS:
                await self._app(scope, receive, identified)
            else:
                self._admit(Headers(scope=scope))
                await self._counted(scope, receive, identified)
        except ClientDisconnect:
            return None
        except Exception as error:
            if (refusal := http_errors.translate_exception(error)).status == 500:
                self._warn(f"Unexpected {type(error).__name__}: {shorten_error(error)}.")
            await make_error_response(refusal)(scope, receive, identified)
        return None

    def _admit(self, headers: Headers) -> None:
        if self._key is None:
            _check_local(headers)
        else:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not given.strip():
                why = "send the API key, as in Authorization: Bearer KEY"
                raise http_errors.make_typed_error(403, "authentication_error", why)
            # Digests are all of one length, so the time says nothing of the key's either.
            if not hmac.compare_digest(_digest(given.strip()), self._key):
                challenge = {"www-authenticate": "Bearer"}
                raise http_errors.make_typed_error(
                    401, "authentication_error", "the API key is wrong", challenge
                )
        if self._waiting >= self._most_waiting:
            raise http_errors.make_rate_limit_error(
                "too many requests are waiting; try again shortly"
            )

    async def _counted(self, scope: Scope, receive: Receive, send: Send) -> None:
        own = 0

        def weigh(size: int) -> None:
            nonlocal own
            own, self._bytes = own + size, self._bytes + size
            if size and self._bytes > limits.BODY_BYTES_IN_FLIGHT:
                raise http_errors.make_rate_limit_error(
                    "too many large requests are waiting; try again shortly"
                )

        async def weighed() -> Message:
            message = await receive()
            weigh(len(message.get("body", b"")))
            return message

        scope[COUNT_BYTES_KEY] = weigh
        self._waiting += 1
        try:
            await self._app(scope, weighed, send)
        finally:
            self._waiting, self._bytes = self._waiting - 1, self._bytes - own


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _check_local(headers: Headers) -> None:
    """With no key, any web page could reach loopback through the user's browser: by a form, which
    names its origin, or by pointing its own host name here."""
    named = ["//" + headers.get("host", "localhost"), headers.get("origin", "//localhost")]
    with suppress(ValueError):
        if all(is_loopback(urlsplit(each).hostname) for each in named):
            return
    raise http_errors.make_typed_error(
        403,
        "authentication_error",
        "with no API key, this server answers only under a loopback name, and not to web pages "
        "from elsewhere. Start it with DECISIONTOOL_API_KEY set",
    )
