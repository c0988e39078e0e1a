"""The key worker: the warpgroup that finds each key's term of the gradient, `dS.T @ q + P.T @ dout`, and sends it out.

L2's atomics bound the whole backward, so this worker does nothing else, and has a product running while it sends.
"""

from torch import Tensor

from spanwise._kernels.hopper.wgmma import by_warp, unknown_zero, zeros
from spanwise._runtime.triton_private import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from spanwise.sparse._hopper._shared import HALF, KEYS, LATENT, Job, Shared, list_tile, step_count

_COLUMNS = gl.constexpr(64)
_LANES = gl.constexpr(4)
"""That send neighbouring channels of one key."""


@gluon.constexpr_function
def _sent(lanes: int) -> gl.DistributedLinearLayout:
    if lanes == 4:
        return by_warp([[0, 1], [0, 2], [0, 16], [0, 32], [8, 0]], [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]], 4, 64)
    return by_warp([[0, 1], [0, 2], [0, 32], [1, 0], [8, 0]], [[0, 4], [0, 8], [0, 16], [2, 0], [4, 0]], 4, 64)


_SENT = gl.constexpr(_sent(_LANES.value))


def in_order(sums: Tensor) -> Tensor:
    """A view of what this worker sends, [keys, dim / 16, 2, 4, 2], that undoes `_in_fours`."""
    return sums.view(len(sums), -1, 4, 2, 2).transpose(2, 3)


@gluon.jit
def _in_fours(terms: gl.tensor) -> gl.tensor:
    """Reorders each 16 channels, so that a lane's four are side by side. No data moves."""
    terms = terms.reshape(KEYS, _COLUMNS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(KEYS, _COLUMNS)
    # This copy frees the accumulator for the next product.
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [gl.convert_layout(terms, _SENT)], gl.float32, False, 1)


@gluon.constexpr_function
def _sending(adds: bool, count: int, first: int) -> str:
    """For a lane's `count` channels of one key. One test for them all saves ptxas a branch around each."""
    act = "red.relaxed.gpu.global.add" if adds else "st.global"
    lines = [
        f"{act}.v4.f32 [${count} + {4 * (first + i * (64 // count))}], {{{', '.join(f'${3 * count + i + j}' for j in range(4))}}};"
        for i in range(0, count, 4)
    ]
    return f"{{ .reg .pred p; setp.lt.s32 p, ${2 * count}, 0; @p bra done; {' '.join(lines)} done: }}"


@gluon.constexpr_function
def _operands(count: int) -> str:
    return ",".join(kind for kind in ("=r", "l", "r", "f") for _ in range(count))


@gluon.jit
def _send(starts: gl.tensor, slots: gl.tensor, terms: gl.tensor, FIRST: gl.constexpr, ADDS: gl.constexpr) -> None:
    COUNT: gl.constexpr = _COLUMNS // _LANES
    at = starts[:, None] + gl.arange(0, _COLUMNS, gl.SliceLayout(0, _SENT))[None, :]
    operands = [at.to(gl.int64), slots[:, None], terms]
    gl.inline_asm_elementwise(_sending(ADDS, COUNT, FIRST), _operands(COUNT), operands, gl.int32, False, COUNT)


@gluon.jit
def _columns(tiles: gl.tuple, only: gl.tensor, FIRST: gl.constexpr) -> gl.shared_memory_descriptor:
    return tiles[FIRST // HALF].index(only).slice(FIRST % HALF, _COLUMNS, dim=1)


@gluon.jit
def _start_terms(shared: Shared, unused: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    only = unknown_zero()
    dscores = shared.dscores.index(only).permute((1, 0))
    terms = warpgroup_mma(dscores, _columns(shared.q, only, FIRST), unused, use_acc=False, is_async=True)
    if FIRST < LATENT:
        probs = shared.probs.index(only).permute((1, 0))
        terms = warpgroup_mma(probs, _columns(shared.dout, only, FIRST), terms, is_async=True)
    return terms


@gluon.jit
def key_worker(shared: Shared, job: Job, to: gl.tensor, DIM: gl.constexpr, ADDS: gl.constexpr) -> None:
    """`to` is the sums, or without ADDS the row's records."""
    keys = gl.arange(0, KEYS, gl.SliceLayout(1, _SENT))
    slots = list_tile(job, 0, keys)
    for step in range(step_count(job)):
        starts = to + (slots if ADDS else step * KEYS + keys).to(gl.int64) * DIM
        later = list_tile(job, step + 1, keys)
        shared.has_dscores.take(step)
        pending = _start_terms(shared, zeros(_COLUMNS), 0)
        for first in gl.static_range(0, DIM, _COLUMNS):
            terms = warpgroup_mma_wait(0, deps=[pending])
            ready = _in_fours(terms)
            if first + _COLUMNS < DIM:
                pending = _start_terms(shared, terms, first + _COLUMNS)
            else:
                shared.has_probs.release(0)
            _send(starts, slots, ready, first, ADDS)
        slots = later
