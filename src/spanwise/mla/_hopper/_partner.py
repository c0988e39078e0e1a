"""The partner: the warpgroup that sums the far channels, under the weights that the scorer hands it."""

from spanwise._kernels.hopper.wgmma import scale_rows
from spanwise._runtime.triton_private import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from spanwise.mla._hopper._shared import KEYS, Job, Shared, end_of, far_turn, is_rescaling
from spanwise.mla._hopper._softmax import BY_ROW
from spanwise.mla._hopper._sums import store_piece, store_result, zero_sums
from spanwise.mla._results import Pieces
from spanwise.mla._shares import clear_labels, label_piece, next_stretch


@gluon.jit
def _add_values(shared: Shared, slot: gl.tensor, sums: gl.tuple) -> gl.tuple:
    pending: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        pending += (warpgroup_mma(shared.p, shared.k.far[part].index(slot), sums[part], is_async=True),)
    done = warpgroup_mma_wait(0, deps=pending)
    return (done,) if len(sums) == 1 else (done[0], done[1])


@gluon.jit
def follow(shared: Shared, job: Job, lengths: gl.tensor, out: gl.tensor, pieces: Pieces) -> None:
    NEAR: gl.constexpr = shared.k.near.shape[2]
    PART: gl.constexpr = shared.k.far[0].shape[2]
    share, turn, step, taken = job.share, 0, 0, 0
    clear_labels(pieces, job.worker, job.starts_at, job.top_row == 0)
    while share.left > 0:
        stretch, share = next_stretch(job.pages, lengths, share, KEYS)
        label_piece(pieces, stretch, share, job.worker, job.starts_at, job.top_row == 0)
        sums = [zero_sums(tiles) for tiles in shared.k.far]
        for _ in range(stretch.start, end_of(stretch), KEYS):
            slot = shared.far.slot(far_turn(shared, step, turn))
            shared.weights.take(taken)
            if is_rescaling(shared, step):
                decay = shared.factors.load(BY_ROW)
                sums = [scale_rows(part, decay) for part in sums]
            sums = _add_values(shared, slot, sums)
            shared.weights.release(0)
            shared.far.release(slot)
            step, taken = step + 1, taken + 1
        if stretch.is_whole:
            shared.weights.take(taken)
            factors = shared.factors.load(BY_ROW)
            shared.weights.release(0)
            for part in gl.static_range(len(sums)):
                store_result(out, job, stretch.sequence, sums[part], factors, NEAR + part * PART)
            taken += 1
        else:
            for part in gl.static_range(len(sums)):
                store_piece(pieces, job, stretch, sums[part], NEAR + part * PART)
        turn += 1
