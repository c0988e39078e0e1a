"""FlashAttention 2.8's calls, on any device. As there, a row that sees no key has an LSE of +inf."""

from typing import Any

from torch import Tensor

from spanwise._core.checks import check_are_tensors, check_layout, check_on_one_device
from spanwise._kernels.page_checks import INTEGERS
from spanwise.compat._flash_cache import Names, attend_to_cache
from spanwise.compat._flash_dense import attend, unpack
from spanwise.compat._flash_lse import empty_as_infinity
from spanwise.compat._flash_options import Options, read_options
from spanwise.compat._flash_rotary import Rotary
from spanwise.compat._flash_tokens import tokens_of
from spanwise.compat._paddle_bridge import takes_paddle

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


@takes_paddle
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, seqlen, heads, dim]: the output, or (out, lse [batch, heads, seqlen], an empty tensor)."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    _refuse_dropout_mask(return_attn_probs, options)
    return _results(*attend(q, k, v, options, return_attn_probs), return_attn_probs)


@takes_paddle
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv [batch, seqlen, 3, heads, dim]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = unpack("qkv", qkv, 3, "batch", "seqlen")
    return flash_attn_func(q, k, v, *options)


@takes_paddle
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on kv [batch, seqlen, 2, kv_heads, dim]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = unpack("kv", kv, 2, "batch", "seqlen")
    return flash_attn_func(q, k, v, *options)


@takes_paddle
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on ragged [tokens, heads, dim]: the output, or (out, lse [heads, tokens], an empty tensor).

    With `block_table`, k and v are [pages, page_size, kv_heads, dim], and there is no gradient.
    """
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    _refuse_dropout_mask(return_attn_probs, options)
    check_are_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    if block_table is None:
        out, lse = attend(q, k, v, options, return_attn_probs, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        return _results(out, lse, return_attn_probs)
    if options.dropout:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but a call with block_table has no dropout; pass 0")
    check_on_one_device(q=q, cu_seqlens_k=cu_seqlens_k)
    batch = tokens_of("q", q, "cu_seqlens_q", cu_seqlens_q).batch
    check_layout("cu_seqlens_k", cu_seqlens_k, INTEGERS, boundaries=batch + 1)
    names, lengths = Names("block_table", "k", "v", "cu_seqlens_k.diff()"), cu_seqlens_k.diff()
    out, lse = attend_to_cache(
        q, k, v, block_table, lengths, options, names, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q
    )
    return _results(out, lse, return_attn_probs)


@takes_paddle
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv [tokens, 3, heads, dim]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = unpack("qkv", qkv, 3, "total_tokens")
    check_are_tensors(cu_seqlens=cu_seqlens)
    tokens_of("qkv", q, "cu_seqlens", cu_seqlens)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


@takes_paddle
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on kv [tokens, 2, kv_heads, dim]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = unpack("kv", kv, 2, "total_tokens")
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


@takes_paddle
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any k and v at `cache_seqlens`, and attends to the caches: the output, or (out, lse). No gradient."""
    out, lse = attend_to_cache(
        q,
        k_cache,
        v_cache,
        block_table,
        cache_seqlens,
        _options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False),
        Names("block_table"),
        k=k,
        v=v,
        rotary=Rotary(rotary_cos, rotary_sin, rotary_interleaved),
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
    )
    return (out, empty_as_infinity(lse)) if return_softmax_lse else out


def _options(
    dropout_p: float, scale: float | None, causal: bool, window: Any, softcap: float, slopes: Any, deterministic: bool
) -> Options:
    return read_options(
        scale, causal, window, softcap, dropout_p=dropout_p, deterministic=deterministic, alibi_slopes=slopes
    )


def _refuse_dropout_mask(return_attn_probs: bool, options: Options) -> None:
    if return_attn_probs and options.dropout:
        raise NotImplementedError(
            "return_attn_probs with dropout_p asks for S_dmask, which Spanwise never stores; "
            "for the LSE under dropout, call spanwise.attention with return_lse=True"
        )


def _results(out: Tensor, lse: Tensor, return_attn_probs: bool) -> Any:
    """The third is S_dmask, which FlashAttention too leaves empty without dropout."""
    return (out, empty_as_infinity(lse), out.new_empty(0)) if return_attn_probs else out
