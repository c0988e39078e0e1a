"""How the partials of split sequences are combined. Each GPU back end has its own small kernel around this.

A partial has a few CTAs for each block of rows, and those of a sequence's partials divide its work. So each reads as
much, however the keys were split.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import padded_dim
from spanwise._kernels.softmax import INF, finite_or_zero
from spanwise._kernels.split_kv.partials import (
    BASE,
    FIRST_PARTIAL,
    METADATA_WORDS,
    ROW_MAX,
    ROW_SUM,
    SEQUENCE,
    SPLIT_COUNT,
    SPLIT_INDEX,
    STATS_WORDS,
    Outputs,
    Partials,
    Rows,
    Stats,
    close_result,
    normalize,
    partial_index,
    read_extent,
    row_index,
    store_acc,
)

COMBINE_ROWS = tl.constexpr(64)
_AT_ONCE = 4096
_LINE = tl.constexpr(32)
"""The sums in a line of L2."""


@triton.constexpr_function
def part_dims(splits: int, v_dim: int) -> int:
    """A *part* is what a CTA reads at once: some dims of some rows, from up to this many splits."""
    return min(_AT_ONCE // splits, padded_dim(v_dim))


@triton.constexpr_function
def part_rows(splits: int, v_dim: int) -> int:
    """A row's statistics cost as much as its dims, so a part of narrow rows is smaller."""
    elements = _AT_ONCE if padded_dim(v_dim) >= 512 else _AT_ONCE // 2
    return min(max(elements // splits // part_dims(splits, v_dim), 1), 8)


class Metadata(NamedTuple):
    """A record of `Partials.metadata`."""

    split_count: tl.tensor
    sequence: tl.tensor
    first_partial: tl.tensor
    split_index: tl.tensor


@triton.jit
def read_metadata(partials: Partials) -> Metadata:
    record = partials.metadata + METADATA_WORDS * tl.program_id(0).to(tl.int64)
    split_count, sequence = tl.load(record + SPLIT_COUNT), tl.load(record + SEQUENCE)
    return Metadata(split_count, sequence, tl.load(record + FIRST_PARTIAL), tl.load(record + SPLIT_INDEX))


@triton.jit
def _spread(x: tl.tensor) -> tl.tensor:
    return x[:, None][:, :, None]


@triton.jit
def _discard(lines: tl.tensor, is_due: tl.tensor) -> None:
    """Drops lines of 128 bytes from L2. Else they would be written to memory, which slows the next kernel's reads."""
    tl.debug_barrier()
    ASM: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p discard.global.L2 [$1], 128; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(ASM, "=r,l,r", [lines, is_due.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def combine_partials(
    outputs: Outputs,
    partials: Partials,
    shape: Rows,
    max_partials: tl.tensor,
    metadata: Metadata,
    extents: tl.tensor,
    some_rows: tl.tensor,
    each_split: tl.tensor,
    some_dims: tl.tensor,
    V_DIM: tl.constexpr,
    CAN_DISCARD: tl.constexpr = False,
) -> None:
    """Cuts the block into parts. The last three tensors count along their axes: [rows], [1, splits], [1, 1, dims]."""
    count, sequence, first_partial, split_index = metadata
    origin, whole = 0, shape
    if extents is not None:
        origin, whole = read_extent(extents, shape, sequence)
        sequence, shape = sequence * 0, Rows(shape.tokens, shape.heads, whole.count - origin)
    ROWS: tl.constexpr = some_rows.shape[0]
    ACROSS: tl.constexpr = (V_DIM + some_dims.shape[2] - 1) // some_dims.shape[2]
    first_row = tl.program_id(1) * COMBINE_ROWS
    parts = (tl.minimum(shape.count - first_row, COMBINE_ROWS) + ROWS - 1) // ROWS * ACROSS
    for part in range(tl.program_id(2) * count + split_index, parts, count * tl.num_programs(2)):
        down = part // ACROSS
        rows, dims = some_rows + (first_row + down * ROWS), some_dims + (part - down * ACROSS) * some_dims.shape[2]
        first = partial_index(max_partials, first_partial, rows)
        exists = (each_split < count) & (rows < shape.count)[:, None]
        stats = (partials.stats + STATS_WORDS * first)[:, None] + STATS_WORDS * each_split
        row_maxes, bases = tl.load(stats + ROW_MAX, exists, -INF), tl.load(stats + BASE, exists, -INF)
        row_sums = tl.load(stats + ROW_SUM, exists, 0.0)
        at = _spread(partials.acc + first * V_DIM) + dims + each_split[:, :, None] * V_DIM
        values = tl.load(at, exists[:, :, None] & (dims < V_DIM), 0.0)
        row_max = tl.max(row_maxes, 1)
        weights = tl.exp2(bases - finite_or_zero(row_max)[:, None])
        own = rows + origin
        factors = close_result(outputs, whole, sequence, own, Stats(row_max, row_max, tl.sum(weights * row_sums, 1)))
        out = normalize(tl.sum(values * weights[:, :, None], 1)[:, None, :], _spread(factors))
        store_acc(outputs.out, _spread(row_index(whole, sequence, own)), _spread(rows < shape.count), dims, out, V_DIM)
        # A line must belong to one part alone.
        if CAN_DISCARD and V_DIM % _LINE == 0 and some_dims.shape[2] >= _LINE:
            _discard(at, exists[:, :, None] & (dims < V_DIM) & (some_dims % _LINE == 0))
