"""The *grouped* FP8 cache's stored format, in plain PyTorch. `_triton/_fp8.py` computes the same bits in a kernel.

A *plain* FP8 cache has one e4m3 for each channel, and one scale for them all.
"""

import torch
from torch import Tensor

DIM, LATENT, GROUP = 576, 512, 128
SCALES_AT, ROPE_AT, BYTES = 512, 528, 656

# A scale is the least power of two that brings its group within 448, which is 1.75 * 2**8. Adding this to a float32's
# bits carries into its exponent if its fraction is over 0.75.
CARRY = 0x1FFFFF
HEADROOM = 8
INFINITY, NAN = 0x7F800000, 0x7FC00000


def encode(kv: Tensor) -> Tensor:
    groups = kv[..., :LATENT].float().unflatten(-1, (LATENT // GROUP, GROUP))
    largest = (groups.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    is_finite = largest < INFINITY
    exponent = (((largest.clamp(max=INFINITY) + CARRY) >> 23) - HEADROOM).clamp(min=1)
    scaled = torch.where(is_finite, groups * ((254 - exponent) << 23).view(torch.float32), 0)
    parts = (
        scaled.flatten(-2).to(torch.float8_e4m3fn),
        torch.where(is_finite, exponent << 23, NAN).flatten(-2),
        kv[..., LATENT:].to(torch.bfloat16),
    )
    raw = kv.new_empty(*kv.shape[:-1], BYTES, dtype=torch.uint8)
    for field, part in zip(_fields(raw), parts, strict=True):
        field.view(part.dtype).copy_(part)
    return raw


def decode(raw: Tensor) -> Tensor:
    """To float32."""
    values, scales, rope = _fields(raw.clone(memory_format=torch.contiguous_format))
    groups = values.view(torch.float8_e4m3fn).float().unflatten(-1, (LATENT // GROUP, GROUP))
    latent = groups * scales.view(torch.float32)[..., None]
    return torch.cat((latent.flatten(-2), rope.view(torch.bfloat16).float()), -1)


def _fields(raw: Tensor) -> tuple[Tensor, ...]:
    return raw.tensor_split([SCALES_AT, ROPE_AT], -1)


def is_grouped(cache: Tensor) -> bool:
    return cache.itemsize == 1 and cache.shape[-1] == BYTES
