"""A tile of an FP8 cache in a warpgroup's registers: how it is read, and how it is stored in 16 bits.

GROUPED is the bytes of a token in a grouped cache, and 0 in a plain one.
"""

from typing import NamedTuple

from spanwise._kernels.fp8 import as_float, from_e8m0
from spanwise._kernels.hopper.gather import copy_tokens, count_tokens, elements
from spanwise._kernels.hopper.wgmma import by_row
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._shared import KEYS, LATENT, ROPE, Tiles
from spanwise.mla._sources import Tokens, form_of

PART = gl.constexpr(128)
"""The channels that are converted at once."""
BY_PAIR = gl.constexpr(gl.DistributedLinearLayout([], [[0], [1], [2], [4], [8]], [[16], [32]], [], [64]))
"""Of a tile's keys, each in two lanes. The loader finds them so, since a lane that reads several would find each."""
_FROM_E4M3 = gl.constexpr("""{
    .reg .b16 low, high, a, b, c, d; .reg .b32 ab, cd;
    mov.b32 {low, high}, $4; cvt.rn.f16x2.e4m3x2 ab, low; cvt.rn.f16x2.e4m3x2 cd, high;
    mov.b32 {a, b}, ab; mov.b32 {c, d}, cd;
    cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d;
}""")


class Tile(NamedTuple):
    """As int32 words."""

    parts: gl.tuple
    """Four of [KEYS, words]. The last is short if the rotated key takes its end."""
    scales: gl.tuple
    """For each part the word that holds its scales, [KEYS], or none in a plain cache."""
    rope: gl.tuple
    """The rotated key, unless the parts hold it or it is to be copied."""
    to_copy: gl.tuple
    """(pointers, whether they exist) for a rotated key that needs no conversion, and has a tile of its own."""


@gluon.constexpr_function
def _quantized(grouped: int) -> int:
    return form_of(grouped).quantized if grouped else LATENT.value


@gluon.constexpr_function
def _whole_in_each_lane(words: int) -> gl.DistributedLinearLayout:
    """Of [KEYS, words], with all of a token's in each of its lanes."""
    in_lane = [*([0, 1 << bit] for bit in range(words.bit_length() - 1)), [8, 0]]
    in_warp = [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(in_lane, in_warp, [[16, 0], [32, 0]], [], [64, words])


@gluon.jit
def _to_readers(addresses: gl.tensor, ELEMENT_BITS: gl.constexpr = 32) -> gl.tensor:
    """From BY_PAIR. A gather within each warp is done by shuffles, where `convert_layout` takes shared memory."""
    keys = count_tokens(KEYS, ELEMENT_BITS)
    found = gl.gather(addresses.reshape(4, 16), keys.reshape(4, 16) & 15, 1).reshape(KEYS)
    return gl.convert_layout(found, keys.type.layout, assert_trivial=True)


@gluon.jit
def _read_words(starts: gl.tensor, exists: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    at, inside = elements(starts.to(gl.pointer_type(gl.int32)), exists, BYTES // 4)
    return gl.load(at, inside, 0)


@gluon.jit
def _read_scales(starts: gl.tensor, exists: gl.tensor, WORDS: gl.constexpr) -> gl.tuple:
    LAYOUT: gl.constexpr = _whole_in_each_lane(WORDS)
    at = gl.convert_layout(starts.to(gl.pointer_type(gl.int32)), gl.SliceLayout(1, LAYOUT), True)[:, None]
    inside = gl.convert_layout(exists, gl.SliceLayout(1, LAYOUT), True)[:, None]
    words = gl.load(at + gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))[None, :], inside, 0)
    if WORDS == 2:
        first, third = words.split()
        second, fourth = first, third
    else:
        even, odd = words.reshape(KEYS, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
    return first, second, third, fourth


@gluon.jit
def read_tile(k: Tiles, tokens: Tokens, GROUPED: gl.constexpr) -> Tile:
    """`tokens` are BY_PAIR. What does not exist is never read, and becomes zeros."""
    found = gl.where(tokens.exists, tokens.data.to(gl.int64), 0)
    addresses = _to_readers(found)
    data, exists = gl.multiple_of(addresses.to(tokens.data.dtype), 16), addresses != 0
    parts: gl.tuple = ()
    for first in gl.static_range(0, LATENT, PART):
        parts += (_read_words(data + first, exists, min(PART, _quantized(GROUPED) - first)),)
    scales: gl.tuple = ()
    rope: gl.tuple = ()
    to_copy: gl.tuple = ()
    if GROUPED > 0:
        if form_of(GROUPED).has_scales_apart:
            starts = gl.multiple_of(_to_readers(tokens.scales.to(gl.int64)).to(data.dtype), 8)
        else:
            starts = data + form_of(GROUPED).scales_at
        scales = _read_scales(starts, exists, LATENT // form_of(GROUPED).group * form_of(GROUPED).scale_bytes // 4)
        if len(k.rope) > 0 and k.low.dtype == gl.bfloat16:
            copied = _to_readers(found, 16)
            at = gl.multiple_of(copied.to(data.dtype), 16) + form_of(GROUPED).rope_at
            to_copy = at.to(gl.pointer_type(gl.bfloat16)), copied != 0
        elif form_of(GROUPED).quantized < form_of(GROUPED).dim:
            rope = (_read_words(data + form_of(GROUPED).rope_at, exists, 2 * ROPE),)
    elif len(k.rope):
        rope = (_read_words(data + LATENT, exists, ROPE),)
    return Tile(parts, scales, rope, to_copy)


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
    """To whichever tile holds the columns from FIRST."""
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
def _store_parts(
    k: Tiles, slot: gl.tensor, tile: Tile, START: gl.constexpr, STOP: gl.constexpr, GROUPED: gl.constexpr
) -> None:
    for index in gl.static_range(START // PART, STOP // PART):
        words = tile.parts[index]
        values = _widen(words, _factors(tile.scales[index], words, index * PART, GROUPED) if GROUPED > 0 else None)
        _store(k, slot, values, index * PART)


@gluon.jit
def _rope(words: gl.tensor, GROUPED: gl.constexpr) -> gl.tensor:
    if GROUPED > 0:
        halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16))
        values = halves.reshape(KEYS, ROPE).to(gl.bfloat16, bitcast=True)
    else:
        values = _widen(words, None)
    return values


@gluon.jit
def store_low(k: Tiles, slot: gl.tensor, tile: Tile, GROUPED: gl.constexpr) -> None:
    if len(tile.to_copy):
        copy_tokens(k.rope[0].index(slot), tile.to_copy[0], tile.to_copy[1])
    _store_parts(k, slot, tile, 0, k.low.shape[2], GROUPED)
    if len(k.rope) > 0 and len(tile.rope) > 0:
        _store(k, slot, _rope(tile.rope[0], GROUPED), LATENT)


@gluon.jit
def store_high(k: Tiles, slot: gl.tensor, tile: Tile, GROUPED: gl.constexpr) -> None:
    _store_parts(k, slot, tile, k.low.shape[2], LATENT, GROUPED)
    if _quantized(GROUPED) < LATENT:
        _store(k, slot, _rope(tile.rope[0], GROUPED), LATENT - ROPE)
