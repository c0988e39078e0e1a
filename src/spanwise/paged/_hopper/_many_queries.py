"""The two workers for blocks of many queries. Each owns 64 rows, and runs the loop of the dense forward."""

from typing import NamedTuple

from spanwise._kernels.hopper.bits import select
from spanwise._kernels.hopper.softmax import Softmax, exponentiate, finish_values, start_softmax, start_values
from spanwise._kernels.hopper.wgmma import PART, accumulator, by_row, narrow, rescale_rows, start_product
from spanwise._kernels.scores import Scoring, approximate_reciprocal, modify
from spanwise._kernels.softmax import INF
from spanwise._kernels.split_kv.partials import Outputs, Partials, Stats
from spanwise._kernels.split_kv.ranges import clear_metadata, write_metadata
from spanwise._runtime.triton_private import fence_async_shared, gl, gluon, warpgroup_mma_wait
from spanwise.paged._hopper._loader import Queries, Shared, end_of
from spanwise.paged._hopper._visibility import seen_by_all, visible_bits
from spanwise.paged._job import Cursor, Job, Task, block_rows, close_task, has_task, next_task, queries_of

_RUN = gl.constexpr(32)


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
    # What `cp.async` wrote needs a fence, and the loader's would stall its reads.
    fence_async_shared()
    scores = start_product(q, shared.k.index(slot).permute((1, 0)))
    is_at_edge = (first < visibility.common_start) | (first + shared.k.shape[1] > visibility.common_end)
    return scores, is_at_edge | (gl.reduce_or(~_read_present(shared, step), 0) != 0)


@gluon.jit
def _finish_scores(
    shared: Shared, step: gl.tensor, pending: gl.tensor, scoring: Scoring, BEHIND: gl.constexpr
) -> gl.tensor:
    scores = warpgroup_mma_wait(BEHIND, deps=[pending])
    shared.keys.release(shared.keys.slot(step))
    return modify(scores, scoring, approximate_reciprocal)


@gluon.jit
def _visible(
    shared: Shared, step: gl.tensor, first: gl.tensor, visibility: Visibility, draft_mask: gl.tensor
) -> gl.tensor:
    RUNS: gl.constexpr = shared.present.shape[1]
    job, task = visibility.job, visibility.task
    queries = queries_of(job, task, visibility.first_row + gl.arange(0, PART, gl.SliceLayout(1, _by_run(RUNS))))
    runs, present = gl.arange(0, RUNS, gl.SliceLayout(0, _by_run(RUNS))) * _RUN, _read_present(shared, step)
    return visible_bits(
        job, task.block, draft_mask, queries[:, None], present[None, :], runs[None, :], first, RUNS * _RUN
    )


@gluon.jit
def _hide(scores: gl.tensor, bits: gl.tensor) -> gl.tensor:
    parts = scores.reshape(PART, scores.shape[1] // _RUN, _RUN)
    PARTS: gl.constexpr = parts.type.layout
    columns = gl.arange(0, _RUN, gl.SliceLayout(0, gl.SliceLayout(1, PARTS)))[None, :][:, None, :]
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
    BEHIND: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """Waits for a tile's scores, with BEHIND later products still running, and takes their softmax."""
    dots, is_masked = pending
    # Each arm holds the whole softmax. In straight-line code ptxas lifts the next wait above it.
    if is_masked:
        bits = _visible(shared, step, first, visibility, draft_mask)
        scores = _hide(_finish_scores(shared, step, dots, scoring, BEHIND), bits)
        softmax, weights, rescale = exponentiate(softmax, scores, scoring.factor)
    else:
        scores = _finish_scores(shared, step, dots, scoring, BEHIND)
        softmax, weights, rescale = exponentiate(softmax, scores, scoring.factor)
    return softmax, weights, rescale


@gluon.jit
def _start_values(shared: Shared, step: gl.tensor, words: gl.tensor, acc: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    v = shared.v.index(shared.vals.take(step))
    fence_async_shared()
    return start_values(v, words, acc)


@gluon.jit
def _attend(
    shared: Shared, q: gl.tensor, step: gl.tensor, visibility: Visibility, draft_mask: gl.tensor, scoring: Scoring
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """One task: (softmax, weighted sum of values, next step). A tile's softmax hides behind its forerunner's values."""
    KEYS: gl.constexpr = shared.k.shape[1]
    WIDTH: gl.constexpr = shared.v.shape[2]
    start, acc = visibility.task.start, gl.zeros([PART, WIDTH], gl.float32, accumulator(WIDTH))
    scores = _start_scores(shared, q, step, start, visibility)
    softmax, weights, _ = _update(start_softmax(KEYS), shared, step, start, scores, visibility, draft_mask, scoring, 0)
    words = narrow(weights, q.dtype)
    for first in range(start + KEYS, end_of(visibility.task), KEYS):
        scores = _start_scores(shared, q, step + 1, first, visibility)
        pending = _start_values(shared, step, words, acc)
        softmax, weights, rescale = _update(
            softmax, shared, step + 1, first, scores, visibility, draft_mask, scoring, 1
        )
        acc = finish_values(shared.vals, step, pending)
        words = narrow(weights, q.dtype)
        acc = rescale_rows(acc, rescale)
        step += 1
    return softmax, finish_values(shared.vals, step, _start_values(shared, step, words, acc)), step + 1


@gluon.jit
def attend_many(
    shared: Shared,
    queries: Queries,
    job: Job,
    cursor: Cursor,
    draft_mask: gl.tensor,
    scoring: Scoring,
    out: gl.tensor,
    lse: gl.tensor,
    sinks: gl.tensor,
    partials: Partials,
    V_DIM: gl.constexpr,
    WORKER: gl.constexpr,
    HOLDS_Q: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = shared.k.shape[1]
    ACC: gl.constexpr = accumulator(shared.v.shape[2])
    turn, step = 0, 0
    if WORKER == 0:
        clear_metadata(partials, job.cta, job.metadata_offset, job.is_writer)
    while has_task(cursor):
        task, cursor = next_task(job, cursor, KEYS)
        if WORKER == 0:
            write_metadata(partials, task.split, cursor.kv_range, job.cta, job.metadata_offset, job.is_writer)
        visibility = Visibility(job, task, *seen_by_all(job, task), gl.to_tensor(WORKER * PART))
        queries.pipeline.take(turn)
        q = queries.tile.slice(WORKER * PART, PART)
        if HOLDS_Q:
            # With q in registers a product reads less shared memory, and the loader can fetch the next q at once.
            q = q.load(gl.DotOperandLayout(0, accumulator(KEYS), 2))
            queries.pipeline.release(0)
        softmax, acc, step = _attend(shared, q, step, visibility, draft_mask, scoring)
        if not HOLDS_Q:
            queries.pipeline.release(0)
        rows = block_rows(job, WORKER * PART + gl.arange(0, PART, gl.SliceLayout(1, ACC)))
        base, dims = by_row(softmax.row_max, acc), gl.arange(0, acc.shape[1], gl.SliceLayout(0, ACC))
        stats = Stats(base, base, by_row(gl.sum(softmax.row_sums, 1), acc))
        close_task(job, task, Outputs(out, lse, None, sinks), partials, rows, dims, stats, acc, V_DIM)
        turn += 1
