"""The FP8 cache inside a kernel. e4m3 and bfloat16 are converted by their bits, as not every GPU has them."""

import triton
import triton.language as tl

from spanwise.mla import _format

LATENT, GROUP = tl.constexpr(_format.LATENT), tl.constexpr(_format.GROUP)
GROUPS, ROPE = tl.constexpr(_format.LATENT // _format.GROUP), tl.constexpr(_format.DIM - _format.LATENT)
_SCALES_AT, _ROPE_AT = tl.constexpr(_format.SCALES_AT), tl.constexpr(_format.ROPE_AT)
_CARRY, _HEADROOM = tl.constexpr(_format.CARRY), tl.constexpr(_format.HEADROOM)
_INFINITY, _NAN = tl.constexpr(_format.INFINITY), tl.constexpr(_format.NAN)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """The fields fit those of a float16, subnormals too, with a bias that is 8 greater."""
    codes = codes.to(tl.uint16)
    half = tl.where(codes & 0x7F == 0x7F, 0x7E00, (codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _rounded(bits: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """Shifts to the right, to the nearest and on a tie to the even."""
    return (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED


@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    """For magnitudes of at most 448."""
    size = tl.abs(x)
    # Beside 2**14 a float32 has steps of 2**-9, which are those of the subnormals.
    subnormal = _as_bits(size + 16384.0) - 0x46800000
    code = tl.where(size < 2.0**-6, subnormal, _rounded(_as_bits(size), 20) - (120 << 3))
    return (code | _as_bits(x) >> 24 & 0x80).to(tl.uint8)


@triton.jit
def _pointers(tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From each token's first byte: its values, [N, 4, 128], its scales, [N, 4], and its rotated key, [N, 64]."""
    channels = tl.arange(0, GROUPS)[None, :, None] * GROUP + tl.arange(0, GROUP)[None, None, :]
    scales = (tokens + _SCALES_AT).to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, GROUPS)[None, :]
    rope = (tokens + _ROPE_AT).to(tl.pointer_type(tl.int16))[:, None] + tl.arange(0, ROPE)[None, :]
    return tokens[:, None, None] + channels, scales, rope


@triton.jit
def load_fp8(tokens: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """float32 [N, 512] and [N, 64], with zeros for a token that does not exist."""
    values, scales, rope = _pointers(tokens)
    latent = _from_e4m3(tl.load(values, exists[:, None, None], 0))
    latent *= _as_float(tl.load(scales, exists[:, None], 0))[:, :, None]
    return latent.reshape(tokens.shape[0], LATENT), _as_float(tl.load(rope, exists[:, None], 0).to(tl.int32) << 16)


@triton.jit
def store_fp8(tokens: tl.tensor, exists: tl.tensor, latent: tl.tensor, rotated: tl.tensor) -> None:
    values, scales, rope = _pointers(tokens)
    groups = latent.to(tl.float32).reshape(tokens.shape[0], GROUPS, GROUP)
    largest = tl.max(_as_bits(groups) & 0x7FFFFFFF, 2)
    is_finite = largest < _INFINITY
    exponent = tl.maximum(((tl.minimum(largest, _INFINITY) + _CARRY) >> 23) - _HEADROOM, 1)
    scaled = tl.where(is_finite[:, :, None], groups * _as_float((254 - exponent) << 23)[:, :, None], 0.0)
    tl.store(values, _to_e4m3(scaled), exists[:, None, None])
    tl.store(scales, tl.where(is_finite, exponent << 23, _NAN), exists[:, None])
    rotated = rotated.to(tl.float32)
    tl.store(rope, _rounded(tl.where(rotated == rotated, _as_bits(rotated), _NAN), 16).to(tl.int16), exists[:, None])
