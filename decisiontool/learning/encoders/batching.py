"""Deduplicates, pads and batches the inputs of a head, which come in different lengths."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from decisiontool.learning.inference import batch_by_length
from decisiontool_runtime.arrays import Ints

T = TypeVar("T", bound=Hashable)


def pad_right(rows: Sequence[list[int]], value: int, device: torch.device) -> Tensor:
    """Pad on the right whatever the tokenizer prefers, because positions count from the left."""
    width = max(map(len, rows))
    return torch.tensor([row + [value] * (width - len(row)) for row in rows], device=device)


def padding_mask(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Return a [rows, longest] mask that is false where right-padded rows hold padding."""
    return torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average [rows, items, size] over the items. The [rows, items] mask may hold weights."""
    return (values * mask[:, :, None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def map_batches(compute: Callable[[Ints], Tensor], lengths: Sequence[int], budget: int) -> Tensor:
    """Call `compute` on index batches of similar length, and return its rows in input order."""
    batches = batch_by_length(np.array(lengths), budget)
    return torch.cat([compute(batch) for batch in batches])[np.argsort(np.concatenate(batches))]
