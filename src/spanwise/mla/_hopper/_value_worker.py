"""The value worker: the warpgroup that sums the high channels, under the weights that the score worker hands it."""

from spanwise._kernels.hopper.wgmma import scale_rows
from spanwise._kernels.split_kv.partials import Partials
from spanwise._kernels.split_kv.ranges import clear_metadata, write_metadata
from spanwise._runtime.triton_private import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from spanwise.mla._hopper._acc import store_partial, store_result, zero_acc
from spanwise.mla._hopper._shared import KEYS, Job, Shared, end_of, high_turn, is_rescaling, take_split
from spanwise.mla._hopper._softmax import BY_ROW


@gluon.jit
def _add_values(shared: Shared, slot: gl.tensor, acc: gl.tuple) -> gl.tuple:
    pending: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        pending += (warpgroup_mma(shared.p, shared.k.high[part].index(slot), acc[part], is_async=True),)
    done = warpgroup_mma_wait(0, deps=pending)
    return (done,) if len(acc) == 1 else (done[0], done[1])


@gluon.jit
def value_worker(shared: Shared, job: Job, lengths: gl.tensor, out: gl.tensor, partials: Partials) -> None:
    LOW: gl.constexpr = shared.k.low.shape[2]
    PART: gl.constexpr = shared.k.high[0].shape[2]
    kv_range, turn, step, taken = job.kv_range, 0, 0, 0
    clear_metadata(partials, job.cta, job.metadata_offset, job.first_row == 0)
    while kv_range.left > 0:
        split, kv_range = take_split(job, lengths, kv_range)
        write_metadata(partials, split, kv_range, job.cta, job.metadata_offset, job.first_row == 0)
        acc = [zero_acc(tiles) for tiles in shared.k.high]
        for _ in range(split.start, end_of(split), KEYS):
            slot = shared.high.slot(high_turn(shared, step, turn))
            shared.weights.take(taken)
            if is_rescaling(shared, step):
                rescale = shared.factors.load(BY_ROW)
                acc = [scale_rows(part, rescale) for part in acc]
            acc = _add_values(shared, slot, acc)
            shared.weights.release(0)
            shared.high.release(slot)
            step, taken = step + 1, taken + 1
        if split.is_whole:
            shared.weights.take(taken)
            factors = shared.factors.load(BY_ROW)
            shared.weights.release(0)
            for part in gl.static_range(len(acc)):
                store_result(out, job, split.sequence, acc[part], factors, LOW + part * PART)
            taken += 1
        else:
            for part in gl.static_range(len(acc)):
                store_partial(partials, job, split, acc[part], LOW + part * PART)
        turn += 1
