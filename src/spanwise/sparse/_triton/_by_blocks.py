"""The backward for selections of large blocks. A CTA holds a block's keys, and gathers the rows that chose it.

So dK and dV are summed in registers, and the products have full tiles however small a group of heads is. The entries
are sorted by block, and each CTA takes an equal *range* of them: a block that every row chooses is shared out.
"""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, padded_dim, product
from spanwise._kernels.softmax import INF, LOG2E
from spanwise.masks._plan_reader import is_kept
from spanwise.sparse._lists import MASK_ARGUMENTS, Masking, batch_of, load_spans, plane_of, position_of
from spanwise.sparse._triton._rows import gather, put, scores_of


@triton.jit(
    do_not_specialize=[*MASK_ARGUMENTS, "index_planes", "kv_heads", "entries", "block", "band", "batch"],
    do_not_specialize_on_alignment=["indices", "positions"],
)
def label_kernel(
    indices: tl.tensor,
    labels: tl.tensor,
    plan: tl.tensor,
    positions: tl.tensor,
    first_batch: tl.int32,
    first_token: tl.int32,
    tokens: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    mask_batch: tl.int32,
    mask_heads: tl.int32,
    span_count: tl.int32,
    index_planes: tl.int32,
    kv_heads: tl.int32,
    entries: tl.int32,
    block: tl.int32,
    band: tl.int32,
    batch: tl.int32,
) -> None:
    """Fills int64 [rows, kv_heads, n] with what to sort the entries by, or -1 for one that names nothing.

    Rows go in *bands*, so that the CTAs that run together find their rows of q, dout and dQ in L2.
    """
    masking = Masking(first_batch, first_token, tokens, q_len, k_len, mask_batch, mask_heads, span_count)
    row, kv_head, blocks = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads, tl.cdiv(k_len, block)
    entry_of_batch, position = batch_of(masking, row), position_of(positions, masking, row)
    is_seeing = position >= 0
    if plan is not None:
        is_seeing &= is_kept(plane_of(plan, masking, entry_of_batch, kv_head, kv_heads), tl.maximum(position, 0))
    base = (((row // band).to(tl.int64) * kv_heads + kv_head) * batch + entry_of_batch) * blocks
    indices += (row.to(tl.int64) * index_planes + kv_head % index_planes) * entries
    for first in range(0, entries, 32):
        at = first + tl.arange(0, 32)
        entry = tl.load(indices + at, at < entries, -1)
        label = tl.where(is_seeing & (entry >= 0) & (entry < blocks), base + entry, -1)
        tl.store(labels + tl.program_id(0).to(tl.int64) * entries + at, label, at < entries)


@triton.jit(
    do_not_specialize=[*MASK_ARGUMENTS, "heads", "kv_heads", "block", "total", "range_size"],
    do_not_specialize_on_alignment=["shifts", "deltas", "positions"],
)
def by_blocks_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    dout: Strided,
    shifts: tl.tensor,
    deltas: tl.tensor,
    labels: tl.tensor,
    ends: tl.tensor,
    choosers: tl.tensor,
    dq_sums: tl.tensor,
    sums: tl.tensor,
    plan: tl.tensor,
    positions: tl.tensor,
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
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """For each sorted entry, `ends` has the end of its run of equal labels, and `choosers` its row.

    Without `dq_sums` it is deterministic: a CTA takes whole the runs that start in its range, so no two add to one key.
    """
    masking = Masking(first_batch, first_token, tokens, q_len, k_len, mask_batch, mask_heads, span_count)
    parts, blocks = tl.cdiv(block, KEYS), tl.cdiv(k_len, block)
    first, inside = tl.program_id(0) // parts * range_size, tl.program_id(0) % parts * KEYS + tl.arange(0, KEYS)
    last = tl.minimum(first + range_size, total)
    if dq_sums is None:
        first = tl.load(ends + first - 1, first > 0, 0)
    while first < last:
        label, end = tl.load(labels + first), tl.load(ends + first)
        if dq_sums is not None:
            end = tl.minimum(end, last)
        if label >= 0:
            chooser = tl.load(choosers + first)
            batch, kv_head = batch_of(masking, chooser // kv_heads), chooser % kv_heads
            keys = (label % blocks).to(tl.int32) * block + inside
            exists, slots = (inside < block) & (keys < k_len), batch * k_len + keys
            held = gather(k, slots, kv_head, exists, DIM), gather(v, slots, kv_head, exists, V_DIM)
            dk, dv = tl.zeros([KEYS, padded_dim(DIM)], tl.float32), tl.zeros([KEYS, padded_dim(V_DIM)], tl.float32)
            # A key's spans are disjoint, so each adds its own terms.
            for span in range(0, 1 if plan is None else span_count):
                if plan is None:
                    start, stop = keys * 0, tl.where(exists, 2**31 - 1, 0)
                else:
                    plane = plane_of(plan, masking, batch, kv_head, kv_heads)
                    start, stop = load_spans(plane, span * plane.key_tiles, keys, exists)
                count = tl.where(tl.max(stop, 0) > 0, (end - first) * GROUP, 0)
                for step in range(0, count, ROWS):
                    at = step + tl.arange(0, ROWS)
                    is_listed, own = at < count, kv_head * GROUP + at % GROUP
                    rows = tl.load(choosers + first + at // GROUP, is_listed, 0) // kv_heads
                    index = rows.to(tl.int64) * heads + own
                    queries, douts = gather(q, rows, own, is_listed, DIM), gather(dout, rows, own, is_listed, V_DIM)
                    seers = tl.where(is_listed, position_of(positions, masking, rows), -1)[None, :]
                    is_seen = (start[:, None] <= seers) & (seers < stop[:, None])
                    scores = scores_of((held[0],), (queries,)) * (scale * LOG2E)
                    probs = tl.where(is_seen, tl.exp2(scores - tl.load(shifts + index, is_listed, INF)[None, :]), 0.0)
                    dv = product(probs, douts, dv)
                    dprobs = scores_of((held[1],), (douts,)) - tl.load(deltas + index, is_listed, 0.0)[None, :]
                    dscores = tl.where(is_seen, probs * dprobs, 0.0).to(queries.dtype)
                    dk = product(dscores, queries, dk)
                    if dq_sums is not None:
                        dq = product(dscores.T, held[0], tl.zeros([ROWS, padded_dim(DIM)], tl.float32))
                        put(dq_sums + index * DIM, dq * scale, is_listed, DIM, ADDS=True)
            starts = sums + (slots.to(tl.int64) * kv_heads + kv_head) * (DIM + V_DIM)
            put(starts, dk * scale, exists, DIM, ADDS=True)
            put(starts + DIM, dv, exists, V_DIM, ADDS=True)
        first = end
