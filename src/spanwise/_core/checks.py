"""Checks of arguments that several operations share. Values on a device are never read back."""

import math
import numbers
import operator
import sys
from typing import Any

import torch
from torch import Tensor

from spanwise._core.dtypes import FLOATS
from spanwise._runtime.transforms import refuse_tangent

MAX_TOKENS = 2**24
MAX_DIM = 512
"""The widest head of attention."""
MAX_LATENT_DIM = 576
_MAX_SLOTS = 2**31 - 1
_LEAST_FLOAT32, _WIDEST_CAP = 2.0**-126, 2.0**60


def count(name: str, value: Any) -> int:
    """A whole number that is not negative."""
    try:
        number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if number < 0:
        raise ValueError(f"{name} is {number}, and must be at least 0")
    return number


def positive_count(name: str, value: Any) -> int:
    if (isinstance(value, int) and value < 0) or (value := count(name, value)) == 0:
        raise ValueError(f"{name} is {value}, and must be at least 1")
    return value


def token_count(name: str, value: Any) -> int:
    number = count(name, value)
    if number > MAX_TOKENS:
        raise ValueError(f"{name} is {number:,} tokens, over the limit of {MAX_TOKENS:,}")
    return number


def check_slot_count(name: str, k: Tensor) -> None:
    """Kernels number the keys of a whole batch, or of a whole cache, in 32 bits."""
    if (slots := k.shape[0] * k.shape[1]) > _MAX_SLOTS:
        raise ValueError(f"{name} has {slots:,} keys in all, over the limit of {_MAX_SLOTS:,}")


def is_readable(tensor: Tensor) -> bool:
    """Whether looking at the values costs neither a wait for a device nor a graph break."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def refuse(name: str, values: Tensor, is_bad: Tensor, rule: str) -> None:
    """Raises for the first bad element of a readable tensor."""
    if is_bad.any():
        index = is_bad.nonzero()[0].tolist()
        raise ValueError(f"{name}{index if index else ''} is {values[tuple(index)].tolist()}, but {rule}")


def is_dtensor(x: Any) -> bool:
    if type(x) is Tensor:
        return False
    # That module is slow to import, and whoever has a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def refuse_dtensor(name: str, x: Any) -> None:
    if is_dtensor(x):
        raise TypeError(
            f"{name} is a DTensor, and must be a plain tensor here: pass its to_local() or its full_tensor(). "
            "attention, sparse_attention and compat.sdpa take DTensors, if q, k and v all are"
        )


def check_are_tensors(**tensors: Any) -> None:
    for name, x in tensors.items():
        if type(x) is not Tensor:
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
            refuse_dtensor(name, x)
        refuse_tangent(name, x)


def check_on_one_device(**tensors: Any) -> None:
    check_are_tensors(**tensors)
    first_name, first = next(iter(tensors.items()))
    for name, x in tensors.items():
        if x is not first and x.device != first.device:
            raise ValueError(f"{name} is on {x.device}, and must be on {first_name}'s device, {first.device}")


def check_dtype(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if x.dtype not in dtypes:
        raise TypeError(f"{name} is {x.dtype}, and must be {' or '.join(str(dtype) for dtype in dtypes)}")


def check_layout(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], **sizes: int | None) -> None:
    """`sizes` names the axes. None allows any size."""
    check_dtype(name, x, dtypes)
    shape = x.shape
    fits = len(shape) == len(sizes)
    for axis, size in enumerate(sizes.values()):
        fits = fits and (size is None or size == shape[axis])
    if not fits:
        axes = ", ".join(axis if size is None else f"{axis} {size}" for axis, size in sizes.items())
        raise ValueError(f"{name} has shape {list(x.shape)}, and must be [{axes}]")


def check_sinks(sinks: Any, like: Tensor) -> None:
    """`like` is q, or an output."""
    if sinks is None:
        return
    check_are_tensors(sinks=sinks)
    if sinks.dtype not in FLOATS:
        raise TypeError(f"sinks is {sinks.dtype}, and must be a floating-point tensor")
    if sinks.shape != like.shape[-2:-1]:
        raise ValueError(f"sinks has shape {list(sinks.shape)}, and needs one logit for each head: [{like.shape[-2]}]")
    if sinks.device != like.device:
        raise ValueError(f"sinks is on {sinks.device}, and must be on {like.device} with the other tensors")


def check_slopes(slopes: Any, q: Tensor, batch: int, heads: int) -> None:
    check_on_one_device(q=q, alibi_slopes=slopes)
    if slopes.dtype not in FLOATS:
        raise TypeError(f"alibi_slopes is {slopes.dtype}, and must be a floating-point tensor")
    if slopes.shape != (heads,) and slopes.shape != (batch, heads):
        shapes = f"[heads {heads}] or [batch {batch}, heads {heads}]"
        raise ValueError(f"alibi_slopes has shape {list(slopes.shape)}, and must be {shapes}")
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes requires a gradient, and Spanwise computes none for it; pass its detach()")


def check_scale(scale: Any) -> None:
    if not -math.inf < check_number("scale", scale) < math.inf:
        raise ValueError(f"scale is {scale}, and must be finite")


def scale_or_default(scale: Any, q: Tensor) -> float:
    if scale is None:
        return 1 / math.sqrt(q.shape[3])
    check_scale(scale)
    return float(scale)


def check_out_dtype(out_dtype: Any, dtype: torch.dtype) -> None:
    """`dtype` is q's."""
    if out_dtype is not None and out_dtype not in (dtype, torch.float32):
        raise TypeError(f"out_dtype is {out_dtype}, and must be q's {dtype} or torch.float32")


def with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """The kernels scale a row's largest score, and a hidden -inf, which holds for a positive scale only."""
    if scale >= _LEAST_FLOAT32:
        return q, scale
    return (-q, -scale) if scale <= -_LEAST_FLOAT32 else (q * scale, 1.0)


def cap_in_range(softcap: float, dtype: torch.dtype) -> float | None:
    """One that float32 can divide by. In float32 no larger cap changes a score, and no smaller one a weight."""
    if not 0 < check_number("softcap", softcap) < math.inf:
        raise ValueError(f"softcap is {softcap}, and must be positive and finite, or None for no cap")
    if dtype == torch.float64:
        return float(softcap)
    return None if softcap > _WIDEST_CAP else max(float(softcap), 1 / _WIDEST_CAP)


def check_number(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")
    return value
