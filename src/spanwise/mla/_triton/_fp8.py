"""The grouped FP8 caches inside a kernel. GROUPED is the bytes of a token."""

import triton
import triton.language as tl

from spanwise._kernels.fp8 import as_bits, as_float, from_e4m3, from_e8m0, rounded, to_e4m3
from spanwise.mla import _format
from spanwise.mla._sources import Tokens, form_of

LATENT, ROPE = tl.constexpr(_format.LATENT), tl.constexpr(_format.DIM - _format.LATENT)
_CARRY, _HEADROOM = tl.constexpr(_format.CARRY), tl.constexpr(_format.HEADROOM)
_INFINITY, _NAN = tl.constexpr(_format.INFINITY), tl.constexpr(_format.NAN)


@triton.jit
def _pointers(tokens: Tokens, GROUPED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """To the values, [N, groups, group], the scales, [N, groups], and the rotated key, [N, 64].

    The groups cover 512 channels. The last result, [1, groups], says which of them are quantised.
    """
    GROUP: tl.constexpr = form_of(GROUPED).group
    SCALE: tl.constexpr = tl.int32 if form_of(GROUPED).scale_bytes == 4 else tl.uint8
    groups = tl.arange(0, LATENT // GROUP)[None, :]
    values = tokens.data[:, None, None] + (groups[:, :, None] * GROUP + tl.arange(0, GROUP)[None, None, :])
    scales = tokens.scales.to(tl.pointer_type(SCALE))[:, None] + groups
    rope = (tokens.data + form_of(GROUPED).rope_at).to(tl.pointer_type(tl.int16))[:, None]
    return values, scales, rope + tl.arange(0, ROPE)[None, :], groups * GROUP < form_of(GROUPED).quantized


@triton.jit
def load_fp8(tokens: Tokens, GROUPED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """float32 [N, 512] and [N, 64], with zeros for a token that does not exist. The second is of use at dim 576."""
    values, scales, rope, is_quantized = _pointers(tokens, GROUPED)
    exists = tokens.exists[:, None]
    factors = tl.load(scales, exists, 0)
    factors = as_float(factors) if form_of(GROUPED).scale_bytes == 4 else from_e8m0(factors.to(tl.int32))
    latent = from_e4m3(tl.load(values, exists[:, :, None], 0)) * factors[:, :, None]
    rotated = tl.zeros(rope.shape, tl.float32)
    if form_of(GROUPED).quantized < form_of(GROUPED).dim:
        rotated = as_float(tl.load(rope, exists, 0).to(tl.int32) << 16)
    if form_of(GROUPED).quantized < LATENT:
        latent = tl.where(is_quantized[:, :, None], latent, rotated[:, None, :])
    return latent.reshape(exists.shape[0], LATENT), rotated


@triton.jit
def store_fp8(tokens: Tokens, latent: tl.tensor, rotated: tl.tensor, GROUPED: tl.constexpr) -> None:
    """`latent` is the first 512 channels, and `rotated` the last 64."""
    values, scales, rope, is_quantized = _pointers(tokens, GROUPED)
    exists, groups = tokens.exists[:, None], latent.to(tl.float32).reshape(values.shape)
    largest = tl.max(as_bits(groups) & 0x7FFFFFFF, 2)
    is_finite = largest < _INFINITY
    exponent = tl.maximum(((tl.minimum(largest, _INFINITY) + _CARRY) >> 23) - _HEADROOM, 1)
    scaled = tl.where(is_finite[:, :, None], groups * as_float((254 - exponent) << 23)[:, :, None], 0.0)
    tl.store(values, to_e4m3(scaled), (exists & is_quantized)[:, :, None])
    factors = tl.where(is_quantized, tl.where(is_finite, exponent << 23, _NAN), 0)
    tl.store(scales, factors if form_of(GROUPED).scale_bytes == 4 else (factors >> 23).to(tl.uint8), exists)
    if form_of(GROUPED).quantized < form_of(GROUPED).dim:
        rotated = rotated.to(tl.float32)
        tl.store(rope, rounded(tl.where(rotated == rotated, as_bits(rotated), _NAN), 16).to(tl.int16), exists)
