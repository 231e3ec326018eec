"""Authenticates requests, limits the load, and gives every response a request id."""

import hashlib
import hmac
import ipaddress
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from decisiontool.errors import shorten_error
from decisiontool.server import limits
from decisiontool.server.http_errors import ApiError, translate_exception
from decisiontool.server.metrics import CLIENT_GONE_STATUS, ServerMetrics

REQUEST_ID_HEADER = "x-typesafe-request-id"
COUNT_BYTES_KEY = "decisiontool.count_bytes"
"""The scope's key for a function that counts further bytes that the request holds in memory."""
PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")
"""These paths reveal nothing about the workspace, so they need no key and are never queued."""
METRICS_PATH = "/metrics"
"""This path needs the key. It is never refused for load, which is when it is needed most."""

_REQUEST_ID_BYTES = REQUEST_ID_HEADER.encode()
_AUTH_ERROR = "authentication_error"
_RATE_LIMIT_ERROR = "rate_limit_error"


def make_json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


class AdmissionMiddleware:
    """Refuses a request that has no valid key or would overload the server, and renders errors."""

    def __init__(
        self,
        app: ASGIApp,
        key: str | None,
        max_waiting: int,
        metrics: ServerMetrics,
        warn: Callable[[str], None],
    ) -> None:
        self._app, self._max_waiting, self._metrics, self._warn = app, max_waiting, metrics, warn
        self._key = None if key is None else _digest(key)
        self._waiting = self._bytes = 0
        metrics.in_progress.set_function(lambda: self._waiting)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path, began = scope["path"], time.perf_counter()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                if not any(name == _REQUEST_ID_BYTES for name, _ in message["headers"]):
                    header = (_REQUEST_ID_BYTES, secrets.token_hex(8).encode())
                    message["headers"] = [*message["headers"], header]
                self._metrics.count_request(path, message["status"], time.perf_counter() - began)
            await send(message)

        try:
            if path not in PUBLIC_PATHS:
                self._authenticate(Headers(scope=scope))
            if path in PUBLIC_PATHS or path == METRICS_PATH:
                await self._app(scope, receive, send_with_id)
            else:
                await self._run_within_limits(scope, receive, send_with_id)
        except ClientDisconnect:
            self._metrics.count_request(path, CLIENT_GONE_STATUS, time.perf_counter() - began)
        except Exception as error:
            if (refusal := translate_exception(error)).status == 500:
                self._warn(f"Unexpected {type(error).__name__}: {shorten_error(error)}.")
            # The traceback's frames hold the body, in a cycle that is seldom collected.
            error.__traceback__ = error.__context__ = None
            detail = {"detail": refusal.detail}
            response = make_json_response(detail, refusal.status, refusal.headers)
            await response(scope, receive, send_with_id)

    def _authenticate(self, headers: Headers) -> None:
        if self._key is None:
            _require_loopback(headers)
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not key.strip():
            raise ApiError("send the API key, as in Authorization: Bearer KEY", 403, _AUTH_ERROR)
        # Digests all have the same length, so timing doesn't reveal the key's length either.
        if not hmac.compare_digest(_digest(key.strip()), self._key):
            raise ApiError("the API key is wrong", 401, _AUTH_ERROR)

    async def _run_within_limits(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the request, and count it and its bytes towards the limits until it ends."""
        if self._waiting >= self._max_waiting:
            raise ApiError("too many requests are waiting; retry shortly", 429, _RATE_LIMIT_ERROR)
        request_bytes = 0

        def count_bytes(size: int) -> None:
            nonlocal request_bytes
            request_bytes, self._bytes = request_bytes + size, self._bytes + size
            if size and self._bytes > limits.BODY_BYTES_IN_FLIGHT:
                message = "too many large requests are waiting; retry shortly"
                raise ApiError(message, 429, _RATE_LIMIT_ERROR)

        async def receive_and_count() -> Message:
            message = await receive()
            count_bytes(len(message.get("body", b"")))
            return message

        scope[COUNT_BYTES_KEY] = count_bytes
        self._waiting += 1
        try:
            await self._app(scope, receive_and_count, send)
        finally:
            self._waiting, self._bytes = self._waiting - 1, self._bytes - request_bytes


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


@lru_cache(maxsize=16)
def _is_loopback_url(url: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(url).hostname)
    return False


def _require_loopback(headers: Headers) -> None:
    """Refuse a request whose Host or Origin header isn't a loopback name.

    With no key, any web page could reach the server through the user's browser. A form does so
    with its own Origin, and DNS rebinding with its own Host.
    """
    urls = ["//" + headers.get("host", "localhost"), headers.get("origin", "//localhost")]
    if all(map(_is_loopback_url, urls)):
        return
    message = (
        "with no API key, this server answers only under a loopback name, and not to web pages "
        "from elsewhere. Start it with DECISIONTOOL_API_KEY set"
    )
    raise ApiError(message, 403, _AUTH_ERROR)
