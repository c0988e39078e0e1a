"""The worker for blocks of at most 16 rows, whose time is that of reading their keys.

Each warp takes its own run of a tile's keys, and keeps its own softmax with `mma.sync`. So the warps trade nothing
until a task ends. Tensors are [warps, rows, keys or channels]. With an FP8 cache they are pairs: see `paged/_fp8.py`.
"""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.fp8 import unpack_e4m3
from spanwise._kernels.hopper.bits import select
from spanwise._kernels.scores import Scoring, approximate_reciprocal, modify
from spanwise._kernels.softmax import INF, finite_or_zero
from spanwise._kernels.split_kv.partials import Outputs, Partials, Stats
from spanwise._kernels.split_kv.ranges import Range
from spanwise._runtime.triton_private import gl, gluon, mma_sync
from spanwise.paged._alibi import with_alibi
from spanwise.paged._fp8 import HEADROOM, to_halves
from spanwise.paged._hopper._shared import Shared, Work, end_of, factors_of
from spanwise.paged._hopper._visibility import visible_bits
from spanwise.paged._job import (
    Item,
    Job,
    Task,
    close_task,
    locate_queries,
    next_task,
    queries_of,
    start_item,
    start_task,
    tile_rows,
)

FEW_ROWS = gl.constexpr(16)


@gluon.constexpr_function
def _by_warp(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _operand(index: int, warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, _by_warp(warps), 2)


@gluon.constexpr_function
def _joined(warps: int) -> gl.BlockedLayout:
    """In which a thread holds what all the warps found for its elements."""
    return gl.BlockedLayout([warps, 1, 2], [1, 2, 16], [1, warps, 1], [2, 1, 0])


@gluon.jit
def _count(COUNT: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Along one of three axes."""
    if AXIS == 0:
        each = gl.arange(0, COUNT, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        each = gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        each = gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return each


@gluon.jit
def _load_queries(
    job: Job, task: Task, q: Strided, WIDTH: gl.constexpr, DIM: gl.constexpr, IS_FP8: gl.constexpr
) -> tuple[gl.tuple, gl.tensor]:
    """(the tile, what each row's products must be multiplied by)."""
    WARPS: gl.constexpr = gl.num_warps()
    LAYOUT: gl.constexpr = _operand(0, WARPS)
    rows = tile_rows(job, task, _count(FEW_ROWS, 1, LAYOUT))
    at, words = locate_queries(q, task, rows), _count(WIDTH, 2, LAYOUT)
    factors = gl.full([WARPS, FEW_ROWS], 1.0, gl.float32, gl.SliceLayout(2, _by_warp(WARPS)))
    at += _count(WARPS, 0, LAYOUT) * 0
    if IS_FP8:
        pairs = gl.load(at.to(gl.pointer_type(gl.uint32)) + words, rows.exists & (words < DIM // 2), 0)
        even = pairs.to(gl.uint16).to(q.data.dtype.element_ty, bitcast=True)
        even, odd, powers = to_halves(even, (pairs >> 16).to(gl.uint16).to(even.dtype, bitcast=True))
        tile: gl.tuple = (even, odd)
        factors = gl.convert_layout(powers, factors.type.layout, assert_trivial=True)
    else:
        tile = (gl.load(at + words, rows.exists & (words < DIM), 0.0),)
    return tile, factors


@gluon.jit
def _read(tile: gl.shared_memory_descriptor, TRANSPOSED: gl.constexpr) -> gl.tuple:
    WARPS: gl.constexpr = gl.num_warps()
    SHAPE: gl.constexpr = [WARPS, tile.shape[0] // WARPS, tile.shape[1]]
    runs = tile.reshape(SHAPE)
    words = (runs.permute((0, 2, 1)) if TRANSPOSED else runs).load(_operand(1, WARPS))
    return (unpack_e4m3(words, 0, True), unpack_e4m3(words, 1, True)) if tile.dtype == gl.uint16 else (words,)


@gluon.jit
def _hide(scores: gl.tensor, bits: gl.tensor) -> gl.tensor:
    # One shift brings a lane's own columns to fixed places.
    LAYOUT: gl.constexpr = scores.type.layout
    columns = _count(scores.shape[2], 2, LAYOUT)
    return select(scores, bits >> (columns & 6), 1 << (columns & 25), -INF)


@gluon.jit
def _close(
    job: Job,
    task: Task,
    outputs: Outputs,
    partials: Partials,
    stats: Stats,
    acc: gl.tensor,
    factor: gl.tensor,
    V_DIM: gl.constexpr,
) -> None:
    """Joins the warps' results."""
    JOINED: gl.constexpr = _joined(gl.num_warps())
    maxima = gl.convert_layout(stats.row_max, gl.SliceLayout(2, JOINED))
    sums = gl.convert_layout(stats.row_sum, gl.SliceLayout(2, JOINED))
    row_max = gl.max(maxima, 0)
    weights = gl.exp2(maxima - finite_or_zero(row_max)[None, :])
    # A warp that saw no key may have met a hidden NaN.
    total = gl.sum(gl.where(sums[:, :, None] == 0, 0.0, gl.convert_layout(acc, JOINED) * weights[:, :, None]), 0)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    row_max, row_sum = (
        gl.convert_layout(row_max, BY_ROW, True),
        gl.convert_layout(gl.sum(sums * weights, 0), BY_ROW, True),
    )
    rows = tile_rows(job, task, gl.arange(0, FEW_ROWS, BY_ROW))
    dims = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
    close_task(job, task, outputs, partials, rows, dims, Stats(row_max, row_max, row_sum), total * factor, V_DIM)


@gluon.jit
def attend_few(
    shared: Shared,
    work: Work,
    item: Item,
    kv_range: Range,
    k_scale: gl.tensor,
    v_scale: gl.tensor,
    draft_mask: gl.tensor,
    sinks: gl.tensor,
    scoring: Scoring,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
) -> None:
    IS_FP8: gl.constexpr = shared.k.dtype == gl.uint16
    WARPS: gl.constexpr = gl.num_warps()
    KEYS: gl.constexpr = shared.k.shape[1]
    LAYOUT: gl.constexpr = _by_warp(WARPS)
    WIDTH: gl.constexpr = shared.v.shape[2]
    BOOST: gl.constexpr = HEADROOM if IS_FP8 else 0
    job, runs, step = work.job, _count(WARPS, 0, LAYOUT) * (KEYS // WARPS), 0
    rows, columns = _count(FEW_ROWS, 1, LAYOUT), _count(KEYS // WARPS, 2, LAYOUT)
    k_factor, v_factor = factors_of(work, k_scale, v_scale, item.kv_head)
    start_item(job, item, work.partials)
    while kv_range.left > 0:
        task, kv_range = next_task(job, item, kv_range, KEYS)
        start_task(job, task, kv_range, work.partials)
        queries, factors = _load_queries(job, task, work.q, shared.k.shape[2], DIM, IS_FP8)
        own_queries = queries_of(job, task, rows)
        row_max = gl.full([WARPS, FEW_ROWS], -INF, gl.float32, gl.SliceLayout(2, LAYOUT))
        row_sum = gl.zeros([WARPS, FEW_ROWS], gl.float32, gl.SliceLayout(2, LAYOUT))
        zeros = gl.zeros([WARPS, FEW_ROWS, WIDTH], gl.float32, LAYOUT)
        acc: gl.tuple = (zeros, zeros) if IS_FP8 else (zeros,)
        for first in range(task.start, end_of(task), KEYS):
            slot = shared.keys.take(step)
            present = shared.present.index(slot).load(gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
            keys = _read(shared.k.index(slot), True)
            dots = mma_sync(queries[0], keys[0], gl.zeros([WARPS, FEW_ROWS, KEYS // WARPS], gl.float32, LAYOUT))
            if IS_FP8:
                dots = mma_sync(queries[1], keys[1], dots) * (factors * k_factor)[:, :, None]
            shared.keys.release(slot)
            bits = visible_bits(job, task.block, draft_mask, own_queries, present, runs, first, KEYS)
            scores, own_keys = modify(dots, scoring, approximate_reciprocal), first + runs + columns
            scores = _hide(with_alibi(scores, scoring, job, task, rows, own_keys), bits)

            last_max, row_max = row_max, gl.maximum(row_max, gl.max(scores, 2) * scoring.factor)
            shift = finite_or_zero(row_max)
            weights, rescale = gl.exp2(scores * scoring.factor - shift[:, :, None]), gl.exp2(last_max - shift)
            row_sum = row_sum * rescale + gl.sum(weights, 2)
            weights = gl.convert_layout((weights * 2.0**BOOST).to(queries[0].dtype), _operand(0, WARPS), True)

            slot = shared.vals.take(step)
            values = _read(shared.v.index(slot), False)
            if IS_FP8:
                acc = (
                    mma_sync(weights, values[0], acc[0] * rescale[:, :, None]),
                    mma_sync(weights, values[1], acc[1] * rescale[:, :, None]),
                )
            else:
                acc = (mma_sync(weights, values[0], acc[0] * rescale[:, :, None]),)
            shared.vals.release(slot)
            step += 1
        whole = gl.join(acc[0], acc[1]).reshape(WARPS, FEW_ROWS, 2 * WIDTH) * 2.0**-BOOST if IS_FP8 else acc[0]
        stats = Stats(row_max, row_max, row_sum)
        _close(job, task, Outputs(work.out, work.lse, None, sinks), work.partials, stats, whole, v_factor, V_DIM)
