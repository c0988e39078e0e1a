"""Prefix sums of int32. Those across a CTA take one barrier, where Gluon's scan and sum together take five."""

from spanwise._kernels.hopper.scatter import read_word, scatter
from spanwise._runtime.triton_private import barrier, gl, gluon

_SCAN_WARP = gl.constexpr(
    "{ .reg .pred p; .reg .b32 other; mov.b32 $0, $1;"
    + "".join(f"shfl.sync.up.b32 other|p, $0, {1 << bit}, 0, -1; @p add.s32 $0, $0, other;" for bit in range(5))
    + "}"
)
_SUM_WARP = gl.constexpr("redux.sync.add.s32 $0, $1, -1;")
_LAST_LANE = gl.constexpr("shfl.sync.idx.b32 $0, $1, 31, 31, -1;")


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def running_totals(x: gl.tensor, AXIS: gl.constexpr = 0) -> gl.tensor:
    return gl.associative_scan(x, AXIS, _add)


@gluon.jit
def _in_warp(ASM: gl.constexpr, x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(ASM, "=&r,r", [x], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _scan_warps(words: gl.tensor, totals: gl.tensor, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Of the last lanes' totals: (the sum over the warps before this one, the sum over all)."""
    thread = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, is_pure=True, pack=1)
    words, lane, warp = words + 128 * (turn & 1), thread & 31, thread >> 5
    scatter(words + 4 * warp, totals, lane == 31)
    barrier()
    sums = gl.where(lane < gl.num_warps(), read_word(words + 4 * (lane % gl.num_warps())), 0)
    return _in_warp(_SUM_WARP, gl.where(lane < warp, sums, 0)), _in_warp(_SUM_WARP, sums)


@gluon.jit
def scan_threads(words: gl.tensor, x: gl.tensor, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Of one value for each thread: (the sum over the threads before it, the sum over all).

    It works in 64 `words`. Two scans need another barrier between them, unless their turns are one apart.
    """
    totals = _in_warp(_SCAN_WARP, x)
    before, total = _scan_warps(words, totals, turn)
    return before + totals - x, total


@gluon.jit
def _sum_bytes(x: gl.tensor) -> gl.tensor:
    return ((x & 0xFF00FF) + (x >> 8 & 0xFF00FF)) * 0x10001 >> 16


@gluon.jit
def scan_stretches(words: gl.tensor, x: gl.tensor, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The same for [threads, 4] values of up to 7, in the order of warp, column and lane. A word holds all four."""
    shifts = 8 * gl.arange(0, 4, gl.SliceLayout(0, x.type.layout))[None, :]
    totals = _in_warp(_SCAN_WARP, gl.sum(x << shifts, 1))
    by_column = _in_warp(_LAST_LANE, totals)
    before, total = _scan_warps(words, _sum_bytes(by_column), turn)
    earlier = _sum_bytes(by_column[:, None] & ((1 << shifts) - 1))
    return before + earlier + ((totals[:, None] >> shifts & 255) - x), total
