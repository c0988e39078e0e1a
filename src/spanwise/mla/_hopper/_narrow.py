"""The one warpgroup that attends when a sequence has at most 16 rows.

A product has at least 64 rows, but may have 16 columns. So everything here is transposed, and nothing is padded to 64.
"""

from typing import NamedTuple

from spanwise._kernels.hopper.wgmma import accumulator, start_product
from spanwise._kernels.softmax import INF, finite_or_zero
from spanwise._runtime.triton_private import barrier, fence_async_shared, gl, gluon, warpgroup_mma, warpgroup_mma_wait
from spanwise.mla._hopper._shared import (
    FEW_ROWS,
    KEYS,
    LATENT,
    Job,
    Shared,
    end_of,
    is_rescaling,
    read_present,
    take_keys,
    unknown_zero,
)
from spanwise.mla._hopper._sight import seen_by_all, visible_keys
from spanwise.mla._hopper._softmax import HEADROOM
from spanwise.mla._results import (
    Outputs,
    Pieces,
    Stats,
    close_piece,
    close_result,
    piece_index,
    row_index,
    store_sums,
    weigh,
)
from spanwise.mla._shares import Stretch, clear_labels, label_piece, next_stretch, slot_of

_LAYOUT = gl.constexpr(accumulator(FEW_ROWS.value))
_BY_ROW = gl.constexpr(gl.SliceLayout(0, _LAYOUT.value))


class _Softmax(NamedTuple):
    """As in `_softmax.py`. A row is spread over all the warps, so its sums are left to the end."""

    base: gl.tensor
    """[rows]."""
    tops: gl.tensor
    totals: gl.tensor
    """[KEYS, rows]."""


@gluon.jit
def _add_scores(scores: gl.tensor, keys: gl.shared_memory_descriptor, q: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(keys, q.permute((1, 0)), scores, is_async=True)


@gluon.jit
def _start_scores(shared: Shared, step: gl.tensor, BOX: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Starts `k @ q.T` for the next tile. Returns it, and which of its keys exist."""
    slot, only = take_keys(shared.near, step, BOX), unknown_zero()
    present = read_present(shared, slot)
    scores = start_product(shared.k.near.index(slot), shared.q.near.index(only).permute((1, 0)))
    scores = _add_scores(scores, shared.k.rope.index(slot), shared.q.rope.index(only))
    slot = take_keys(shared.far, step, BOX)
    for part in gl.static_range(len(shared.k.far)):
        scores = _add_scores(scores, shared.k.far[part].index(slot), shared.q.far[part].index(only))
    return scores, present


@gluon.jit
def _store_weights(shared: Shared, softmax: _Softmax, scores: gl.tensor) -> _Softmax:
    weights = gl.exp2(scores - finite_or_zero(softmax.base)[None, :])
    shared.p.store(weights.to(shared.p.dtype).permute(1, 0))
    fence_async_shared()
    barrier()
    return _Softmax(softmax.base, gl.maximum(softmax.tops, scores), softmax.totals + weights)


@gluon.jit
def _start_values(shared: Shared, values: gl.shared_memory_descriptor, sums: gl.tensor) -> gl.tensor:
    return warpgroup_mma(values.permute((1, 0)), shared.p.permute((1, 0)), sums, is_async=True)


@gluon.jit
def _add_values(shared: Shared, step: gl.tensor, sums: gl.tuple) -> gl.tuple:
    near, far = shared.near.slot(step), shared.far.slot(step)
    first = _start_values(shared, shared.k.near.index(near), sums[0])
    second = _start_values(shared, shared.k.far[0].index(far), sums[1])
    first = warpgroup_mma_wait(1, deps=[first])
    shared.near.release(near)
    third = _start_values(shared, shared.k.far[1].index(far), sums[2])
    second, third = warpgroup_mma_wait(0, deps=[second, third])
    shared.far.release(far)
    return first, second, third


@gluon.jit
def _zero_sums(values: gl.shared_memory_descriptor) -> gl.tensor:
    CHANNELS: gl.constexpr = values.shape[2]
    return gl.zeros([CHANNELS, FEW_ROWS], gl.float32, _LAYOUT)


@gluon.jit
def _store(to: gl.tensor, job: Job, index: gl.tensor, sums: gl.tuple) -> None:
    exists, first = gl.arange(0, FEW_ROWS, _BY_ROW) < job.shape.count, 0
    for part in gl.static_range(len(sums)):
        dims = gl.arange(0, sums[part].shape[0], gl.SliceLayout(1, _LAYOUT)) + first
        store_sums(to, index[None, :], exists[None, :], dims[:, None], sums[part], LATENT)
        first += sums[part].shape[0]


@gluon.jit
def _stats(softmax: _Softmax) -> Stats:
    return Stats(gl.max(softmax.tops, 0), softmax.base, gl.sum(softmax.totals, 0))


@gluon.jit
def _close(outputs: Outputs, pieces: Pieces, job: Job, stretch: Stretch, softmax: _Softmax, sums: gl.tuple) -> None:
    rows = gl.arange(0, FEW_ROWS, _BY_ROW)
    if stretch.is_whole:
        factors = close_result(outputs, job.shape, stretch.sequence, rows, _stats(softmax))[None, :]
        _store(outputs.out, job, row_index(job.shape, stretch.sequence, rows), [weigh(part, factors) for part in sums])
    else:
        index = piece_index(job.slots, slot_of(stretch, job.worker, job.starts_at), rows)
        _store(pieces.sums, job, index, sums)
        close_piece(pieces, index, rows < job.shape.count, _stats(softmax))


@gluon.jit
def attend_few(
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
    share, turn, step = job.share, 0, 0
    rows, keys = gl.arange(0, FEW_ROWS, _BY_ROW), gl.arange(0, KEYS, gl.SliceLayout(1, _LAYOUT))
    clear_labels(pieces, job.worker, job.starts_at, True)
    while share.left > 0:
        stretch, share = next_stretch(job.pages, lengths, share, KEYS)
        label_piece(pieces, stretch, share, job.worker, job.starts_at, True)
        plain_end = seen_by_all(job, lengths, drafts, causal, stretch)
        zeros = gl.zeros([KEYS, FEW_ROWS], gl.float32, _LAYOUT)
        softmax = _Softmax(gl.full([FEW_ROWS], -INF, gl.float32, _BY_ROW), zeros - INF, zeros)
        sums: gl.tuple = _zero_sums(shared.k.near), _zero_sums(shared.k.far[0]), _zero_sums(shared.k.far[1])
        shared.queries.take(turn)
        for first in range(stretch.start, end_of(stretch), KEYS):
            scores, present = _start_scores(shared, step, BOX)
            scores = warpgroup_mma_wait(0, deps=[scores]) * scale
            if first + KEYS >= stretch.stop:
                shared.queries.release(0)
            if (present != -1) | (first + KEYS > plain_end):
                bits = visible_keys(job, lengths, drafts, causal, stretch, rows, first, present, BOX)
                scores = gl.where(bits[None, :] >> keys[:, None] & 1 != 0, scores, -INF)
            is_outgrown = (scores > (softmax.base + HEADROOM)[None, :]).to(gl.int32)
            shared.votes.index(step & 1).store(gl.max(is_outgrown.reshape(4, 16 * FEW_ROWS), 1))
            updated = _store_weights(shared, softmax, scores)
            if is_rescaling(shared, step):
                base = gl.maximum(softmax.base, gl.max(scores, 0))
                decay = gl.exp2(softmax.base - finite_or_zero(base))[None, :]
                updated = _store_weights(shared, _Softmax(base, softmax.tops, softmax.totals * decay), scores)
                sums = [part * decay for part in sums]
            softmax, sums = updated, _add_values(shared, step, sums)
            step += 1
        _close(Outputs(out, lse, top, sinks), pieces, job, stretch, softmax, sums)
        turn += 1
