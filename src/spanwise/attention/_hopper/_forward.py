"""The Hopper forward: a persistent kernel in which one warp loads and two warpgroups each own 64 of a tile's rows."""

from typing import NamedTuple

from spanwise._kernels.hopper.pipeline import LOADER_REGISTERS, WORKER_REGISTERS, WORKERS
from spanwise._kernels.hopper.softmax import Softmax, exponentiate, finish_values, start_softmax, start_values
from spanwise._kernels.hopper.stores import locate, store_rounded
from spanwise._kernels.hopper.tma import store_tile
from spanwise._kernels.hopper.wgmma import (
    PART,
    accumulator,
    by_row,
    narrow,
    rescale_rows,
    scale_rows,
    start_product,
)
from spanwise._kernels.pdl import pdl_wait
from spanwise._kernels.scores import Scoring
from spanwise._kernels.softmax import INF, close_rows
from spanwise._runtime.triton_private import (
    barrier,
    fence_async_shared,
    gl,
    gluon,
    tensor_descriptor,
    tma_store_wait,
    warpgroup_mma_wait,
)
from spanwise.attention._dropout_kernels import Dropout
from spanwise.attention._hopper._masking import first_spans, hide_keys, visible_keys
from spanwise.attention._hopper._row_loader import Shared, Sources, allocate, load
from spanwise.attention._hopper._scoring import Corner, boost, drop, score
from spanwise.attention._hopper._visits import is_last, is_masked, tile_of
from spanwise.attention._sizes import Sizes, plane_of
from spanwise.masks._plan_reader import TILE, Plane, Rule, is_kept


class Visibility(NamedTuple):
    """Which keys a worker's rows see, and whose rows they are."""

    plane: Plane
    rule: Rule
    first_row: gl.tensor
    sizes: Sizes
    batch_head: gl.tensor


@gluon.jit
def _corner(shared: Shared, visibility: Visibility, visit: gl.tensor) -> Corner:
    return Corner(visibility.sizes, visibility.batch_head, visibility.first_row, tile_of(visit) * shared.k.shape[1])


@gluon.jit
def _start_scores(
    shared: Shared, q: gl.tensor, step: gl.tensor, visibility: Visibility
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Starts `q @ k.T` for the next tile of keys. Returns it, the tile's visit, and its spans if it is masked."""
    slot = shared.keys.take(step)
    visit = shared.keys.metadata(slot, 0)
    scores = start_product(q, shared.k.index(slot).permute((1, 0)))
    spans = first_spans(
        visibility.plane, tile_of(visit), is_masked(visit) and not visibility.rule.applies, shared.k.shape[1]
    )
    return scores, visit, spans


@gluon.jit
def _finish_scores(
    shared: Shared, step: gl.tensor, pending: gl.tensor, scoring: Scoring, corner: Corner, BEHIND: gl.constexpr
) -> gl.tensor:
    scores = warpgroup_mma_wait(BEHIND, deps=[pending])
    shared.keys.release(shared.keys.slot(step))
    return score(scores, scoring, corner)


@gluon.jit
def _update(
    softmax: Softmax,
    shared: Shared,
    step: gl.tensor,
    pending: gl.tensor,
    visit: gl.tensor,
    spans: gl.tensor,
    visibility: Visibility,
    scoring: Scoring,
    BEHIND: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """Waits for a tile's scores, with BEHIND later products still running, and takes their softmax."""
    corner = _corner(shared, visibility, visit)
    # Each arm holds the whole softmax. In straight-line code ptxas lifts the next wait above it.
    if is_masked(visit):
        visible = visible_keys(
            visibility.plane, visibility.rule, spans, visibility.first_row, tile_of(visit), shared.k.shape[1]
        )
        scores = hide_keys(_finish_scores(shared, step, pending, scoring, corner, BEHIND), visible, -INF)
        softmax, weights, rescale = exponentiate(softmax, scores, scoring.factor)
    else:
        scores = _finish_scores(shared, step, pending, scoring, corner, BEHIND)
        softmax, weights, rescale = exponentiate(softmax, scores, scoring.factor)
    return softmax, weights, rescale


@gluon.jit
def _start_values(shared: Shared, step: gl.tensor, words: gl.tensor, out: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return start_values(shared.v.index(shared.vals.take(step)), words, out)


@gluon.jit
def _attend(
    shared: Shared, q: gl.tensor, step: gl.tensor, visibility: Visibility, scoring: Scoring, dropout: Dropout
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """One item: (softmax, weighted sum of values, next step). A tile's softmax hides behind its forerunner's values."""
    WIDTH: gl.constexpr = shared.v.shape[2]
    softmax = start_softmax(shared.k.shape[1])
    out = gl.zeros([PART, WIDTH], gl.float32, accumulator(WIDTH))

    scores, visit, spans = _start_scores(shared, q, step, visibility)
    softmax, weights, _ = _update(softmax, shared, step, scores, visit, spans, visibility, scoring, BEHIND=0)
    words = narrow(drop(weights, dropout, _corner(shared, visibility, visit), False), q.dtype)
    while not is_last(visit):
        scores, visit, spans = _start_scores(shared, q, step + 1, visibility)
        pending = _start_values(shared, step, words, out)
        softmax, weights, rescale = _update(
            softmax, shared, step + 1, scores, visit, spans, visibility, scoring, BEHIND=1
        )
        out = finish_values(shared.vals, step, pending)
        words = narrow(drop(weights, dropout, _corner(shared, visibility, visit), False), q.dtype)
        out = rescale_rows(out, rescale)
        step += 1
    return softmax, finish_values(shared.vals, step, _start_values(shared, step, words, out)), step + 1


@gluon.jit
def _work(
    shared: Shared,
    outputs: gl.tuple,
    plan: gl.tensor,
    rule: Rule,
    sizes: Sizes,
    scoring: Scoring,
    dropout: Dropout,
    WORKER: gl.constexpr,
    V_DIM: gl.constexpr,
    SINKS: gl.constexpr,
    FLOAT32: gl.constexpr,
    RESUME: gl.constexpr,
) -> None:
    SCORES: gl.constexpr = accumulator(shared.k.shape[1])
    IS_WIDEST: gl.constexpr = shared.v.shape[2] == 256
    out, staging, lse, sinks = outputs
    turn, step = 0, 0
    row_tile = shared.items.metadata(shared.items.take(turn), 0)
    while row_tile >= 0:
        batch, head = shared.items.metadata(0, 1), shared.items.metadata(0, 2)
        q = shared.q.index(0).slice(WORKER * PART, PART)
        if not IS_WIDEST:
            # With q in registers a product reads less shared memory, and the loader can fetch the next q at once.
            q = q.load(gl.DotOperandLayout(0, SCORES, 2))
            # TMA may overwrite what a warp has read only after a fence.
            fence_async_shared()
            shared.items.release(0)
        plane = plane_of(plan, sizes, batch, head)
        first_row = row_tile * TILE + WORKER * PART
        rows = first_row + gl.arange(0, PART, gl.SliceLayout(1, SCORES))
        kept = rows >= 0
        if not rule.applies:
            kept = is_kept(plane, rows)
        sink = gl.load(sinks + head) if SINKS else -INF

        visibility = Visibility(plane, rule, first_row, sizes, batch * sizes.heads + head)
        softmax, values, step = _attend(shared, q, step, visibility, scoring, dropout)
        if IS_WIDEST:
            shared.items.release(0)

        row_lse = lse + (batch.to(gl.int64) * sizes.heads + head) * sizes.q_len + rows
        earlier_lse = gl.load(row_lse, rows < sizes.q_len, -INF) if RESUME else -INF
        row_sum = gl.convert_layout(gl.sum(softmax.row_sums, 1), rows.type.layout, assert_trivial=True)
        is_seeing = kept & (row_sum != 0)
        own, earlier, new_lse = close_rows(softmax.row_max, row_sum, is_seeing, sink, earlier_lse)
        values = scale_rows(gl.where(by_row(is_seeing, values)[:, None], values, 0.0), boost(own, dropout))
        if FLOAT32:
            at, exists = locate(values, batch, head, first_row, sizes.q_len, sizes.heads, V_DIM, V_DIM)
            if RESUME:
                values += scale_rows(gl.load(out + at, exists & by_row(earlier != 0, values)[:, None], 0.0), earlier)
                # Four lanes read each row's LSE, and all must have done so before it changes.
                barrier()
            gl.store(out + at, values, exists)
        elif IS_WIDEST:
            store_rounded(out, values, batch, head, first_row, sizes.q_len, sizes.heads, V_DIM)
        else:
            store_tile(out, batch, head, first_row, values, staging.index(WORKER))
        gl.store(row_lse, new_lse, rows < sizes.q_len)
        turn += 1
        row_tile = shared.items.metadata(shared.items.take(turn), 0)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=[*Sizes._fields, "lead"], do_not_specialize_on_alignment=["sinks"])
def forward_kernel(
    q: tensor_descriptor,
    k: tensor_descriptor,
    v: tensor_descriptor,
    out: tensor_descriptor,
    lse: gl.tensor,
    sinks: gl.tensor,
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
    lead: gl.int32,
    scoring: Scoring,
    dropout: Dropout,
    V_DIM: gl.constexpr,
    SINKS: gl.constexpr,
    FLOAT32: gl.constexpr,
    RESUME: gl.constexpr,
) -> None:
    """With FLOAT32 or the widest v, `out` is a plain pointer. Without SINKS, `sinks` is not read."""
    sizes = Sizes(batch, heads, kv_heads, q_len, k_len, mask_batch, mask_heads, span_count)
    sources, rule = Sources(q, k, v, None), Rule(span_count == 0, lead, k_len)
    shared = allocate(sources)
    # Where no store passes through it, the compiler drops it.
    staging = gl.allocate_shared_memory(q.dtype, [WORKERS, PART, v.block_shape[3]], shared.q.layout)
    outputs = (out, staging, lse, sinks)
    fence_async_shared()
    pdl_wait()
    gl.warp_specialize(
        [
            (_work, (shared, outputs, plan, rule, sizes, scoring, dropout, 0, V_DIM, SINKS, FLOAT32, RESUME)),
            (_work, (shared, outputs, plan, rule, sizes, scoring, dropout, 1, V_DIM, SINKS, FLOAT32, RESUME)),
            (load, (shared, sources, plan, rule, sizes, claimed, RESUME)),
        ],
        [4, 1],
        [WORKER_REGISTERS, LOADER_REGISTERS],
    )
