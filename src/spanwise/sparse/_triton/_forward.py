"""The forward: an online softmax along each row's list."""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, padded_dim
from spanwise._kernels.softmax import INF, LOG2E, add_scores, add_values, close_rows, start_softmax
from spanwise._selections.rows import gather, gather_parts, put, scores_of
from spanwise.sparse._triton._rows import SIZES, find_place


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["lse", "sinks"])
def forward_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    slots: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    scale: tl.float32,
    heads: tl.int32,
    kv_heads: tl.int32,
    groups: tl.int32,
    planes: tl.int32,
    width: tl.int32,
    PARTS: tl.constexpr,
    V_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    place = find_place(slots, counts, (heads, kv_heads, groups, planes, width), HEADS)
    queries = gather_parts(q, place.row, place.heads, place.exists, PARTS)
    softmax = start_softmax(HEADS, padded_dim(V_DIM))
    for first in range(0, place.count, KEYS):
        at = first + tl.arange(0, KEYS)
        is_listed = at < place.count
        tokens = tl.load(place.slots + at, is_listed, 0)
        keys = gather_parts(k, tokens, place.kv_head, is_listed, PARTS)
        values = keys[0] if v is None else gather(v, tokens, place.kv_head, is_listed, V_DIM)
        scores = tl.where(is_listed[None, :], scores_of(queries, keys), -INF)
        softmax, weights = add_scores(softmax, scores, scale * LOG2E)
        softmax = add_values(softmax, weights, values)
    sink = -INF if sinks is None else tl.load(sinks + place.heads, place.exists, 0.0)
    factors, _, row_lse = close_rows(softmax.row_max, softmax.row_sum, place.exists, sink, -INF)
    put(out + place.index * V_DIM, softmax.acc * factors[:, None], place.exists, V_DIM)
    tl.store(lse + place.index, row_lse, place.exists)
