"""The score worker: the warpgroup that takes a tile's scores and softmax, and sums the low channels."""

from spanwise._kernels.hopper.wgmma import as_operand, scale_rows, start_product, unknown_zero
from spanwise._kernels.softmax import INF
from spanwise._kernels.split_kv.partials import Outputs, Partials, Stats, close_partial, close_result, partial_index
from spanwise._kernels.split_kv.ranges import Split, partial_of
from spanwise._runtime.triton_private import barrier, fence_async_shared, gl, gluon, warpgroup_mma, warpgroup_mma_wait
from spanwise.mla._hopper._acc import store_partial, store_result, zero_acc
from spanwise.mla._hopper._shared import (
    KEYS,
    ROWS,
    Job,
    Shared,
    end_of,
    high_turn,
    is_rescaling,
    read_present,
    take_keys,
    take_split,
)
from spanwise.mla._hopper._softmax import (
    BY_ROW,
    SCORES,
    close_softmax,
    exceeds_base,
    keep_base,
    lane_maxes,
    move_base,
    open_softmax,
)
from spanwise.mla._hopper._visibility import hide, seen_by_all, visible_keys
from spanwise.mla._sequences import place_of


@gluon.jit
def _take_queries(shared: Shared, step: gl.tensor, turn: gl.tensor) -> gl.tuple:
    """Waits for q, and returns the parts of it that are held in registers."""
    held: gl.tuple = ()
    if len(shared.q.high) == 0:
        slot = shared.high.take(step + turn)
        held = [tiles.index(slot).load(gl.DotOperandLayout(0, SCORES, 2)) for tiles in shared.k.high]
        # TMA may overwrite what a warp has read only after a fence.
        fence_async_shared()
        shared.high.release(slot)
    shared.queries.take(turn)
    return held


@gluon.jit
def _first_bases(job: Job, split: Split, rows: gl.tensor) -> gl.tensor:
    """Past a ragged block TMA brings another request's q. No score exceeds +inf, so that never votes for a rescale."""
    bases = gl.full([ROWS], -INF, gl.float32, BY_ROW)
    if len(job.lists):
        shape, _, origin = place_of(job.lists, job.shape, split.sequence)
        bases = gl.where(origin + rows < shape.count, bases, INF)
    return bases


@gluon.jit
def _add_scores(scores: gl.tensor, q: gl.tensor, keys: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(q, keys.permute((1, 0)), scores, is_async=True)


@gluon.jit
def _start_scores(
    shared: Shared, held: gl.tuple, step: gl.tensor, turn: gl.tensor, BOX: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Starts `q @ k.T` for the next tile. Returns it, and which of its keys exist."""
    slot, only = take_keys(shared.low, step, BOX), unknown_zero()
    present = read_present(shared, slot)
    scores = start_product(shared.q.low.index(only), shared.k.low.index(slot).permute((1, 0)))
    if len(shared.k.rope):
        scores = _add_scores(scores, shared.q.rope[0].index(only), shared.k.rope[0].index(slot))
    slot = take_keys(shared.high, high_turn(shared, step, turn), BOX)
    for part in gl.static_range(len(shared.k.high)):
        q = held[part] if len(held) > 0 else shared.q.high[part].index(only)
        scores = _add_scores(scores, q, shared.k.high[part].index(slot))
    return scores, present


@gluon.jit
def _must_rescale(shared: Shared, step: gl.tensor, votes: gl.tensor) -> gl.tensor:
    shared.votes.index(step & 1).store(votes)
    barrier()
    return is_rescaling(shared, step)


@gluon.jit
def _add_values(
    shared: Shared,
    step: gl.tensor,
    sent: gl.tensor,
    words: gl.tensor,
    rescale: gl.tensor,
    acc: gl.tensor,
    BOX: gl.constexpr,
) -> gl.tensor:
    """Meanwhile it stores the weights for the value worker, but does not post them."""
    slot = shared.low.slot(step)
    weights = as_operand(words, shared.k.low.index(slot))
    pending = warpgroup_mma(weights, shared.k.low.index(slot), acc, is_async=True)
    shared.weights.reserve(sent)
    shared.p.store(weights)
    shared.factors.store(rescale)
    acc, _ = warpgroup_mma_wait(0, deps=[pending, weights])
    # The fence in `take_keys` serves the weights too, where there is one. Just before the wait, one crashes ptxas.
    if BOX > 0:
        fence_async_shared()
    shared.low.release(slot)
    return acc


@gluon.jit
def _close(
    shared: Shared,
    job: Job,
    outputs: Outputs,
    partials: Partials,
    split: Split,
    sent: gl.tensor,
    stats: Stats,
    acc: gl.tensor,
) -> None:
    rows = gl.arange(0, ROWS, BY_ROW) + job.first_row
    if split.is_whole:
        shape, sequence, origin = place_of(job.lists, job.shape, split.sequence)
        factors = close_result(outputs, shape, sequence, origin + rows, stats)
        shared.weights.reserve(sent)
        shared.factors.store(factors)
        shared.weights.post(0)
        store_result(outputs.out, job, split.sequence, acc, factors, 0)
    else:
        store_partial(partials, job, split, acc, 0)
        index = partial_index(job.max_partials, partial_of(split, job.cta, job.metadata_offset), rows)
        close_partial(partials, index, rows < job.shape.count, stats)


@gluon.jit
def score_worker(
    shared: Shared,
    job: Job,
    lengths: gl.tensor,
    drafts: gl.tensor,
    causal: gl.tensor,
    scale: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    row_max: gl.tensor,
    sinks: gl.tensor,
    partials: Partials,
    BOX: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = shared.p.dtype
    kv_range, turn, step, sent = job.kv_range, 0, 0, 0
    rows = gl.arange(0, ROWS, BY_ROW) + job.first_row
    while kv_range.left > 0:
        split, kv_range = take_split(job, lengths, kv_range)
        # An unmasked tile's largest scores are found before scaling, which needs a positive scale.
        unmasked_end = gl.where(scale > 0, seen_by_all(job, lengths, drafts, causal, split), 0)
        softmax, acc = open_softmax(_first_bases(job, split, rows)), zero_acc(shared.k.low)
        held = _take_queries(shared, step, turn)
        for first in range(split.start, end_of(split), KEYS):
            scores, present = _start_scores(shared, held, step, turn, BOX)
            # Products run in the order of issue. So the value worker's, for the last tile, overlaps this softmax.
            shared.weights.post(0, is_due=first > split.start)
            is_unmasked = (present == -1) & (first + KEYS <= unmasked_end)
            scores = warpgroup_mma_wait(0, deps=[scores])

            # The weights are taken on the old base while the warps vote, and again if that was wrong.
            row_maxes, rescale = lane_maxes(scores) * scale, gl.full([ROWS], 1.0, gl.float32, BY_ROW)
            must_rescale = _must_rescale(shared, step, gl.where(is_unmasked, exceeds_base(softmax, row_maxes), 1))
            updated, words = keep_base(softmax, scores, row_maxes, scale, DTYPE)
            if must_rescale:
                scores *= scale
                if not is_unmasked:
                    scores = hide(scores, visible_keys(job, lengths, drafts, causal, split, rows, first, present, BOX))
                row_maxes = lane_maxes(scores)
                softmax, rescale = move_base(softmax, row_maxes)
                updated, words = keep_base(softmax, scores, row_maxes, 1.0, DTYPE)
                acc = scale_rows(acc, rescale)

            if first + KEYS >= split.stop:
                shared.queries.release(0)
            softmax, acc = updated, _add_values(shared, step, sent, words, rescale, acc, BOX)
            step, sent = step + 1, sent + 1
        fence_async_shared()
        shared.weights.post(0)
        _close(shared, job, Outputs(out, lse, row_max, sinks), partials, split, sent, close_softmax(softmax), acc)
        turn, sent = turn + 1, sent + split.is_whole.to(gl.int32)
