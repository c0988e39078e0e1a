"""The floating-point dtypes, and what autocast does to them."""

import contextlib
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def is_under_autocast(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def autocast_dtype(x: Any) -> torch.dtype | None:
    """What autocast would make of an argument, or None if it leaves it alone."""
    if not is_under_autocast(x) or not x.is_floating_point() or x.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(x.device.type)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums, and of the op's LSE."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """`torch.autocast` raises on a device that does not support it, even when asked to turn it off."""
    is_on = torch.amp.autocast_mode.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def autocast(x: Tensor) -> Tensor:
    dtype = autocast_dtype(x)
    return x if dtype is None else x.to(dtype)


def autocast_for_cache(x: Tensor, cache: Tensor) -> Tensor:
    """A cache is never cast, so where it has a float dtype, that one wins."""
    dtype = autocast_dtype(x)
    if dtype is None or x.dtype not in FLOATS:
        return x
    return x.to(cache.dtype if cache.dtype in FLOATS else dtype)
