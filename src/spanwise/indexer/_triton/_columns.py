"""How a chunk's scores lie in scratch memory. A row has a *column* for each key that it may see, in the keys' order.

Keys come in *pages*: a cache's, or a mask's tiles. A table lists the pages for each *band* of neighbouring rows, so
the tiles that a mask hides take no columns. A column holds an *ordinal*: 32 unsigned bits that rise as the score falls.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spanwise.masks._plan_reader import TILE

HIDDEN = tl.constexpr(-1)
"""The ordinal of a key that the row does not see."""
_NAN = tl.constexpr(0x7FFFFFFF)
LAST_ORDINAL = tl.constexpr(0xFFFFFFFE)
"""No seen key has a higher one."""
COLUMN_UNIT = tl.constexpr(32)
"""A row's columns are written up to a multiple of this."""
COLUMN_ARGUMENTS = ["tokens", "band", "table_width", "page_size"]


class Columns(NamedTuple):
    """A kernel takes these one by one."""

    ordinals: Tensor
    """int32 [rows, pitch]. The pitch is a multiple of TILE."""
    counts: Tensor
    """int32 [rows]. One out of range is clamped."""
    table: Tensor
    """int32 [entries, bands, table_width]."""
    pitch: int
    tokens: int
    """Of each of the chunk's batch entries."""
    band: int
    table_width: int
    page_size: int | None
    """None for a mask's tiles."""


@triton.jit
def size_of(page_size: tl.tensor) -> tl.tensor:
    return tl.cast(TILE, tl.int32) if page_size is None else page_size


@triton.jit
def pages_of(table: tl.tensor, row: tl.tensor, tokens: tl.tensor, band: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Points at a row's list of pages."""
    return table + (row // tokens * tl.cdiv(tokens, band) + row % tokens // band).to(tl.int64) * width


@triton.jit
def clamped(counts: tl.tensor, table_width: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(counts, 0), table_width * size_of(page_size))


@triton.jit
def keys_at(pages: tl.tensor, page_size: tl.tensor, columns: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The keys of some columns, or their slots in a cache. It is -1 for one that does not exist."""
    size, columns = tl.cast(size_of(page_size), tl.uint32), columns.to(tl.uint32)
    index = columns // size
    page = tl.load(pages + index, exists, 0)
    return tl.where(exists, page * size.to(tl.int32) + (columns - index * size).to(tl.int32), -1)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def head_terms(products: tl.tensor, weights: tl.tensor, is_head: tl.tensor, IS_PADDED: tl.constexpr) -> tl.tensor:
    """The heads that pad a block have a q of zeros, which an infinite key would turn into NaN."""
    return relu(tl.where(is_head, products, 0.0) if IS_PADDED else products) * weights


@triton.jit
def score_bits(scores: tl.tensor) -> tl.tensor:
    """Equal scores get equal bits."""
    return tl.where(scores == scores, tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True)), _NAN)


@triton.jit
def ordinals_of(bits: tl.tensor) -> tl.tensor:
    """Of a float32's bits. NaN comes first, and no score as HIDDEN."""
    return bits ^ (~(bits >> 31) & 0x7FFFFFFF)
