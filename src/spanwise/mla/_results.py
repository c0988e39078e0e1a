"""A row's way out of a kernel: straight to the result, or as a piece that `_merge.py` joins with the others."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided
from spanwise._kernels.softmax import LN2, LOG2E, finite_or_zero


class Stats(NamedTuple):
    """Of each row, in base 2."""

    top: tl.tensor
    """Its largest score."""
    base: tl.tensor
    """Its weights are exp2(score - base). This is at most `top`, and -inf if no key was seen."""
    total: tl.tensor
    """Their sum."""


class Outputs(NamedTuple):
    out: tl.tensor
    lse: tl.tensor
    top: tl.tensor
    sinks: tl.tensor
    """None for no sinks."""


class Pieces(NamedTuple):
    """A worker leaves at most two: the end of a sequence that it took over, and the start of one that it hands on."""

    sums: tl.tensor
    """float32 [rows of a sequence, slots, V_DIM]."""
    stats: tl.tensor
    """float32 [rows of a sequence, slots, 3]: `Stats`. A sequence's pieces have neighbouring slots."""
    labels: tl.tensor
    """int32 [a worker's two, 4]: a sequence's count of pieces or 0, its number, its first slot, this piece's turn."""


class Rows(NamedTuple):
    """A *sequence* is the rows that share their keys: all of a batch entry's, or under sparse attention one token's."""

    tokens: tl.tensor
    heads: tl.tensor
    count: tl.tensor
    """The rows of a sequence."""


@triton.jit
def split_rows(shape: Rows, sequence: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(batch entry, token, head)."""
    # Unsigned division is the shorter.
    rows, heads, tokens = rows.to(tl.uint32), shape.heads.to(tl.uint32), shape.tokens.to(tl.uint32)
    token = sequence.to(tl.uint32) * (shape.count.to(tl.uint32) // heads) + rows // heads
    return (token // tokens).to(tl.int64), (token % tokens).to(tl.int32), (rows % heads).to(tl.int32)


@triton.jit
def locate_rows(q: Strided, shape: Rows, sequence: tl.tensor, rows: tl.tensor) -> tl.tensor:
    entry, token, head = split_rows(shape, sequence, rows)
    return q.data + (entry * q.batch_stride + token.to(tl.int64) * q.token_stride + head.to(tl.int64) * q.head_stride)


@triton.jit
def close_result(outputs: Outputs, shape: Rows, sequence: tl.tensor, rows: tl.tensor, stats: Stats) -> tl.tensor:
    """Stores the rows' statistics. Returns the factors for `weigh`."""
    top, base, total = stats
    entry, token, head = split_rows(shape, sequence, rows)
    shift, whole, exists = finite_or_zero(base), total, rows < shape.count
    if outputs.sinks is not None:
        whole += tl.exp2(tl.load(outputs.sinks + head) * LOG2E - shift)
    index = (entry * shape.heads + head) * shape.tokens + token
    tl.store(outputs.lse + index, (shift + tl.log2(total)) * LN2, exists)
    # A maximum passes over NaN, and the total does not.
    tl.store(outputs.top + index, tl.where(total == total, top * LN2, total), exists)
    return tl.where(total == 0, 0.0, 1 / whole)


@triton.jit
def row_index(shape: Rows, sequence: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return sequence.to(tl.int64) * shape.count + rows


@triton.jit
def piece_index(slots: tl.tensor, slot: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return rows.to(tl.int64) * slots + slot


@triton.jit
def close_piece(pieces: Pieces, index: tl.tensor, exists: tl.tensor, stats: Stats) -> None:
    for field in tl.static_range(3):
        tl.store(pieces.stats + 3 * index + field, stats[field], exists)


@triton.jit
def weigh(sums: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """A row that sees nothing is 0, even if a key that is hidden from it holds NaN."""
    return tl.where(factors == 0, 0.0, sums * factors)


@triton.jit
def store_sums(
    to: tl.tensor, index: tl.tensor, exists: tl.tensor, dims: tl.tensor, sums: tl.tensor, V_DIM: tl.constexpr
) -> None:
    """To the output at a `row_index`, or to the pieces at a `piece_index`. The tensors broadcast."""
    tl.store(to + index * V_DIM + dims, sums.to(to.dtype.element_ty), exists & (dims < V_DIM))
