"""The stored formats of the *grouped* FP8 caches, in plain PyTorch. `_triton/_fp8.py` computes the same bits.

Each group of a token's channels has its own scale. A *plain* FP8 cache has one e4m3 for each channel, and one scale
for them all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DIM, LATENT = 576, 512

# A scale is the least power of two that brings its group within 448, which is 1.75 * 2**8. Adding this to a float32's
# bits carries into its exponent if its fraction is over 0.75.
CARRY = 0x1FFFFF
HEADROOM = 8
INFINITY, NAN = 0x7F800000, 0x7FC00000


class Form(NamedTuple):
    """A grouped form. A token begins with its e4m3 values."""

    dim: int
    quantized: int
    """These first channels are e4m3, and the rest bfloat16."""
    group: int
    scale_bytes: int
    """4 for float32, or 1 for e8m0."""
    scales_at: int
    rope_at: int
    has_scales_apart: bool = False
    """Whether a page holds the first `scales_at` bytes of all its tokens, and then the scales of them all."""


FORMS = {
    656: Form(dim=DIM, quantized=512, group=128, scale_bytes=4, scales_at=512, rope_at=528),
    584: Form(dim=LATENT, quantized=448, group=64, scale_bytes=1, scales_at=576, rope_at=448, has_scales_apart=True),
    528: Form(dim=LATENT, quantized=512, group=32, scale_bytes=1, scales_at=512, rope_at=512),
}
"""By the bytes of a token: those of DeepSeek V3.2, V4 and V4.1."""


def grouped_bytes(cache: Tensor, dim: int) -> int:
    """A checked cache's key in FORMS, or 0. A plain cache may have 528 bytes too, but then they are its dim."""
    return int(cache.shape[-1]) if cache.itemsize == 1 and cache.shape[-1] != dim else 0


def has_scales_apart(cache: Tensor) -> bool:
    """No plain cache is that wide, so the dim is not needed."""
    return cache.itemsize == 1 and cache.shape[-1] > DIM and FORMS[int(cache.shape[-1])].has_scales_apart


def token_stride(cache: Tensor) -> int:
    """From one token's values to the next's."""
    return FORMS[int(cache.shape[-1])].scales_at if has_scales_apart(cache) else cache.stride()[1]


def pieces(cache: Tensor) -> tuple[Tensor, ...]:
    """Views that are indexed as the cache is. Joined along the last axis, they hold each token's own bytes."""
    if not has_scales_apart(cache):
        return (cache,)
    (pages, page_size, _, size), stride = cache.shape, token_stride(cache)
    values, scales = cache.flatten(1).tensor_split([page_size * stride], 1)
    return values.view(pages, page_size, 1, stride), scales.view(pages, page_size, 1, size - stride)


def write(cache: Tensor, where: tuple[Tensor, ...], tokens: Tensor) -> None:
    """The counterpart of `read`."""
    views = pieces(cache)
    for view, piece in zip(views, tokens.split([view.shape[-1] for view in views], -1), strict=True):
        view[where] = piece


def read(cache: Tensor, where: tuple[Tensor, ...]) -> Tensor:
    """`cache[where]`, with each token's own bytes. An empty `where` gives them all."""
    found = [view[where] for view in pieces(cache)]
    return found[0] if len(found) == 1 else torch.cat(found, -1)


def new_cache(kv: Tensor, size: int) -> Tensor:
    """Empty, for tokens of `size` bytes. Where the scales are apart, pages are a whole number of tokens' values apart.

    FlashMLA needs that, and it aligns each page.
    """
    form, shape = FORMS[size], (*kv.shape[:-1], size)
    if not form.has_scales_apart:
        return kv.new_empty(shape, dtype=torch.uint8)
    page = (kv.shape[1] * size + form.scales_at - 1) // form.scales_at * form.scales_at
    return kv.new_empty_strided(shape, (page, size, size, 1), dtype=torch.uint8)


def encode(kv: Tensor, size: int) -> Tensor:
    """Each token's own bytes."""
    form = FORMS[size]
    groups = kv[..., : form.quantized].float().unflatten(-1, (form.quantized // form.group, form.group))
    largest = (groups.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    is_finite = largest < INFINITY
    exponent = (((largest.clamp(max=INFINITY) + CARRY) >> 23) - HEADROOM).clamp(min=1)
    scaled = torch.where(is_finite, groups * ((254 - exponent) << 23).view(torch.float32), 0)
    scales = torch.where(is_finite, exponent << 23, NAN).flatten(-2)
    parts = (
        scaled.flatten(-2).to(torch.float8_e4m3fn),
        scales if form.scale_bytes == 4 else (scales >> 23).to(torch.uint8),
        kv[..., form.quantized :].to(torch.bfloat16),
    )
    raw = kv.new_zeros(*kv.shape[:-1], size, dtype=torch.uint8)
    for field, part in zip(_fields(raw, form), parts, strict=True):
        field.view(part.dtype).copy_(part)
    return raw


def decode(raw: Tensor) -> Tensor:
    """From each token's own bytes to float32."""
    form = FORMS[raw.shape[-1]]
    values, scales, rope = _fields(raw.clone(memory_format=torch.contiguous_format), form)
    if form.scale_bytes == 1:
        # An e8m0 is a float32's exponent. With the fraction's top bit, 0 becomes 2**-127 and 255 becomes NaN.
        scales = scales.int() << 23 | ((scales == 0) | (scales == 255)).int() << 22
    groups = values.view(torch.float8_e4m3fn).float().unflatten(-1, (form.quantized // form.group, form.group))
    latent = groups * scales.view(torch.float32)[..., None]
    return torch.cat((latent.flatten(-2), rope.view(torch.bfloat16).float()), -1)


def _fields(raw: Tensor, form: Form) -> tuple[Tensor, Tensor, Tensor]:
    return (
        raw.narrow(-1, 0, form.quantized),
        raw.narrow(-1, form.scales_at, form.quantized // form.group * form.scale_bytes),
        raw.narrow(-1, form.rope_at, 2 * (form.dim - form.quantized)),
    )
