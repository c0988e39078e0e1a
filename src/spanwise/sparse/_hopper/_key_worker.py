"""The key worker: the warpgroup that finds each key's term of the gradient, `dS.T @ q + P.T @ dout`, and sends it out.

L2's atomics bound the whole backward, so this worker does nothing else, and has a product running while it sends.
"""

from torch import Tensor

from spanwise._kernels.hopper.wgmma import by_warp, unknown_zero, zeros
from spanwise._runtime.triton_private import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from spanwise.sparse._hopper._shared import HALF, KEYS, LATENT, Job, Shared, first_key, list_tile

_COLUMNS = gl.constexpr(64)
_SENT = gl.constexpr(
    by_warp([[0, 1], [0, 2], [0, 32], [1, 0], [8, 0]], [[0, 4], [0, 8], [0, 16], [2, 0], [4, 0]], 4, 64)
)
"""Eight lanes send a whole cache line. With half a line, as the accumulator has it, the backward is a sixth slower."""


def in_order(sums: Tensor) -> Tensor:
    """A view of the sums that undoes `_in_fours`: [keys, dim / 16, 2, 4, 2]."""
    return sums.view(len(sums), -1, 4, 2, 2).transpose(2, 3)


@gluon.jit
def _in_fours(terms: gl.tensor) -> gl.tensor:
    """Reorders each 16 channels, so that a lane's four are side by side, and trades between lanes."""
    terms = terms.reshape(KEYS, _COLUMNS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(KEYS, _COLUMNS)
    # This copy frees the accumulator for the next product.
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [gl.convert_layout(terms, _SENT)], gl.float32, False, 1)


@gluon.constexpr_function
def _sending(adds: bool) -> str:
    """For a lane's eight channels of one key."""
    act = "red.relaxed.gpu.global.add" if adds else "st.global"
    return f"""{{
        .reg .pred is_absent;
        setp.lt.s32 is_absent, $16, 0;
        @is_absent bra done;
        {act}.v4.f32 [$8], {{$24, $25, $26, $27}};
        {act}.v4.f32 [$12], {{$28, $29, $30, $31}};
        done:
    }}"""


@gluon.jit
def _send(starts: gl.tensor, slots: gl.tensor, terms: gl.tensor, ADDS: gl.constexpr) -> None:
    OPERANDS: gl.constexpr = "=r," * 8 + "l," * 8 + "r," * 8 + "f," * 7 + "f"
    at = starts[:, None] + gl.arange(0, _COLUMNS, gl.SliceLayout(0, _SENT))[None, :]
    gl.inline_asm_elementwise(_sending(ADDS), OPERANDS, [at.to(gl.int64), slots[:, None], terms], gl.int32, False, 8)


@gluon.jit
def _prefetch(sums: gl.tensor, slots: gl.tensor, DIM: gl.constexpr) -> None:
    """Memory serves a key's whole row far faster than it serves the atomics' misses, line by line."""
    ASM: gl.constexpr = """{
        .reg .pred leads;
        .reg .b32 lane;
        mov.u32 lane, %laneid;
        and.b32 lane, lane, 7;
        setp.eq.s32 leads, lane, 0;
        setp.ge.and.s32 leads, $2, 0, leads;
        @leads cp.async.bulk.prefetch.L2.global [$1], $3;
    }"""
    starts = (sums + slots.to(gl.int64) * DIM).to(gl.int64)
    gl.inline_asm_elementwise(ASM, "=r,l,r,r", [starts, slots, gl.to_tensor(4 * DIM)], gl.int32, False, 1)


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
def key_worker(
    shared: Shared, job: Job, to: gl.tensor, prefetches: gl.tensor, DIM: gl.constexpr, ADDS: gl.constexpr
) -> None:
    """`to` is the sums, or without ADDS the row's records."""
    keys = gl.arange(0, KEYS, gl.SliceLayout(1, _SENT))
    slots = list_tile(job, 0, keys)
    for step in range(job.tiles):
        starts = to + (slots if ADDS else first_key(job, step) + keys).to(gl.int64) * DIM
        later = list_tile(job, step + 1, keys)
        shared.has_dscores.take(step)
        pending = _start_terms(shared, zeros(_COLUMNS), 0)
        for first in gl.static_range(0, DIM, _COLUMNS):
            terms = warpgroup_mma_wait(0, deps=[pending])
            if first + _COLUMNS == LATENT:
                shared.has_probs.release(0)
            if first + _COLUMNS == DIM:
                shared.has_dscores.release(0)
            ready = _in_fours(terms)
            if first + _COLUMNS < DIM:
                pending = _start_terms(shared, terms, first + _COLUMNS)
            _send(starts + first, slots, ready, ADDS)
            # Any earlier, and the next tile's sums would push this one's out of L2.
            if first + _COLUMNS == LATENT and ADDS:  # noqa: SIM102 (one is known when compiling)
                if prefetches & (step + 1 < job.tiles):
                    _prefetch(to, later, DIM)
        slots = later
