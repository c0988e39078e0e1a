"""Checks of the indexer's arguments. Values are read only where they are on the host."""

from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import MAX_DIM, MAX_LATENT_DIM, check_layout, check_slot_count, positive_count, token_count
from spanwise._core.dtypes import FLOATS, autocast, wide_dtype
from spanwise._kernels.torch_fp8 import BYTE_TYPES, E4M3
from spanwise.indexer._format import SCALE_BYTES
from spanwise.masks._mask import Mask

FLOATS_AND_FP8 = (*FLOATS, E4M3)


def autocast_floats(x: Any) -> Any:
    return autocast(x) if getattr(x, "dtype", None) in FLOATS else x


def check_topk(topk: Any) -> int:
    return token_count("topk", positive_count("topk", topk))


def _check_dim(name: str, x: Tensor, most: int) -> None:
    if not 1 <= x.shape[-1] <= most:
        raise ValueError(f"{name} has dim {x.shape[-1]}, and it must be from 1 to {most}")


def check_queries(name: str, q: Tensor, weights: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_layout(name, q, dtypes, batch=None, queries=None, heads=None, dim=None)
    _check_dim(name, q, MAX_DIM)
    if q.shape[2] == 0:
        raise ValueError(f"{name} has 0 heads, and needs at least 1")
    token_count(f"{name}'s length", q.shape[1])
    check_layout("weights", weights, FLOATS, batch=q.shape[0], queries=q.shape[1], heads=q.shape[2])


def check_keys(name: str, k: Tensor, q: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_layout(name, k, dtypes, batch=q.shape[0], keys=None, dim=q.shape[3])
    token_count(f"{name}'s length", k.shape[1])
    check_slot_count(name, k)


def product_dtype(q: Tensor, k: Tensor) -> torch.dtype:
    """In which q and k are multiplied. Every e4m3 value is exact in the other's dtype."""
    if q.dtype != k.dtype and E4M3 not in (q.dtype, k.dtype):
        raise TypeError(f"k is {k.dtype}, and must match q's {q.dtype}, or be {E4M3}")
    return k.dtype if q.dtype == E4M3 else q.dtype


def scales_of(k_scale: Tensor | None, k: Tensor, dtype: torch.dtype = torch.float32) -> Tensor | None:
    """As [batch, keys], from that shape or from `hadamard_quantize`'s, which has one more axis."""
    if k_scale is None:
        return None
    k_scale = k_scale[..., 0] if k_scale.ndim == 3 and k_scale.shape[2] == 1 else k_scale
    check_layout("k_scale", k_scale, FLOATS, batch=k.shape[0], keys=k.shape[1])
    return k_scale.detach().to(wide_dtype(dtype))


def check_one_head(mask: Any) -> None:
    if isinstance(mask, Mask) and mask.shape[1] != 1:
        raise ValueError(f"mask has {mask.shape[1]} heads, and needs 1: the indexer has one score for all its heads")


def check_attention(q: Tensor, k: Tensor, index_q: Tensor, index_k: Tensor) -> None:
    for name, x in (("index_k", index_k), ("q", q), ("k", k)):
        if x.dtype != index_q.dtype:
            raise TypeError(f"{name} is {x.dtype}, and must match index_q's {index_q.dtype}")
    check_layout("q", q, FLOATS, batch=index_q.shape[0], queries=index_q.shape[1], heads=None, dim=None)
    _check_dim("q", q, MAX_LATENT_DIM)
    check_layout("k", k, FLOATS, batch=q.shape[0], keys=index_k.shape[1], kv_heads=None, dim=q.shape[3])
    if q.shape[2] == 0:
        raise ValueError("q has 0 heads, and needs at least 1")
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(f"k has {k.shape[2]} heads, which does not divide q's {q.shape[2]}")


def cache_as_bytes(cache: Tensor, name: str, x: Tensor) -> Tensor:
    """Checks the cache against q or k. It may be [pages, page_size, bytes] too."""
    cache, dim = cache[:, :, None] if cache.ndim == 3 else cache, x.shape[-1]
    if dim % SCALE_BYTES or not 1 <= dim <= MAX_DIM:
        raise ValueError(f"{name} has dim {dim}, and a cache needs a multiple of {SCALE_BYTES}, up to {MAX_DIM}")
    check_layout("cache", cache, BYTE_TYPES, pages=None, page_size=None, heads=1, bytes=dim + SCALE_BYTES)
    if cache.shape[1] == 0:
        raise ValueError(f"cache has shape {list(cache.shape)}, and needs a page size of at least 1")
    check_slot_count("cache", cache)
    return cache if cache.dtype == torch.uint8 else cache.view(torch.uint8)


def check_pages_are_whole(cache: Tensor) -> None:
    """Only a real tensor has an address, so the ops call this."""
    (pages, page_size, _, size), (page_stride, token_stride, _, byte_stride) = cache.shape, cache.stride()
    is_whole = byte_stride == 1 and (page_size == 1 or token_stride == size)
    starts = cache.data_ptr() | int(cache.storage_offset()) | (page_stride if pages > 1 else 0)
    if pages and (not is_whole or starts % SCALE_BYTES):
        raise ValueError(
            f"cache has strides {list(cache.stride())} and starts at {cache.data_ptr():#x}; "
            f"each page must be in one piece, at a multiple of {SCALE_BYTES} bytes"
        )
