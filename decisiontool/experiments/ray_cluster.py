"""Training and answering on a Ray cluster. Only this process ever opens the store."""

import logging
import os
import secrets
import shutil
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch
from urllib.parse import urlsplit

from decisiontool.context import Context, get_cache_folder, note
from decisiontool.errors import DecisionToolError, InputError, format_count, shorten_error
from decisiontool.events import OnEvent
from decisiontool.experiments import ray_tasks
from decisiontool.experiments.ray_tasks import RayTask, RayTaskResult
from decisiontool.experiments.thread_scheduler import ThreadScheduler
from decisiontool.learning.head import AnyHead
from decisiontool.learning.paths import checkpoint_folders
from decisiontool.learning.trainer import executor, resume
from decisiontool.learning.trainer.executor import FitTask
from decisiontool.learning.trainer.loop import FitResult
from decisiontool.schema.records import Record
from decisiontool.stats.scores import FieldLogits

LOCAL = "local"

_LOOPBACK = "127.0.0.1"
_MAX_CONCURRENT_CELLS = 64
_SECONDS_TO_CONNECT = 10
_NO_TELEMETRY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_PROMPT_ENABLED": "0",
    # Or it would copy the working folder, workspace and all, to every worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Despite its name, this is what keeps Ray on loopback on any system. Without it, Ray opens a socket
# towards a public name server to learn the machine's address, and listens on every interface.
_LOOPBACK_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class RayExecutor:
    def __init__(
        self, ray: Any, cpus: int, shared_cache: Path | None, turns: ThreadScheduler
    ) -> None:
        self._ray, self._cache, self._turns = ray, shared_cache, turns
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.size = {kind: int(sum(n.get(kind, 0) for n in nodes)) for kind in ("CPU", "GPU")}
        if 0 < (most := max(int(node.get("CPU", 0)) for node in nodes)) < cpus:
            raise InputError(f"--cpus-per-cell is {cpus}, and no node has more than {most}.")
        # More than fit, so that workers needn't wait for us, and a cluster that grows sees demand.
        self.max_concurrent_cells = min(
            2 * (self.size["GPU"] or self.size["CPU"] // cpus) + 2, _MAX_CONCURRENT_CELLS
        )
        self._task = ray.remote(num_cpus=cpus, num_gpus=min(self.size["GPU"], 1))(_carry_out)

    def fit(self, training: FitTask, folder: Path, on_event: OnEvent) -> FitResult:
        returned = self._send(ray_tasks.pack_training_task(training), on_event)
        for path in checkpoint_folders(folder):  # An interrupted try's.
            shutil.rmtree(path)
        (folder / resume.SNAPSHOT_FILE).unlink(missing_ok=True)
        executor.unpack_folder(returned.files, folder)
        return cast(FitResult, returned.result)

    def answer(self, head: AnyHead, records: Sequence[Record]) -> FieldLogits:
        parcel = ray_tasks.pack_inference_task(head, records)
        return cast(FieldLogits, self._send(parcel, head.resources.on_event).result)

    def _send(self, parcel: RayTask, on_event: OnEvent) -> RayTaskResult:
        task = self._task.remote(parcel, self._cache)
        with self._turns.yield_turn():
            while not self._ray.wait([task], timeout=0.5)[0]:
                if self._turns.stopping.is_set():
                    raise KeyboardInterrupt
        try:
            returned: RayTaskResult = self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            last = str(getattr(error, "cause", None) or error).strip().splitlines() or [""]
            raise DecisionToolError(
                f"A Ray worker failed: {last[-1][:300].rstrip('.')}. Each needs this version of "
                "decisiontool, and enough memory: --cpus-per-cell makes fewer cells share a node."
            ) from error
        for caution in returned.cautions:
            on_event(caution)
        if isinstance(returned.result, DecisionToolError):
            raise returned.result
        return returned


def _carry_out(parcel: RayTask, shared_cache: Path | None) -> RayTaskResult:
    return parcel.run(shared_cache)


@contextmanager
def open_executor(
    context: Context, address: str, cpus: int, turns: ThreadScheduler
) -> Iterator[RayExecutor]:
    with connect_to_ray(address) as ray:
        own_cache = get_cache_folder(context).absolute() if address == LOCAL else None
        cluster = RayExecutor(ray, cpus, own_cache, turns)
        cores = format_count(cluster.size["CPU"], "core")
        gpus = format_count(cluster.size["GPU"], "GPU")
        note(context, f"The Ray cluster has {cores} and {gpus}.")
        yield cluster


@contextmanager
def connect_to_ray(address: str) -> Iterator[Any]:
    """Ray reads these settings as it is imported, so that happens here."""
    host = None if address in (LOCAL, "auto") else _reachable(address)
    on_loopback = address == LOCAL or host in (_LOOPBACK, "localhost", "::1")
    with ExitStack() as stack:
        stack.enter_context(
            patch.dict(os.environ, _NO_TELEMETRY_ENV | (_LOOPBACK_ENV if on_loopback else {}))
        )
        if address == LOCAL:  # Or Ray would leave one in the user's home.
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        import ray
        from ray._private import node, ray_constants

        if ray.is_initialized():
            if address != "auto":
                raise InputError("This process is on a Ray cluster already. Use the address auto.")
            yield ray
            return
        given: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if on_loopback:
            stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        if address == LOCAL:
            # With its dashboard and usage statistics off, Ray still starts their process, which
            # asks cloud metadata servers where it runs. So does its search for TPUs.
            stack.enter_context(patch.object(node.Node, "start_api_server"))
            given |= {"include_dashboard": False, "resources": {"TPU": 0}}
        stack.callback(ray.shutdown)
        try:
            ray.init(address, **given)
        except Exception as error:
            raise DecisionToolError(
                f"Can't use Ray at {address}: {shorten_error(error)}."
            ) from error
        yield ray


def _reachable(address: str) -> str:
    """Its host. Ray itself would go on trying for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, and not {address!r}.")
    try:
        socket.create_connection((host, port), _SECONDS_TO_CONNECT).close()
    except OSError as error:
        why = error.strerror or shorten_error(error)
        raise DecisionToolError(f"No Ray cluster answers at {address}: {why}.") from None
    return host
