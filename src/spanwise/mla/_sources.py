"""Where a sequence's keys lie, as both GPU back ends find them.

A *source* is a cache, with the row of a table that lists keys in it. A sequence has one, or under sparse attention it
may have two: the keys of the extra cache then follow the others, from the start of a tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pages import Pages, TwoLists, first_count, locate, look_up, page_and_offset, second_start
from spanwise._kernels.split_kv.ranges import Split
from spanwise.mla._format import FORMS, Form

EXTRA_ARGUMENTS = ["has_counts", "has_extra_counts", "extra_pages", "extra_page_size", "extra_width"]
"""The integers that a kernel takes for the second source. It should specialise on none."""
_FORMS = tl.constexpr(FORMS)


class Extra(NamedTuple):
    """What a kernel knows of the second source. It keeps this in a tuple, which is empty if there is none."""

    lengths: TwoLists
    cache: Strided
    table: tl.tensor
    pages: tl.tensor
    page_size: tl.tensor


class Source(NamedTuple):
    cache: Strided
    pages: Pages
    table_row: tl.tensor
    """It is indexed by the sequence's count of keys, so the second starts before its row."""
    stop: tl.tensor
    """The keys from here on are another CTA's, or do not exist."""


class Tokens(NamedTuple):
    """A tile's keys."""

    data: tl.tensor
    scales: tl.tensor
    """Pointers to each one's first channel, and in a grouped FP8 cache to its first scale."""
    exists: tl.tensor


@triton.constexpr_function
def form_of(size: int) -> Form:
    return _FORMS.value[size]


@triton.jit
def open_sources(extra: tl.tuple, cache: Strided, pages: Pages, table_row: tl.tensor, split: Split) -> tl.tuple:
    """(source,), or (first, second, the second's first key)."""
    if len(extra):
        lengths, extra_cache, table, extra_pages, page_size = extra[0]
        count = first_count(pages, lengths, split.sequence)
        start = second_start(count)
        row = table + (split.sequence.to(tl.int64) * lengths.second_width - start)
        paging = Pages(extra_pages, page_size, lengths.second_width, pages.rank, pages.world_size, pages.interleave)
        first = Source(cache, pages, table_row, tl.minimum(split.stop, count))
        sources: tl.tuple = (first, Source(extra_cache, paging, row, split.stop), start)
    else:
        sources = (Source(cache, pages, table_row, split.stop),)
    return sources


@triton.jit
def source_of(sources: tl.tuple, first: tl.tensor) -> Source:
    """Of the tile that starts with that key."""
    if len(sources) == 1:
        source = sources[0]
    else:
        a, b, is_second = sources[0], sources[1], first >= sources[2]
        source = Source(
            Strided(*[tl.where(is_second, b.cache[field], a.cache[field]) for field in (0, 1, 2, 3, 4)]),
            Pages(*[tl.where(is_second, b.pages[field], a.pages[field]) for field in (0, 1, 2, 3, 4, 5)]),
            tl.where(is_second, b.table_row, a.table_row),
            tl.where(is_second, b.stop, a.stop),
        )
    return source


@triton.jit
def look_up_tile(sources: tl.tuple, first: tl.tensor, keys: tl.tensor, SPARSE: tl.constexpr) -> tl.tensor:
    """`keys` counts a tile's, from 0."""
    source = source_of(sources, first)
    return look_up(source.pages, source.table_row, keys + first, source.stop, SPARSE)


@triton.jit
def locate_tokens(cache: Strided, pages: Pages, page: tl.tensor, offset: tl.tensor, GROUPED: tl.constexpr) -> Tokens:
    """GROUPED is the bytes of a token in a grouped FP8 cache, and otherwise 0."""
    values, exists = locate(cache, pages, page, offset)
    scales = values
    if GROUPED > 0:
        AT: tl.constexpr = form_of(GROUPED).scales_at
        if form_of(GROUPED).has_scales_apart:
            scales += pages.size.to(tl.int64) * AT + offset.to(tl.int64) * (GROUPED - 2 * AT)
        else:
            scales += AT
    return Tokens(values, scales, exists)


@triton.jit
def locate_tile(
    sources: tl.tuple,
    first: tl.tensor,
    keys: tl.tensor,
    entries: tl.tensor,
    SPARSE: tl.constexpr,
    GROUPED: tl.constexpr = 0,
) -> Tokens:
    """For what `look_up_tile` returned."""
    source = source_of(sources, first)
    page, offset = page_and_offset(source.pages, entries, keys + first, SPARSE)
    return locate_tokens(source.cache, source.pages, page, offset, GROUPED)
