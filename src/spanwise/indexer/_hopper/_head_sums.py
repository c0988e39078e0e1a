"""Sums over each token's heads, in an accumulator of [keys, tokens * heads]. Four lanes share a row of it."""

from spanwise._kernels.hopper.wgmma import PART
from spanwise._runtime.triton_private import gl, gluon


@gluon.jit
def add_own(terms: gl.tensor, TOKENS: gl.constexpr) -> gl.tensor:
    """[keys, tokens, 4]: each lane's part of the sums."""
    PAIRS: gl.constexpr = terms.shape[1] // TOKENS // 8
    by_lane = terms.reshape(PART, TOKENS, PAIRS, 4, 2).permute(0, 1, 3, 2, 4)
    return gl.sum(by_lane.reshape(PART, TOKENS, 4, 2 * PAIRS), 3)


@gluon.constexpr_function
def _trading(bit: int) -> str:
    return f"""{{
        .reg .pred is_second; .reg .f32 kept, sent;
        setp.ne.b32 is_second, $3, 0; selp.f32 kept, $2, $1, is_second; selp.f32 sent, $1, $2, is_second;
        shfl.sync.bfly.b32 sent, sent, {bit}, 31, -1; add.f32 $0, kept, sent;
    }}"""


@gluon.jit
def add_lanes(sums: gl.tensor) -> gl.tensor:
    """[keys, tokens / 4, 4]. Lanes trade parts so that each ends with other tokens' sums, which takes few shuffles.

    Every token's parts are added in the same order, so its sum does not depend on its place.
    """
    TOKENS: gl.constexpr = sums.shape[1]
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, is_pure=True, pack=1)
    for bit in gl.static_range(1, 3):
        two = sums.reshape(PART, sums.shape[1] // 2, 2, 4).permute(0, 1, 3, 2).split() if bit < TOKENS else (sums, sums)
        sums = gl.inline_asm_elementwise(_trading(bit), "=f,f,f,r", [two[0], two[1], lane & bit], gl.float32, False, 1)
    return sums


@gluon.jit
def places_of(sums: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """(keys, tokens) of what `add_lanes` returned. With under four tokens, the last lanes hold copies."""
    LAYOUT: gl.constexpr = sums.type.layout
    keys = gl.arange(0, PART, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    fours = gl.arange(0, sums.shape[1], gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    return keys, 4 * fours + gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
