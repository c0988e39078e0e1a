"""The two workers for blocks of many queries. Each owns 64 rows, and runs the loop of the dense forward."""

from typing import NamedTuple

from spanwise._kernels.hopper.bits import select
from spanwise._kernels.hopper.softmax import Softmax, exponentiate, finish_values, start_softmax, start_values
from spanwise._kernels.hopper.stores import wide_rows
from spanwise._kernels.hopper.wgmma import PART, accumulator, by_row, narrow, rescale_rows, scale_rows, start_product
from spanwise._kernels.scores import Scoring, approximate_reciprocal, modify
from spanwise._kernels.softmax import INF
from spanwise._kernels.split_kv.partials import Outputs, Stats, normalize, store_acc
from spanwise._runtime.triton_private import barrier, fence_async_shared, gl, gluon, reinterpret, warpgroup_mma_wait
from spanwise.paged._alibi import with_alibi
from spanwise.paged._fp8 import powers_for
from spanwise.paged._hopper._orders import Orders, read_order, take_order
from spanwise.paged._hopper._shared import RUN, Shared, Work, end_of, factors_of, is_filled_by_tma
from spanwise.paged._hopper._visibility import visible_bits
from spanwise.paged._job import Job, Task, close_rows, leave_partial, queries_of, tile_rows

_BOOST = gl.constexpr(7)
"""Beside an FP8 cache. With the softmax's own headroom, a weight is then at most 2**15."""
_LEAST_NORMAL = gl.constexpr(2.0**-126)


class Visibility(NamedTuple):
    """The rest of the task is read from its order when it is needed, as registers are few."""

    job: Job
    orders: Orders
    turn: gl.tensor
    common_start: gl.tensor
    common_end: gl.tensor
    first_row: gl.tensor


@gluon.jit
def _task_of(visibility: Visibility) -> Task:
    return read_order(visibility.orders, visibility.turn).task


@gluon.jit
def _fence_tiles(shared: Shared) -> None:
    """What threads wrote needs a fence before a product, and one in their loader would stall its reads."""
    if not is_filled_by_tma(shared.k.layout):
        fence_async_shared()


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
    _fence_tiles(shared)
    scores = start_product(q, shared.k.index(slot).permute((1, 0)))
    is_at_edge = (first < visibility.common_start) | (first + shared.k.shape[1] > visibility.common_end)
    return scores, is_at_edge | (gl.reduce_or(~_read_present(shared, step), 0) != 0)


@gluon.jit
def _finish_scores(
    shared: Shared,
    step: gl.tensor,
    first: gl.tensor,
    pending: gl.tensor,
    visibility: Visibility,
    scoring: Scoring,
    factors: gl.tensor,
    BEHIND: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """(the scores, the factor that they still lack). `factors` is None, or has one for each row's products."""
    dots = warpgroup_mma_wait(BEHIND, deps=[pending])
    shared.keys.release(shared.keys.slot(step))
    factor = scoring.factor
    if factors is not None:
        if scoring.squash is None and scoring.alibi is None:
            # It must not underflow to 0, by which a hidden score would become NaN.
            factor = factors * scoring.factor + _LEAST_NORMAL
        else:
            dots = scale_rows(dots, factors)
    scores = modify(dots, scoring, approximate_reciprocal)
    if scoring.alibi is not None:
        rows = visibility.first_row + gl.arange(0, PART, gl.SliceLayout(1, dots.type.layout))[:, None]
        keys = first + gl.arange(0, dots.shape[1], gl.SliceLayout(0, dots.type.layout))[None, :]
        scores = with_alibi(scores, scoring, visibility.job, _task_of(visibility), rows, keys)
    return scores, factor


@gluon.jit
def _visible(
    shared: Shared, step: gl.tensor, first: gl.tensor, visibility: Visibility, draft_mask: gl.tensor
) -> gl.tensor:
    RUNS: gl.constexpr = shared.present.shape[1]
    job, task = visibility.job, _task_of(visibility)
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
        scores, factor = _finish_scores(shared, step, first, dots, visibility, scoring, factors, BEHIND)
        softmax, weights, rescale = exponentiate(softmax, _hide(scores, bits), factor, BOOST)
    else:
        scores, factor = _finish_scores(shared, step, first, dots, visibility, scoring, factors, BEHIND)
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
    task, acc = _task_of(visibility), gl.zeros([PART, WIDTH], gl.float32, accumulator(WIDTH))
    start = task.start
    softmax, scores = start_softmax(KEYS), _start_scores(shared, q, step, start, visibility)
    softmax, weights, _ = _update(softmax, shared, step, start, scores, visibility, draft_mask, scoring, factors, 0)
    words = narrow(weights, q.dtype)
    for first in range(start + KEYS, end_of(task), KEYS):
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
    _fence_tiles(shared)
    return softmax, start_values(v, words, acc), step


@gluon.jit
def _to_half(q: gl.tensor, KEYS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """(q in float16, the power of two that each row was divided by)."""
    powers, inverse = powers_for(gl.max(gl.abs(q.to(gl.float32)), 1))
    half = (q.to(gl.float32) * inverse[:, None]).to(gl.float16)
    return half, gl.convert_layout(powers, gl.SliceLayout(1, accumulator(KEYS)), assert_trivial=True)


@gluon.jit
def _store_result(out: gl.tensor, rows: gl.tensor, values: gl.tensor, V_DIM: gl.constexpr) -> None:
    values = values.to(out.dtype.element_ty)
    if values.dtype != gl.float32:
        values = gl.convert_layout(values, wide_rows(values.shape[1]))
    at, dims = by_row(rows, values)[:, None], gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    store_acc(out, at.to(gl.int64), at >= 0, dims[None, :], values, V_DIM)


@gluon.jit
def _close(
    shared: Shared,
    step: gl.tensor,
    pending: gl.tuple,
    softmax: Softmax,
    work: Work,
    visibility: Visibility,
    sinks: gl.tensor,
    v_factor: gl.tensor,
    V_DIM: gl.constexpr,
    IS_FP8: gl.constexpr,
) -> None:
    """A whole block's statistics are stored while its last product runs."""
    WIDTH: gl.constexpr = shared.v.shape[2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(WIDTH))
    task, base = _task_of(visibility), gl.convert_layout(softmax.row_max - (_BOOST if IS_FP8 else 0), BY_ROW, True)
    stats = Stats(base, base, gl.convert_layout(gl.sum(softmax.row_sums, 1), BY_ROW, True))
    offsets = visibility.first_row + gl.arange(0, PART, BY_ROW)
    # With no branch around it, ptxas would spread this among the product's instructions, or put it after the wait.
    if task.split.is_whole:
        rows = tile_rows(work.job, task, offsets)
        own, factors = close_rows(work.job, task, Outputs(work.out, work.lse, None, sinks), rows, stats)
        own = gl.where(rows.exists, own, -1)
    else:
        own, factors = offsets, base
    acc = finish_values(shared.vals, step, pending)
    if IS_FP8:
        acc *= v_factor
    if task.split.is_whole:
        _store_result(work.out, own, normalize(acc, factors[:, None]), V_DIM)
    else:
        dims = gl.arange(0, WIDTH, gl.SliceLayout(0, BY_ROW.parent))
        leave_partial(work.job, task, work.partials, tile_rows(work.job, task, offsets), dims, stats, acc, V_DIM)


@gluon.jit
def attend_many(
    shared: Shared,
    orders: Orders,
    work: Work,
    k_scale: gl.tensor,
    v_scale: gl.tensor,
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
    turn, step = gl.to_tensor(0), 0
    while take_order(orders, turn):
        task, common_start, common_end, _ = read_order(orders, turn)
        visibility = Visibility(work.job, orders, turn, common_start, common_end, gl.to_tensor(WORKER * PART))
        k_factor, v_factor = factors_of(work, k_scale, v_scale, task.item.kv_head)
        orders.queries.take(turn)
        q = orders.q.slice(WORKER * PART, PART)
        if HOLDS_Q:
            q = q.load(OPERAND)
            orders.queries.release(0)
            if IS_FP8:
                q, powers = _to_half(q, KEYS)
        else:
            if IS_FP8:
                half, powers = _to_half(q.load(OPERAND), KEYS)
                q = reinterpret(orders.q, gl.float16, orders.q.shape, orders.q.layout).slice(WORKER * PART, PART)
                q.store(half)
            fence_async_shared()
            barrier()
        if IS_FP8:
            softmax, pending, step = _attend(shared, q, step, visibility, draft_mask, scoring, powers * k_factor)
        else:
            softmax, pending, step = _attend(shared, q, step, visibility, draft_mask, scoring, None)
        if not HOLDS_Q:
            orders.queries.release(0)
        _close(shared, step, pending, softmax, work, visibility, sinks, v_factor, V_DIM, IS_FP8)
        turn, step = turn + 1, step + 1
