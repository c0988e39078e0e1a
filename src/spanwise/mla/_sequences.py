"""The sequences of split-KV, as both GPU back ends read them.

They are the call's own, and `lists` is empty. Or its queries are ragged, and they are the blocks of a `Schedule`: then
`lists` is that and the draft mask's size, and `lengths` is its key counts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.pages import Pages, counting_locally
from spanwise._kernels.split_kv.lists import SPLIT_BLOCKS, Block, read_block
from spanwise._kernels.split_kv.partials import Rows, read_extent
from spanwise._kernels.split_kv.ranges import Range, Split, next_split, open_listed_range, open_range


class Place(NamedTuple):
    """Where a sequence's rows lie. The functions of `partials.py` take its rows plus `origin`, with the other two."""

    shape: Rows
    sequence: tl.tensor
    origin: tl.tensor


@triton.jit
def _counting(lists: tl.tuple, pages: Pages) -> Pages:
    """For the key counts, which in a list are local already."""
    return counting_locally(pages, True) if len(lists) else pages


@triton.jit
def open_sequences(
    lists: tl.tuple,
    pages: Pages,
    lengths: tl.tensor,
    extra: tl.tuple,
    sequences: tl.tensor,
    cta: tl.tensor,
    ctas: tl.tensor,
    metadata_offset: tl.tensor,
    offsets: tl.tensor,
    KEYS: tl.constexpr,
) -> Range:
    """`open_range`. With a list, `sequences` is its capacity. `extra` is as in `_sources.py`."""
    if len(lists):
        size, local = tl.load(lists[0].sizes + SPLIT_BLOCKS), _counting(lists, pages)
        kv_range = open_listed_range(local, lengths, size, sequences, cta, ctas, metadata_offset, offsets, KEYS)
    elif len(extra):
        kv_range = open_range(pages, extra[0].lengths, sequences, cta, ctas, metadata_offset, offsets, KEYS)
    else:
        kv_range = open_range(pages, lengths, sequences, cta, ctas, metadata_offset, offsets, KEYS)
    return kv_range


@triton.jit
def next_of(
    lists: tl.tuple, pages: Pages, lengths: tl.tensor, extra: tl.tuple, kv_range: Range, KEYS: tl.constexpr
) -> tuple[Split, Range]:
    """`next_split`."""
    return next_split(_counting(lists, pages), extra[0].lengths if len(extra) else lengths, kv_range, KEYS)


@triton.jit
def place_of(lists: tl.tuple, shape: Rows, sequence: tl.tensor) -> Place:
    if len(lists):
        origin, extent = read_extent(lists[0].extents, shape, sequence)
        place = Place(extent, sequence * 0, origin)
    else:
        place = Place(shape, sequence, sequence * 0)
    return place


@triton.jit
def table_row_of(lists: tl.tuple, table: tl.tensor, pages: Pages, sequence: tl.tensor) -> tl.tensor:
    request = read_block(lists[0], sequence).request if len(lists) else sequence
    return table + request.to(tl.int64) * pages.table_width


@triton.jit
def block_of(lists: tl.tuple, lengths: tl.tensor, shape: Rows, sequence: tl.tensor) -> Block:
    """For dense attention."""
    if len(lists):
        block = read_block(lists[0], sequence)
    else:
        zero = sequence * 0
        block = Block(sequence, zero, zero, shape.tokens, tl.maximum(tl.load(lengths + sequence), 0) - shape.tokens)
    return block


@triton.jit
def queries_of(block: Block, shape: Rows, rows: tl.tensor) -> tl.tensor:
    """Among those of the request. A row that does not exist gets one that does."""
    return tl.minimum(block.first_query + rows // shape.heads, block.queries - 1)


@triton.jit
def draft_rows(lists: tl.tuple, drafts: tl.tensor, block: Block, queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(pointers to some queries' rows of the draft mask, whether it applies to their request)."""
    size = lists[1] if len(lists) else block.queries
    return drafts + (block.request.to(tl.int64) * size + queries) * size, block.queries <= size
