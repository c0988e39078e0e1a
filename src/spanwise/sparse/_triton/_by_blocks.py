"""The backward for selections of blocks. A CTA holds a block's keys, and gathers the rows that chose it.

So dK and dV are summed in registers, and the products have full tiles however small a group of heads is. Each CTA
takes an equal *range* of the sorted entries, so a block that every row chooses is shared out.
"""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, padded_dim, product
from spanwise._kernels.softmax import INF, LOG2E
from spanwise._selections.lists import MASK_ARGUMENTS, Masking, batch_of, load_spans, plane_of
from spanwise._selections.rows import gather, put, scores_of
from spanwise.sparse._triton._choosers import Choosers


@triton.jit
def _add_rows(
    sums: tl.tuple,
    held: tl.tuple,
    spans: tl.tuple,
    streamed: tl.tuple,
    dq_sums: tl.tensor,
    choosers: Choosers,
    first: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """(dK, dV) with the terms of some choosers. Scores are transposed, [keys, rows]."""
    dk, dv = sums
    q, dout = Strided(streamed[0], 0, DIMS[0], 0, 1), Strided(streamed[1], 0, DIMS[1], 0, 1)
    for step in range(first, end, ROWS):
        at = step + tl.arange(0, ROWS)
        is_listed = at < end
        rows = tl.load(choosers.rows + at, is_listed, 0)
        queries, douts = gather(q, rows, 0, is_listed, DIMS[0]), gather(dout, rows, 0, is_listed, DIMS[1])
        shifts, deltas = tl.load(choosers.shifts + at, is_listed, INF), tl.load(choosers.deltas + at, is_listed, 0.0)
        probs = tl.exp2(scores_of((held[0],), (queries,)) * (scale * LOG2E) - shifts[None, :])
        positions = tl.load(choosers.positions + at, is_listed, -1)[None, :]
        probs = tl.where((spans[0][:, None] <= positions) & (positions < spans[1][:, None]), probs, 0.0)
        dv = product(probs, douts, dv)
        dprobs = scores_of((held[1],), (douts,)) - deltas[None, :]
        # A hidden value may be so large that its dP is infinite.
        dscores = tl.where(probs == 0, 0.0, probs * dprobs).to(queries.dtype)
        dk = product(dscores, queries, dk)
        if dq_sums is not None:
            dq = product(dscores.T, held[0], tl.zeros([ROWS, padded_dim(DIMS[0])], tl.float32))
            put(dq_sums + rows.to(tl.int64) * DIMS[0], dq * scale, is_listed, DIMS[0], ADDS=True)
    return dk, dv


@triton.jit(do_not_specialize=[*MASK_ARGUMENTS, "heads", "kv_heads", "block", "total", "range_size"])
def by_blocks_kernel(
    q: tl.tensor,
    k: Strided,
    v: Strided,
    dout: tl.tensor,
    choosers: Choosers,
    dq_sums: tl.tensor,
    sums: tl.tensor,
    plan: tl.tensor,
    first_batch: tl.int32,
    first_token: tl.int32,
    tokens: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    mask_batch: tl.int32,
    mask_heads: tl.int32,
    span_count: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    block: tl.int32,
    total: tl.int32,
    range_size: tl.int32,
    scale: tl.float32,
    DIMS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """q and dout are contiguous.

    Without `dq_sums` a CTA takes whole the runs that start in its range. With one band, no two then add to one key.
    """
    masking = Masking(first_batch, first_token, tokens, q_len, k_len, mask_batch, mask_heads, span_count)
    parts, blocks = tl.cdiv(block, KEYS), tl.cdiv(k_len, block)
    first, inside = tl.program_id(0) // parts * range_size, tl.program_id(0) % parts * KEYS + tl.arange(0, KEYS)
    last = tl.minimum(first + range_size, total)
    if dq_sums is None:
        first = tl.load(choosers.ends + first - 1, first > 0, 0)
    while first < last:
        label, end = tl.load(choosers.labels + first), tl.load(choosers.ends + first)
        if dq_sums is not None:
            end = tl.minimum(end, last)
        if label >= 0:
            row = tl.load(choosers.rows + first * GROUP)
            batch, kv_head = batch_of(masking, row // heads), row % heads // GROUP
            keys = (label % blocks).to(tl.int32) * block + inside
            exists, slots = (inside < block) & (keys < k_len), batch * k_len + keys
            held = gather(k, slots, kv_head, exists, DIMS[0]), gather(v, slots, kv_head, exists, DIMS[1])
            terms = tl.zeros(held[0].shape, tl.float32), tl.zeros(held[1].shape, tl.float32)
            # A key's spans are disjoint, so each adds its own terms.
            for span in range(0, 1 if plan is None else span_count):
                if plan is None:
                    spans = keys * 0, tl.where(exists, 2**31 - 1, 0)
                else:
                    plane = plane_of(plan, masking, batch, kv_head, kv_heads)
                    spans = load_spans(plane, span * plane.key_tiles, keys, exists)
                stop = tl.where(tl.max(spans[1], 0) > 0, end, first) * GROUP
                terms = _add_rows(
                    terms, held, spans, (q, dout), dq_sums, choosers, first * GROUP, stop, scale, DIMS, ROWS
                )
            starts = sums + (slots.to(tl.int64) * kv_heads + kv_head) * (DIMS[0] + DIMS[1])
            put(starts, terms[0] * scale, exists, DIMS[0], ADDS=True)
            put(starts + DIMS[0], terms[1], exists, DIMS[1], ADDS=True)
        first = end
