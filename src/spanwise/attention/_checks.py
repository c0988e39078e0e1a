"""Checks of `attention`'s arguments. They never read a tensor's values."""

import numbers
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import (
    MAX_DIM,
    MAX_TOKENS,
    check_are_tensors,
    token_count,
)
from spanwise._core.dtypes import FLOATS
from spanwise.masks._mask import Mask

_LAYOUT = "tensors are [batch, tokens, heads, dim]"


def check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_are_tensors(q=q, k=k, v=v)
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
    if not isinstance(mask, Mask):
        raise TypeError(f"mask must be a Mask, not {type(mask).__name__}; Mask.from_dense converts a bool tensor")
    (batch, heads, _), q_len, k_len = mask._plan.data.shape, mask._plan.q_len, mask._plan.k_len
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


def check_seed(seed: Any) -> None:
    if isinstance(seed, Tensor):
        if seed.numel() != 1 or seed.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"seed is a {seed.dtype} tensor of shape {list(seed.shape)}, and must hold one integer")
    elif seed is not None:
        if not isinstance(seed, (int, numbers.Integral)):
            raise TypeError(f"seed must be an int or a tensor that holds one, not {seed!r}")
        if not -(2**63) <= int(seed) < 2**64:
            raise ValueError(f"seed is {seed}, and must fit in 64 bits")
