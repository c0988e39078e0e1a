"""The Hopper backward: a persistent kernel in which one warp loads and two warpgroups each own 64 of a tile's keys.

Scores are transposed, [keys, rows], so dK and dV stay in registers. dQ needs both workers' keys: they leave the
scores' gradient in shared memory, and each multiplies out one block a step later, so neither waits for the other.
The blocks are added up in no fixed order, so a deterministic backward leaves dQ to a pass of its own.
"""

from typing import NamedTuple

from spanwise._kernels.hopper.pipeline import LOADER_REGISTERS, WORKER_REGISTERS, WORKERS, barriers
from spanwise._kernels.hopper.wgmma import PART, accumulator, as_operand, narrow, only_tile, start_product
from spanwise._kernels.pdl import pdl_wait
from spanwise._kernels.scores import Scoring
from spanwise._runtime.triton_private import (
    barrier,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    tensor_descriptor,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from spanwise.attention._dropout_kernels import Dropout
from spanwise.attention._hopper._dq_sum import DQ_BLOCK, add_block, reserve_staging, wait_for_blocks
from spanwise.attention._hopper._key_gradients import Outlet, write
from spanwise.attention._hopper._key_loader import Shared, Sources, allocate, load
from spanwise.attention._hopper._masking import visible_rows, zero_hidden_rows
from spanwise.attention._hopper._scoring import boost, corner_of, drop, guard, weigh
from spanwise.attention._hopper._visits import is_last, is_masked, tile_of
from spanwise.attention._sizes import Sizes, plane_of
from spanwise.masks._plan_reader import TILE, Plane


class Keys(NamedTuple):
    """Those that a worker owns."""

    plane: Plane
    sizes: Sizes
    first: gl.tensor


class ForDq(NamedTuple):
    dscores: gl.shared_memory_descriptor
    """[2, 128 keys, rows], used in turn."""
    ready: gl.shared_memory_descriptor
    """A worker arrives once it has written this step's half and has finished reading the last step's whole."""
    total: gl.tensor


@gluon.jit
def _by_column(stats: gl.shared_memory_descriptor) -> gl.tensor:
    return stats.load(gl.SliceLayout(0, accumulator(stats.shape[0])))[None, :]


@gluon.jit
def _negated(by_column: gl.tensor) -> gl.tensor:
    """As an accumulator. Were the negation pure, rows would share registers, and be copied apart during a product."""
    x = by_column.broadcast_to(PART, by_column.shape[1])
    return gl.inline_asm_elementwise("sub.f32 $0, 0f00000000, $1;", "=f,f", [x], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _start_dq(shared: Shared, for_dq: ForDq, step: gl.tensor, WORKER: gl.constexpr) -> gl.tensor:
    """A worker's block of a step's dQ: half of the dims at head dim 128, half of the rows at 64."""
    mbarrier.wait(for_dq.ready.index(step & 1), step >> 1 & 1)
    dscores, k = for_dq.dscores.index(step & 1), only_tile(shared.k, step)
    if k.shape[1] == PART:
        dq = start_product(dscores.slice(WORKER * PART, PART, dim=1).permute((1, 0)), k)
    else:
        dq = start_product(dscores.permute((1, 0)), k.slice(WORKER * PART, PART, dim=1))
    return dq


@gluon.jit
def _step(
    shared: Shared,
    for_dq: ForDq,
    step: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    owed: gl.tensor,
    staging: gl.tensor,
    keys: Keys,
    scoring: Scoring,
    dropout: Dropout,
    WORKER: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """One tile of rows: (dk, dv, its visit, its number). `owed` is where the last step's dQ goes, if there was one."""
    ROWS: gl.constexpr = shared.q.shape[1]
    slot = shared.rows.take(step)
    q, dout = shared.q.index(slot), shared.dout.index(slot)
    visit, number = shared.rows.metadata(slot, 0), shared.rows.metadata(slot, 1)
    lse = _by_column(shared.lse.index(slot))
    if dropout is None:
        dprobs = _negated(_by_column(shared.delta.index(slot)))
    else:
        dprobs = gl.zeros([PART, ROWS], gl.float32, accumulator(ROWS))
    scores = start_product(only_tile(shared.k, step).slice(WORKER * PART, PART), q.permute((1, 0)))
    v = only_tile(shared.v, step).slice(WORKER * PART, PART)
    # Without dropout it starts from -delta, which saves a subtraction.
    dprobs = warpgroup_mma(v, dout.permute((1, 0)), dprobs, use_acc=dropout is None, is_async=True)
    corner = corner_of(keys.sizes, number, tile_of(visit), keys.first, ROWS)
    # Each arm holds the exponentials. In straight-line code ptxas lifts the next wait above them.
    if is_masked(visit):
        visible = visible_rows(keys.plane, keys.first, tile_of(visit) * ROWS, ROWS)
        probs, slopes = weigh(warpgroup_mma_wait(1, deps=[scores]), lse, scoring, corner, True)
        probs = zero_hidden_rows(probs, visible)
        slopes = probs if scoring.squash is None else zero_hidden_rows(slopes, visible)
    else:
        probs, slopes = weigh(warpgroup_mma_wait(1, deps=[scores]), lse, scoring, corner, True)
    dprobs = warpgroup_mma_wait(0, deps=[dprobs])
    if is_masked(visit):
        dprobs = guard(dprobs, slopes)
    if dropout is not None:
        # The compiler finds that the two share their random numbers.
        probs, dprobs = drop(probs, dropout, corner, True), boost(drop(dprobs, dropout, corner, True), dropout)
        dprobs -= _by_column(shared.delta.index(slot))
    dscores = as_operand(narrow(slopes * dprobs, q.dtype), q)
    probs = as_operand(narrow(probs, q.dtype), dout)

    if owed is not None:
        dq = _start_dq(shared, for_dq, step - 1, WORKER)
    pending_dv = warpgroup_mma(probs, dout, dv, is_async=True)
    pending_dk = warpgroup_mma(dscores, q, dk, is_async=True)
    if for_dq is not None:
        if owed is not None:
            dq = warpgroup_mma_wait(2, deps=[dq])
        for_dq.dscores.index(step & 1).slice(WORKER * PART, PART).store(dscores)
        # A fence costs an eighth of a step, so the block's own also publishes dscores.
        if owed is None:
            fence_async_shared()
        else:
            add_block(owed, dq, staging)
        barrier()
        mbarrier.arrive(for_dq.ready.index(step & 1))
    dv, dk, probs, dscores = warpgroup_mma_wait(0, deps=[pending_dv, pending_dk, probs, dscores])
    if for_dq is None:
        # TMA may overwrite the statistics that were read only after a fence. With dQ, the one above serves.
        fence_async_shared()
    shared.rows.release(slot)
    return dk, dv, visit, number


@gluon.jit
def _dq_block(for_dq: ForDq, number: gl.tensor, WORKER: gl.constexpr) -> gl.tensor:
    return for_dq.total + (number.to(gl.int64) * WORKERS + WORKER) * DQ_BLOCK


@gluon.jit
def _work(
    shared: Shared,
    for_dq: ForDq,
    outlets: gl.tuple,
    plan: gl.tensor,
    sizes: Sizes,
    scale: gl.tensor,
    scoring: Scoring,
    dropout: Dropout,
    WORKER: gl.constexpr,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = shared.q.shape[2]
    staging = None if for_dq is None else reserve_staging()
    turn, step = 0, 0
    key_tile = shared.items.metadata(shared.items.take(turn), 0)
    while key_tile >= 0:
        plane = plane_of(plan, sizes, shared.items.metadata(0, 1), shared.items.metadata(0, 2))
        first_key = key_tile * TILE + WORKER * PART
        keys = Keys(plane, sizes, first_key)
        dk = gl.zeros([PART, WIDTH], gl.float32, accumulator(WIDTH))
        dv = gl.zeros([PART, WIDTH], gl.float32, accumulator(WIDTH))
        dk, dv, visit, number = _step(shared, for_dq, step, dk, dv, None, staging, keys, scoring, dropout, WORKER)
        while not is_last(visit):
            step += 1
            owed = None if for_dq is None else _dq_block(for_dq, number, WORKER)
            dk, dv, visit, number = _step(shared, for_dq, step, dk, dv, owed, staging, keys, scoring, dropout, WORKER)
        if for_dq is not None:
            dq = warpgroup_mma_wait(0, deps=[_start_dq(shared, for_dq, step, WORKER)])
        batch, head = shared.items.metadata(0, 1), shared.items.metadata(0, 2)
        shared.items.release(0)
        if for_dq is not None:
            add_block(_dq_block(for_dq, number, WORKER), dq, staging)
        write(outlets[0], dk * scale, sizes, batch, head, first_key, DIM, V_DIM)
        write(outlets[1], boost(dv, dropout), sizes, batch, head, first_key, V_DIM, DIM)
        turn += 1
        step += 1
        key_tile = shared.items.metadata(shared.items.take(turn), 0)
    if for_dq is not None:
        wait_for_blocks()


@gluon.jit(do_not_specialize=[*Sizes._fields, "heads_per_item", "mode"])
def backward_kernel(
    q: tensor_descriptor,
    k: tensor_descriptor,
    v: tensor_descriptor,
    dout: tensor_descriptor,
    stats: tensor_descriptor,
    dq_sum: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    mode: gl.int32,
    plan: gl.tensor,
    claimed: gl.tensor,
    batch: gl.int32,
    heads: gl.int32,
    kv_heads: gl.int32,
    q_len: gl.int32,
    k_len: gl.int32,
    mask_batch: gl.int32,
    mask_heads: gl.int32,
    span_count: gl.int32,
    heads_per_item: gl.int32,
    scale: gl.float32,
    scoring: Scoring,
    dropout: Dropout,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
) -> None:
    """Without `dq_sum`, dk and dv have a head for each `heads_per_item` query heads."""
    ROWS: gl.constexpr = q.block_shape[2]
    sizes = Sizes(batch, heads, kv_heads, q_len, k_len, mask_batch, mask_heads, span_count)
    sources = Sources(q, k, v, dout, stats)
    # The workers run half a step apart, which takes a third stage. At head dim 64 there is no room for it.
    shared = allocate(sources, 3 if ROWS == PART else 2)
    if dq_sum is None:
        for_dq, stored_heads = None, heads // heads_per_item
    else:
        dscores = gl.allocate_shared_memory(q.dtype, [2, TILE, ROWS], gl.NVMMASharedLayout(128, 16, 2))
        for_dq, stored_heads = ForDq(dscores, barriers(2, WORKERS), dq_sum), kv_heads
    outlets = Outlet(dk, mode, stored_heads), Outlet(dv, mode, stored_heads)
    fence_async_shared()
    pdl_wait()
    gl.warp_specialize(
        [
            (_work, (shared, for_dq, outlets, plan, sizes, scale, scoring, dropout, 0, DIM, V_DIM)),
            (_work, (shared, for_dq, outlets, plan, sizes, scale, scoring, dropout, 1, DIM, V_DIM)),
            (load, (shared, sources, plan, sizes, claimed, heads_per_item)),
        ],
        [4, 1],
        [WORKER_REGISTERS, LOADER_REGISTERS],
    )
