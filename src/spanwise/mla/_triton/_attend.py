"""The portable MLA kernel, dense and sparse: one CTA for a split-KV range and a block of rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, product
from spanwise._kernels.fp8 import factor_of
from spanwise._kernels.pages import Pages, TwoLists, global_position, local_count
from spanwise._kernels.softmax import INF, Softmax, add_scores, add_values, start_softmax
from spanwise._kernels.split_kv.lists import Schedule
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
    row_index,
    store_acc,
)
from spanwise._kernels.split_kv.ranges import SCAN, Split, clear_metadata, partial_of, write_metadata
from spanwise.mla._launch import unspecialized
from spanwise.mla._sequences import block_of, draft_rows, next_of, open_sequences, place_of, queries_of, table_row_of
from spanwise.mla._sources import Extra, locate_tile, look_up_tile, open_sources, source_of
from spanwise.mla._triton._cache import load_halves
from spanwise.mla._triton._fp8 import load_fp8


class Visibility(NamedTuple):
    """Which of a sequence's keys its rows see."""

    bounds: tl.tensor
    """[rows]: each sees the keys below its bound."""
    new: tl.tensor
    first_new: tl.tensor
    """The count of new tokens to which the draft mask applies, and the global position of the first."""
    drafts: tl.tensor
    """[rows]: pointers to their rows of the draft mask, if one applies."""


@triton.jit
def _visibility(
    lists: tl.tuple,
    pages: Pages,
    lengths: tl.tensor,
    draft_mask: tl.tensor,
    causal: tl.tensor,
    shape: Rows,
    split: Split,
    rows: tl.tensor,
) -> Visibility:
    bounds, new, first_new, drafts = split.count + rows * 0, split.count * 0, split.count * 0, rows
    if lengths is not None:
        block = block_of(lists, lengths, shape, split.sequence)
        queries, first_new, is_causal = queries_of(block, shape, rows), block.first_new, causal != 0
        if draft_mask is not None:
            drafts, applies = draft_rows(lists, draft_mask, block, queries)
            new, is_causal = tl.where(applies, block.queries, 0), is_causal & ~applies
        bounds = tl.where(is_causal, local_count(pages, first_new + queries + 1), bounds)
    return Visibility(bounds, new, first_new, drafts)


@triton.jit
def _attend_keys(
    softmax: Softmax,
    queries: tl.tuple,
    sources: tl.tuple,
    pages: Pages,
    visibility: Visibility,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    SPARSE: tl.constexpr,
    DRAFT: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    GROUPED: tl.constexpr,
) -> Softmax:
    q_main, q_rest = queries
    for first in range(start, stop, KEYS):
        keys, entries = tl.arange(0, KEYS) + first, look_up_tile(sources, first, tl.arange(0, KEYS), SPARSE)
        # An unused slot is never read: masking its score would not do, since 0 * NaN is NaN.
        tokens = locate_tile(sources, first, tl.arange(0, KEYS), entries, SPARSE, GROUPED)
        if GROUPED > 0:
            main, rest = load_fp8(tokens, GROUPED)
        else:
            stride = source_of(sources, first).cache.dim_stride
            main, rest = load_halves(tokens.data, tokens.exists, stride, q_main.shape[1], DIM)
        main = main.to(q_main.dtype)
        scores = product(q_main, tl.trans(main), None)
        if q_main.shape[1] < DIM:
            scores = product(q_rest, tl.trans(rest.to(q_rest.dtype)), scores)
        visible = tokens.exists[None, :] & (keys[None, :] < visibility.bounds[:, None])
        if DRAFT:
            among_new = (global_position(pages, keys) - visibility.first_new)[None, :]
            is_new = (among_new >= 0) & (among_new < visibility.new)
            visible &= tl.load(visibility.drafts[:, None] + among_new, visible & is_new, 1) != 0
        # The scale may be zero or negative, which the softmax's own factor may not.
        softmax, weights = add_scores(softmax, tl.where(visible, scores * scale, -INF), 1.0)
        softmax = add_values(softmax, weights, main)
    return softmax


@triton.jit(**unspecialized())
def attend_kernel(
    q: Strided,
    cache: Strided,
    extra_cache: Strided,
    table: tl.tensor,
    lengths: tl.tensor,
    draft_mask: tl.tensor,
    schedule: Schedule,
    kv_scale: tl.tensor,
    kv_factor: tl.float32,
    outputs: Outputs,
    partials: Partials,
    tokens: tl.int32,
    heads: tl.int32,
    row_count: tl.int32,
    max_partials: tl.int32,
    metadata_offset: tl.int32,
    sequences: tl.int32,
    ctas: tl.int32,
    causal: tl.int32,
    draft_size: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    table_width: tl.int32,
    rank: tl.int32,
    world_size: tl.int32,
    interleave: tl.int32,
    extra_table: tl.tensor,
    counts: tl.tensor,
    extra_counts: tl.tensor,
    has_counts: tl.int32,
    has_extra_counts: tl.int32,
    extra_pages: tl.int32,
    extra_page_size: tl.int32,
    extra_width: tl.int32,
    scale: tl.float32,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MAIN: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """`table` is the block table, or with no `lengths` the indices. `scale` includes log2(e).

    `schedule` is None unless the queries are ragged: see `_sequences.py`. `extra_table` is None unless there are two
    sources, and GROUPED is as in `_sources.py`.
    """
    SPARSE: tl.constexpr = lengths is None
    paging, shape = Pages(pages, page_size, table_width, rank, world_size, interleave), Rows(tokens, heads, row_count)
    # Neighbouring CTAs read the same keys, which L2 then serves.
    cta, block = tl.program_id(0) // tl.cdiv(row_count, ROWS), tl.program_id(0) % tl.cdiv(row_count, ROWS)
    rows = block * ROWS + tl.arange(0, ROWS)
    lists: tl.tuple = () if schedule is None else (schedule, draft_size)
    extra: tl.tuple = ()
    if extra_table is not None:
        both = TwoLists(counts, has_counts, extra_counts, has_extra_counts, extra_width, tokens)
        extra = (Extra(both, extra_cache, extra_table, extra_pages, extra_page_size),)
    offsets = tl.arange(0, SCAN)
    kv_range = open_sequences(lists, paging, lengths, extra, sequences, cta, ctas, metadata_offset, offsets, KEYS)
    clear_metadata(partials, cta, metadata_offset, block == 0)
    factor = factor_of(kv_scale, 0, 0, kv_factor)
    scale *= factor

    while kv_range.left > 0:
        split, kv_range = next_of(lists, paging, lengths, extra, kv_range, KEYS)
        write_metadata(partials, split, kv_range, cta, metadata_offset, block == 0)
        extent, sequence, origin = place_of(lists, shape, split.sequence)
        own = origin + rows
        exists = own < extent.count
        queries = load_halves(locate_rows(q, extent, sequence, own), exists, q.dim_stride, MAIN, DIM)
        sources = open_sources(extra, cache, paging, table_row_of(lists, table, paging, split.sequence), split)
        visibility = _visibility(lists, paging, lengths, draft_mask, causal, shape, split, rows)

        softmax, middle = start_softmax(ROWS, MAIN), split.stop
        if draft_mask is not None:
            middle = local_count(paging, visibility.first_new) // KEYS * KEYS
            middle = tl.maximum(tl.minimum(middle, split.stop), split.start)
        softmax = _attend_keys(
            softmax, queries, sources, paging, visibility, split.start, middle, scale, SPARSE, False, KEYS, DIM, GROUPED
        )
        if draft_mask is not None:
            softmax = _attend_keys(
                softmax,
                queries,
                sources,
                paging,
                visibility,
                middle,
                split.stop,
                scale,
                SPARSE,
                True,
                KEYS,
                DIM,
                GROUPED,
            )

        stats, dims = Stats(softmax.row_max, softmax.row_max, softmax.row_sum), tl.arange(0, MAIN)[None, :]
        if split.is_whole:
            out = normalize(softmax.acc * factor, close_result(outputs, extent, sequence, own, stats)[:, None])
            store_acc(outputs.out, row_index(extent, sequence, own)[:, None], exists[:, None], dims, out, V_DIM)
        else:
            index = partial_index(max_partials, partial_of(split, cta, metadata_offset), rows)
            close_partial(partials, index, exists, stats)
            store_acc(partials.acc, index[:, None], exists[:, None], dims, softmax.acc * factor, V_DIM)
