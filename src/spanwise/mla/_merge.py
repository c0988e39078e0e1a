"""How the pieces of split sequences are joined. Each back end has its own small kernel around this.

A piece has a few programs for each block of rows, and those of a sequence's pieces share its work. So each reads as
much, however the keys were split.
"""

import triton
import triton.language as tl

from spanwise._kernels.softmax import INF, finite_or_zero
from spanwise.mla._results import Outputs, Pieces, Rows, Stats, close_result, piece_index, row_index, store_sums, weigh

ROWS_MERGED = tl.constexpr(64)


@triton.jit
def read_label(pieces: Pieces) -> tl.tuple:
    """An unused one has a count of 0."""
    at = pieces.labels + 4 * tl.program_id(0).to(tl.int64)
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def _spread(x: tl.tensor) -> tl.tensor:
    return x[:, None][:, :, None]


@triton.jit
def merge_pieces(
    outputs: Outputs,
    pieces: Pieces,
    shape: Rows,
    slots: tl.tensor,
    label: tl.tuple,
    some_rows: tl.tensor,
    each_piece: tl.tensor,
    some_dims: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    """Cuts the block into parts. The last three tensors count along their axes: [rows], [1, pieces], [1, 1, dims]."""
    count, sequence, first_slot, turn = label
    ROWS: tl.constexpr = some_rows.shape[0]
    ACROSS: tl.constexpr = (V_DIM + some_dims.shape[2] - 1) // some_dims.shape[2]
    top_row = tl.program_id(1) * ROWS_MERGED
    parts = (tl.minimum(shape.count - top_row, ROWS_MERGED) + ROWS - 1) // ROWS * ACROSS
    for part in range(tl.program_id(2) * count + turn, parts, count * tl.num_programs(2)):
        down = part // ACROSS
        rows, dims = some_rows + (top_row + down * ROWS), some_dims + (part - down * ACROSS) * some_dims.shape[2]
        first = piece_index(slots, first_slot, rows)
        exists = (each_piece < count) & (rows < shape.count)[:, None]
        stats = (pieces.stats + 3 * first)[:, None] + 3 * each_piece
        tops, bases = tl.load(stats, exists, -INF), tl.load(stats + 1, exists, -INF)
        totals = tl.load(stats + 2, exists, 0.0)
        at = _spread(pieces.sums + first * V_DIM) + dims + each_piece[:, :, None] * V_DIM
        values = tl.load(at, exists[:, :, None] & (dims < V_DIM), 0.0)
        top = tl.max(tops, 1)
        weights = tl.exp2(bases - finite_or_zero(top)[:, None])
        factors = close_result(outputs, shape, sequence, rows, Stats(top, top, tl.sum(weights * totals, 1)))
        out = weigh(tl.sum(values * weights[:, :, None], 1)[:, None, :], _spread(factors))
        store_sums(
            outputs.out, _spread(row_index(shape, sequence, rows)), _spread(rows < shape.count), dims, out, V_DIM
        )
