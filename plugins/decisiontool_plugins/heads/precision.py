"""The number type that a backbone computes in."""

from contextlib import AbstractContextManager
from typing import Literal, TypeAlias

import torch

from decisiontool.learning.inference import get_device

Precision: TypeAlias = Literal["auto", "float32", "bfloat16", "float16"]


def resolve_dtype(precision: Precision) -> torch.dtype:
    if precision != "auto":
        named: torch.dtype = getattr(torch, precision)
        return named
    if get_device().type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def autocast(dtype: torch.dtype, where: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(where.type, dtype, enabled=dtype != torch.float32)
