"""FlashMLA's calls, on any device, page size and head count. As there, a row that sees no key has an LSE of +inf."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import check_dtype, check_layout
from spanwise._core.dtypes import FLOATS, autocast_for_cache
from spanwise._kernels.cache_calls import delivered
from spanwise._kernels.page_checks import INTEGERS, check_lengths, check_out, check_tensors
from spanwise._kernels.sharding import Sharding
from spanwise._kernels.torch_fp8 import BYTE_TYPES
from spanwise.attention._merge import merge
from spanwise.compat._flash_lse import empty_as_infinity
from spanwise.compat._paddle_bridge import takes_paddle
from spanwise.mla._api import attend_sparsely, mla_decode
from spanwise.mla._checks import are_alike, check_cache, check_extra_is_whole, check_selection
from spanwise.mla._problem import Selected

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


@dataclass
class FlashMLASchedMeta:
    """A placeholder that callers may fill in. Each call plans itself on the device, and reads none of it."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """A new `FlashMLASchedMeta`, and None."""
    return FlashMLASchedMeta(), None


@takes_paddle
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    enable_batch_invariant: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense decode, or with `indices` sparse decode: (out [B, Sq, H, head_dim_v], lse [B, H, Sq])."""
    check_tensors(q=q, k_cache=k_cache)
    q = autocast_for_cache(q, k_cache)
    check_layout("q", q, FLOATS, batch=None, tokens=None, heads=None, dim=None)
    check_layout("k_cache", k_cache, FLOATS + BYTE_TYPES, pages=None, page_size=None, heads=None, dim=None)
    _check_sink(attn_sink, q)
    _check_out(out, q, head_dim_v)
    if is_fp8_kvcache and k_cache.dtype not in BYTE_TYPES:
        raise TypeError(f"is_fp8_kvcache is set, but k_cache is {k_cache.dtype}; see spanwise.quantize_mla_cache")
    extra: dict[str, Any] = {
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "extra_topk_length": extra_topk_length,
    }
    check_extra_is_whole(**extra)
    scale = max(q.shape[3], 1) ** -0.5 if softmax_scale is None else softmax_scale

    if indices is None:
        if block_table is None or cache_seqlens is None or topk_length is not None or extra_k_cache is not None:
            raise ValueError("without indices, give block_table and cache_seqlens, and no topk_length or extra_k_cache")
        options = {"scale": scale, "v_dim": head_dim_v, "causal": causal, "batch_invariant": enable_batch_invariant}
        result, lse = _dense(q, k_cache, block_table, cache_seqlens, attn_sink, out, options)
    elif causal:
        raise ValueError("causal must be False with indices, which alone say what is visible")
    else:
        check_selection(q, False, k_cache=k_cache, indices=indices, topk_length=topk_length)
        if extra_k_cache is not None:
            check_selection(q, False, **extra)
        keys = Selected(indices, topk_length, *extra.values())
        result, lse = _sparse(q, k_cache, keys, scale, head_dim_v, attn_sink, enable_batch_invariant)
    return result if result is out else delivered(result, out), empty_as_infinity(lse)


@takes_paddle
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill: (out [Sq, H, d_v], max_logits [Sq, H], lse [Sq, H])."""
    check_tensors(q=q, kv=kv, indices=indices)
    q = autocast_for_cache(q, kv)
    check_layout("q", q, FLOATS, tokens=None, heads=None, dim=None)
    check_layout("kv", kv, (q.dtype,), tokens=None, heads=1, dim=q.shape[2])
    check_layout("indices", indices, INTEGERS, tokens=q.shape[0], heads=1, topk=None)
    _check_sink(attn_sink, q)
    _check_out(out, q, d_v)
    check_selection(q[:, None], False, kv=kv[:, None], indices=indices, topk_length=topk_length)
    result, lse, row_max = attend_sparsely(
        q[:, None], kv[:, None], Selected(indices, topk_length), sm_scale, d_v, attn_sink
    )
    return delivered(result[:, 0], out), row_max[..., 0], empty_as_infinity(lse[..., 0])


def _dense(
    q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, sinks: Any, out: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    kv_heads = cache.shape[2]
    if kv_heads == 0 or q.shape[2] % kv_heads:
        raise ValueError(f"k_cache has {kv_heads} heads, which does not divide q's {q.shape[2]}")
    check_cache(cache[:, :, :1], "q", q, "k_cache", takes_plain=False)
    check_tensors(q=q, block_table=table, cache_seqlens=lengths)
    check_lengths(lengths, table, cache, q.shape[0], Sharding(), "cache_seqlens")
    if kv_heads == 1:
        return mla_decode(q, cache, table, lengths, sinks=sinks, out=out, **options)
    each_sinks = [None] * kv_heads if sinks is None else sinks.tensor_split(kv_heads)
    parts = [
        mla_decode(group, keys, table, lengths, sinks=own, **options)
        for group, keys, own in zip(q.tensor_split(kv_heads, 2), cache.split(1, 2), each_sinks, strict=True)
    ]
    return torch.cat([part for part, _ in parts], 2), torch.cat([lse for _, lse in parts], 1)


def _sparse(
    q: Tensor, cache: Tensor, keys: Selected, scale: float, v_dim: int, sinks: Tensor | None, is_invariant: bool
) -> tuple[Tensor, Tensor]:
    if keys.extra_cache is None or keys.extra_indices is None or are_alike(cache, keys.extra_cache):
        return attend_sparsely(q, cache, keys, scale, v_dim, sinks, is_invariant)[:2]
    # A kernel reads one form.
    sources = (cache, Selected(*keys[:2])), (keys.extra_cache, Selected(keys.extra_indices, keys.extra_counts))
    parts = [attend_sparsely(q, *each, scale, v_dim, None, is_invariant, out_dtype=torch.float32) for each in sources]
    result, lse = merge([part.out for part in parts], [part.lse for part in parts], sinks=sinks)
    return result.to(q.dtype), lse


def _check_out(out: Tensor | None, q: Tensor, v_dim: int) -> None:
    if out is not None:
        check_tensors(q=q, out=out)
        check_dtype("out", out, (q.dtype,))
        check_out(out, None, q, v_dim)


def _check_sink(sink: Tensor | None, q: Tensor) -> None:
    if sink is not None:
        check_tensors(q=q, attn_sink=sink)
        check_layout("attn_sink", sink, FLOATS, heads=q.shape[-2])
