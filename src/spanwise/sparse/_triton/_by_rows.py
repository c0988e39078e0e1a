"""The backward along each row's list: dQ in registers, and a term of dK and dV for each key."""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, product
from spanwise._kernels.softmax import INF, LOG2E
from spanwise._selections.rows import gather, gather_parts, put, scores_of
from spanwise.sparse._triton._rows import SIZES, find_place


@triton.jit
def _terms(weights: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return product(weights.to(rows.dtype).T, rows, tl.zeros([weights.shape[1], rows.shape[1]], tl.float32))


@triton.jit
def _put_terms(
    starts: tl.tensor,
    is_listed: tl.tensor,
    probs: tl.tensor,
    dscores: tl.tensor,
    queries: tl.tuple,
    douts: tl.tensor,
    scale: tl.tensor,
    PARTS: tl.constexpr,
    V_DIM: tl.constexpr,
    IS_LATENT: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    terms = _terms(dscores, queries[0]) * scale
    if IS_LATENT:
        terms = product(probs.to(douts.dtype).T, douts, terms)
    else:
        put(starts + PARTS[0], _terms(probs, douts), is_listed, V_DIM, ADDS)
    put(starts, terms, is_listed, PARTS[0], ADDS)
    if PARTS[1] > 0:
        put(starts + PARTS[0], _terms(dscores, queries[1]) * scale, is_listed, PARTS[1], ADDS)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["shifts", "deltas"])
def by_rows_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    slots: tl.tensor,
    counts: tl.tensor,
    dout: Strided,
    shifts: tl.tensor,
    deltas: tl.tensor,
    dq: tl.tensor,
    sums: tl.tensor,
    records: tl.tensor,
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
    """The terms go to `sums` or to `records`. If both are None it finds dQ alone."""
    DIM: tl.constexpr = PARTS[0] + PARTS[1]
    PITCH: tl.constexpr = DIM if v is None else DIM + V_DIM
    place = find_place(slots, counts, (heads, kv_heads, groups, planes, width), HEADS)
    queries = gather_parts(q, place.row, place.heads, place.exists, PARTS)
    douts = gather(dout, place.row, place.heads, place.exists, V_DIM)
    shift = tl.load(shifts + place.index, place.exists, INF)[:, None]
    delta = tl.load(deltas + place.index, place.exists, 0.0)[:, None]
    dqs: tl.tuple = [tl.zeros(part.shape, tl.float32) for part in queries]
    for first in range(0, place.count, KEYS):
        at = first + tl.arange(0, KEYS)
        is_listed = at < place.count
        tokens = tl.load(place.slots + at, is_listed, 0)
        keys = gather_parts(k, tokens, place.kv_head, is_listed, PARTS)
        values = keys[0] if v is None else gather(v, tokens, place.kv_head, is_listed, V_DIM)
        probs = tl.where(is_listed[None, :], tl.exp2(scores_of(queries, keys) * (scale * LOG2E) - shift), 0.0)
        dscores = probs * (scores_of((douts,), (values,)) - delta)
        main = product(dscores, keys[0], dqs[0])
        dqs = (main, product(dscores, keys[1], dqs[1])) if PARTS[1] > 0 else (main,)
        if sums is not None:
            starts = sums + (tokens.to(tl.int64) * kv_heads + place.kv_head) * PITCH
            _put_terms(starts, is_listed, probs, dscores, queries, douts, scale, PARTS, V_DIM, v is None, True)
        elif records is not None:
            starts = records + (tl.program_id(0).to(tl.int64) * width + at) * PITCH
            _put_terms(starts, is_listed, probs, dscores, queries, douts, scale, PARTS, V_DIM, v is None, False)
    for part in tl.static_range(len(dqs)):
        put(dq + place.index * DIM + part * PARTS[0], dqs[part] * scale, place.exists, PARTS[part])
