"""The processes that `accelerate launch` starts, as one trainer.

The first leads: it alone runs the command, and so it alone writes. The others take its orders,
each of which is a part of training. In a process that is alone, nothing here does anything.

One batch's answers, from processes that each answered a part of it.
"""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, reduce
from torch import Tensor, nn
from torch.nn.functional import pad

from decisiontool.errors import TrainingError, shorten_error
from decisiontool.learning.head import Answers
from decisiontool.learning.inference import get_device
from decisiontool.stats.scores import Ints

T = TypeVar("T")

# The others wait while the leader reads data and scores checkpoints. If it dies, the launcher
# stops them.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass
class _ProcessState:
    rank: int = 0
    size: int = 1
    rows: tuple[slice, int] | None = None
    """While a share of a batch is answered: which of the batch's records, and how many it has."""


_process = _ProcessState()


def init_process_group() -> bool:
    """Wait for the others, and say whether this process leads."""
    if os.environ.get("MASTER_ADDR", "127.0.0.1") in ("127.0.0.1", "localhost", "::1"):
        # Or they would listen on whatever address the host's name resolves to.
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        for backend in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{backend}_SOCKET_IFNAME", loopback)
    on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    state = PartialState(cpu=on_cpu or not torch.cuda.is_available(), timeout=_COLLECTIVE_TIMEOUT)
    _process.rank, _process.size = state.process_index, state.num_processes
    return _process.rank == 0


def destroy_process_group() -> None:
    PartialState().destroy_process_group()


def world_size() -> int:
    return _process.size


def broadcast_task(what: object) -> None:
    """From the leader. None sends the others home."""
    if _process.size > 1:
        broadcast_object_list([what])


def receive_tasks() -> Iterator[Any]:
    while (what := broadcast_object_list([None])[0]) is not None:
        yield what


def run_on_all_ranks(work: Callable[[], T]) -> T:
    """Every process does `work`. If it fails in one it fails in all, so none is left waiting."""
    if _process.size == 1:
        return work()
    done = []
    gather_from_ranks(lambda: done.append(work()))
    return done[0]


def gather_from_ranks(work: Callable[[], T]) -> list[T]:
    """The same, giving every process's result."""
    if _process.size == 1:
        return [work()]
    try:
        result = work()
    except Exception as error:
        gather_object([(None, shorten_error(error))])
        raise error if _process.rank == 0 else TrainingError(shorten_error(error)) from None
    found = gather_object([(result, None)])
    for rank, (_, failure) in enumerate(found):
        if failure is not None:
            raise TrainingError(f"Process {rank} failed, so no run was stored: {failure}.")
    return [each for each, _ in found]


@contextmanager
def shard_batch(records: Ints) -> Iterator[Ints]:
    """This process's part of these records, which may be empty."""
    cuts = np.linspace(len(records), 0, _process.size + 1).astype(int)
    part = slice(len(records) - cuts[_process.rank], len(records) - cuts[_process.rank + 1])
    _process.rows = part, len(records)
    try:
        yield records[part]
    finally:
        _process.rows = None


def process_rank() -> int:
    return _process.rank


def draw_noise_like(rows: Tensor) -> Tensor:
    """Standard normal noise for a row of each record: the same, however many share the batch."""
    part, total = _process.rows or (slice(0, len(rows)), len(rows))
    if part.stop - part.start != len(rows):
        return torch.randn_like(rows)
    return torch.randn(total, *rows.shape[1:], dtype=rows.dtype, device=rows.device)[part]


def sum_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """One that no process has a gradient for keeps none, so the optimiser leaves it alone."""
    if _process.size == 1:
        return
    flat = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    used = flat[0].new_tensor([p.grad is not None for p in parameters])
    summed = reduce(torch.cat([*(each.flatten() for each in flat), used]), "sum")
    *gradients, used = summed.split([*(p.numel() for p in parameters), len(parameters)])
    for parameter, gradient, count in zip(parameters, gradients, used.tolist(), strict=True):
        parameter.grad = (
            gradient.view_as(parameter).to(parameter.dtype, copy=True) if count else None
        )


def forward_sharded(answer: Callable[[Ints], Answers], records: Ints) -> Answers:
    """Only this process's own rows have gradients. Yet the loss sees the whole batch, so one with
    a baseline or a variance over the batch is the same as in a single process."""
    if world_size() == 1:
        return answer(records)
    own: list[Answers] = []

    def work() -> Answers | None:
        with shard_batch(records) as part:
            if not len(part):
                with torch.no_grad():  # It draws what the others do, and so stays in step.
                    answer(records)
                return None
            own.append(answer(part))
        return _changed(own[0], lambda each: each.detach().cpu())

    found = [a and _changed(a, lambda each: each.to(get_device())) for a in gather_from_ranks(work)]
    found[process_rank()] = own[0] if own else None
    parts = [each for each in found if each is not None]
    width = max(each.mask.shape[1] for each in parts)
    logits, mask = (
        torch.cat([pad(table, (0, width - table.shape[1])) for table in tables])
        for tables in ([each.logits.float() for each in parts], [each.mask for each in parts])
    )
    defers = [each.defer for each in parts if each.defer is not None]
    return Answers(logits, mask, torch.cat(defers) if len(defers) == len(parts) else None)


def _changed(answers: Answers, change: Callable[[Tensor], Tensor]) -> Answers:
    defer = None if answers.defer is None else change(answers.defer)
    return Answers(change(answers.logits), change(answers.mask), defer)
