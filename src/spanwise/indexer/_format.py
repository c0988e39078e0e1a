"""The indexer cache's stored format. A page holds all its tokens' e4m3 values, and then all their float32 scales."""

import torch
from torch import Tensor

SCALE_BYTES = 4


def sections(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a uint8 cache: the values, uint8 [pages, page_size, dim], and the scales, [pages, page_size]."""
    pages, page_size, _, size = cache.shape
    dim = size - SCALE_BYTES
    flat = cache.as_strided((pages, page_size * size), (cache.stride(0) if pages > 1 else page_size * size, 1))
    return flat[:, : page_size * dim].unflatten(1, (page_size, dim)), flat[:, page_size * dim :].view(torch.float32)
