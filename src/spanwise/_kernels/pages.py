"""How a kernel finds tokens in a paged cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spanwise._core.checks import MAX_TOKENS
from spanwise._kernels.blocks import Strided
from spanwise._kernels.sharding import Sharding


class Pages(NamedTuple):
    """A kernel takes these one by one, since Triton compiles anew for the values inside a tuple."""

    count: tl.tensor
    size: tl.tensor
    table_width: tl.tensor
    """The width of the block table, or of the indices."""
    rank: tl.tensor
    world_size: tl.tensor
    interleave: tl.tensor


class TwoLists(NamedTuple):
    """The lengths of sequences that are each one token's two lists of slots. The second list starts a tile.

    Counts are by batch entry, and a list that has none is full. The first list's width is `Pages.table_width`.
    """

    first_counts: tl.tensor
    has_first_counts: tl.tensor
    second_counts: tl.tensor
    has_second_counts: tl.tensor
    second_width: tl.tensor
    tokens: tl.tensor
    """Of a batch entry."""


_TILE = tl.constexpr(64)
"""A multiple of the keys in any tile over `TwoLists`."""
_FULL = tl.constexpr(MAX_TOKENS)

PAGE_ARGUMENTS = ["pages", "page_size", "table_width", "rank", "world_size", "interleave"]


def page_arguments(cache: Tensor, table: Tensor, sharding: Sharding) -> tuple[int, ...]:
    """The values of PAGE_ARGUMENTS, for a cache of [pages, page_size, ...] and its block table or indices."""
    return (*cache.shape[:2], table.shape[-1], *sharding)


@triton.jit
def local_count(pages: Pages, length: tl.tensor) -> tl.tensor:
    """`Sharding.local_count`, limited to what the block table can list."""
    count = tl.maximum(length, 0)
    if pages.world_size > 1:
        cycle = pages.interleave * pages.world_size
        last = tl.minimum(tl.maximum(count % cycle - pages.rank * pages.interleave, 0), pages.interleave)
        count = count // cycle * pages.interleave + last
    return tl.minimum(count, pages.table_width * pages.size).to(tl.int32)


@triton.jit
def counting_locally(pages: Pages, is_local: tl.tensor) -> Pages:
    """For `local_count` of lengths that may be local already."""
    count, size, table_width, rank, world_size, interleave = pages
    return Pages(count, size, table_width, rank, tl.where(is_local, 1, world_size), interleave)


@triton.jit
def global_position(pages: Pages, local: tl.tensor) -> tl.tensor:
    return (local // pages.interleave * pages.world_size + pages.rank) * pages.interleave + local % pages.interleave


@triton.jit
def locate(cache: Strided, pages: Pages, page: tl.tensor, offset: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(a pointer to each token, whether its page exists)."""
    at = cache.data + (page.to(tl.int64) * cache.batch_stride + offset.to(tl.int64) * cache.token_stride)
    return at, (page >= 0) & (page < pages.count)


@triton.jit
def look_up(pages: Pages, table_row: tl.tensor, keys: tl.tensor, count: tl.tensor, SPARSE: tl.constexpr) -> tl.tensor:
    """What a sequence's row of the block table, or of the indices, says of some keys. It is -1 from `count` on."""
    at = keys if SPARSE else (keys.to(tl.uint32) // pages.size.to(tl.uint32)).to(tl.int32)
    return tl.load(table_row + at, keys < count, -1)


@triton.jit
def page_and_offset(
    pages: Pages, entries: tl.tensor, keys: tl.tensor, SPARSE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For what `look_up` returned."""
    if SPARSE:
        # Unsigned division is the shorter.
        slots = entries.to(tl.uint64 if entries.dtype == tl.int64 else tl.uint32)
        page = (slots // pages.size.to(slots.dtype)).to(entries.dtype)
        page, offset = tl.where(entries < 0, -1, page), (entries - page * pages.size).to(tl.uint32)
    else:
        page, offset = entries, keys.to(tl.uint32) % pages.size.to(tl.uint32)
    return page, offset


@triton.jit
def locate_keys(
    cache: Strided, pages: Pages, entries: tl.tensor, keys: tl.tensor, SPARSE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`locate`, for what `look_up` returned."""
    return locate(cache, pages, *page_and_offset(pages, entries, keys, SPARSE))


@triton.jit
def _list_count(counts: tl.tensor, has_counts: tl.tensor, entry: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(counts + entry, has_counts != 0, _FULL), 0), width).to(tl.int32)


@triton.jit
def first_count(pages: Pages, lists: TwoLists, sequence: tl.tensor) -> tl.tensor:
    return _list_count(lists.first_counts, lists.has_first_counts, sequence // lists.tokens, pages.table_width)


@triton.jit
def second_start(first_count: tl.tensor) -> tl.tensor:
    return (first_count + (_TILE - 1)) & -_TILE


@triton.jit
def count_of_both(pages: Pages, lists: TwoLists, sequence: tl.tensor) -> tl.tensor:
    """With the gap between them."""
    second = _list_count(lists.second_counts, lists.has_second_counts, sequence // lists.tokens, lists.second_width)
    return second_start(first_count(pages, lists, sequence)) + second
