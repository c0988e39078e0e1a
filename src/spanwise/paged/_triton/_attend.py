"""The portable kernel: one CTA for a split-KV range and a tile of rows, which are of heads that share a KV head."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pages import PAGE_ARGUMENTS, Pages, global_position, locate_keys, look_up
from spanwise._kernels.pdl import pdl_launch_dependents, pdl_wait
from spanwise._kernels.scores import Scoring, modify
from spanwise._kernels.softmax import INF, Softmax, add_scores, add_values, start_softmax
from spanwise._kernels.split_kv.launch import SPLIT_ARGUMENTS
from spanwise._kernels.split_kv.partials import (
    Outputs,
    Partials,
    Rows,
    Stats,
    close_partial,
    close_result,
    locate_rows,
    normalize,
    partial_index,
    read_extent,
    store_acc,
)
from spanwise._kernels.split_kv.ranges import SCAN, clear_metadata, next_split, partial_of, write_metadata
from spanwise.paged._schedule import Block, Rule, Schedule, end_key_of, first_key_of, open_schedule, read_block
from spanwise.paged._triton._tiles import HEADROOM, PLAIN, dots_of, load_queries, load_tile, slice_width


class Visibility(NamedTuple):
    """Which keys the rows see, by local positions."""

    first: tl.tensor
    end: tl.tensor
    """[rows]: each sees none outside of these."""
    common_first: tl.tensor
    common_end: tl.tensor
    """Every row sees these."""


@triton.jit
def _visibility(pages: Pages, rule: Rule, block: Block, queries: tl.tensor, last: tl.tensor) -> Visibility:
    """`queries` and `last`, the block's, count among those of the request."""
    first = first_key_of(pages, rule, block.first_new, queries)
    end = end_key_of(pages, rule, block.first_new, block.queries, queries)
    # Under a draft mask, only the keys before the new ones are sure to be seen.
    is_tree = block.queries <= rule.draft_size
    seen_by_all = tl.where(is_tree, 0, block.queries), tl.where(is_tree, -1, block.first_query)
    common_end = end_key_of(pages, rule, block.first_new, *seen_by_all)
    return Visibility(first, end, first_key_of(pages, rule, block.first_new, last), common_end)


@triton.jit
def _by_draft_mask(
    draft_mask: tl.tensor, pages: Pages, rule: Rule, block: Block, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    among_new = (global_position(pages, keys) - block.first_new)[None, :]
    applies = (among_new >= 0) & (among_new < block.queries) & (block.queries <= rule.draft_size)
    return tl.load(draft_mask + queries[:, None] * rule.draft_size + among_new, applies, 1) != 0


@triton.jit
def _of_head(cache: Strided, head: tl.tensor) -> tl.tensor:
    return head.to(tl.int64) * cache.head_stride


_COUNTS = ["kv_heads", "draft_stride", "k_scale_stride", "v_scale_stride"]


@triton.jit(
    do_not_specialize=[*SPLIT_ARGUMENTS, *_COUNTS, *Rule._fields, *PAGE_ARGUMENTS],
    do_not_specialize_on_alignment=["table", "draft_mask", "k_scale", "v_scale"],
)
def attend_kernel(
    q: Strided,
    k_cache: Strided,
    v_cache: Strided,
    table: tl.tensor,
    draft_mask: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    schedule: Schedule,
    outputs: Outputs,
    partials: Partials,
    tokens: tl.int32,
    heads: tl.int32,
    row_count: tl.int32,
    max_partials: tl.int32,
    metadata_offset: tl.int32,
    sequences: tl.int32,
    ctas: tl.int32,
    kv_heads: tl.int32,
    draft_stride: tl.int64,
    k_scale_stride: tl.int64,
    v_scale_stride: tl.int64,
    causal: tl.int32,
    window: tl.int32,
    draft_size: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    table_width: tl.int32,
    rank: tl.int32,
    world_size: tl.int32,
    interleave: tl.int32,
    scoring: Scoring,
    sign: tl.float32,
    v_factor: tl.float32,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`sequences` is the schedule's capacity. `scoring` has a positive scale, and q is multiplied by `sign`."""
    if PDL:
        pdl_wait()
    paging, rule = Pages(pages, page_size, table_width, rank, world_size, interleave), Rule(causal, window, draft_size)
    shape, group = Rows(tokens, heads, row_count), heads // kv_heads
    # Neighbouring CTAs read the same keys, which L2 then serves, or the heads beside them in memory.
    tiles = tl.cdiv(row_count // kv_heads, ROWS)
    cta, place = tl.program_id(0) // (tiles * kv_heads), tl.program_id(0) % (tiles * kv_heads)
    kv_head, in_group = place // tiles, place % tiles * ROWS + tl.arange(0, ROWS)
    own_tokens = in_group // group
    rows = own_tokens * heads + kv_head * group + in_group % group
    k_factor = 1.0 if k_scale is None else tl.load(k_scale + kv_head * k_scale_stride)
    if v_scale is not None:
        v_factor = tl.load(v_scale + kv_head * v_scale_stride)

    whole, kv_range = open_schedule(schedule, paging, sequences, cta, ctas, metadata_offset, tl.arange(0, SCAN), KEYS)
    clear_metadata(partials, cta, metadata_offset, place == 0)
    while kv_range.left > 0:
        split, kv_range = next_split(whole, schedule.key_counts, kv_range, KEYS)
        write_metadata(partials, split, kv_range, cta, metadata_offset, place == 0)
        block, zero = read_block(schedule, split.sequence), split.sequence * 0
        origin, extent = read_extent(schedule.extents, shape, split.sequence)
        exists, last = origin + rows < extent.count, block.first_query + (extent.count - origin) // heads - 1
        own_queries = tl.minimum(block.first_query + own_tokens, last)
        visibility = _visibility(paging, rule, block, own_queries, last)
        queries, factors = load_queries(q, locate_rows(q, extent, zero, origin + rows), exists, sign, DIM, FORM)
        factors *= k_factor
        table_row, stop = table + block.request.to(tl.int64) * table_width, block.first_key + split.stop

        softmax = start_softmax(ROWS, slice_width(V_DIM, FORM))
        odd_acc = softmax.acc
        for first in range(block.first_key + split.start, stop, KEYS):
            keys = first + tl.arange(0, KEYS)
            entries = look_up(paging, table_row, keys, stop, False)
            k_tokens, is_held = locate_keys(k_cache, paging, entries, keys, False)
            v_tokens, _ = locate_keys(v_cache, paging, entries, keys, False)
            k_tile = load_tile(k_cache, k_tokens + _of_head(k_cache, kv_head), is_held, queries[0], DIM, FORM, True)
            dots = dots_of(queries, k_tile)
            scores = modify(dots if FORM == PLAIN else dots * factors[:, None], scoring)
            if (first < visibility.common_first) | (first + KEYS > visibility.common_end):
                visible = (keys[None, :] >= visibility.first[:, None]) & (keys[None, :] < visibility.end[:, None])
                if draft_mask is not None:
                    own_mask = draft_mask + block.request * draft_stride
                    visible &= _by_draft_mask(own_mask, paging, rule, block, own_queries, keys)
                scores = tl.where(visible, scores, -INF)
            scores = tl.where(is_held[None, :], scores, -INF)
            v_tile = load_tile(v_cache, v_tokens + _of_head(v_cache, kv_head), is_held, queries[0], V_DIM, FORM, False)
            if FORM != PLAIN:
                # The compiler finds that the two slices share their weights.
                odd, weights = add_scores(Softmax(softmax.row_max, softmax.row_sum, odd_acc), scores, scoring.factor)
                odd_acc = add_values(odd, weights * 2.0**HEADROOM, v_tile[1]).acc
            softmax, weights = add_scores(softmax, scores, scoring.factor)
            softmax = add_values(softmax, weights if FORM == PLAIN else weights * 2.0**HEADROOM, v_tile[0])

        acc = softmax.acc
        if FORM != PLAIN:
            acc = tl.interleave(acc, odd_acc) * 2.0**-HEADROOM * v_factor
        stats, dims = Stats(softmax.row_max, softmax.row_max, softmax.row_sum), tl.arange(0, acc.shape[1])[None, :]
        if split.is_whole:
            out = normalize(acc, close_result(outputs, extent, zero, origin + rows, stats)[:, None])
            store_acc(outputs.out, (origin + rows).to(tl.int64)[:, None], exists[:, None], dims, out, V_DIM)
        else:
            index = partial_index(max_partials, partial_of(split, cta, metadata_offset), rows)
            close_partial(partials, index, exists, stats)
            store_acc(partials.acc, index[:, None], exists[:, None], dims, acc, V_DIM)
    if PDL:
        pdl_launch_dependents()
