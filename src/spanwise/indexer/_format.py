"""The indexer cache's stored format. A page holds all its tokens' e4m3 values, and then all their float32 scales."""

import torch
from torch import Tensor

from spanwise._kernels.torch_fp8 import E4M3, E4M3_MAX

SCALE_BYTES = 4
LEAST_MAGNITUDE = 1e-4


def sections(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a uint8 cache: the values, uint8 [pages, page_size, dim], and the scales, [pages, page_size]."""
    pages, page_size, _, size = cache.shape
    dim = size - SCALE_BYTES
    flat = cache.as_strided((pages, page_size * size), (cache.stride(0) if pages > 1 else page_size * size, 1))
    return flat[:, : page_size * dim].unflatten(1, (page_size, dim)), flat[:, page_size * dim :].view(torch.float32)


def encode(k: Tensor) -> tuple[Tensor, Tensor]:
    """(e4m3 values, their scales), by `hadamard_quantize`'s rule with one block."""
    largest = k.float().abs().amax(-1, keepdim=True)
    # PyTorch would multiply by a number's reciprocal, which rounds twice.
    scales = largest.clamp(min=LEAST_MAGNITUDE) / largest.new_full((), E4M3_MAX)
    values = torch.where(largest.isfinite(), (k.float() / scales).clamp(-E4M3_MAX, E4M3_MAX), 0)
    return values.to(E4M3), scales.masked_fill(~largest.isfinite(), torch.nan)[..., 0]
