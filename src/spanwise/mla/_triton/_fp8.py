"""The FP8 cache inside a kernel."""

import triton
import triton.language as tl

from spanwise._kernels.fp8 import as_bits, as_float, from_e4m3, rounded, to_e4m3
from spanwise.mla import _format

LATENT, GROUP = tl.constexpr(_format.LATENT), tl.constexpr(_format.GROUP)
GROUPS, ROPE = tl.constexpr(_format.LATENT // _format.GROUP), tl.constexpr(_format.DIM - _format.LATENT)
_SCALES_AT, _ROPE_AT = tl.constexpr(_format.SCALES_AT), tl.constexpr(_format.ROPE_AT)
_CARRY, _HEADROOM = tl.constexpr(_format.CARRY), tl.constexpr(_format.HEADROOM)
_INFINITY, _NAN = tl.constexpr(_format.INFINITY), tl.constexpr(_format.NAN)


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
    latent = from_e4m3(tl.load(values, exists[:, None, None], 0))
    latent *= as_float(tl.load(scales, exists[:, None], 0))[:, :, None]
    return latent.reshape(tokens.shape[0], LATENT), as_float(tl.load(rope, exists[:, None], 0).to(tl.int32) << 16)


@triton.jit
def store_fp8(tokens: tl.tensor, exists: tl.tensor, latent: tl.tensor, rotated: tl.tensor) -> None:
    values, scales, rope = _pointers(tokens)
    groups = latent.to(tl.float32).reshape(tokens.shape[0], GROUPS, GROUP)
    largest = tl.max(as_bits(groups) & 0x7FFFFFFF, 2)
    is_finite = largest < _INFINITY
    exponent = tl.maximum(((tl.minimum(largest, _INFINITY) + _CARRY) >> 23) - _HEADROOM, 1)
    scaled = tl.where(is_finite[:, :, None], groups * as_float((254 - exponent) << 23)[:, :, None], 0.0)
    tl.store(values, to_e4m3(scaled), exists[:, None, None])
    tl.store(scales, tl.where(is_finite, exponent << 23, _NAN), exists[:, None])
    rotated = rotated.to(tl.float32)
    tl.store(rope, rounded(tl.where(rotated == rotated, as_bits(rotated), _NAN), 16).to(tl.int16), exists[:, None])
