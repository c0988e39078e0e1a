"""Plain e4m3 under a scale, in PyTorch. `fp8.quantize` computes the same bits in a kernel."""

import torch
from torch import Tensor

E4M3, E4M3_MAX, E4M3_NAN = torch.float8_e4m3fn, 448.0, 0x7F
BYTE_TYPES = (torch.uint8, torch.int8, E4M3)
"""The labels under which other libraries keep an FP8 cache's bytes."""
LEAST_AMAX = 1e-4
"""A block is scaled as if its largest magnitude were at least this, so that a block of zeros has a scale."""
_FRACTION = 2**23 - 1


def quantize(x: Tensor, scale: Tensor | None, factor: float) -> Tensor:
    """[..., heads, dim] to uint8, divided by `scale`, or if that is None by `factor`. It saturates."""
    # PyTorch would multiply by a number's reciprocal, which rounds twice.
    scale = x.new_full((), factor, dtype=torch.float32) if scale is None else scale
    scaled = (x.float() / scale.view(-1, 1)).clamp(-E4M3_MAX, E4M3_MAX)
    return scaled.to(E4M3).view(torch.uint8).masked_fill(~x.isfinite(), E4M3_NAN)


def scale_blocks(blocks: Tensor, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """Of float32 [..., block]: (the values to round to e4m3, each block's scale). One not finite gives 0 and NaN."""
    largest = blocks.abs().amax(-1, keepdim=True)
    # A GPU would multiply by a Python number's reciprocal, which rounds differently.
    scales = largest.clamp(min=LEAST_AMAX) / largest.new_full((), E4M3_MAX)
    if power_of_two:
        scales = ((scales.view(torch.int32) + _FRACTION) & ~_FRACTION).view(torch.float32)
    is_finite = largest.isfinite()
    return (blocks / scales).masked_fill_(~is_finite, 0), torch.where(is_finite, scales, torch.nan).squeeze(-1)
