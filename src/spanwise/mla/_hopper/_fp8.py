"""Half a tile of an FP8 cache in a warpgroup's registers: how it is read, and how it is stored in 16 bits.

GROUPED is the bytes of a token in a grouped cache, and 0 in a plain one.
"""

from typing import NamedTuple

from spanwise._kernels.fp8 import as_float, from_e8m0
from spanwise._kernels.hopper.gather import elements
from spanwise._kernels.hopper.wgmma import by_row
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._shared import KEYS, LATENT, ROPE, Tiles
from spanwise.mla._sources import Tokens, form_of

PART = gl.constexpr(128)
"""The channels that are converted at once. A half has two parts."""
_FROM_E4M3 = gl.constexpr("""{
    .reg .b16 low, high, a, b, c, d; .reg .b32 ab, cd;
    mov.b32 {low, high}, $4; cvt.rn.f16x2.e4m3x2 ab, low; cvt.rn.f16x2.e4m3x2 cd, high;
    mov.b32 {a, b}, ab; mov.b32 {c, d}, cd;
    cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d;
}""")


class Half(NamedTuple):
    """256 channels of each key, as int32 words."""

    parts: gl.tuple
    """Two of [KEYS, words]. The second is short if the last channels are not quantised."""
    scales: gl.tuple
    """A word for each part, [KEYS], or none in a plain cache."""
    rope: gl.tuple
    """The rotated key, or none. It goes with the first half if it has a tile of its own."""


@gluon.constexpr_function
def _by_token() -> gl.DistributedLinearLayout:
    """Of [KEYS, 2], with both of a token's in each of its lanes."""
    in_warp = [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[0, 1], [8, 0]], in_warp, [[16, 0], [32, 0]], [], [64, 2])


@gluon.jit
def _read_words(tokens: Tokens, AT: gl.constexpr, BYTES: gl.constexpr) -> gl.tensor:
    at, inside = elements((tokens.data + AT).to(gl.pointer_type(gl.int32)), tokens.exists, BYTES // 4)
    return gl.load(at, inside, 0)


@gluon.jit
def _read_scales(tokens: Tokens, HALF: gl.constexpr, GROUPED: gl.constexpr) -> gl.tuple:
    words = tokens.scales.to(gl.pointer_type(gl.int32))
    if 2 * PART // form_of(GROUPED).group * form_of(GROUPED).scale_bytes == 4:
        word = gl.load(words + HALF, tokens.exists, 0)
        scales = word, word
    else:
        LAYOUT: gl.constexpr = _by_token()
        at = gl.convert_layout(words + 2 * HALF, gl.SliceLayout(1, LAYOUT), True)[:, None]
        inside = gl.convert_layout(tokens.exists, gl.SliceLayout(1, LAYOUT), True)[:, None]
        scales = gl.load(at + gl.arange(0, 2, gl.SliceLayout(0, LAYOUT))[None, :], inside, 0).split()
    return scales


@gluon.jit
def read_half(k: Tiles, tokens: Tokens, HALF: gl.constexpr, GROUPED: gl.constexpr) -> Half:
    FIRST: gl.constexpr = 2 * PART * HALF
    QUANTIZED: gl.constexpr = form_of(GROUPED).quantized if GROUPED > 0 else LATENT
    scales = _read_scales(tokens, HALF, GROUPED) if GROUPED > 0 else ()
    parts = _read_words(tokens, FIRST, PART), _read_words(tokens, FIRST + PART, min(PART, QUANTIZED - FIRST - PART))
    rope: gl.tuple = ()
    if (len(k.rope) == 1 and HALF == 0) or (QUANTIZED < LATENT and HALF == 1):
        if GROUPED > 0:
            rope = (_read_words(tokens, form_of(GROUPED).rope_at, 2 * ROPE),)
        else:
            rope = (_read_words(tokens, LATENT, ROPE),)
    return Half(parts, scales, rope)


@gluon.jit
def _factors(scales: gl.tensor, words: gl.tensor, FIRST: gl.constexpr, GROUPED: gl.constexpr) -> gl.tensor:
    """The scale of each word of a part that starts at channel FIRST."""
    scales = by_row(scales, words)[:, None]
    if form_of(GROUPED).scale_bytes == 4:
        factors = as_float(scales)
    else:
        channels = FIRST + 4 * gl.arange(0, words.shape[1], gl.SliceLayout(0, words.type.layout))[None, :]
        factors = from_e8m0(scales >> 8 * (channels // form_of(GROUPED).group & 3) & 0xFF)
    return factors


@gluon.jit
def _widen(words: gl.tensor, factors: gl.tensor) -> gl.tensor:
    a, b, c, d = gl.inline_asm_elementwise(
        _FROM_E4M3, "=f,=f,=f,=f,r", [words], (gl.float32, gl.float32, gl.float32, gl.float32), is_pure=True, pack=1
    )
    if factors is not None:
        a, b, c, d = a * factors, b * factors, c * factors, d * factors
    return gl.join(gl.join(a, c), gl.join(b, d)).reshape(KEYS, 4 * words.shape[1])


@gluon.jit
def _store(k: Tiles, slot: gl.tensor, values: gl.tensor, FIRST: gl.constexpr) -> None:
    """To whichever tile holds the channels from FIRST."""
    LOW: gl.constexpr = k.low.shape[2]
    HIGH: gl.constexpr = k.high[0].shape[2]
    if FIRST < LOW:
        to = k.low.index(slot).slice(FIRST, values.shape[1], 1)
    elif FIRST < LATENT:
        to = k.high[(FIRST - LOW) // HIGH].index(slot).slice((FIRST - LOW) % HIGH, values.shape[1], 1)
    else:
        to = k.rope[0].index(slot)
    to.store(values.to(to.dtype))


@gluon.jit
def store_part(k: Tiles, slot: gl.tensor, half: Half, INDEX: gl.constexpr, GROUPED: gl.constexpr) -> None:
    """INDEX counts the parts of a whole key. The rotated key goes with the first or the last."""
    words = half.parts[INDEX % 2]
    if GROUPED > 0:
        values = _widen(words, _factors(half.scales[INDEX % 2], words, INDEX * PART, GROUPED))
    else:
        values = _widen(words, None)
    _store(k, slot, values, INDEX * PART)
    if len(half.rope) == 1 and (INDEX == 0 or INDEX == 3):
        words = half.rope[0]
        if GROUPED > 0:
            rope = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape(KEYS, ROPE)
            rope = rope.to(gl.bfloat16, bitcast=True)
        else:
            rope = _widen(words, None)
        _store(k, slot, rope, LATENT if INDEX == 0 else LATENT - ROPE)
