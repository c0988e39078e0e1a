"""Checks of the paged calls' arguments. Values are read only where they are on the host."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import MAX_DIM, check_dtype, check_layout, check_number, is_readable, refuse
from spanwise._core.dtypes import FLOATS
from spanwise._kernels.page_checks import INTEGERS, check_lengths
from spanwise.paged._problem import E4M3, FP8_LABELS, Options

_FLOAT32 = torch.finfo(torch.float32)


def check_caches(k_cache: Tensor, v_cache: Tensor) -> None:
    check_layout("k_cache", k_cache, (*FLOATS, *FP8_LABELS), pages=None, page_size=None, kv_heads=None, dim=None)
    pages, page_size, kv_heads, _ = k_cache.shape
    dtypes = FP8_LABELS if k_cache.dtype in FP8_LABELS else (k_cache.dtype,)
    check_layout("v_cache", v_cache, dtypes, pages=pages, page_size=page_size, kv_heads=kv_heads, v_dim=None)
    if page_size == 0 or kv_heads == 0:
        raise ValueError(f"k_cache has shape {list(k_cache.shape)}, and needs a page size and a KV head of at least 1")
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if not 1 <= cache.shape[3] <= MAX_DIM:
            raise ValueError(f"{name} has dim {cache.shape[3]}, and it must be from 1 to {MAX_DIM}")


def check_fits(name: str, x: Tensor, cache_name: str, cache: Tensor, **leading: int | None) -> None:
    """Of q, k or v. `leading` names its axes up to the heads."""
    check_layout(name, x, FLOATS, **leading, dim=cache.shape[3])
    if cache.dtype not in (x.dtype, *FP8_LABELS):
        raise TypeError(f"{cache_name} is {cache.dtype}, and must match {name}'s {x.dtype}, or be {E4M3}")


def check_queries(q: Tensor, k_cache: Tensor, is_ragged: bool, world_size: int) -> None:
    if q.ndim == (4 if is_ragged else 3):
        shapes = "[tokens, heads, dim] with cu_seqlens_q, and [batch, queries, heads, dim] without"
        raise ValueError(f"q has shape {list(q.shape)}, and must be {shapes}")
    leading = {"tokens": None} if is_ragged else {"batch": None, "queries": None}
    check_fits("q", q, "k_cache", k_cache, **leading, heads=None)
    if q.shape[-2] * world_size % k_cache.shape[2]:
        heads = f"{q.shape[-2]} heads" + f" on each of {world_size} ranks" * (world_size > 1)
        raise ValueError(f"q has {heads}, which must be a multiple of k_cache's {k_cache.shape[2]} KV heads")


def check_requests(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None,
    draft_mask: Tensor | None,
    options: Options,
) -> None:
    """The tensors that describe each request."""
    batch = q.shape[0]
    if cu_seqlens_q is not None:
        check_layout("lengths", lengths, INTEGERS, batch=None)
        batch = lengths.shape[0]
        _check_boundaries(cu_seqlens_q, batch, q.shape[0])
    if draft_mask is not None:
        _check_draft_mask(draft_mask, batch, q.shape[1] if cu_seqlens_q is None else None)

    def first_seen() -> Tensor:
        queries = torch.full_like(lengths, q.shape[1]) if cu_seqlens_q is None else cu_seqlens_q.diff()
        first = 0 if options.window is None else lengths.long() - queries - options.window
        return torch.where(queries > 0, first, lengths.long())

    check_lengths(lengths, block_table, k_cache, batch, options.sharding, first_seen=first_seen)


def _check_boundaries(cu_seqlens_q: Tensor, batch: int, tokens: int) -> None:
    check_layout("cu_seqlens_q", cu_seqlens_q, INTEGERS, boundaries=batch + 1)
    if is_readable(cu_seqlens_q):
        refuse("cu_seqlens_q", cu_seqlens_q, cu_seqlens_q[:1] != 0, "it must be 0")
        falls = cu_seqlens_q < torch.cat((cu_seqlens_q[:1], cu_seqlens_q[:-1]))
        rule = f"it must be from the boundary before it to q's {tokens} tokens"
        refuse("cu_seqlens_q", cu_seqlens_q, falls | (cu_seqlens_q > tokens), rule)


def _check_draft_mask(draft_mask: Tensor, batch: int, queries: int | None) -> None:
    """With ragged queries it may have any size."""
    entries = 1 if draft_mask.ndim and draft_mask.shape[0] == 1 else batch
    size = draft_mask.shape[1] if queries is None and draft_mask.ndim == 3 else queries
    check_layout("draft_mask", draft_mask, (torch.bool,), batch=entries, queries=size, keys=size)


def check_cache_scale(name: str, scale: Tensor | None, number: Any, cache: Tensor) -> float:
    """A scale is given as one of the two. Returns the number, or 1."""
    if scale is None and number is None:
        return 1.0
    if cache.dtype not in FP8_LABELS:
        raise ValueError(f"{name} is for an FP8 cache, and this one is {cache.dtype}; leave it out")
    if scale is None:
        if not _FLOAT32.tiny <= check_number(name, number) <= _FLOAT32.max:
            raise ValueError(f"{name} is {number}, and must be positive and finite in float32")
        return float(number)
    check_dtype(name, scale, (torch.float32,))
    if scale.ndim > 1 or (scale.numel() != 1 and scale.numel() != cache.shape[2]):
        raise ValueError(
            f"{name} has shape {list(scale.shape)}, and must be one value, or one for each KV head: [{cache.shape[2]}]"
        )
    if is_readable(scale):
        refuse(name, scale, ~((scale > 0) & (scale < math.inf)), "it must be positive and finite")
    return 1.0


def check_out(out: Tensor | None, out_dtype: Any, q: Tensor, v_dim: int) -> torch.dtype:
    """Returns the output's dtype."""
    dtypes = (q.dtype,) if q.dtype == torch.float32 else (q.dtype, torch.float32)
    if out_dtype is not None and out_dtype not in dtypes:
        raise TypeError(f"out_dtype is {out_dtype}, and must be q's {q.dtype} or torch.float32")
    if out is None:
        return out_dtype or q.dtype
    check_dtype("out", out, dtypes if out_dtype is None else (out_dtype,))
    if tuple(out.shape) != (*q.shape[:-1], v_dim):
        raise ValueError(f"out has shape {list(out.shape)}, and must be {[*q.shape[:-1], v_dim]}")
    check_writable("out", out)
    return out.dtype


def check_writable(name: str, x: Tensor) -> None:
    if x.numel() and any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise ValueError(f"{name} has strides {list(x.stride())}, so its elements share memory; it cannot be written")


def is_aligned(x: Tensor) -> bool:
    """Whether each run along the last axis is contiguous, at a multiple of 16 bytes."""
    *strides, last = x.stride()
    # The stride of an axis of size 1 is arbitrary.
    steps = (stride * x.itemsize for size, stride in zip(x.shape, strides, strict=False) if size > 1)
    return last == 1 and functools.reduce(operator.or_, steps, x.data_ptr()) % 16 == 0


def check_slots(slots: Tensor, cache: Tensor) -> None:
    if is_readable(slots):
        pages, page_size = cache.shape[:2]
        rule = f"it must be below {pages * page_size}: the cache has {pages} pages of {page_size}"
        refuse("slots", slots, slots.long() >= pages * page_size, rule)
