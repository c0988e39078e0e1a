"""The portable MLA kernel, dense and sparse: one program for a worker and a block of rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, product
from spanwise._kernels.softmax import INF, finite_or_zero
from spanwise.mla._pages import Pages, global_position, local_count, locate_keys, look_up
from spanwise.mla._results import (
    Outputs,
    Pieces,
    Rows,
    Stats,
    close_piece,
    close_result,
    locate_rows,
    piece_index,
    row_index,
    split_rows,
    store_sums,
    weigh,
)
from spanwise.mla._shares import SCAN, clear_labels, label_piece, next_stretch, open_share, slot_of
from spanwise.mla._split import unspecialized
from spanwise.mla._triton._cache import load_halves


class Softmax(NamedTuple):
    top: tl.tensor
    """[rows]: the largest score so far, in base 2."""
    total: tl.tensor
    """[rows]: the sum of exp2(score - top)."""
    sums: tl.tensor
    """[rows, channels]: the values, under those weights."""


class Sight(NamedTuple):
    """Which of a sequence's keys its rows see."""

    count: tl.tensor
    bounds: tl.tensor
    """[rows]: each sees the keys below its bound."""
    new: tl.tensor
    first_new: tl.tensor
    """The count of new tokens, and the global position of the first."""
    drafts: tl.tensor
    """[rows]: pointers to their rows of the draft mask, if one applies."""


@triton.jit
def _attend_keys(
    softmax: Softmax,
    queries: tl.tuple,
    cache: Strided,
    pages: Pages,
    listing: tl.tensor,
    sight: Sight,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    SPARSE: tl.constexpr,
    DRAFT: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
) -> Softmax:
    q_main, q_rest = queries
    top, total, sums = softmax
    for first in range(start, stop, KEYS):
        keys = tl.arange(0, KEYS) + first
        # An unused slot is never read: masking its score would not do, since 0 * NaN is NaN.
        tokens, exists = locate_keys(cache, pages, look_up(pages, listing, keys, sight.count, SPARSE), keys, SPARSE)
        main, rest = load_halves(tokens, exists, cache.dim_stride, q_main.shape[1], DIM)
        main = main.to(q_main.dtype)
        scores = product(q_main, tl.trans(main), None)
        if q_main.shape[1] < DIM:
            scores = product(q_rest, tl.trans(rest.to(q_rest.dtype)), scores)
        visible = exists[None, :] & (keys[None, :] < sight.bounds[:, None])
        if DRAFT:
            among_new = (global_position(pages, keys) - sight.first_new)[None, :]
            is_new = (among_new >= 0) & (among_new < sight.new)
            visible &= tl.load(sight.drafts[:, None] + among_new, visible & is_new, 1) != 0
        scores = tl.where(visible, scores * scale, -INF)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = finite_or_zero(new_top)
        weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(top - shift)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        sums = product(weights, main, sums * decay[:, None])
    return Softmax(top, total, sums)


@triton.jit(**unspecialized())
def attend_kernel(
    q: Strided,
    cache: Strided,
    listings: tl.tensor,
    lengths: tl.tensor,
    draft_mask: tl.tensor,
    outputs: Outputs,
    pieces: Pieces,
    tokens: tl.int32,
    heads: tl.int32,
    row_count: tl.int32,
    slots: tl.int32,
    starts_at: tl.int32,
    sequences: tl.int32,
    workers: tl.int32,
    causal: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    listed: tl.int32,
    rank: tl.int32,
    world_size: tl.int32,
    interleave: tl.int32,
    scale: tl.float32,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MAIN: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
) -> None:
    """`listings` is the block table, or with no `lengths` the indices. `scale` includes log2(e)."""
    SPARSE: tl.constexpr = lengths is None
    paging, shape = Pages(pages, page_size, listed, rank, world_size, interleave), Rows(tokens, heads, row_count)
    # Neighbouring programs read the same keys, which L2 then serves.
    worker, block = tl.program_id(0) // tl.cdiv(row_count, ROWS), tl.program_id(0) % tl.cdiv(row_count, ROWS)
    rows = block * ROWS + tl.arange(0, ROWS)
    share = open_share(paging, lengths, sequences, worker, workers, starts_at, tl.arange(0, SCAN), KEYS)
    clear_labels(pieces, worker, starts_at, block == 0)

    while share.left > 0:
        stretch, share = next_stretch(paging, lengths, share, KEYS)
        label_piece(pieces, stretch, share, worker, starts_at, block == 0)
        sequence, count, start, stop = stretch.sequence, stretch.count, stretch.start, stretch.stop
        entry, token, _head = split_rows(shape, sequence, tl.minimum(rows, row_count - 1))
        queries = load_halves(locate_rows(q, shape, sequence, rows), rows < row_count, q.dim_stride, MAIN, DIM)
        listing = listings + sequence.to(tl.int64) * listed

        first_new = 0 if SPARSE else tl.maximum(tl.load(lengths + sequence), 0) - tokens
        bounds = tl.where(causal != 0, local_count(paging, token + first_new + 1), count)
        drafts = listing if draft_mask is None else draft_mask + (entry * tokens + token) * tokens
        sight = Sight(count, bounds, tokens, first_new, drafts)
        zeros = tl.zeros([ROWS], tl.float32)
        softmax = Softmax(zeros - INF, zeros, tl.zeros([ROWS, MAIN], tl.float32))
        middle = stop
        if draft_mask is not None:
            middle = tl.maximum(tl.minimum(local_count(paging, first_new) // KEYS * KEYS, stop), start)
        softmax = _attend_keys(
            softmax, queries, cache, paging, listing, sight, start, middle, scale, SPARSE, False, KEYS, DIM
        )
        if draft_mask is not None:
            softmax = _attend_keys(
                softmax, queries, cache, paging, listing, sight, middle, stop, scale, SPARSE, True, KEYS, DIM
            )

        stats, dims = Stats(softmax.top, softmax.top, softmax.total), tl.arange(0, MAIN)[None, :]
        exists = rows < row_count
        if stretch.is_whole:
            out = weigh(softmax.sums, close_result(outputs, shape, sequence, rows, stats)[:, None])
            store_sums(outputs.out, row_index(shape, sequence, rows)[:, None], exists[:, None], dims, out, V_DIM)
        else:
            index = piece_index(slots, slot_of(stretch, worker, starts_at), rows)
            close_piece(pieces, index, exists, stats)
            store_sums(pieces.sums, index[:, None], exists[:, None], dims, softmax.sums, V_DIM)
