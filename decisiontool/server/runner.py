"""Binds an address, and serves the API on it until the process is told to stop."""

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import uvicorn
from threadpoolctl import threadpool_limits

from decisiontool.context import Context
from decisiontool.errors import DecisionToolError, InputError
from decisiontool.server import limits
from decisiontool.server.metrics import ServerMetrics
from decisiontool.server.middleware import AdmissionMiddleware, is_loopback
from decisiontool.server.routes import create_app
from decisiontool.serving.pipeline import DecideConfig
from decisiontool.serving.service import DecisionService

_MIN_KEY_CHARACTERS = 16
# This outlasts the idle timeouts of clients and proxies, so none sends on a closing connection.
_KEEP_ALIVE_SECONDS = 75
# A request takes the interpreter's lock dozens of times. Beside a thread that is parsing a large
# body or emptying the inbox, it would wait for Python's default of 5 ms each time.
_THREAD_SWITCH_SECONDS = 0.0005


@dataclass(frozen=True)
class ServerInfo:
    """What `serve` prints once it is listening."""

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
    max_options: int,
    max_waiting: int,
    on_ready: Callable[[ServerInfo], None],
) -> None:
    """Serve until SIGINT or SIGTERM, then answer the requests already accepted, and stop."""
    decide_config.validate()
    # A language model that hangs must leave room for the cases that the head answers.
    decide_config = replace(decide_config, max_llm_waiting=(max_waiting + 1) // 2)
    if key is not None and not (key.isascii() and key.isprintable() and " " not in key):
        raise InputError("An API key must be printable ASCII with no spaces, to fit in a header.")
    # The socket is bound before the head loads, so that a port in use is reported at once.
    with (
        _bind(context, host, port, key) as listener,
        _limit_library_threads(),
        closing(DecisionService(context, decide_config)) as service,
    ):
        server = create_server(context, service, key, max_options, max_waiting)
        # A full garbage collection would otherwise walk every library's objects during a request.
        gc.collect()
        gc.freeze()
        sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
        # uvicorn raises a signal again once it has stopped. The default handler would then end the
        # process before the service is closed.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen(server.config.backlog)
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        live = service.deployment
        on_ready(ServerInfo(url, service.log_name, live.head_name, live.policy.version))
        server.run([listener])


@contextmanager
def _limit_library_threads() -> Iterator[None]:
    """Keep libraries' own threads from competing with the server's. Enter this before loading."""
    if "OMP_WAIT_POLICY" not in os.environ:
        # torch reads this on import. By default its idle threads spin 30 times as long, which
        # halves the server's speed while a training runs beside it.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # All requests would share the tokenizers' pool, where a short text waits behind long ones.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # NumPy's products are small here, and its threads spin after each one.
    with threadpool_limits(1, "blas"):
        yield


def create_server(
    context: Context, service: DecisionService, key: str | None, max_options: int, max_waiting: int
) -> uvicorn.Server:
    """Build the server for a service. Run it on a socket that is already bound."""
    metrics, warn = ServerMetrics(), partial(context.caution, code="requests_failing")
    app = create_app(service, max_options, metrics)
    app.add_middleware(AdmissionMiddleware, key, max_waiting, metrics, warn)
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
    return uvicorn.Server(config)


def _bind(context: Context, host: str, port: int, key: str | None) -> socket.socket:
    """Bind a socket, preferring IPv4. Any address but loopback needs an API key."""
    try:
        entries = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"--host {host!r} isn't an address. Try 127.0.0.1 or 0.0.0.0.") from None
    family, kind, protocol, _, address = min(entries, key=lambda entry: entry[0] != socket.AF_INET)
    if not is_loopback(str(address[0])):
        if key is None:
            raise InputError(
                f"Other machines can reach {host}, so it needs an API key. Set "
                "DECISIONTOOL_API_KEY to a long random word, such as `openssl rand -hex 24` prints."
            )
        if len(key) < _MIN_KEY_CHARACTERS:
            warning = f"An API key of under {_MIN_KEY_CHARACTERS} characters can be guessed."
            context.caution(warning, "short_api_key")
    listener = socket.socket(family, kind, protocol)
    try:
        if os.name != "nt":  # On Windows, this option would let two servers share a port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise DecisionToolError(
            f"Can't listen on {host} port {port}: {error.strerror}. Try another --port or --host."
        ) from None
    return listener
