"""Binding an address, and serving on it until told to stop."""

import gc
import os
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import uvicorn

from decisiontool import limits
from decisiontool.context import Context, caution
from decisiontool.errors import DecisionToolError, InputError
from decisiontool.server.middleware import AdmissionMiddleware, is_loopback
from decisiontool.server.routes import create_app
from decisiontool.serving.pipeline import DecideConfig
from decisiontool.serving.service import DecisionService

_MIN_KEY_CHARACTERS = 16
# Longer than clients and proxies keep an idle connection, so that none sends on a closing one.
_KEEP_ALIVE_SECONDS = 75


@dataclass(frozen=True)
class ServerInfo:
    url: str
    log: str
    model: str
    policy: int


def serve(
    context: Context,
    decide_config: DecideConfig,
    *,
    host: str,
    port: int,
    key: str | None,
    most_options: int,
    most_waiting: int,
    on_ready: Callable[[ServerInfo], None],
) -> None:
    """On SIGINT or SIGTERM it answers the requests that it has taken, and then stops."""
    decide_config.checked_rule()
    if "OMP_WAIT_POLICY" not in os.environ:
        # torch reads it as it loads. Its idle threads otherwise spin for 30 times as long, which
        # halves the server's speed while a training runs beside it.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if key is not None and not (key.isascii() and key.isprintable() and " " not in key):
        raise InputError("An API key must be printable ASCII with no spaces, to fit in a header.")
    # Bound before the head loads, so that a port in use is found at once.
    with (
        _bound(context, host, port, key) as own,
        closing(DecisionService(context, decide_config)) as service,
    ):
        app = create_app(service, most_options)
        app.add_middleware(AdmissionMiddleware, key, most_waiting, partial(caution, context))
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=limits.BODY_SECONDS,
        )
        # A full collection would otherwise walk all of torch's objects in some request's time.
        gc.collect()
        gc.freeze()
        own.listen(config.backlog)
        address, port = own.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        now = service.status
        on_ready(ServerInfo(url, now.log, now.model, now.policy))
        uvicorn.Server(config).run([own])


def _bound(context: Context, host: str, port: int, key: str | None) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"--host {host!r} is no address. Try 127.0.0.1 or 0.0.0.0.") from None
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not is_loopback(str(address[0])):
        if key is None:
            raise InputError(
                f"Other machines can reach {host}, so it needs an API key. Set "
                "DECISIONTOOL_API_KEY to a long random word, such as `openssl rand -hex 24` prints."
            )
        if len(key) < _MIN_KEY_CHARACTERS:
            caution(
                context,
                f"An API key of under {_MIN_KEY_CHARACTERS} characters can be guessed.",
                "short_api_key",
            )
    own = socket.socket(family, kind, protocol)
    try:
        own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        own.bind(address)
    except OSError as error:
        own.close()
        raise DecisionToolError(
            f"Can't listen on {host} port {port}: {error.strerror}. Try another --port or --host."
        ) from None
    return own
