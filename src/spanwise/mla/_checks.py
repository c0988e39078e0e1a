"""Checks of the MLA calls' arguments. Values are read only where they are on the host."""

from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import check_layout, count
from spanwise._core.dtypes import FLOATS
from spanwise._kernels.page_checks import check_cache_scale
from spanwise.mla._format import BYTES, DIM, LATENT, is_grouped

BYTE_TYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
"""The labels under which other libraries keep the FP8 cache's bytes."""


def check_cache(cache: Tensor, name: str, x: Tensor, label: str = "cache", takes_plain: bool = True) -> None:
    """Against q or kv. `label` is what the caller calls the cache, and `takes_plain` is for a plain FP8 one."""
    dim = x.shape[-1]
    if not 1 <= dim <= DIM:
        raise ValueError(f"{name} has dim {dim}, and it must be from 1 to {DIM}")
    if cache.dtype not in BYTE_TYPES:
        if cache.dtype != x.dtype:
            raise TypeError(
                f"{label} is {cache.dtype}, and must match {name}'s {x.dtype}, or be uint8 for the FP8 form"
            )
        check_layout(label, cache, FLOATS, pages=None, page_size=None, heads=1, dim=dim)
    else:
        check_layout(
            label, cache, BYTE_TYPES, pages=None, page_size=None, heads=1, bytes=None if takes_plain else BYTES
        )
        if cache.shape[3] not in (dim, BYTES):
            raise ValueError(
                f"{label} has {cache.shape[3]} bytes a token, and must have {name}'s dim, {dim}, or {BYTES}"
            )
        if is_grouped(cache) and dim != DIM:
            raise ValueError(f"{name} has dim {dim}, and an FP8 cache of {BYTES} bytes a token needs {DIM}")
    if cache.shape[1] == 0:
        raise ValueError(f"{label} has shape {list(cache.shape)}, and needs a page size of at least 1")


def is_aligned(cache: Tensor, size: int) -> bool:
    """Whether each token is contiguous, at a multiple of `size` bytes."""
    (pages, page_size, _, _), (page_stride, token_stride, _, dim_stride) = cache.shape, cache.stride()
    strides = (page_stride if pages > 1 else 0) | (token_stride if page_size > 1 else 0)
    return dim_stride == 1 and (cache.data_ptr() | strides * cache.itemsize) % size == 0


def check_alignment(cache: Tensor) -> None:
    """Only a real tensor has an address, so the ops call this."""
    if is_grouped(cache) and not is_aligned(cache, 4):
        raise ValueError(
            f"cache has strides {list(cache.stride())} and starts at {cache.data_ptr():#x}; "
            "each token of an FP8 cache must be in one piece, at a multiple of 4 bytes"
        )


def check_kv_scale(scale: Tensor | None, number: Any, cache: Tensor) -> float:
    if is_grouped(cache) and (scale is not None or number is not None):
        raise ValueError(f"kv_scale is for a plain FP8 cache; one of {BYTES} bytes a token holds its own scales")
    return check_cache_scale("kv_scale", scale, number, cache)


def check_v_dim(v_dim: Any, q: Tensor) -> None:
    if not 1 <= count("v_dim", v_dim) <= min(q.shape[-1], LATENT):
        raise ValueError(f"v_dim is {v_dim}, and must be from 1 to {LATENT}, and at most q's dim, {q.shape[-1]}")
