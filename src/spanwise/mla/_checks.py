"""Checks of the MLA calls' arguments. Values are read only where they are on the host."""

from typing import Any

from torch import Tensor

from spanwise._core.checks import check_layout, count
from spanwise._core.dtypes import FLOATS
from spanwise._kernels.cache_calls import given
from spanwise._kernels.page_checks import INTEGERS, check_cache_scale, check_tensors
from spanwise._kernels.torch_fp8 import BYTE_TYPES
from spanwise.mla._format import DIM, FORMS, LATENT, grouped_bytes, has_scales_apart, token_stride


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
        check_layout(label, cache, BYTE_TYPES, pages=None, page_size=None, heads=1, bytes=None)
        sizes = [dim] * takes_plain + [size for size, form in FORMS.items() if form.dim == dim]
        if cache.shape[3] not in sizes:
            plain = f"{name}'s dim, {dim}, or " * takes_plain
            raise ValueError(
                f"{label} has {cache.shape[3]} bytes a token, and must have {plain}656 at dim {DIM}, "
                f"or 584 or 528 at dim {LATENT}; {name} has dim {dim}"
            )
    if cache.shape[1] == 0:
        raise ValueError(f"{label} has shape {list(cache.shape)}, and needs a page size of at least 1")


def check_selection(q: Tensor, takes_plain: bool, **named: Any) -> None:
    """A cache, its indices and their counts or None, under the caller's names."""
    (cache_name, cache), (indices_name, indices), (counts_name, counts) = named.items()
    check_tensors(q=q, **{cache_name: cache, indices_name: indices}, **given(**{counts_name: counts}))
    check_cache(cache, "q", q, cache_name, takes_plain)
    check_layout(indices_name, indices, INTEGERS, batch=q.shape[0], tokens=q.shape[1], topk=None)
    if counts is not None:
        check_layout(counts_name, counts, INTEGERS, batch=q.shape[0])


def check_extra_is_whole(**named: Any) -> None:
    """The extra cache, its indices and their counts, under the caller's names."""
    (cache_name, cache), (indices_name, indices), (counts_name, counts) = named.items()
    if (cache is None) != (indices is None):
        raise ValueError(f"{cache_name} and {indices_name} must be given together")
    if cache is None and counts is not None:
        raise ValueError(f"{counts_name} needs {cache_name}")


def are_alike(cache: Tensor, other: Tensor) -> bool:
    """Whether two caches that suit one q have the same form."""
    return cache.itemsize == other.itemsize and cache.shape[3] == other.shape[3]


def is_aligned(cache: Tensor, size: int) -> bool:
    """Whether each token is contiguous, at a multiple of `size` bytes."""
    (pages, page_size, _, _), (page_stride, _, _, dim_stride) = cache.shape, cache.stride()
    strides = (page_stride if pages > 1 else 0) | (token_stride(cache) if page_size > 1 else 0)
    return dim_stride == 1 and (cache.data_ptr() | strides * cache.itemsize) % size == 0


def check_pages_are_whole(name: str, cache: Tensor) -> None:
    if has_scales_apart(cache) and cache.shape[1] > 1 and cache.stride()[1] != cache.shape[3]:
        raise ValueError(
            f"{name} has strides {list(cache.stride())}, but with {cache.shape[3]} bytes a token each page must be in "
            "one piece, since its scales follow its last token"
        )


def check_alignment(name: str, cache: Tensor, dim: int) -> None:
    """Only a real tensor has an address, so the ops call this."""
    check_pages_are_whole(name, cache)
    if grouped_bytes(cache, dim) and not is_aligned(cache, 4):
        raise ValueError(
            f"{name} has strides {list(cache.stride())} and starts at {cache.data_ptr():#x}; "
            "each token of an FP8 cache must be in one piece, at a multiple of 4 bytes"
        )


def check_kv_scale(scale: Tensor | None, number: Any, cache: Tensor, dim: int) -> float:
    if (scale is not None or number is not None) and (size := grouped_bytes(cache, dim)):
        raise ValueError(f"kv_scale is for a plain FP8 cache; one of {size} bytes a token holds its own scales")
    return check_cache_scale("kv_scale", scale, number, cache)


def check_v_dim(v_dim: Any, q: Tensor) -> None:
    if not 1 <= count("v_dim", v_dim) <= min(q.shape[-1], LATENT):
        raise ValueError(f"v_dim is {v_dim}, and must be from 1 to {LATENT}, and at most q's dim, {q.shape[-1]}")
