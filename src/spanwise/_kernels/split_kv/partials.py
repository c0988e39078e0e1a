"""A row's way out of a kernel: straight to the result, or as a partial that `combine.py` joins with the others."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided
from spanwise._kernels.softmax import LN2, LOG2E, finite_or_zero


class Stats(NamedTuple):
    """Of each row, in base 2."""

    row_max: tl.tensor
    """Its largest score."""
    base: tl.tensor
    """Its weights are exp2(score - base). This is at most `row_max`, and -inf if no key was seen."""
    row_sum: tl.tensor
    """Their sum."""


# The words of a record in `Partials.stats`, in the order of `Stats`.
ROW_MAX, BASE, ROW_SUM, STATS_WORDS = map(tl.constexpr, range(4))

# The words of a record in `Partials.metadata`.
SPLIT_COUNT = tl.constexpr(0)
"""The splits of its sequence, or 0 if the record is unused."""
SEQUENCE = tl.constexpr(1)
FIRST_PARTIAL = tl.constexpr(2)
"""The number of the sequence's first partial. Its others follow."""
SPLIT_INDEX = tl.constexpr(3)
"""Which of the sequence's splits this is."""
METADATA_WORDS = tl.constexpr(4)

INVARIANT_OFFSET = tl.constexpr(0)
"""The `metadata_offset` under batch invariance, and only then: each CTA has one split, so it needs no second record."""


class Outputs(NamedTuple):
    out: tl.tensor
    """[batch, tokens, heads, V_DIM], contiguous."""
    lse: tl.tensor
    row_max: tl.tensor
    """Both are float32 [batch, heads, tokens], contiguous, and in base e. `row_max` may be None."""
    sinks: tl.tensor
    """None for no sinks."""


class Partials(NamedTuple):
    """A CTA leaves at most two: the end of a sequence that it took over, and the start of one that it hands on."""

    acc: tl.tensor
    """float32 [rows of a sequence, max_partials, V_DIM]: the weighted sums of values, not yet normalised."""
    stats: tl.tensor
    """float32 [rows of a sequence, max_partials, STATS_WORDS]: `Stats`."""
    metadata: tl.tensor
    """int32 [metadata_offset + ctas, METADATA_WORDS]: a record for each partial.

    That of a sequence's first split is at `metadata_offset + cta`, and that of a later one at `cta`. The offset is
    `ctas`, or INVARIANT_OFFSET.
    """


class Rows(NamedTuple):
    """A *sequence* is the rows that share their keys: all of a batch entry's, or under sparse attention one token's."""

    tokens: tl.tensor
    heads: tl.tensor
    count: tl.tensor
    """The rows of a sequence."""


# Ragged queries have `extents`, int32 [sequences, EXTENT_WORDS]: each sequence's rows among all those of the output.
# `Rows.count` is then the most that one may have.
FIRST_ROW, ROW_COUNT, EXTENT_WORDS = map(tl.constexpr, range(3))


@triton.jit
def read_extent(extents: tl.tensor, shape: Rows, sequence: tl.tensor) -> tuple[tl.tensor, Rows]:
    """(a sequence's first row, the output up to its last). The functions below take that as sequence 0."""
    extent = extents + EXTENT_WORDS * sequence.to(tl.int64)
    first = tl.load(extent + FIRST_ROW)
    return first, Rows(shape.tokens, shape.heads, first + tl.load(extent + ROW_COUNT))


@triton.jit
def unravel_rows(shape: Rows, sequence: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(batch entry, token, head)."""
    # Unsigned division is the shorter.
    rows, heads, tokens = rows.to(tl.uint32), shape.heads.to(tl.uint32), shape.tokens.to(tl.uint32)
    token = sequence.to(tl.uint32) * (shape.count.to(tl.uint32) // heads) + rows // heads
    return (token // tokens).to(tl.int64), (token % tokens).to(tl.int32), (rows % heads).to(tl.int32)


@triton.jit
def locate_heads(q: Strided, entry: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return q.data + (entry * q.batch_stride + token.to(tl.int64) * q.token_stride + head.to(tl.int64) * q.head_stride)


@triton.jit
def locate_rows(q: Strided, shape: Rows, sequence: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return locate_heads(q, *unravel_rows(shape, sequence, rows))


@triton.jit
def close_heads(
    outputs: Outputs, shape: Rows, entry: tl.tensor, token: tl.tensor, head: tl.tensor, exists: tl.tensor, stats: Stats
) -> tl.tensor:
    """Stores the rows' statistics. Returns the factors for `normalize`."""
    row_max, base, row_sum = stats
    shift, denominator = finite_or_zero(base), row_sum
    if outputs.sinks is not None:
        denominator += tl.exp2(tl.load(outputs.sinks + head) * LOG2E - shift)
    index = (entry * shape.heads + head) * shape.tokens + token
    tl.store(outputs.lse + index, (shift + tl.log2(row_sum)) * LN2, exists)
    if outputs.row_max is not None:
        # A maximum ignores NaN, and the sum does not.
        tl.store(outputs.row_max + index, tl.where(row_sum == row_sum, row_max * LN2, row_sum), exists)
    return tl.where(row_sum == 0, 0.0, 1 / denominator)


@triton.jit
def close_result(outputs: Outputs, shape: Rows, sequence: tl.tensor, rows: tl.tensor, stats: Stats) -> tl.tensor:
    """`close_heads`, for rows of a sequence."""
    return close_heads(outputs, shape, *unravel_rows(shape, sequence, rows), rows < shape.count, stats)


@triton.jit
def row_index(shape: Rows, sequence: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return sequence.to(tl.int64) * shape.count + rows


@triton.jit
def partial_index(max_partials: tl.tensor, partial: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return rows.to(tl.int64) * max_partials + partial


@triton.jit
def close_partial(partials: Partials, index: tl.tensor, exists: tl.tensor, stats: Stats) -> None:
    for field in tl.static_range(STATS_WORDS):
        tl.store(partials.stats + STATS_WORDS * index + field, stats[field], exists)


@triton.jit
def normalize(acc: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """A row that sees nothing is 0, even if a key that is hidden from it holds NaN."""
    return tl.where(factors == 0, 0.0, acc * factors)


@triton.jit
def store_acc(
    to: tl.tensor, index: tl.tensor, exists: tl.tensor, dims: tl.tensor, acc: tl.tensor, V_DIM: tl.constexpr
) -> None:
    """To the output at a `row_index`, or to the partials at a `partial_index`. The tensors broadcast."""
    tl.store(to + index * V_DIM + dims, acc.to(to.dtype.element_ty), exists & (dims < V_DIM))
