"""Checks of `attention`'s arguments, and those that other calls share. They never read a tensor's values."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from spanwise.attention._transforms import has_tangent
from spanwise.masks._checks import MAX_TOKENS, token_count
from spanwise.masks._mask import Mask
from spanwise.platform._choice import MAX_DIM, OPERATIONS

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_LAYOUT = "tensors are [batch, tokens, heads, dim]"


def is_under_autocast(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def autocast_dtype(x: Any) -> torch.dtype | None:
    """What autocast would make of an argument, or None if it leaves it alone."""
    if not is_under_autocast(x) or not x.is_floating_point() or x.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(x.device.type)


def check_are_tensors(**tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        # PyTorch would give a registered op's output a tangent of 0, with no error.
        if has_tangent(x):
            raise TypeError(f"{name} has a forward-mode tangent, but only reverse-mode derivatives are supported")


def check_no_tangent(*gradients: Tensor | None) -> None:
    """For a backward that calls a registered op. Its gradients have tangents if the loss had one."""
    for gradient in gradients:
        if gradient is not None:
            check_are_tensors(**{"the output's gradient": gradient})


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


def check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    dtype, device, q_shape, k_shape, v_shape = q.dtype, q.device, q.shape, k.shape, v.shape
    if dtype not in FLOATS:
        raise TypeError(f"q is {dtype}, and must be bfloat16, float16, float32 or float64")
    for name, x, shape in (("q", q, q_shape), ("k", k, k_shape), ("v", v, v_shape)):
        if len(shape) != 4:
            raise ValueError(f"{name} has shape {list(shape)}, and needs 4 axes; {_LAYOUT}")
        batch, length, _, dim = shape
        if x.dtype != dtype:
            raise TypeError(f"{name} is {x.dtype}, and must match q's {dtype}")
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}, and must be on q's device, {device}")
        if batch != q_shape[0]:
            raise ValueError(f"{name} has batch size {batch}, and must match q's {q_shape[0]}; {_LAYOUT}")
        if not 1 <= dim <= MAX_DIM:
            raise ValueError(f"{name} has head dim {dim}, and it must be from 1 to {MAX_DIM}; {_LAYOUT}")
        if length > MAX_TOKENS:
            token_count(f"{name}'s length", length)
    (_, _, heads, dim), (_, k_len, kv_heads, k_dim), (_, v_len, v_heads, _) = q_shape, k_shape, v_shape
    if k_dim != dim:
        raise ValueError(f"k has head dim {k_dim}, and must match q's {dim}; {_LAYOUT}")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads, which does not divide q's {heads}; {_LAYOUT}")
    if v_len != k_len or v_heads != kv_heads:
        raise ValueError(
            f"v has {v_len} tokens and {v_heads} heads, and must match k's {k_len} and {kv_heads}; {_LAYOUT}"
        )


def check_shards(q: Tensor, k: Tensor, shard: int, length: int) -> None:
    for name, x in (("q", q), ("k", k)):
        if x.shape[1] != shard:
            raise ValueError(
                f"{name} has {x.shape[1]} tokens, and needs the {shard} that placement.shard gives each rank "
                f"of {length}; {_LAYOUT}"
            )


def check_mask(mask: Any, q: Tensor, k: Tensor, global_length: int | None) -> None:
    """`global_length` is the placement's, if q and k are shards."""
    if mask is None:
        return
    if not isinstance(mask, Mask):
        raise TypeError(f"mask must be a Mask, not {type(mask).__name__}; Mask.from_dense converts a bool tensor")
    batch, heads, q_len, k_len = mask.shape
    if global_length is not None:
        if q_len != global_length or k_len != global_length:
            raise ValueError(
                f"mask is for {q_len} queries and {k_len} keys, but the placement has {global_length} tokens; "
                "pass the global mask"
            )
    elif q_len != q.shape[1] or k_len != k.shape[1]:
        raise ValueError(
            f"mask is for {q_len} queries and {k_len} keys, "
            f"but q has {q.shape[1]} tokens and k has {k.shape[1]}; {_LAYOUT}"
        )
    if batch != 1 and batch != q.shape[0]:
        raise ValueError(f"mask has batch size {batch}, and needs 1 or q's {q.shape[0]}")
    if heads != 1 and heads != k.shape[2] and heads != q.shape[2]:
        raise ValueError(f"mask has {heads} heads, and needs 1, k's {k.shape[2]} or q's {q.shape[2]}")
    if mask.device != q.device and mask.device.type != "cpu":
        raise ValueError(f"mask is on {mask.device}, but q is on {q.device}; move it with mask.to(q.device)")


def check_sinks(sinks: Any, like: Tensor) -> None:
    """`like` is q, or an output."""
    if sinks is None:
        return
    check_are_tensors(sinks=sinks)
    if sinks.dtype not in FLOATS:
        raise TypeError(f"sinks is {sinks.dtype}, and must be a floating-point tensor")
    if sinks.shape != like.shape[2:3]:
        raise ValueError(f"sinks has shape {list(sinks.shape)}, and needs one logit for each head: [{like.shape[2]}]")
    if sinks.device != like.device:
        raise ValueError(f"sinks is on {sinks.device}, and must be on {like.device} with the other tensors")


def check_options(q: Tensor, scale: Any, softcap: Any, dropout: Any, seed: Any, out_dtype: Any, backend: Any) -> None:
    if scale is not None:
        check_scale(scale)
    if softcap is not None and not 0 < _number("softcap", softcap) < math.inf:
        raise ValueError(f"softcap is {softcap}, and must be positive and finite, or None for no cap")
    if not 0 <= _number("dropout", dropout) < 1:
        raise ValueError(f"dropout is {dropout}, and must be at least 0 and below 1")
    if isinstance(seed, Tensor):
        if seed.numel() != 1 or seed.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"seed is a {seed.dtype} tensor of shape {list(seed.shape)}, and must hold one integer")
    elif seed is not None:
        if not isinstance(seed, (int, numbers.Integral)):
            raise TypeError(f"seed must be an int or a tensor that holds one, not {seed!r}")
        if not -(2**63) <= int(seed) < 2**64:
            raise ValueError(f"seed is {seed}, and must fit in 64 bits")
    if out_dtype is not None and out_dtype not in (q.dtype, torch.float32):
        raise TypeError(f"out_dtype is {out_dtype}, and must be q's {q.dtype} or torch.float32")
    check_backend(backend)


def check_scale(scale: Any) -> None:
    if not -math.inf < _number("scale", scale) < math.inf:
        raise ValueError(f"scale is {scale}, and must be finite")


def check_backend(backend: Any, operation: str = "attention") -> None:
    if backend is not None and backend not in OPERATIONS[operation]:
        kernels = ", ".join([f"'{name}'" for name in OPERATIONS[operation][:-1]])
        raise ValueError(f"backend is {backend!r}, and must be None, {kernels} or 'torch'")


def _number(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")
    return value
