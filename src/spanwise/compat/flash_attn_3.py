"""FlashAttention 3's `flash_attn_interface`, on any device. As there, a row that sees no key has an LSE of -inf."""

from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import check_are_tensors, check_layout, check_on_one_device, count
from spanwise._core.dtypes import FLOATS
from spanwise.attention._merge import merge
from spanwise.compat._flash_cache import Names, attend_to_cache
from spanwise.compat._flash_dense import attend, unpack
from spanwise.compat._flash_fp8 import Descales
from spanwise.compat._flash_options import Options, read_options
from spanwise.compat._flash_rotary import Rotary
from spanwise.compat._paddle_bridge import takes_paddle

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


@takes_paddle
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, seqlen, heads, dim]: the output, or (out, lse [batch, heads, seqlen])."""
    options = _options(softmax_scale, causal, qv, window_size, attention_chunk, softcap, deterministic)
    out, lse = attend(q, k, v, options, return_attn_probs, descales=Descales(q_descale, k_descale, v_descale))
    return (out, lse) if return_attn_probs else out


@takes_paddle
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv [batch, seqlen, 3, heads, dim], or [batch, seqlen, num_heads_q + 2 * kv_heads, dim]."""
    options = _options(softmax_scale, causal, None, window_size, attention_chunk, softcap, deterministic)
    check_are_tensors(qkv=qkv)
    q, k, v = _split_heads(qkv, num_heads_q) if qkv.ndim == 4 else unpack("qkv", qkv, 3, "batch", "seqlen")
    out, lse = attend(q, k, v, options, return_attn_probs, descales=Descales(q_descale, k_descale, v_descale))
    return (out, lse) if return_attn_probs else out


@takes_paddle
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on ragged [tokens, heads, dim]: the output, or (out, lse [heads, tokens]).

    `seqused_q` and `seqused_k` keep only each request's first tokens. A side whose boundaries are None is a batch.
    """
    out, lse = attend(
        q,
        k,
        v,
        _options(softmax_scale, causal, qv, window_size, attention_chunk, softcap, deterministic),
        return_attn_probs,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        descales=Descales(q_descale, k_descale, v_descale),
    )
    return (out, lse) if return_attn_probs else out


@takes_paddle
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any k and v at `cache_seqlens`, and attends to the caches. There is no gradient.

    Returns:
        The output, or (out, lse, and two empty tensors where the original has its split-KV partials).
    """
    out, lse = attend_to_cache(
        q,
        k_cache,
        v_cache,
        page_table,
        cache_seqlens,
        _options(softmax_scale, causal, qv, window_size, attention_chunk, softcap, False),
        Names("page_table"),
        k=k,
        v=v,
        rotary=Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        max_seqlen_q=max_seqlen_q,
        descales=Descales(q_descale, k_descale, v_descale),
    )
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


@takes_paddle
def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges float32 [splits, batch, seqlen, heads, dim] and [splits, batch, seqlen, heads] over the first axis."""
    check_on_one_device(out_partial=out_partial, lse_partial=lse_partial)
    check_layout(
        "out_partial", out_partial, (torch.float32,), splits=None, batch=None, seqlen=None, heads=None, dim=None
    )
    splits, batch, seqlen, heads, dim = out_partial.shape
    check_layout("lse_partial", lse_partial, (torch.float32,), splits=splits, batch=batch, seqlen=seqlen, heads=heads)
    if splits == 0:
        raise ValueError("out_partial has no splits, and needs at least one")
    dtype = torch.float32 if out_dtype is None else out_dtype
    if dtype not in FLOATS:
        raise TypeError(f"out_dtype is {dtype}, and must be a floating-point dtype of at least 16 bits")
    if out is not None:
        check_on_one_device(out_partial=out_partial, out=out)
        check_layout("out", out, (dtype,), batch=batch, seqlen=seqlen, heads=heads, dim=dim)
    merged, lse = merge(out_partial.unbind(), lse_partial.mT.unbind())
    return merged.to(dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> Any:
    """A placeholder. Each call plans itself on the device, so there is nothing to prepare."""
    return None


def _options(
    scale: float | None, causal: bool, qv: Any, window: Any, chunk: int, softcap: float, deterministic: bool
) -> Options:
    if qv is not None:
        raise NotImplementedError("qv is not supported; for attention on DeepSeek's latents, call spanwise.mla_decode")
    return read_options(scale, causal, window, softcap, attention_chunk=chunk, deterministic=deterministic)


def _split_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    heads = count("num_heads_q", num_heads_q)
    rest = qkv.shape[2] - heads
    if rest <= 0 or rest % 2:
        raise ValueError(f"num_heads_q is {heads}, and must leave K and V equal shares of qkv's {qkv.shape[2]} heads")
    return qkv.split([heads, rest // 2, rest // 2], 2)
