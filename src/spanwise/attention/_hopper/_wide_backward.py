"""dK and dV for heads wider than 128. One worker's registers cannot hold both, so each takes one, for the same 64 keys.

Scores are transposed, [keys, rows]. The worker for dV finds the probabilities, and hands their slopes to the other.
Each makes two products a step, of the same total size.
"""

from typing import NamedTuple

from spanwise._kernels.hopper.pipeline import LOADER_REGISTERS, WORKER_REGISTERS, Pipeline, open_pipeline
from spanwise._kernels.hopper.wgmma import PART, accumulator, add_product, only_tile, start_product
from spanwise._kernels.pdl import pdl_wait
from spanwise._kernels.scores import Scoring
from spanwise._runtime.triton_private import fence_async_shared, gl, gluon, tensor_descriptor, warpgroup_mma_wait
from spanwise.attention._dropout_kernels import Dropout
from spanwise.attention._hopper._key_gradients import ADD, Outlet, write
from spanwise.attention._hopper._key_loader import Shared, Sources, allocate, load
from spanwise.attention._hopper._masking import visible_rows, zero_hidden_rows
from spanwise.attention._hopper._scoring import boost, corner_of, drop, guard, weigh
from spanwise.attention._hopper._visits import is_last, is_masked, tile_of
from spanwise.attention._sizes import Sizes, plane_of
from spanwise.masks._plan_reader import Plane


class Handover(NamedTuple):
    pipeline: Pipeline
    slopes: gl.shared_memory_descriptor
    """float32 [2, keys, rows]."""


@gluon.jit
def _release_rows(shared: Shared, slot: gl.tensor) -> None:
    # TMA may overwrite the statistics that were read only after a fence.
    fence_async_shared()
    shared.rows.release(slot)


@gluon.jit
def _add_dv(
    shared: Shared,
    handover: Handover,
    step: gl.tensor,
    dv: gl.tensor,
    plane: Plane,
    sizes: Sizes,
    first_key: gl.tensor,
    scoring: Scoring,
    dropout: Dropout,
) -> tuple[gl.tensor, gl.tensor]:
    slot = shared.rows.take(step)
    scores = start_product(only_tile(shared.k, step), shared.q.index(slot).permute((1, 0)))
    visit, lse = shared.rows.metadata(slot, 0), shared.lse.index(slot).load(gl.SliceLayout(0, accumulator(PART)))
    corner = corner_of(sizes, shared.rows.metadata(slot, 1), tile_of(visit), first_key, PART)
    if is_masked(visit):
        visible = visible_rows(plane, first_key, tile_of(visit) * PART, PART)
        probs, slopes = weigh(warpgroup_mma_wait(0, deps=[scores]), lse[None, :], scoring, corner, True)
        probs, slopes = zero_hidden_rows(probs, visible), zero_hidden_rows(slopes, visible)
    else:
        probs, slopes = weigh(warpgroup_mma_wait(0, deps=[scores]), lse[None, :], scoring, corner, True)
    place = handover.pipeline.reserve(step)
    handover.slopes.index(place).store(slopes)
    handover.pipeline.post(place)
    dv = add_product(dv, drop(probs, dropout, corner, True), shared.dout.index(slot))
    _release_rows(shared, slot)
    return dv, visit


@gluon.jit
def _add_dk(
    shared: Shared,
    handover: Handover,
    step: gl.tensor,
    dk: gl.tensor,
    sizes: Sizes,
    first_key: gl.tensor,
    dropout: Dropout,
) -> tuple[gl.tensor, gl.tensor]:
    slot = shared.rows.take(step)
    dprobs = start_product(only_tile(shared.v, step), shared.dout.index(slot).permute((1, 0)))
    visit, delta = shared.rows.metadata(slot, 0), shared.delta.index(slot).load(gl.SliceLayout(0, accumulator(PART)))
    dprobs = warpgroup_mma_wait(0, deps=[dprobs])
    place = handover.pipeline.take(step)
    slopes = handover.slopes.index(place).load(accumulator(PART))
    handover.pipeline.release(place)
    if is_masked(visit):
        dprobs = guard(dprobs, slopes)
    corner = corner_of(sizes, shared.rows.metadata(slot, 1), tile_of(visit), first_key, PART)
    dprobs = boost(drop(dprobs, dropout, corner, True), dropout)
    dk = add_product(dk, slopes * (dprobs - delta[None, :]), shared.q.index(slot))
    _release_rows(shared, slot)
    return dk, visit


@gluon.jit
def _work(
    shared: Shared,
    handover: Handover,
    outlet: Outlet,
    plan: gl.tensor,
    sizes: Sizes,
    scale: gl.tensor,
    scoring: Scoring,
    dropout: Dropout,
    FOR_DV: gl.constexpr,
    DIM: gl.constexpr,
    OTHER_DIM: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = shared.v.shape[2] if FOR_DV else shared.k.shape[2]
    turn, step = 0, 0
    first_key = shared.items.metadata(shared.items.take(turn), 0) * PART
    while first_key >= 0:
        batch, head = shared.items.metadata(0, 1), shared.items.metadata(0, 2)
        plane = plane_of(plan, sizes, batch, head)
        gradient, visit = gl.zeros([PART, WIDTH], gl.float32, accumulator(WIDTH)), 0
        while not is_last(visit):
            if FOR_DV:
                gradient, visit = _add_dv(shared, handover, step, gradient, plane, sizes, first_key, scoring, dropout)
            else:
                gradient, visit = _add_dk(shared, handover, step, gradient, sizes, first_key, dropout)
            step += 1
        shared.items.release(0)
        gradient = boost(gradient, dropout) if FOR_DV else gradient * scale
        write(outlet, gradient, sizes, batch, head, first_key, DIM, OTHER_DIM)
        turn += 1
        first_key = shared.items.metadata(shared.items.take(turn), 0) * PART


@gluon.jit(do_not_specialize=[*Sizes._fields, "heads_per_item", "mode"])
def wide_backward_kernel(
    q: tensor_descriptor,
    k: tensor_descriptor,
    v: tensor_descriptor,
    dout: tensor_descriptor,
    stats: tensor_descriptor,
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
    """Unless `mode` is ADD, dk and dv have a head for each `heads_per_item` query heads."""
    sizes = Sizes(batch, heads, kv_heads, q_len, k_len, mask_batch, mask_heads, span_count)
    sources = Sources(q, k, v, dout, stats)
    shared = allocate(sources, 2)
    # Half a warp moves four rows of eight values at once, which this swizzle spreads over all the banks.
    slopes = gl.allocate_shared_memory(gl.float32, [2, PART, PART], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))
    handover = Handover(open_pipeline(2, READERS=1), slopes)
    stored_heads = gl.where(mode == ADD, kv_heads, heads // heads_per_item)
    for_dv, for_dk = Outlet(dv, mode, stored_heads), Outlet(dk, mode, stored_heads)
    fence_async_shared()
    pdl_wait()
    gl.warp_specialize(
        [
            (_work, (shared, handover, for_dv, plan, sizes, scale, scoring, dropout, True, V_DIM, DIM)),
            (_work, (shared, handover, for_dk, plan, sizes, scale, scoring, dropout, False, DIM, V_DIM)),
            (load, (shared, sources, plan, sizes, claimed, heads_per_item)),
        ],
        [4, 1],
        [WORKER_REGISTERS, LOADER_REGISTERS],
    )
