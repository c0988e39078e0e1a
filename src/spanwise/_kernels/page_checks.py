"""Checks that the calls on a paged cache share. Values are read only where they are on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import MAX_TOKENS, check_layout, check_on_one_device, count, is_readable, refuse
from spanwise._kernels.sharding import Sharding

INTEGERS = (torch.int32, torch.int64)
_MOST_INTERLEAVED = 2**16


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
