"""The scorer: the warpgroup that takes a tile's scores and softmax, and sums the near channels."""

from spanwise._kernels.hopper.wgmma import as_operand, scale_rows, start_product
from spanwise._runtime.triton_private import barrier, fence_async_shared, gl, gluon, warpgroup_mma, warpgroup_mma_wait
from spanwise.mla._hopper._shared import (
    KEYS,
    ROWS,
    Job,
    Shared,
    end_of,
    far_turn,
    is_rescaling,
    read_present,
    take_keys,
    unknown_zero,
)
from spanwise.mla._hopper._sight import hide, seen_by_all, visible_keys
from spanwise.mla._hopper._softmax import (
    BY_ROW,
    SCORES,
    close_softmax,
    keep_base,
    lane_tops,
    move_base,
    open_softmax,
    outgrown,
)
from spanwise.mla._hopper._sums import store_piece, store_result, zero_sums
from spanwise.mla._results import Outputs, Pieces, Stats, close_piece, close_result, piece_index
from spanwise.mla._shares import Stretch, next_stretch, slot_of


@gluon.jit
def _take_queries(shared: Shared, step: gl.tensor, turn: gl.tensor) -> gl.tuple:
    """Waits for q, and returns the parts of it that are held in registers."""
    held: gl.tuple = ()
    if len(shared.q.far) == 0:
        slot = shared.far.take(step + turn)
        held = [tiles.index(slot).load(gl.DotOperandLayout(0, SCORES, 2)) for tiles in shared.k.far]
        # TMA may overwrite what a warp has read only after a fence.
        fence_async_shared()
        shared.far.release(slot)
    shared.queries.take(turn)
    return held


@gluon.jit
def _add_scores(scores: gl.tensor, q: gl.tensor, keys: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(q, keys.permute((1, 0)), scores, is_async=True)


@gluon.jit
def _start_scores(
    shared: Shared, held: gl.tuple, step: gl.tensor, turn: gl.tensor, BOX: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Starts `q @ k.T` for the next tile. Returns it, and which of its keys exist."""
    slot, only = take_keys(shared.near, step, BOX), unknown_zero()
    present = read_present(shared, slot)
    scores = start_product(shared.q.near.index(only), shared.k.near.index(slot).permute((1, 0)))
    scores = _add_scores(scores, shared.q.rope.index(only), shared.k.rope.index(slot))
    slot = take_keys(shared.far, far_turn(shared, step, turn), BOX)
    for part in gl.static_range(len(shared.k.far)):
        q = held[part] if len(held) > 0 else shared.q.far[part].index(only)
        scores = _add_scores(scores, q, shared.k.far[part].index(slot))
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
    decay: gl.tensor,
    sums: gl.tensor,
    BOX: gl.constexpr,
) -> gl.tensor:
    """Meanwhile it stores the weights for the partner, but does not post them."""
    slot = shared.near.slot(step)
    weights = as_operand(words, shared.k.near.index(slot))
    pending = warpgroup_mma(weights, shared.k.near.index(slot), sums, is_async=True)
    shared.weights.reserve(sent)
    shared.p.store(weights)
    shared.factors.store(decay)
    sums, _ = warpgroup_mma_wait(0, deps=[pending, weights])
    # The fence in `take_keys` serves the weights too, where there is one. Just before the wait, one crashes ptxas.
    if BOX > 0:
        fence_async_shared()
    shared.near.release(slot)
    return sums


@gluon.jit
def _close(
    shared: Shared,
    job: Job,
    outputs: Outputs,
    pieces: Pieces,
    stretch: Stretch,
    sent: gl.tensor,
    stats: Stats,
    sums: gl.tensor,
) -> None:
    rows = gl.arange(0, ROWS, BY_ROW) + job.top_row
    if stretch.is_whole:
        factors = close_result(outputs, job.shape, stretch.sequence, rows, stats)
        shared.weights.reserve(sent)
        shared.factors.store(factors)
        shared.weights.post(0)
        store_result(outputs.out, job, stretch.sequence, sums, factors, 0)
    else:
        store_piece(pieces, job, stretch, sums, 0)
        index = piece_index(job.slots, slot_of(stretch, job.worker, job.starts_at), rows)
        close_piece(pieces, index, rows < job.shape.count, stats)


@gluon.jit
def score(
    shared: Shared,
    job: Job,
    lengths: gl.tensor,
    drafts: gl.tensor,
    causal: gl.tensor,
    scale: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    top: gl.tensor,
    sinks: gl.tensor,
    pieces: Pieces,
    BOX: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = shared.p.dtype
    share, turn, step, sent = job.share, 0, 0, 0
    rows = gl.arange(0, ROWS, BY_ROW) + job.top_row
    while share.left > 0:
        stretch, share = next_stretch(job.pages, lengths, share, KEYS)
        # A plain tile's largest scores are found before scaling, which needs a positive scale.
        plain_end = gl.where(scale > 0, seen_by_all(job, lengths, drafts, causal, stretch), 0)
        softmax, sums = open_softmax(), zero_sums(shared.k.near)
        held = _take_queries(shared, step, turn)
        for first in range(stretch.start, end_of(stretch), KEYS):
            scores, present = _start_scores(shared, held, step, turn, BOX)
            # Products run in the order of issue. So the partner's, for the last tile, runs under this tile's softmax.
            shared.weights.post(0, is_due=first > stretch.start)
            is_plain = (present == -1) & (first + KEYS <= plain_end)
            scores = warpgroup_mma_wait(0, deps=[scores])

            # The weights are taken on the old base while the warps vote, and again if that was wrong.
            tops, decay = lane_tops(scores) * scale, gl.full([ROWS], 1.0, gl.float32, BY_ROW)
            must_rescale = _must_rescale(shared, step, gl.where(is_plain, outgrown(softmax, tops), 1))
            updated, words = keep_base(softmax, scores, tops, scale, DTYPE)
            if must_rescale:
                scores *= scale
                if not is_plain:
                    scores = hide(
                        scores, visible_keys(job, lengths, drafts, causal, stretch, rows, first, present, BOX)
                    )
                tops = lane_tops(scores)
                softmax, decay = move_base(softmax, tops)
                updated, words = keep_base(softmax, scores, tops, 1.0, DTYPE)
                sums = scale_rows(sums, decay)

            if first + KEYS >= stretch.stop:
                shared.queries.release(0)
            softmax, sums = updated, _add_values(shared, step, sent, words, decay, sums, BOX)
            step, sent = step + 1, sent + 1
        fence_async_shared()
        shared.weights.post(0)
        _close(shared, job, Outputs(out, lse, top, sinks), pieces, stretch, sent, close_softmax(softmax), sums)
        turn, sent = turn + 1, sent + stretch.is_whole.to(gl.int32)
