"""The one worker that attends when a sequence has at most 16 rows.

A product has at least 64 rows, but may have 16 columns. So all is transposed (swap-AB), and nothing is padded to 64.
"""

from typing import NamedTuple

from spanwise._kernels.hopper.wgmma import accumulator, start_product, unknown_zero
from spanwise._kernels.softmax import INF, finite_or_zero
from spanwise._kernels.split_kv.partials import (
    Outputs,
    Partials,
    Stats,
    close_partial,
    close_result,
    normalize,
    partial_index,
    row_index,
    store_acc,
)
from spanwise._kernels.split_kv.ranges import Split, clear_metadata, partial_of, write_metadata
from spanwise._runtime.triton_private import barrier, fence_async_shared, gl, gluon, warpgroup_mma, warpgroup_mma_wait
from spanwise.mla._hopper._shared import (
    FEW_ROWS,
    KEYS,
    LATENT,
    Job,
    Shared,
    dequantized,
    end_of,
    is_rescaling,
    read_present,
    take_keys,
    take_split,
)
from spanwise.mla._hopper._softmax import HEADROOM
from spanwise.mla._hopper._visibility import seen_by_all, visible_keys

_LAYOUT = gl.constexpr(accumulator(FEW_ROWS.value))
_BY_ROW = gl.constexpr(gl.SliceLayout(0, _LAYOUT.value))


class _Softmax(NamedTuple):
    """As in `_softmax.py`. A row is spread over all the warps, so its sums are left to the end."""

    base: gl.tensor
    """[rows]."""
    row_maxes: gl.tensor
    row_sums: gl.tensor
    """[KEYS, rows]."""


@gluon.jit
def _add_scores(scores: gl.tensor, keys: gl.shared_memory_descriptor, q: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(keys, q.permute((1, 0)), scores, is_async=True)


@gluon.jit
def _start_scores(shared: Shared, step: gl.tensor, BOX: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Starts `k @ q.T` for the next tile. Returns it, and which of its keys exist."""
    slot, only = take_keys(shared.low, step, BOX), unknown_zero()
    present = read_present(shared, slot)
    scores = start_product(shared.k.low.index(slot), shared.q.low.index(only).permute((1, 0)))
    if len(shared.k.rope):
        scores = _add_scores(scores, shared.k.rope[0].index(slot), shared.q.rope[0].index(only))
    slot = take_keys(shared.high, step, BOX)
    for part in gl.static_range(len(shared.k.high)):
        scores = _add_scores(scores, shared.k.high[part].index(slot), shared.q.high[part].index(only))
    return scores, present


@gluon.jit
def _store_weights(shared: Shared, softmax: _Softmax, scores: gl.tensor) -> _Softmax:
    weights = gl.exp2(scores - finite_or_zero(softmax.base)[None, :])
    shared.p.store(weights.to(shared.p.dtype).permute(1, 0))
    fence_async_shared()
    barrier()
    return _Softmax(softmax.base, gl.maximum(softmax.row_maxes, scores), softmax.row_sums + weights)


@gluon.jit
def _start_values(shared: Shared, values: gl.shared_memory_descriptor, acc: gl.tensor) -> gl.tensor:
    return warpgroup_mma(values.permute((1, 0)), shared.p.permute((1, 0)), acc, is_async=True)


@gluon.jit
def _add_values(shared: Shared, step: gl.tensor, acc: gl.tuple) -> gl.tuple:
    low, high = shared.low.slot(step), shared.high.slot(step)
    first = _start_values(shared, shared.k.low.index(low), acc[0])
    second = _start_values(shared, shared.k.high[0].index(high), acc[1])
    first = warpgroup_mma_wait(1, deps=[first])
    shared.low.release(low)
    third = _start_values(shared, shared.k.high[1].index(high), acc[2])
    second, third = warpgroup_mma_wait(0, deps=[second, third])
    shared.high.release(high)
    return first, second, third


@gluon.jit
def _zero_acc(values: gl.shared_memory_descriptor) -> gl.tensor:
    CHANNELS: gl.constexpr = values.shape[2]
    return gl.zeros([CHANNELS, FEW_ROWS], gl.float32, _LAYOUT)


@gluon.jit
def _store(to: gl.tensor, job: Job, index: gl.tensor, acc: gl.tuple) -> None:
    exists, first = gl.arange(0, FEW_ROWS, _BY_ROW) < job.shape.count, 0
    for part in gl.static_range(len(acc)):
        dims = gl.arange(0, acc[part].shape[0], gl.SliceLayout(1, _LAYOUT)) + first
        store_acc(to, index[None, :], exists[None, :], dims[:, None], dequantized(job, acc[part]), LATENT)
        first += acc[part].shape[0]


@gluon.jit
def _stats(softmax: _Softmax) -> Stats:
    return Stats(gl.max(softmax.row_maxes, 0), softmax.base, gl.sum(softmax.row_sums, 0))


@gluon.jit
def _close(outputs: Outputs, partials: Partials, job: Job, split: Split, softmax: _Softmax, acc: gl.tuple) -> None:
    rows = gl.arange(0, FEW_ROWS, _BY_ROW)
    if split.is_whole:
        factors = close_result(outputs, job.shape, split.sequence, rows, _stats(softmax))[None, :]
        _store(outputs.out, job, row_index(job.shape, split.sequence, rows), [normalize(part, factors) for part in acc])
    else:
        index = partial_index(job.max_partials, partial_of(split, job.cta, job.metadata_offset), rows)
        _store(partials.acc, job, index, acc)
        close_partial(partials, index, rows < job.shape.count, _stats(softmax))


@gluon.jit
def attend_few_rows(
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
    kv_range, turn, step = job.kv_range, 0, 0
    rows, keys = gl.arange(0, FEW_ROWS, _BY_ROW), gl.arange(0, KEYS, gl.SliceLayout(1, _LAYOUT))
    clear_metadata(partials, job.cta, job.metadata_offset, True)
    while kv_range.left > 0:
        split, kv_range = take_split(job, lengths, kv_range)
        write_metadata(partials, split, kv_range, job.cta, job.metadata_offset, True)
        unmasked_end = seen_by_all(job, lengths, drafts, causal, split)
        zeros = gl.zeros([KEYS, FEW_ROWS], gl.float32, _LAYOUT)
        softmax = _Softmax(gl.full([FEW_ROWS], -INF, gl.float32, _BY_ROW), zeros - INF, zeros)
        acc: gl.tuple = _zero_acc(shared.k.low), _zero_acc(shared.k.high[0]), _zero_acc(shared.k.high[1])
        shared.queries.take(turn)
        for first in range(split.start, end_of(split), KEYS):
            scores, present = _start_scores(shared, step, BOX)
            scores = warpgroup_mma_wait(0, deps=[scores]) * scale
            if first + KEYS >= split.stop:
                shared.queries.release(0)
            if (present != -1) | (first + KEYS > unmasked_end):
                bits = visible_keys(job, lengths, drafts, causal, split, rows, first, present, BOX)
                scores = gl.where(bits[None, :] >> keys[:, None] & 1 != 0, scores, -INF)
            is_exceeding = (scores > (softmax.base + HEADROOM)[None, :]).to(gl.int32)
            shared.votes.index(step & 1).store(gl.max(is_exceeding.reshape(4, 16 * FEW_ROWS), 1))
            updated = _store_weights(shared, softmax, scores)
            if is_rescaling(shared, step):
                base = gl.maximum(softmax.base, gl.max(scores, 0))
                rescale = gl.exp2(softmax.base - finite_or_zero(base))[None, :]
                updated = _store_weights(shared, _Softmax(base, softmax.row_maxes, softmax.row_sums * rescale), scores)
                acc = [part * rescale for part in acc]
            softmax, acc = updated, _add_values(shared, step, acc)
            step += 1
        _close(Outputs(out, lse, row_max, sinks), partials, job, split, softmax, acc)
        turn += 1
