"""dQ in a pass of its own, laid out like the forward. A worker owns its 64 rows' sum, so the result is repeatable."""

from typing import NamedTuple

from spanwise._kernels.hopper.pipeline import LOADER_REGISTERS, WORKER_REGISTERS
from spanwise._kernels.hopper.stores import locate, store_rounded
from spanwise._kernels.hopper.wgmma import PART, accumulator, add_product, by_row, only_tile, start_product
from spanwise._kernels.pdl import pdl_wait
from spanwise._kernels.scores import Scoring
from spanwise._runtime.triton_private import fence_async_shared, gl, gluon, tensor_descriptor, warpgroup_mma_wait
from spanwise.attention._dropout_kernels import Dropout
from spanwise.attention._hopper._masking import first_spans, hide_keys, visible_keys
from spanwise.attention._hopper._row_loader import Shared, Sources, allocate, load
from spanwise.attention._hopper._scoring import Corner, boost, drop, guard, weigh
from spanwise.attention._hopper._visits import is_last, is_masked, tile_of
from spanwise.attention._sizes import Sizes, plane_of
from spanwise.masks._plan_reader import TILE, Plane, Rule, is_kept, tile_count


class Rows(NamedTuple):
    first_row: gl.tensor
    """The first of a worker's rows."""
    sizes: Sizes
    batch_head: gl.tensor
    lse: gl.tensor
    delta: gl.tensor
    """Both [64, 1], from `row_stats`."""


@gluon.jit
def _step(
    shared: Shared,
    step: gl.tensor,
    dq: gl.tensor,
    rows: Rows,
    plane: Plane,
    scoring: Scoring,
    dropout: Dropout,
    WORKER: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """One tile of keys: (dq, its visit)."""
    slot = shared.keys.take(step)
    k, visit = shared.k.index(slot), shared.keys.metadata(slot, 0)
    scores = start_product(only_tile(shared.q, step).slice(WORKER * PART, PART), k.permute((1, 0)))
    v = shared.v.index(shared.vals.take(step))
    dprobs = start_product(only_tile(shared.dout, step).slice(WORKER * PART, PART), v.permute((1, 0)))
    corner = Corner(rows.sizes, rows.batch_head, rows.first_row, tile_of(visit) * k.shape[0])
    # Each arm holds the exponentials. In straight-line code ptxas lifts the next wait above them.
    if is_masked(visit):
        spans = first_spans(plane, tile_of(visit), None, k.shape[0])
        visible = visible_keys(plane, Rule(False, 0, 0), spans, rows.first_row, tile_of(visit), k.shape[0])
        slopes = weigh(warpgroup_mma_wait(1, deps=[scores]), rows.lse, scoring, corner, False)[1]
        slopes = hide_keys(slopes, visible, 0.0)
    else:
        slopes = weigh(warpgroup_mma_wait(1, deps=[scores]), rows.lse, scoring, corner, False)[1]
    dprobs = warpgroup_mma_wait(0, deps=[dprobs])
    shared.vals.release(shared.vals.slot(step))
    if is_masked(visit):
        dprobs = guard(dprobs, slopes)
    dprobs = boost(drop(dprobs, dropout, corner, False), dropout)
    dq = add_product(dq, slopes * (dprobs - rows.delta), k)
    shared.keys.release(slot)
    return dq, visit


@gluon.jit
def _work(
    shared: Shared,
    stats: gl.tensor,
    target: gl.tensor,
    plan: gl.tensor,
    sizes: Sizes,
    scale: gl.tensor,
    scoring: Scoring,
    dropout: Dropout,
    WORKER: gl.constexpr,
    DIM: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = shared.q.shape[2]
    padded_len = tile_count(sizes.q_len) * TILE
    turn, step = 0, 0
    row_tile = shared.items.metadata(shared.items.take(turn), 0)
    while row_tile >= 0:
        batch, head = shared.items.metadata(0, 1), shared.items.metadata(0, 2)
        plane, first_row = plane_of(plan, sizes, batch, head), row_tile * TILE + WORKER * PART
        indices = first_row + gl.arange(0, PART, gl.SliceLayout(1, accumulator(shared.k.shape[1])))
        own_stats = stats + 2 * (batch.to(gl.int64) * sizes.heads + head) * padded_len + indices
        lse, delta = gl.load(own_stats)[:, None], gl.load(own_stats + padded_len)[:, None]
        rows = Rows(first_row, sizes, batch * sizes.heads + head, lse, delta)
        dq, visit = gl.zeros([PART, WIDTH], gl.float32, accumulator(WIDTH)), 0
        while not is_last(visit):
            dq, visit = _step(shared, step, dq, rows, plane, scoring, dropout, WORKER)
            step += 1
        shared.items.release(0)
        dq = gl.where(by_row(is_kept(plane, indices), dq)[:, None], dq * scale, 0.0)
        if target.dtype.element_ty == gl.float32:
            at, exists = locate(dq, batch, head, first_row, sizes.q_len, sizes.heads, DIM, DIM)
            gl.store(target + at, gl.load(target + at, exists) + dq, exists)
        else:
            store_rounded(target, dq, batch, head, first_row, sizes.q_len, sizes.heads, DIM)
        turn += 1
        row_tile = shared.items.metadata(shared.items.take(turn), 0)


@gluon.jit(do_not_specialize=Sizes._fields)
def dq_kernel(
    q: tensor_descriptor,
    k: tensor_descriptor,
    v: tensor_descriptor,
    dout: tensor_descriptor,
    stats: gl.tensor,
    dq: gl.tensor,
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
    scale: gl.float32,
    scoring: Scoring,
    dropout: Dropout,
    DIM: gl.constexpr,
) -> None:
    """`dq` is contiguous. If it is float32 it holds the sum over earlier stages, and is added to."""
    sizes = Sizes(batch, heads, kv_heads, q_len, k_len, mask_batch, mask_heads, span_count)
    sources, rule = Sources(q, k, v, dout), Rule(span_count == 0, k_len, k_len)
    shared = allocate(sources)
    fence_async_shared()
    pdl_wait()
    gl.warp_specialize(
        [
            (_work, (shared, stats, dq, plan, sizes, scale, scoring, dropout, 0, DIM)),
            (_work, (shared, stats, dq, plan, sizes, scale, scoring, dropout, 1, DIM)),
            (load, (shared, sources, plan, rule, sizes, claimed, dq.dtype.element_ty == gl.float32)),
        ],
        [4, 1],
        [WORKER_REGISTERS, LOADER_REGISTERS],
    )
