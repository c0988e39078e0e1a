"""A row's way out: straight to the result, or as a piece that a second kernel merges with the others."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise.attention._kernel_parts import INF, LN2, LOG2E, finite_or_zero


class Softmax(NamedTuple):
    top: tl.tensor
    """[rows]: the largest score so far, in base 2."""
    total: tl.tensor
    """[rows]: the sum of exp2(score - top)."""
    sums: tl.tensor
    """[rows, channels]: the values, under those weights."""


class Outputs(NamedTuple):
    out: tl.tensor
    lse: tl.tensor
    top: tl.tensor
    sinks: tl.tensor
    """None for no sinks."""


class Pieces(NamedTuple):
    """A worker leaves at most two: the end of a sequence that it took over, and the start of one that it hands on."""

    sums: tl.tensor
    """float32 [slots, rows of a sequence, V_DIM]."""
    stats: tl.tensor
    """float32 [slots, rows of a sequence, 2]: top and total."""
    handed_on: tl.tensor
    """int32 [workers, 2]: that second sequence, or -1, and the last worker that has a piece of it."""


class Rows(NamedTuple):
    """A *sequence* is the rows that share their keys: all of a batch entry's, or under sparse attention one token's."""

    tokens: tl.tensor
    heads: tl.tensor
    count: tl.tensor
    """The rows of a sequence."""


@triton.jit
def split_rows(shape: Rows, sequence: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(batch entry, token, head)."""
    token = sequence.to(tl.int64) * (shape.count // shape.heads) + rows // shape.heads
    return token // shape.tokens, token % shape.tokens, rows % shape.heads


@triton.jit
def store_result(
    outputs: Outputs,
    shape: Rows,
    sequence: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    softmax: Softmax,
    V_DIM: tl.constexpr,
) -> None:
    entry, token, head = split_rows(shape, sequence, rows)
    shift, whole, exists = finite_or_zero(softmax.top), softmax.total, rows < shape.count
    if outputs.sinks is not None:
        whole += tl.exp2(tl.load(outputs.sinks + head) * LOG2E - shift)
    out = tl.where(softmax.total[:, None] == 0, 0.0, softmax.sums * (1 / whole)[:, None])
    at = outputs.out + (sequence.to(tl.int64) * shape.count + rows)[:, None] * V_DIM + dims[None, :]
    tl.store(at, out.to(outputs.out.dtype.element_ty), exists[:, None] & (dims < V_DIM)[None, :])
    index = (entry * shape.heads + head) * shape.tokens + token
    tl.store(outputs.lse + index, (shift + tl.log2(softmax.total)) * LN2, exists)
    # A maximum passes over NaN, and the total does not.
    tl.store(outputs.top + index, tl.where(softmax.total == softmax.total, softmax.top * LN2, softmax.total), exists)


@triton.jit
def store_piece(
    pieces: Pieces, shape: Rows, slot: tl.tensor, rows: tl.tensor, softmax: Softmax, V_DIM: tl.constexpr
) -> None:
    index, dims, exists = (
        slot.to(tl.int64) * shape.count + rows,
        tl.arange(0, softmax.sums.shape[1]),
        rows < shape.count,
    )
    sums = tl.where(softmax.total[:, None] == 0, 0.0, softmax.sums)
    tl.store(pieces.sums + index[:, None] * V_DIM + dims[None, :], sums, exists[:, None] & (dims < V_DIM)[None, :])
    tl.store(pieces.stats + 2 * index, softmax.top, exists)
    tl.store(pieces.stats + 2 * index + 1, softmax.total, exists)


@triton.jit(do_not_specialize=["tokens", "heads", "row_count", "starts_at"])
def merge_kernel(
    outputs: Outputs,
    pieces: Pieces,
    tokens: tl.int32,
    heads: tl.int32,
    row_count: tl.int32,
    starts_at: tl.int32,
    PIECES: tl.constexpr,
    CHANNELS: tl.constexpr,
    V_DIM: tl.constexpr,
) -> None:
    """One program for a worker, a row and some channels. A sequence's first piece is in slot `starts_at + worker`."""
    worker, row = tl.program_id(0) // row_count, tl.program_id(0) % row_count
    sequence = tl.load(pieces.handed_on + 2 * worker)
    if sequence >= 0:
        last = tl.load(pieces.handed_on + 2 * worker + 1)
        dims = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
        top, total = tl.full([1], -INF, tl.float32), tl.zeros([1], tl.float32)
        sums = tl.zeros([1, CHANNELS], tl.float32)
        for first in range(worker, last + 1, PIECES):
            owners = tl.arange(0, PIECES) + first
            exists = owners <= last
            index = tl.where(owners == worker, starts_at + worker, owners).to(tl.int64) * row_count + row
            tops = tl.load(pieces.stats + 2 * index, exists, -INF)
            parts = tl.load(
                pieces.sums + index[:, None] * V_DIM + dims[None, :], exists[:, None] & (dims < V_DIM)[None, :], 0.0
            )
            new_top = tl.maximum(top, tl.max(tops))
            weights, decay = tl.exp2(tops - finite_or_zero(new_top)), tl.exp2(top - finite_or_zero(new_top))
            total = total * decay + tl.sum(weights * tl.load(pieces.stats + 2 * index + 1, exists, 0.0))
            top, sums = new_top, sums * decay[:, None] + tl.sum(parts * weights[:, None], 0)[None, :]
        rows = tl.zeros([1], tl.int32) + row
        store_result(outputs, Rows(tokens, heads, row_count), sequence, rows, dims, Softmax(top, total, sums), V_DIM)
