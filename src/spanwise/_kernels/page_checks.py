"""Checks that the calls on a paged cache share. Values are read only where they are on the host."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import (
    MAX_TOKENS,
    check_dtype,
    check_layout,
    check_number,
    check_on_one_device,
    check_out_dtype,
    count,
    is_readable,
    refuse,
)
from spanwise._kernels.sharding import Sharding

INTEGERS = (torch.int32, torch.int64)
_FLOAT32 = torch.finfo(torch.float32)
_MOST_INTERLEAVED = 2**16
_MOST_ROWS = 2**30
"""Lists of blocks count them in 32 bits."""


def check_tensors(**tensors: Any) -> None:
    """All are on the first one's device, and none needs a gradient."""
    check_on_one_device(**tensors)
    for name, x in tensors.items():
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and calls on a cache have none; call under torch.no_grad(), or detach it"
            )


def check_reach(name: str, table: Tensor, tokens_each: int) -> None:
    """The kernels count a sequence's keys in 32 bits."""
    if (tokens := table.shape[-1] * tokens_each) > MAX_TOKENS:
        raise ValueError(f"{name} lists {tokens:,} tokens in each row, over the limit of {MAX_TOKENS:,}")


def check_interleave(interleave: Any) -> int:
    if not 1 <= count("interleave", interleave) <= _MOST_INTERLEAVED:
        raise ValueError(f"interleave is {interleave}, and must be from 1 to {_MOST_INTERLEAVED:,}")
    return int(interleave)


def check_pages(block_table: Tensor, is_used: Tensor, cache: Tensor) -> None:
    is_bad = is_used & ((block_table < 0) | (block_table >= len(cache)))
    refuse("block_table", block_table, is_bad, f"a page in use must be one of the cache's {len(cache)}")


def check_lengths(
    lengths: Tensor,
    block_table: Tensor,
    cache: Tensor,
    batch: int,
    sharding: Sharding,
    name: str = "lengths",
    first_seen: Callable[[], Tensor] | None = None,
) -> None:
    """With their block table. `name` is what the caller calls them.

    `first_seen` gives the global position of the first key that each sequence reads. Earlier pages may be stale.
    """
    check_layout("block_table", block_table, INTEGERS, batch=batch, pages=None)
    check_layout(name, lengths, INTEGERS, batch=batch)
    if is_readable(lengths):
        width, page_size = block_table.shape[1], cache.shape[1]
        held, most = (
            sharding.local_count(lengths.long()),
            int(sharding.global_position(torch.tensor(width * page_size, device="cpu"))),
        )
        rule = f"it must be from 0 to {most}: block_table has {width} pages of {page_size} a sequence"
        refuse(name, lengths, (lengths < 0) | (held > width * page_size), rule)
        starts = torch.arange(width, device="cpu") * page_size
        is_used = starts < held[:, None]
        if first_seen is not None:
            first = sharding.local_count(first_seen().clamp(min=0))[:, None]
            is_used &= (starts + page_size > first) & (first < held[:, None])
        check_pages(block_table, is_used, cache)


def check_positions(positions: Tensor, block_table: Tensor, cache: Tensor, sharding: Sharding) -> None:
    if is_readable(positions):
        width, page_size = block_table.shape[1], cache.shape[1]
        end = int(sharding.global_position(torch.tensor(width * page_size, device="cpu")))
        rule = f"it must be below {end}: block_table has {width} pages of {page_size} a sequence"
        refuse("positions", positions, positions.long() >= end, rule)
        local, is_used = sharding.local_count(positions.long()), torch.zeros_like(block_table, dtype=torch.bool)
        is_stored = (positions >= 0) & (sharding.global_position(local) == positions)
        is_used[is_stored.nonzero()[:, 0], local[is_stored] // page_size] = True
        check_pages(block_table, is_used, cache)


def check_batch(q: Tensor, lengths: Tensor, cu_seqlens_q: Tensor | None, draft_mask: Tensor | None) -> int:
    """Returns the count of requests."""
    batch = q.shape[0]
    if cu_seqlens_q is not None:
        check_layout("lengths", lengths, INTEGERS, batch=None)
        batch = lengths.shape[0]
        check_layout("cu_seqlens_q", cu_seqlens_q, INTEGERS, boundaries=batch + 1)
        check_boundaries("cu_seqlens_q", cu_seqlens_q, "q", q.shape[0])
    if draft_mask is not None:
        _check_draft_mask(draft_mask, batch, q.shape[1] if cu_seqlens_q is None else None)
    return batch


def check_boundaries(name: str, cu_seqlens: Tensor, owner: str, tokens: int) -> None:
    """They cut up the `tokens` of the tensor that the caller calls `owner`."""
    if is_readable(cu_seqlens):
        refuse(name, cu_seqlens, cu_seqlens[:1] != 0, "it must be 0")
        falls = cu_seqlens < torch.cat((cu_seqlens[:1], cu_seqlens[:-1]))
        rule = f"it must be from the boundary before it to {owner}'s {tokens} tokens"
        refuse(name, cu_seqlens, falls | (cu_seqlens > tokens), rule)


def _check_draft_mask(draft_mask: Tensor, batch: int, queries: int | None) -> None:
    """With ragged queries it may have any size."""
    entries = 1 if draft_mask.ndim and draft_mask.shape[0] == 1 else batch
    size = draft_mask.shape[1] if queries is None and draft_mask.ndim == 3 else queries
    check_layout("draft_mask", draft_mask, (torch.bool,), batch=entries, queries=size, keys=size)


def check_cache_scale(name: str, scale: Tensor | None, number: Any, cache: Tensor) -> float:
    """A scale is given as one of the two. Returns the number, or 1."""
    if scale is None and number is None:
        return 1.0
    if cache.itemsize > 1:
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
    check_out_dtype(out_dtype, q.dtype)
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


def check_rows(q: Tensor) -> None:
    if (rows := math.prod(q.shape[:-1])) > _MOST_ROWS:
        raise ValueError(f"q has {rows:,} rows (tokens times heads), over the limit of {_MOST_ROWS:,}")


def check_raggedness(q: Tensor, is_ragged: bool) -> None:
    if q.ndim == (4 if is_ragged else 3):
        shapes = "[batch, tokens, heads, dim], or with cu_seqlens_q [tokens, heads, dim]"
        raise ValueError(f"q has shape {list(q.shape)}, and must be {shapes}")
