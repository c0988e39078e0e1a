"""The two workers for blocks of many queries. Each owns 64 rows, and runs the loop of the dense forward."""

from typing import NamedTuple

from spanwise._kernels.hopper.bits import select
from spanwise._kernels.hopper.softmax import Softmax, exponentiate, finish_values, start_softmax, start_values
from spanwise._kernels.hopper.stores import wide_rows
from spanwise._kernels.hopper.wgmma import PART, accumulator, by_row, narrow, rescale_rows, scale_rows, start_product
from spanwise._kernels.scores import Scoring, approximate_reciprocal, modify
from spanwise._kernels.softmax import INF
from spanwise._kernels.split_kv.partials import Outputs, Stats, close_result, normalize, store_acc
from spanwise._kernels.split_kv.ranges import clear_metadata, write_metadata
from spanwise._runtime.triton_private import barrier, fence_async_shared, gl, gluon, reinterpret, warpgroup_mma_wait
from spanwise.paged._fp8 import powers_for
from spanwise.paged._hopper._queries import Queries, take_order
from spanwise.paged._hopper._shared import RUN, Shared, Work, end_of
from spanwise.paged._hopper._visibility import visible_bits
from spanwise.paged._job import Job, Task, block_rows, has_task, leave_partial, queries_of

_BOOST = gl.constexpr(7)
"""Beside an FP8 cache. With the softmax's own headroom, a weight is then at most 2**15."""
_LEAST_NORMAL = gl.constexpr(2.0**-126)


class Visibility(NamedTuple):
    job: Job
    task: Task
    common_start: gl.tensor
    common_end: gl.tensor
    first_row: gl.tensor


@gluon.constexpr_function
def _by_run(runs: int) -> gl.DistributedLinearLayout:
    """Of [64, runs]: all of a row's words, in each lane that holds the row."""
    in_lane = [[8, 0], *([0, 1 << bit] for bit in range(runs.bit_length() - 1))]
    return gl.DistributedLinearLayout(
        in_lane, [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, runs]
    )


@gluon.jit
def _read_present(shared: Shared, step: gl.tensor) -> gl.tensor:
    return shared.present.index(shared.keys.slot(step)).load(gl.SliceLayout(0, _by_run(shared.present.shape[1])))


@gluon.jit
def _start_scores(
    shared: Shared, q: gl.tensor, step: gl.tensor, first: gl.tensor, visibility: Visibility
) -> tuple[gl.tensor, gl.tensor]:
    """Starts `q @ k.T` for the next tile. Returns it, and whether any of it is hidden."""
    slot = shared.keys.take(step)
    # What `cp.async` wrote needs a fence before a product, and one in the loader would stall its reads.
    fence_async_shared()
    scores = start_product(q, shared.k.index(slot).permute((1, 0)))
    is_at_edge = (first < visibility.common_start) | (first + shared.k.shape[1] > visibility.common_end)
    return scores, is_at_edge | (gl.reduce_or(~_read_present(shared, step), 0) != 0)


@gluon.jit
def _finish_scores(
    shared: Shared, step: gl.tensor, pending: gl.tensor, scoring: Scoring, factors: gl.tensor, BEHIND: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """(the scores, the factor that they still lack). `factors` is None, or has one for each row's products."""
    dots = warpgroup_mma_wait(BEHIND, deps=[pending])
    shared.keys.release(shared.keys.slot(step))
    factor = scoring.factor
    if factors is not None:
        if scoring.squash is None:
            # It must not underflow to 0, by which a hidden score would become NaN.
            factor = factors * scoring.factor + _LEAST_NORMAL
        else:
            dots = scale_rows(dots, factors)
    return modify(dots, scoring, approximate_reciprocal), factor


@gluon.jit
def _visible(
    shared: Shared, step: gl.tensor, first: gl.tensor, visibility: Visibility, draft_mask: gl.tensor
) -> gl.tensor:
    RUNS: gl.constexpr = shared.present.shape[1]
    job, task = visibility.job, visibility.task
    queries = queries_of(job, task, visibility.first_row + gl.arange(0, PART, gl.SliceLayout(1, _by_run(RUNS))))
    runs, present = gl.arange(0, RUNS, gl.SliceLayout(0, _by_run(RUNS))) * RUN, _read_present(shared, step)
    return visible_bits(
        job, task.block, draft_mask, queries[:, None], present[None, :], runs[None, :], first, RUNS * RUN
    )


@gluon.jit
def _hide(scores: gl.tensor, bits: gl.tensor) -> gl.tensor:
    parts = scores.reshape(PART, scores.shape[1] // RUN, RUN)
    PARTS: gl.constexpr = parts.type.layout
    columns = gl.arange(0, RUN, gl.SliceLayout(0, gl.SliceLayout(1, PARTS)))[None, :][:, None, :]
    # One shift brings a lane's own columns to fixed places.
    words = gl.convert_layout(bits, gl.SliceLayout(2, PARTS), assert_trivial=True)[:, :, None] >> (columns & 6)
    parts = select(parts, words, 1 << (columns & 25), -INF)
    return gl.convert_layout(parts.reshape(scores.shape), scores.type.layout, assert_trivial=True)


@gluon.jit
def _update(
    softmax: Softmax,
    shared: Shared,
    step: gl.tensor,
    first: gl.tensor,
    pending: gl.tuple,
    visibility: Visibility,
    draft_mask: gl.tensor,
    scoring: Scoring,
    factors: gl.tensor,
    BEHIND: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """Waits for a tile's scores, with BEHIND later products still running, and takes their softmax."""
    BOOST: gl.constexpr = 0 if factors is None else _BOOST
    dots, is_masked = pending
    # Each arm holds the whole softmax. In straight-line code ptxas lifts the next wait above it.
    if is_masked:
        bits = _visible(shared, step, first, visibility, draft_mask)
        scores, factor = _finish_scores(shared, step, dots, scoring, factors, BEHIND)
        softmax, weights, rescale = exponentiate(softmax, _hide(scores, bits), factor, BOOST)
    else:
        scores, factor = _finish_scores(shared, step, dots, scoring, factors, BEHIND)
        softmax, weights, rescale = exponentiate(softmax, scores, factor, BOOST)
    return softmax, weights, rescale


@gluon.jit
def _attend(
    shared: Shared,
    q: gl.tensor,
    step: gl.tensor,
    visibility: Visibility,
    draft_mask: gl.tensor,
    scoring: Scoring,
    factors: gl.tensor,
) -> tuple[Softmax, gl.tuple, gl.tensor]:
    """One task: (softmax, its last product of values, still running, and that tile's step).

    A tile's softmax hides behind its forerunner's values.
    """
    KEYS: gl.constexpr = shared.k.shape[1]
    WIDTH: gl.constexpr = shared.v.shape[2]
    start, acc = visibility.task.start, gl.zeros([PART, WIDTH], gl.float32, accumulator(WIDTH))
    softmax, scores = start_softmax(KEYS), _start_scores(shared, q, step, start, visibility)
    softmax, weights, _ = _update(softmax, shared, step, start, scores, visibility, draft_mask, scoring, factors, 0)
    words = narrow(weights, q.dtype)
    for first in range(start + KEYS, end_of(visibility.task), KEYS):
        # They came before the next keys, and share those keys' fence.
        shared.vals.take(step)
        scores = _start_scores(shared, q, step + 1, first, visibility)
        pending = start_values(shared.v.index(shared.vals.slot(step)), words, acc)
        softmax, weights, rescale = _update(
            softmax, shared, step + 1, first, scores, visibility, draft_mask, scoring, factors, 1
        )
        acc = finish_values(shared.vals, step, pending)
        words = narrow(weights, q.dtype)
        acc = rescale_rows(acc, rescale)
        step += 1
    v = shared.v.index(shared.vals.take(step))
    fence_async_shared()
    return softmax, start_values(v, words, acc), step


@gluon.jit
def _to_half(q: gl.tensor, KEYS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """(q in float16, the power of two that each row was divided by)."""
    powers, inverse = powers_for(gl.max(gl.abs(q.to(gl.float32)), 1))
    half = (q.to(gl.float32) * inverse[:, None]).to(gl.float16)
    return half, gl.convert_layout(powers, gl.SliceLayout(1, accumulator(KEYS)), assert_trivial=True)


@gluon.jit
def _store_result(out: gl.tensor, task: Task, rows: gl.tensor, values: gl.tensor, V_DIM: gl.constexpr) -> None:
    values = values.to(out.dtype.element_ty)
    if values.dtype != gl.float32:
        values = gl.convert_layout(values, wide_rows(values.shape[1]))
    at, dims = by_row(rows, values)[:, None], gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    store_acc(out, at.to(gl.int64), at < task.extent.count, dims[None, :], values, V_DIM)


@gluon.jit
def _close(
    shared: Shared,
    step: gl.tensor,
    pending: gl.tuple,
    softmax: Softmax,
    work: Work,
    visibility: Visibility,
    sinks: gl.tensor,
    V_DIM: gl.constexpr,
    IS_FP8: gl.constexpr,
) -> None:
    """A whole block's statistics are stored while its last product runs."""
    WIDTH: gl.constexpr = shared.v.shape[2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(WIDTH))
    task, base = visibility.task, gl.convert_layout(softmax.row_max - (_BOOST if IS_FP8 else 0), BY_ROW, True)
    stats = Stats(base, base, gl.convert_layout(gl.sum(softmax.row_sums, 1), BY_ROW, True))
    rows = block_rows(work.job, visibility.first_row + gl.arange(0, PART, BY_ROW))
    if task.split.is_whole:
        own = task.origin + rows
        factors = close_result(Outputs(work.out, work.lse, None, sinks), task.extent, task.origin * 0, own, stats)
        acc = finish_values(shared.vals, step, pending)
        _store_result(work.out, task, own, normalize(acc * work.v_factor if IS_FP8 else acc, factors[:, None]), V_DIM)
    else:
        acc, dims = finish_values(shared.vals, step, pending), gl.arange(0, WIDTH, gl.SliceLayout(0, BY_ROW.parent))
        leave_partial(work.job, task, work.partials, rows, dims, stats, acc * work.v_factor if IS_FP8 else acc, V_DIM)


@gluon.jit
def attend_many(
    shared: Shared,
    queries: Queries,
    work: Work,
    draft_mask: gl.tensor,
    sinks: gl.tensor,
    scoring: Scoring,
    V_DIM: gl.constexpr,
    IS_FP8: gl.constexpr,
    WORKER: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = shared.k.shape[1]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, accumulator(KEYS), 2)
    # With q in registers a product reads less shared memory, and the loader can fetch the next q at once.
    HOLDS_Q: gl.constexpr = shared.k.shape[2] <= 128 and shared.v.shape[2] <= 128
    job, has_more, turn, step = work.job, has_task(work.cursor), 0, 0
    if WORKER == 0:
        clear_metadata(work.partials, job.cta, job.metadata_offset, job.is_writer)
    while has_more:
        task, common_start, common_end, has_more = take_order(queries, turn, job)
        if WORKER == 0:
            write_metadata(work.partials, task.split, work.cursor.kv_range, job.cta, job.metadata_offset, job.is_writer)
        visibility = Visibility(job, task, common_start, common_end, gl.to_tensor(WORKER * PART))
        q = queries.tile.slice(WORKER * PART, PART)
        if HOLDS_Q:
            q = q.load(OPERAND)
            queries.pipeline.release(0)
            if IS_FP8:
                q, powers = _to_half(q, KEYS)
        else:
            if IS_FP8:
                half, powers = _to_half(q.load(OPERAND), KEYS)
                q = reinterpret(queries.tile, gl.float16, queries.tile.shape, queries.tile.layout).slice(
                    WORKER * PART, PART
                )
                q.store(half)
            fence_async_shared()
            barrier()
        if IS_FP8:
            factors = powers * work.k_factor
            softmax, pending, step = _attend(shared, q, step, visibility, draft_mask, scoring, factors)
        else:
            softmax, pending, step = _attend(shared, q, step, visibility, draft_mask, scoring, None)
        if not HOLDS_Q:
            queries.pipeline.release(0)
        _close(shared, step, pending, softmax, work, visibility, sinks, V_DIM, IS_FP8)
        turn, step = turn + 1, step + 1
