"""The portable attention kernel, for either list of blocks."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided
from spanwise._kernels.fp8 import factor_of
from spanwise._kernels.pages import global_position, locate_keys, look_up
from spanwise._kernels.pdl import pdl_wait
from spanwise._kernels.scores import Scoring, modify
from spanwise._kernels.softmax import INF, Softmax, add_scores, add_values, start_softmax
from spanwise._kernels.split_kv.lists import Schedule, end_key_of, first_key_of
from spanwise._kernels.split_kv.partials import Outputs, Partials, Stats
from spanwise._kernels.split_kv.ranges import SCAN
from spanwise.paged._alibi import with_alibi
from spanwise.paged._fp8 import HEADROOM
from spanwise.paged._job import (
    Job,
    Task,
    claim_item,
    close_task,
    locate_queries,
    next_task,
    open_job,
    queries_of,
    seen_by_all,
    split_item,
    start_item,
    start_task,
    tile_rows,
    unspecialized,
)
from spanwise.paged._triton._tiles import PLAIN, dots_of, load_queries, load_tile, slice_width

_CHECKED = tl.constexpr(512)


class Scan(NamedTuple):
    """What a task's loops over keys share."""

    job: Job
    task: Task
    table_row: tl.tensor
    queries: tl.tuple
    factors: tl.tensor


@triton.jit
def _has_all_pages(job: Job, task: Task, table_row: tl.tensor) -> tl.tensor:
    end, missing = tl.cdiv(task.stop, job.pages.size), tl.zeros([_CHECKED], tl.int32)
    for first in range(task.start // job.pages.size, tl.where(task.start < task.stop, end, 0), _CHECKED):
        entries = tl.load(table_row + first + tl.arange(0, _CHECKED), first + tl.arange(0, _CHECKED) < end, 0)
        missing |= ((entries < 0) | (entries >= job.pages.count)).to(tl.int32)
    return tl.max(missing, 0) == 0


@triton.jit
def _is_visible(job: Job, task: Task, draft_mask: tl.tensor, keys: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """[rows, keys]. A key of -1 is hidden."""
    block, queries = task.block, queries_of(job, task, tl.arange(0, ROWS))[:, None]
    first = first_key_of(job.pages, job.rule, block.first_new, queries)
    seen = end_key_of(job.pages, job.rule, block.first_new, block.queries, queries) - first
    # One unsigned comparison checks both ends.
    visible = (keys[None, :] - first).to(tl.uint32) < seen.to(tl.uint32)
    if draft_mask is not None:
        among_new = (global_position(job.pages, keys) - block.first_new)[None, :]
        applies = visible & (among_new >= 0) & (block.queries <= job.rule.draft_size)
        row = draft_mask + block.request * job.draft_stride + queries.to(tl.int64) * job.rule.draft_size
        visible &= tl.load(row + among_new, applies, 1) != 0
    return visible


@triton.jit
def _attend_tile(
    softmax: Softmax,
    odd_acc: tl.tensor,
    scan: Scan,
    k_cache: Strided,
    v_cache: Strided,
    draft_mask: tl.tensor,
    scoring: Scoring,
    keys: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    FORM: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[Softmax, tl.tensor]:
    """`odd_acc` has the second slice of an FP8 cache's channels."""
    job, task, table_row, queries, factors = scan
    entries, kv_head = look_up(job.pages, table_row, keys, task.stop, False), task.item.kv_head.to(tl.int64)
    k_tokens, exists = locate_keys(k_cache, job.pages, entries, keys, False)
    v_tokens = locate_keys(v_cache, job.pages, entries, keys, False)[0] + kv_head * v_cache.head_stride
    k_tile = load_tile(k_cache, k_tokens + kv_head * k_cache.head_stride, exists, queries[0], DIM, FORM, True)
    dots = dots_of(queries, k_tile)
    scores = modify(dots if FORM == PLAIN else dots * factors[:, None], scoring)
    scores = with_alibi(scores, scoring, job, task, tl.arange(0, dots.shape[0])[:, None], keys[None, :])
    if MASKED:
        scores = tl.where(_is_visible(job, task, draft_mask, tl.where(exists, keys, -1), dots.shape[0]), scores, -INF)
    v_tile = load_tile(v_cache, v_tokens, exists, queries[0], V_DIM, FORM, False)
    if FORM != PLAIN:
        # The compiler finds that the two slices share their weights.
        odd, weights = add_scores(Softmax(softmax.row_max, softmax.row_sum, odd_acc), scores, scoring.factor)
        odd_acc = add_values(odd, weights * 2.0**HEADROOM, v_tile[1]).acc
    softmax, weights = add_scores(softmax, scores, scoring.factor)
    return add_values(softmax, weights if FORM == PLAIN else weights * 2.0**HEADROOM, v_tile[0]), odd_acc


@triton.jit
def _attend_task(
    scan: Scan,
    k_cache: Strided,
    v_cache: Strided,
    draft_mask: tl.tensor,
    scoring: Scoring,
    v_factor: tl.tensor,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    FORM: tl.constexpr,
) -> tuple[Stats, tl.tensor]:
    job, task = scan.job, scan.task
    # The inner tiles need no mask, which would cost every lane a look-up for each of its keys.
    common_start, common_end = seen_by_all(job, task)
    tiles, before = tl.cdiv(task.stop - task.start, KEYS), tl.cdiv(tl.maximum(common_start - task.start, 0), KEYS)
    inner = tl.maximum((tl.minimum(common_end, task.stop) - task.start) // KEYS - before, 0)
    inner = tl.where(_has_all_pages(job, task, scan.table_row), inner, 0)

    softmax = start_softmax(scan.queries[0].shape[0], slice_width(V_DIM, FORM))
    odd_acc, keys = softmax.acc, task.start + tl.arange(0, KEYS)
    for tile in range(before, before + inner):
        softmax, odd_acc = _attend_tile(
            softmax, odd_acc, scan, k_cache, v_cache, None, scoring, keys + tile * KEYS, DIM, V_DIM, FORM, False
        )
    for tile in tl.range(0, tiles - inner, num_stages=1):
        own = keys + tl.where(tile < before, tile, tile + inner) * KEYS
        softmax, odd_acc = _attend_tile(
            softmax, odd_acc, scan, k_cache, v_cache, draft_mask, scoring, own, DIM, V_DIM, FORM, True
        )

    acc = softmax.acc
    if FORM != PLAIN:
        acc = tl.interleave(acc, odd_acc) * 2.0**-HEADROOM * v_factor
    return Stats(softmax.row_max, softmax.row_max, softmax.row_sum), acc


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
    is_listed: tl.int32,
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
    IS_QUEUED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`sequences` is the schedule's capacity."""
    splitting = (tokens, heads, row_count, max_partials, metadata_offset, sequences, ctas)
    seeing = (causal, window, draft_size, pages, page_size, table_width, rank, world_size, interleave)
    job = open_job(schedule, splitting, is_listed, kv_heads, draft_stride, seeing, ROWS)
    if PDL:
        pdl_wait()
    has_more = tl.cast(True, tl.int1)
    while has_more:
        if IS_QUEUED:
            item, kv_range, has_more = claim_item(job, tl.arange(0, SCAN), ROWS, KEYS)
        else:
            item, kv_range = split_item(job, tl.program_id(0), tl.arange(0, SCAN), ROWS, KEYS)
            has_more = tl.cast(False, tl.int1)
        start_item(job, item, partials)
        kv_head = item.kv_head.to(tl.int64)
        k_factor = factor_of(k_scale, k_scale_stride, kv_head, 1.0)
        own_v_factor = factor_of(v_scale, v_scale_stride, kv_head, v_factor)
        while kv_range.left > 0:
            task, kv_range = next_task(job, item, kv_range, KEYS)
            start_task(job, task, kv_range, partials)
            rows = tile_rows(job, task, tl.arange(0, ROWS))
            queries, factors = load_queries(q, locate_queries(q, task, rows), rows.exists, DIM, FORM)
            scan = Scan(job, task, table + task.block.request.to(tl.int64) * table_width, queries, factors * k_factor)
            stats, acc = _attend_task(scan, k_cache, v_cache, draft_mask, scoring, own_v_factor, KEYS, DIM, V_DIM, FORM)
            close_task(job, task, outputs, partials, rows, tl.arange(0, acc.shape[1]), stats, acc, V_DIM)
