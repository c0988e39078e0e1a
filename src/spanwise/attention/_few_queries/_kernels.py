"""The forward for a few queries. A CTA takes rows of all the heads that share a KV head, and some keys."""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, load_tokens, padded_dim
from spanwise._kernels.pdl import pdl_launch_dependents, pdl_wait
from spanwise._kernels.scores import Scoring, modify
from spanwise._kernels.softmax import INF, Softmax, add_scores, add_values, close_rows, finite_or_zero, start_softmax
from spanwise.attention._alibi import with_alibi
from spanwise.attention._sizes import Sizes, plane_of
from spanwise.attention._triton._runs import DEAD, MASKED, SCAN, next_run
from spanwise.masks._plan_reader import TILE, Plane, Rule, is_kept, keys_seen, read_line, spans_at

_COMBINED = tl.constexpr(8192)
"""The elements that a CTA of the combine reads at once."""
_STRIDES = [f"{name}_{axis}" for name in "qkv" for axis in ("batch", "token", "head")]


@triton.jit
def _aligned(x: tl.tensor, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> Strided:
    """Shows the compiler that the strides are multiples of 8, so that no value needs a kernel of its own."""
    return Strided(x, (batch >> 3) * 8, (token >> 3) * 8, (head >> 3) * 8, 1)


@triton.jit
def _live_tiles(plane: Plane, rule: Rule, slot_start: tl.tensor, base: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The kinds of SCAN tiles of keys, from key `base` up to key `end`."""
    keys = base + TILE * tl.arange(0, SCAN)
    last_row = tl.load(plane.bounds + 4 * (slot_start + keys // TILE) + 1, (keys < end) & ~rule.applies, 1)
    return tl.where((keys < end) & (last_row > 0), MASKED, DEAD)


@triton.jit
def _is_visible(plane: Plane, rule: Rule, slot_start: tl.tensor, tokens: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """[tokens, keys]. A token of -1 sees nothing."""
    spans = tl.load(spans_at(plane, slot_start).to(tl.pointer_type(tl.int64)) + keys, ~rule.applies & (keys >= 0), 0)
    start = tl.where(rule.applies, tl.maximum(keys - rule.lead, 0), spans.to(tl.int32))
    end = tl.where(rule.applies, tl.where(keys < rule.k_len, start + TILE, start), (spans >> 32).to(tl.int32))
    return (tokens[:, None] - start[None, :]).to(tl.uint32) < (end - start).to(tl.uint32)[None, :]


@triton.jit
def _store_result(
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    softmax: Softmax,
    index: tl.tensor,
    exists: tl.tensor,
    q_len: tl.tensor,
    heads: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    """`index` counts the rows of `out`."""
    head, token, dims = index % heads, index // heads, tl.arange(0, padded_dim(V_DIM))[None, :]
    sink = -INF if sinks is None else tl.load(sinks + head, exists)
    own, _, row_lse = close_rows(softmax.row_max, softmax.row_sum, softmax.row_sum != 0, sink, -INF)
    values = tl.where(softmax.row_sum[:, None] != 0, softmax.acc * own[:, None], 0.0)
    tl.store(out + index[:, None] * V_DIM + dims, values.to(out.dtype.element_ty), exists[:, None] & (dims < V_DIM))
    tl.store(lse + (token // q_len * heads + head) * q_len + token % q_len, row_lse, exists)


@triton.jit(do_not_specialize=[*_STRIDES, *Sizes._fields, "lead", "splits"], do_not_specialize_on_alignment=["sinks"])
def few_queries_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    plan: tl.tensor,
    batch: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    mask_batch: tl.int32,
    mask_heads: tl.int32,
    span_count: tl.int32,
    lead: tl.int32,
    scoring: Scoring,
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    splits: tl.int32,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With several `splits` it fills `partials`, [rows of out, splits, V_DIM + 4]: each split's `Softmax`."""
    if PDL:
        pdl_wait()
    sizes = Sizes(batch, heads, kv_heads, q_len, k_len, mask_batch, mask_heads, span_count)
    rule, group = Rule(span_count == 0, lead, k_len), heads // kv_heads
    # Neighbouring CTAs read the same keys, or the heads beside them in memory.
    blocks = tl.cdiv(q_len * group, ROWS)
    block, batch_head = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    kv_head, split, entry = batch_head % kv_heads, batch_head // kv_heads % splits, batch_head // kv_heads // splits
    rows = block * ROWS + tl.arange(0, ROWS)
    tokens, own_heads, exists = rows // group, kv_head * group + rows % group, rows < q_len * group

    plane, seeing = plane_of(plan, sizes, entry, kv_head * group), tl.where(exists, tokens, -1)
    first_key, end_key = 0, keys_seen(rule, q_len - 1)
    if not rule.applies:
        _, first_key, end_key = read_line(plane.row_lines, 0)
        seeing = tl.where(is_kept(plane, tl.maximum(seeing, 0)), seeing, -1)
    length = tl.cdiv(tl.maximum(end_key - first_key, 0), splits * TILE) * TILE
    first_key += split * length
    end_key = tl.minimum(tl.minimum(first_key + length, end_key), k_len)

    q_in, dims = _aligned(q, q_batch, q_token, q_head), tl.arange(0, padded_dim(DIM))[None, :]
    k_in, v_in = _aligned(k, k_batch, k_token, k_head), _aligned(v, v_batch, v_token, v_head)
    starts = entry * q_in.batch_stride + tokens * q_in.token_stride + own_heads * q_in.head_stride
    queries = tl.load(q + starts[:, None] + dims, exists[:, None] & (dims < DIM), 0.0)

    softmax, batch_heads = start_softmax(ROWS, padded_dim(V_DIM)), (entry * heads + own_heads)[:, None]
    for slot_start in range(0, tl.maximum(plane.span_tiles, 1), plane.key_tiles):
        for base in range(first_key, end_key, SCAN * TILE):
            kinds = _live_tiles(plane, rule, slot_start, base, end_key)
            kind, start, stop = next_run(kinds, 0)
            while kind != DEAD:
                for first in range(base + start * TILE, tl.minimum(base + stop * TILE, end_key), KEYS):
                    scores = tl.dot(queries, tl.trans(load_tokens(k_in, entry, kv_head, first, k_len, KEYS, DIM)))
                    keys = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
                    scores = modify(scores, scoring)
                    scores = with_alibi(scores, scoring, sizes, batch_heads, seeing[:, None], keys[None, :])
                    scores = tl.where(_is_visible(plane, rule, slot_start, seeing, keys), scores, -INF)
                    softmax, weights = add_scores(softmax, scores, scoring.factor)
                    values = load_tokens(v_in, entry, kv_head, first, k_len, KEYS, V_DIM)
                    softmax = add_values(softmax, weights, values)
                kind, start, stop = next_run(kinds, stop)

    index = (entry.to(tl.int64) * q_len + tokens) * heads + own_heads
    if splits == 1:
        _store_result(out, lse, sinks, softmax, index, exists, q_len, heads, V_DIM)
    else:
        partial, v_dims = partials + (index * splits + split) * (V_DIM + 4), tl.arange(0, padded_dim(V_DIM))[None, :]
        row_max, row_sum, acc = softmax
        acc = tl.where(row_sum[:, None] != 0, acc, 0.0)
        tl.store(partial[:, None] + v_dims, acc, exists[:, None] & (v_dims < V_DIM))
        tl.store(partial + V_DIM, row_max, exists)
        tl.store(partial + V_DIM + 1, row_sum, exists)


@triton.jit(do_not_specialize=["splits", "q_len", "heads"], do_not_specialize_on_alignment=["sinks"])
def combine_kernel(
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    splits: tl.int32,
    q_len: tl.int32,
    heads: tl.int32,
    V_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Combines the partials of one row, in a fixed order."""
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    AT_ONCE: tl.constexpr = _COMBINED // max(padded_dim(V_DIM), 128)
    index, dims = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, padded_dim(V_DIM))[None, :]
    row_max, row_sum = tl.full([1], -INF, tl.float32), tl.zeros([1], tl.float32)
    acc = tl.zeros([1, padded_dim(V_DIM)], tl.float32)
    for first in range(0, splits, AT_ONCE):
        each = first + tl.arange(0, AT_ONCE)
        partial, exists = partials + (index * splits + each) * (V_DIM + 4), each < splits
        maxima, sums = tl.load(partial + V_DIM, exists, -INF), tl.load(partial + V_DIM + 1, exists, 0.0)
        parts = tl.load(partial[:, None] + dims, exists[:, None] & (dims < V_DIM), 0.0)
        new_max = tl.maximum(row_max, tl.max(maxima))
        weights, rescale = tl.exp2(maxima - finite_or_zero(new_max)), tl.exp2(row_max - finite_or_zero(new_max))
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(sums * weights)
        acc = acc * rescale[:, None] + tl.sum(parts * weights[:, None], 0, keep_dims=True)
    _store_result(out, lse, sinks, Softmax(row_max, row_sum, acc), index, index >= 0, q_len, heads, V_DIM)
