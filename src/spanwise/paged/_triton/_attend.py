"""The portable attention kernel, for either list of blocks."""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pages import global_position, locate_keys, look_up
from spanwise._kernels.pdl import pdl_wait
from spanwise._kernels.scores import Scoring, modify
from spanwise._kernels.softmax import INF, Softmax, add_scores, add_values, start_softmax
from spanwise._kernels.split_kv.partials import Outputs, Partials, Stats, locate_rows
from spanwise._kernels.split_kv.ranges import SCAN, clear_metadata, write_metadata
from spanwise.paged._fp8 import HEADROOM, factor_of
from spanwise.paged._job import (
    Job,
    block_rows,
    close_task,
    has_task,
    next_task,
    open_cursor,
    open_job,
    queries_of,
    unspecialized,
)
from spanwise.paged._schedule import Block, Schedule, end_key_of, first_key_of
from spanwise.paged._triton._tiles import PLAIN, dots_of, load_queries, load_tile, slice_width


@triton.jit
def _by_draft_mask(draft_mask: tl.tensor, job: Job, block: Block, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    among_new = (global_position(job.pages, keys) - block.first_new)[None, :]
    applies = (among_new >= 0) & (among_new < block.queries) & (block.queries <= job.rule.draft_size)
    at = draft_mask + block.request * job.draft_stride + queries.to(tl.int64)[:, None] * job.rule.draft_size + among_new
    return tl.load(at, applies, 1) != 0


@triton.jit(**unspecialized())
def attend_kernel(
    q: Strided,
    k_cache: Strided,
    v_cache: Strided,
    table: tl.tensor,
    draft_mask: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    k_scale_stride: tl.int64,
    v_scale_stride: tl.int64,
    v_factor: tl.float32,
    scoring: Scoring,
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
    causal: tl.int32,
    window: tl.int32,
    draft_size: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    table_width: tl.int32,
    rank: tl.int32,
    world_size: tl.int32,
    interleave: tl.int32,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`sequences` is the schedule's capacity."""
    splitting = (tokens, heads, row_count, max_partials, metadata_offset, sequences, ctas, kv_heads, draft_stride)
    seeing = (causal, window, draft_size, pages, page_size, table_width, rank, world_size, interleave)
    job = open_job(schedule, splitting, seeing, ROWS)
    if PDL:
        pdl_wait()
    rows, kv_head = block_rows(job, tl.arange(0, ROWS)), job.kv_head.to(tl.int64)
    k_factor = factor_of(k_scale, k_scale_stride, kv_head, 1.0)
    v_factor = factor_of(v_scale, v_scale_stride, kv_head, v_factor)
    cursor = open_cursor(job, tl.arange(0, SCAN), KEYS)
    clear_metadata(partials, job.cta, metadata_offset, job.is_writer)

    while has_task(cursor):
        task, cursor = next_task(job, cursor, KEYS)
        write_metadata(partials, task.split, cursor.kv_range, job.cta, metadata_offset, job.is_writer)
        block, own_queries = task.block, queries_of(job, task, tl.arange(0, ROWS))
        first_seen = first_key_of(job.pages, job.rule, block.first_new, own_queries)
        seen = end_key_of(job.pages, job.rule, block.first_new, block.queries, own_queries) - first_seen
        at = locate_rows(q, task.extent, task.origin * 0, task.origin + rows)
        queries, factors = load_queries(q, at, task.origin + rows < task.extent.count, DIM, FORM)
        factors *= k_factor
        table_row = table + block.request.to(tl.int64) * table_width

        softmax = start_softmax(ROWS, slice_width(V_DIM, FORM))
        odd_acc = softmax.acc
        for first in range(task.start, task.stop, KEYS):
            keys = first + tl.arange(0, KEYS)
            entries = look_up(job.pages, table_row, keys, task.stop, False)
            k_tokens, exists = locate_keys(k_cache, job.pages, entries, keys, False)
            v_tokens = locate_keys(v_cache, job.pages, entries, keys, False)[0] + kv_head * v_cache.head_stride
            k_tile = load_tile(k_cache, k_tokens + kv_head * k_cache.head_stride, exists, queries[0], DIM, FORM, True)
            dots = dots_of(queries, k_tile)
            scores = modify(dots if FORM == PLAIN else dots * factors[:, None], scoring)
            # One unsigned comparison checks both ends.
            places = tl.where(exists, keys, -1)[None, :] - first_seen[:, None]
            visible = places.to(tl.uint32) < seen.to(tl.uint32)[:, None]
            if draft_mask is not None:
                visible &= _by_draft_mask(draft_mask, job, block, own_queries, keys)
            scores = tl.where(visible, scores, -INF)
            v_tile = load_tile(v_cache, v_tokens, exists, queries[0], V_DIM, FORM, False)
            if FORM != PLAIN:
                # The compiler finds that the two slices share their weights.
                odd, weights = add_scores(Softmax(softmax.row_max, softmax.row_sum, odd_acc), scores, scoring.factor)
                odd_acc = add_values(odd, weights * 2.0**HEADROOM, v_tile[1]).acc
            softmax, weights = add_scores(softmax, scores, scoring.factor)
            softmax = add_values(softmax, weights if FORM == PLAIN else weights * 2.0**HEADROOM, v_tile[0])

        acc = softmax.acc
        if FORM != PLAIN:
            acc = tl.interleave(acc, odd_acc) * 2.0**-HEADROOM * v_factor
        stats = Stats(softmax.row_max, softmax.row_max, softmax.row_sum)
        close_task(job, task, outputs, partials, rows, tl.arange(0, acc.shape[1]), stats, acc, V_DIM)
