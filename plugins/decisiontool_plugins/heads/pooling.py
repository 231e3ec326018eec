"""Pooling token states into one vector, with the modes and names of sentence-transformers."""

from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

Pooling: TypeAlias = Literal[
    "mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"
]
MODES = get_args(Pooling)


def pool(mode: str, hidden: Tensor, lengths: Tensor, skipped: int) -> Tensor:
    """Pool [chunks, tokens, size], padded on the right, without the first `skipped` tokens."""
    positions = torch.arange(hidden.shape[1], device=hidden.device)
    rows, last = torch.arange(len(hidden), device=hidden.device), lengths - 1
    first = last.clamp(max=skipped)
    if mode in ("cls", "lasttoken"):
        return hidden[rows, first if mode == "cls" else last]
    mask = ((positions >= first[:, None]) & (positions <= last[:, None]))[:, :, None]
    if mode == "max":
        return hidden.masked_fill(~mask, -torch.inf).amax(dim=1)
    weights = mask * (positions[:, None] + 1) if mode == "weightedmean" else mask
    total = weights.sum(dim=1)
    return (hidden * weights).sum(dim=1) / (total.sqrt() if "sqrt" in mode else total)
