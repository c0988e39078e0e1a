"""The Triton forward: one program for a block of rows."""

import triton
import triton.language as tl

from spanwise.attention._kernel_parts import (
    INF,
    Sizes,
    Strided,
    close_rows,
    finite_or_zero,
    load_tokens,
    padded_dim,
    plane_of,
    store_tokens,
)
from spanwise.attention._triton._operands import Inputs, Place, find_work
from spanwise.attention._triton._runs import DEAD, MASKED, SCAN, is_inside, kept_rows, load_spans, next_run, scan_keys
from spanwise.attention._triton._scores import Scoring, capped, dropout_factors, dropout_stream, product
from spanwise.masks._plan_reader import TILE, read_line


@triton.jit
def _attend_run(
    state: tl.tuple,
    inputs: Inputs,
    at: Place,
    q: tl.tensor,
    rows: tl.tensor,
    run: tl.tuple,
    IS_MASKED: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top, total, values = state
    slot_start, start, stop = run
    for first in range(start, stop, KEYS):
        keys = first + tl.arange(0, KEYS)[None, :]
        k = load_tokens(inputs.k, at.batch, at.kv_head, first, at.sizes.k_len if IS_MASKED else None, KEYS, DIM)
        scores, factor = capped(inputs.scoring, product(q, tl.trans(k), None))
        if IS_MASKED:
            scores = tl.where(is_inside(load_spans(at.plane, slot_start, first, KEYS)[None, :], rows), scores, -INF)
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        shift = finite_or_zero(new_top)
        weights, decay = tl.exp2(scores * factor - shift[:, None]), tl.exp2(top - shift)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        if inputs.scoring.seed is not None:
            weights *= dropout_factors(inputs.scoring, at.dropout_stream, rows, keys)
        v = load_tokens(inputs.v, at.batch, at.kv_head, first, at.sizes.k_len if IS_MASKED else None, KEYS, V_DIM)
        values = product(weights, v, values * decay[:, None])
    return top, total, values


@triton.jit(do_not_specialize=Sizes._fields, do_not_specialize_on_alignment=["sinks"])
def forward_kernel(
    q_in: Strided,
    k_in: Strided,
    v_in: Strided,
    scoring: Scoring,
    plan: tl.tensor,
    batch: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    mask_batch: tl.int32,
    mask_heads: tl.int32,
    span_count: tl.int32,
    out: Strided,
    lse: tl.tensor,
    sinks: tl.tensor,
    RESUME: tl.constexpr,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
) -> None:
    inputs = Inputs(q_in, k_in, v_in, scoring)
    sizes = Sizes(batch, heads, kv_heads, q_len, k_len, mask_batch, mask_heads, span_count)
    rank, offset, entry, head = find_work(q_len, batch, heads, HELD)
    plane = plane_of(plan, sizes, entry, head)
    at = Place(sizes, plane, entry, head, head // (heads // kv_heads), dropout_stream(scoring, entry, head))
    row_tile, first_key, end_key = read_line(plane.row_lines, rank)
    first_row = row_tile * TILE + offset
    seeing = kept_rows(plane, first_row, HELD)[:, None]
    q = load_tokens(inputs.q, entry, head, first_row, q_len, HELD, DIM)

    zeros = tl.zeros([HELD], tl.float32)
    state = (zeros - INF, zeros, tl.zeros([HELD, padded_dim(V_DIM)], tl.float32))
    for slot_start in range(0, plane.span_tiles, plane.key_tiles):
        for base in range(first_key, end_key, SCAN * TILE):
            kinds = scan_keys(plane, slot_start, first_row, base, end_key, HELD)
            kind, start, stop = next_run(kinds, 0)
            while kind != DEAD:
                run = (slot_start, base + start * TILE, tl.minimum(base + stop * TILE, k_len))
                if kind == MASKED:
                    state = _attend_run(state, inputs, at, q, seeing, run, True, STREAMED, DIM, V_DIM)
                else:
                    state = _attend_run(state, inputs, at, q, seeing, run, False, STREAMED, DIM, V_DIM)
                kind, start, stop = next_run(kinds, stop)
    top, total, values = state

    rows = first_row + tl.arange(0, HELD)
    row_lse = lse + (entry.to(tl.int64) * heads + head) * q_len + rows
    earlier_lse = tl.load(row_lse, rows < q_len, -INF) if RESUME else -INF
    own, earlier, new_lse = close_rows(
        top, total, total != 0, -INF if sinks is None else tl.load(sinks + head), earlier_lse
    )
    values = tl.where(total[:, None] != 0, values * own[:, None], 0.0)
    if RESUME:
        earlier_out = load_tokens(out, entry, head, first_row, q_len, HELD, V_DIM)
        values += tl.where(earlier[:, None] != 0, earlier_out * earlier[:, None], 0.0)
        # Several warps may read one row's LSE, and all must have done so before it changes.
        tl.debug_barrier()
    tl.store(row_lse, new_lse, rows < q_len)
    store_tokens(out, entry, head, first_row, q_len, values, V_DIM, ADD=False)
