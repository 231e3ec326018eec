"""Chooses the floating-point type that a backbone computes in."""

from contextlib import AbstractContextManager

import torch

from decisiontool.learning.encoders.settings import Precision
from decisiontool.learning.inference import get_device

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def resolve_dtype(precision: Precision) -> torch.dtype:
    """Return the named type. `auto` is half precision on CUDA, and float32 elsewhere."""
    if precision != "auto":
        return _DTYPES[precision]
    if get_device().type != "cuda":
        return torch.float32
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def autocast(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
