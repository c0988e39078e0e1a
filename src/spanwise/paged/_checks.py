"""Checks of the paged calls' arguments. Values are read only where they are on the host."""

import functools
import operator

import torch
from torch import Tensor

from spanwise._core.checks import MAX_DIM, check_layout, is_readable, refuse
from spanwise._core.dtypes import FLOATS
from spanwise._kernels.page_checks import check_batch, check_lengths, check_raggedness
from spanwise._kernels.torch_fp8 import E4M3
from spanwise.paged._problem import FP8_LABELS, Options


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
    check_raggedness(q, is_ragged)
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
    batch = check_batch(q, lengths, cu_seqlens_q, draft_mask)

    def first_seen() -> Tensor:
        queries = torch.full_like(lengths, q.shape[1]) if cu_seqlens_q is None else cu_seqlens_q.diff()
        first = 0 if options.window is None else lengths.long() - queries - options.window
        return torch.where(queries > 0, first, lengths.long())

    check_lengths(lengths, block_table, k_cache, batch, options.sharding, first_seen=first_seen)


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
