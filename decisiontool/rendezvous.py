"""`accelerate launch --rdzv_backend loopback`: one machine's processes meet on loopback alone.

torch's own backends listen on every interface. It finds this one by entry point, in whatever
program imports its launcher, so nothing here is imported before it is asked for.
"""

from collections.abc import Callable
from typing import Any

NAME = "loopback"

_ADDRESS = "127.0.0.1"


def get_handler_factory() -> Callable[[Any], Any]:
    return _handler


def _handler(parameters: Any) -> Any:
    import socket

    from torch.distributed import TCPStore  # type: ignore[attr-defined]
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    class Loopback(StaticTCPRendezvous):
        def get_backend(self) -> str:
            return NAME

    if parameters.max_nodes != 1:
        raise ValueError(f"--rdzv_backend {NAME} is for one machine. Leave it out for several.")
    listener = socket.create_server((_ADDRESS, 0))
    port = listener.getsockname()[1]
    handler = Loopback(_ADDRESS, port, 0, 1, parameters.run_id, timeout=600)
    handler._store = TCPStore(
        _ADDRESS, port, 1, True, handler.timeout, master_listen_fd=listener.detach()
    )
    return handler
