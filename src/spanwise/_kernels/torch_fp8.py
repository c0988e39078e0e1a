"""Plain e4m3 under a scale, in PyTorch. `fp8.quantize` computes the same bits in a kernel."""

import torch
from torch import Tensor

E4M3, E4M3_MAX, E4M3_NAN = torch.float8_e4m3fn, 448.0, 0x7F


def quantize(x: Tensor, scale: Tensor | None, factor: float) -> Tensor:
    """[..., heads, dim] to uint8, divided by `scale`, or if that is None by `factor`. It saturates."""
    # PyTorch would multiply by a number's reciprocal, which rounds twice.
    scale = x.new_full((), factor, dtype=torch.float32) if scale is None else scale
    scaled = (x.float() / scale.view(-1, 1)).clamp(-E4M3_MAX, E4M3_MAX)
    return scaled.to(E4M3).view(torch.uint8).masked_fill(~x.isfinite(), E4M3_NAN)
