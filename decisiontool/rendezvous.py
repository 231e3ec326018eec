"""Provides `accelerate launch --rdzv_backend loopback`, for processes on one machine.

torch's own rendezvous backends listen on every network interface, and this one listens only on
loopback. Any program that imports torch's launcher also imports this module by entry point, so the
module's imports are lazy.
"""

from collections.abc import Callable
from typing import Any

NAME = "loopback"

_ADDRESS = "127.0.0.1"


def get_handler_factory() -> Callable[[Any], Any]:
    return _create_handler


def _create_handler(parameters: Any) -> Any:
    import socket

    from torch.distributed import TCPStore  # type: ignore[attr-defined]
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    class LoopbackRendezvous(StaticTCPRendezvous):
        def get_backend(self) -> str:
            return NAME

    if parameters.max_nodes != 1:
        raise ValueError(f"--rdzv_backend {NAME} is for one machine. Leave it out for several.")
    listener = socket.create_server((_ADDRESS, 0))
    port = listener.getsockname()[1]
    handler = LoopbackRendezvous(_ADDRESS, port, 0, 1, parameters.run_id, timeout=600)
    handler._store = TCPStore(
        _ADDRESS, port, 1, True, handler.timeout, master_listen_fd=listener.detach()
    )
    return handler
