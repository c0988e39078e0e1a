"""The two warpgroups that hold dQ. Each gathers and sums its own half of the channels.

The *score worker* finds a tile's probabilities, and has the rope too. The other finds dP meanwhile, and then dS.
"""

from spanwise._kernels.hopper.gather import copy_tokens, count_tokens
from spanwise._kernels.hopper.stores import store_rounded
from spanwise._kernels.hopper.wgmma import as_operand, narrow, start_product, unknown_zero, zeros
from spanwise._kernels.softmax import LOG2E
from spanwise._runtime.triton_private import barrier, fence_async_shared, gl, gluon, warpgroup_mma, warpgroup_mma_wait
from spanwise.sparse._hopper._row_stats import find_stats
from spanwise.sparse._hopper._shared import HALF, KEYS, LATENT, ROPE, SCORES, Job, Rows, Shared, first_key, list_tile
from spanwise.sparse._hopper._sweep import Sweep, keep_pace, leave


@gluon.jit
def _copy(tiles: gl.tuple, source: Rows, rows: gl.tensor, exists: gl.tensor, HALF_INDEX: gl.constexpr) -> None:
    """A worker's parts of some rows."""
    starts = source.data + rows.to(gl.int64) * source.stride * 8
    for part in gl.static_range(HALF_INDEX, len(tiles), 2):
        copy_tokens(tiles[part].index(0), starts + part * HALF, exists)


@gluon.jit
def _send_keys(shared: Shared, k: Rows, slots: gl.tensor, HALF_INDEX: gl.constexpr) -> None:
    _copy(shared.k, k, slots, slots >= 0, HALF_INDEX)
    shared.loaded[HALF_INDEX].post(0, IS_COPYING=True)


@gluon.jit
def _dots(shared: Shared, lefts: gl.tuple, step: gl.tensor) -> gl.tensor:
    """`left @ k.T`. The second half tends to land first, as its worker is the first to have dS."""
    only = unknown_zero()
    shared.loaded[1].take(step)
    fence_async_shared()
    dots = start_product(lefts[1].index(only), shared.k[1].index(only).permute((1, 0)))
    shared.loaded[0].take(step)
    fence_async_shared()
    for part in gl.static_range(0, len(lefts), 2):
        right = shared.k[part].index(only).permute((1, 0))
        dots = warpgroup_mma(lefts[part].index(only), right, dots, is_async=True)
    return warpgroup_mma_wait(0, deps=[dots])


@gluon.jit
def _send_probs(shared: Shared, job: Job, step: gl.tensor, shift: gl.tensor, scale: gl.tensor) -> None:
    probs = gl.exp2(_dots(shared, shared.q, step) * (scale * LOG2E) - shift[:, None])
    if job.count - first_key(job, step) < KEYS:
        probs = gl.where(
            gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :] < job.count - first_key(job, step), probs, 0.0
        )
    rounded = as_operand(narrow(probs, shared.probs.dtype, IS_PINNED=True), shared.probs.index(0))
    shared.has_probs.reserve(step)
    shared.probs.index(0).store(rounded)
    fence_async_shared()
    shared.has_probs.post(0)
    shared.has_dscores.take(step)


@gluon.jit
def _send_dscores(shared: Shared, step: gl.tensor, delta: gl.tensor, scale: gl.tensor) -> None:
    slopes = (_dots(shared, shared.dout, step) - delta[:, None]) * scale
    shared.has_probs.take(step)
    dscores = shared.probs.index(0).load(SCORES).to(gl.float32) * slopes
    rounded = as_operand(narrow(dscores, shared.dscores.dtype, IS_PINNED=True), shared.dscores.index(0))
    shared.has_dscores.reserve(step)
    shared.dscores.index(0).store(rounded)
    fence_async_shared()
    shared.has_dscores.post(0)


@gluon.jit
def _add_dq(shared: Shared, dq: gl.tuple, HALF_INDEX: gl.constexpr) -> gl.tuple:
    only = unknown_zero()
    pending: gl.tuple = ()
    for i in gl.static_range(len(dq)):
        keys = shared.k[HALF_INDEX + 2 * i].index(only)
        pending += (warpgroup_mma(shared.dscores.index(only), keys, dq[i], is_async=True),)
    done = warpgroup_mma_wait(0, deps=pending)
    return (done,) if len(dq) == 1 else (done[0], done[1])


@gluon.jit
def query_worker(
    shared: Shared,
    job: Job,
    sweep: Sweep,
    q: Rows,
    k: Rows,
    dout: Rows,
    results: gl.tuple,
    dq: gl.tensor,
    scale: gl.tensor,
    HALF_INDEX: gl.constexpr,
) -> None:
    """The score worker's HALF_INDEX is 0. `results` is (out, lse, deltas), the last with dlse in it, to be replaced."""
    DIM: gl.constexpr = LATENT + ROPE * (len(shared.q) - 2)
    rows = count_tokens(KEYS, 16)
    slots = list_tile(job, 0, rows)
    if job.count > 0:
        _copy(shared.q, q, job.first_head + rows, job.first_head + rows < job.heads, HALF_INDEX)
        _copy(shared.dout, dout, job.first_head + rows, job.first_head + rows < job.heads, HALF_INDEX)
        _send_keys(shared, k, slots, HALF_INDEX)
    stat = find_stats(job, results, dout, HALF_INDEX)
    sums: gl.tuple = (zeros(HALF), zeros(ROPE)) if len(shared.q) > HALF_INDEX + 2 else (zeros(HALF),)
    for step in range(job.tiles):
        if HALF_INDEX == 0:
            _send_probs(shared, job, step, stat, scale)
        else:
            _send_dscores(shared, step, stat, scale)
        slots = list_tile(job, step + 1, rows)
        sums = _add_dq(shared, sums, HALF_INDEX)
        # dS exists, so the other worker has read these parts of k. This worker's four warps must have, too.
        barrier()
        if step + 1 < job.tiles:
            _send_keys(shared, k, slots, HALF_INDEX)
            if HALF_INDEX == 1:
                keep_pace(sweep, step + 1)
    if HALF_INDEX == 1:
        leave(sweep, job.tiles)
    for i in gl.static_range(len(sums)):
        to = dq + (HALF_INDEX + 2 * i) * HALF
        store_rounded(to, sums[i], job.row, 0, job.first_head, job.heads, 1, sums[i].shape[1], DIM)
