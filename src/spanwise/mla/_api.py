"""The public calls: they check their arguments, and hand tensors and numbers to the registered ops."""

from typing import Any

import torch
from torch import Tensor

from spanwise._comm.group import compare_calls, ranks_of, request_digests
from spanwise._core.checks import check_dtype, check_layout, check_scale, check_sinks, count
from spanwise._core.dtypes import FLOATS, autocast_for_cache, wide_dtype
from spanwise._kernels.cache_calls import by_kind, delivered, given
from spanwise._kernels.page_checks import (
    INTEGERS,
    check_batch,
    check_interleave,
    check_lengths,
    check_out,
    check_positions,
    check_raggedness,
    check_tensors,
)
from spanwise._kernels.sharding import Sharding
from spanwise._kernels.torch_fp8 import BYTE_TYPES
from spanwise._runtime.eager import is_plain, is_unobserved
from spanwise._runtime.tracing import Traced
from spanwise.collectives import attend_across
from spanwise.mla import _checks, _ops
from spanwise.mla._format import FORMS, LATENT
from spanwise.mla._problem import Result, Selected
from spanwise.platform._choice import BackendName, check_backend


def mla_decode(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    v_dim: int = LATENT,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    draft_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    group: Any = None,
    interleave: int = 1,
    backend: BackendName | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from each sequence's newest tokens to all of its cached ones. A row that sees no key gives 0 and -inf.

    Args:
        q: [batch, new tokens, heads, dim], or with `cu_seqlens_q` [tokens, heads, dim]. The key projection is absorbed.
        cache: [pages, page_size, 1, dim] in q's dtype, or an FP8 form. A token is the key of every head, and its first
            `v_dim` channels are the value.
        block_table: int [batch, pages of a sequence]. Entries past a sequence's length may hold anything.
        lengths: int [batch]. They include the new tokens, so append those first.
        cu_seqlens_q: int [batch + 1], from 0: where each sequence's queries start. Rows past the last are padding.
        causal: hide the later new tokens from each.
        draft_mask: bool [batch or 1, new tokens, new tokens], True = visible. It replaces `causal`. With
            `cu_seqlens_q` it is as in `paged_attention`.
        sinks: [heads], one more logit for each head. It takes weight but has no value, and is left out of the LSE.
        kv_scale: a plain FP8 cache's value times this is the real one. A number, or a float32 tensor of one value.
        out: where to write the output.
        out_dtype: that of `out`, or else q's; float32 for a partial result that `merge` will combine.
        batch_invariant: make a sequence's bits independent of the rest of its batch.
        group: the ranks that share the cache's tokens, and all make this call. `lengths` is then global, the cache and
            its table are this rank's, and q, `sinks` and the results hold this rank's heads.
        interleave: the ranks take a sequence's tokens in turn, this many at a time.
        backend: "hopper", "triton" or "torch"; by default the fastest that can serve the call.

    Returns:
        The output, in q's shape with `v_dim`, and the LSE: float32 [batch, heads, new tokens], or [heads, tokens].
    """
    kv_scale, kv_number = by_kind(kv_scale)
    tensors = (q, _as_bytes(cache), block_table, lengths, cu_seqlens_q, draft_mask, sinks, kv_scale, out)
    options = (scale, v_dim, causal, kv_number, out_dtype, batch_invariant, interleave, backend)
    if group is None and is_plain(*tensors):
        result, lse = _traced_decode(*tensors, *options)
    else:
        result, lse = _decode(*tensors, *options, group)
    return delivered(result, out), lse


def _decode(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None,
    draft_mask: Tensor | None,
    sinks: Tensor | None,
    kv_scale: Tensor | None,
    out: Tensor | None,
    scale: float,
    v_dim: int,
    causal: bool,
    kv_number: float | None,
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
    interleave: int,
    backend: BackendName | None,
    group: Any = None,
) -> tuple[Tensor | None, Tensor]:
    """The output is None if it is already in `out`."""
    optional = given(cu_seqlens_q=cu_seqlens_q, draft_mask=draft_mask, kv_scale=kv_scale, out=out)
    q = _prepare(q, cache, sinks, scale, v_dim, backend, block_table=block_table, lengths=lengths, **optional)
    ranks = ranks_of(group)
    sharding = Sharding(ranks.rank, ranks.size, check_interleave(interleave))
    check_lengths(lengths, block_table, cache, check_batch(q, lengths, cu_seqlens_q, draft_mask), sharding)
    out_dtype = check_out(out, out_dtype, q, v_dim)
    keys = (cache, block_table, lengths, draft_mask, bool(causal), tuple(sharding))
    options = (float(scale), bool(batch_invariant), v_dim)
    kv_factor = _checks.check_kv_scale(kv_scale, kv_number, cache, q.shape[-1])
    rest: tuple[Any, ...] = (backend, cu_seqlens_q, kv_scale, kv_factor)
    if ranks.size == 1:
        if not is_unobserved(q, cache, block_table, lengths, sinks, *optional.values()):
            return _ops.decode_op(q, *keys, sinks, *options, out_dtype, *rest)[:2]
        result, lse, _ = _ops.decode_into(out, q, *keys, sinks, *options, out_dtype, *rest)
        return None if result is out else result, lse
    # A rank attends for all the heads, so its options shape the others' results. Its cache's scale is its own.
    shared = {"scale": float(scale), "v_dim": v_dim, "causal": bool(causal), "interleave": sharding.interleave}
    compare_calls(ranks, "mla_decode", "q", q, lambda: shared | request_digests(lengths, cu_seqlens_q, draft_mask))
    partial = (*keys, None, *options, wide_dtype(q.dtype), *rest)
    result, lse = attend_across(q, sinks, ranks, lambda whole: _ops.decode_op(whole, *partial))
    return result.to(out_dtype), lse


_traced_decode = Traced(_decode)


def mla_sparse(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    v_dim: int = LATENT,
    topk_length: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_scale: float | Tensor | None = None,
    batch_invariant: bool = False,
    backend: BackendName | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from each token to the cache slots that it names, for decode or prefill. See `mla_decode` for the rest.

    Args:
        indices: int [batch, tokens, topk], each `page * page_size + offset`. One that is negative or past the cache is
            skipped, and one that repeats counts again.
        topk_length: int [batch]. Only that many of a token's first indices count, and the rest take no time.
        extra_cache: a second cache of the same form, with any page size. One softmax covers the keys of both.
        extra_indices, extra_topk_length: as `indices` and `topk_length`, for `extra_cache`.
    """
    keys = Selected(indices, topk_length, extra_cache, extra_indices, extra_topk_length)
    out, lse, _ = attend_sparsely(q, cache, keys, scale, v_dim, sinks, batch_invariant, backend, kv_scale=kv_scale)
    return out, lse


def attend_sparsely(
    q: Tensor,
    cache: Tensor,
    keys: Selected,
    scale: float,
    v_dim: int,
    sinks: Tensor | None,
    batch_invariant: bool = False,
    backend: BackendName | None = None,
    out_dtype: torch.dtype | None = None,
    kv_scale: float | Tensor | None = None,
) -> Result:
    kv_scale, kv_number = by_kind(kv_scale)
    tensors = (q, _as_bytes(cache), *keys._replace(extra_cache=_as_bytes(keys.extra_cache)), sinks, kv_scale)
    options: tuple[Any, ...] = (scale, v_dim, kv_number, batch_invariant, backend, out_dtype)
    return Result(*(_traced_sparse if is_plain(*tensors) else _sparse)(*tensors, *options))


def _sparse(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    topk_length: Tensor | None,
    extra_cache: Tensor | None,
    extra_indices: Tensor | None,
    extra_topk_length: Tensor | None,
    sinks: Tensor | None,
    kv_scale: Tensor | None,
    scale: float,
    v_dim: int,
    kv_number: float | None,
    batch_invariant: bool,
    backend: BackendName | None,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    q = _prepare(q, cache, sinks, scale, v_dim, backend, **given(kv_scale=kv_scale))
    _checks.check_selection(q, True, cache=cache, indices=indices, topk_length=topk_length)
    extra = {"extra_cache": extra_cache, "extra_indices": extra_indices, "extra_topk_length": extra_topk_length}
    _checks.check_extra_is_whole(**extra)
    if extra_cache is not None:
        _checks.check_selection(q, True, **extra)
        if not _checks.are_alike(cache, extra_cache):
            raise ValueError(
                f"extra_cache has tokens of {extra_cache.shape[3]} {extra_cache.dtype}, and must have the form of "
                f"cache, {cache.shape[3]} {cache.dtype}; or attend to each by itself, and use spanwise.merge"
            )
    kv_factor = _checks.check_kv_scale(kv_scale, kv_number, cache, q.shape[3])
    options = (float(scale), bool(batch_invariant), v_dim, out_dtype or q.dtype, backend, kv_scale, kv_factor)
    rest = (topk_length, extra_cache, extra_indices, extra_topk_length)
    sparse = _ops.sparse if is_unobserved(q, cache, indices, sinks, kv_scale, *rest) else _ops.sparse_op
    return sparse(q, cache, indices, sinks, *options, *rest)


_traced_sparse = Traced(_sparse)


def mla_append(
    cache: Tensor,
    kv: Tensor,
    block_table: Tensor,
    positions: Tensor,
    *,
    kv_scale: float | Tensor | None = None,
    group: Any = None,
    interleave: int = 1,
    backend: BackendName | None = None,
) -> None:
    """Writes tokens into a paged cache, and quantises them if it is FP8.

    Args:
        kv: [batch, tokens, dim] or [batch, tokens, 1, dim]: the latent, then the rotated key.
        block_table: int [batch, pages of a sequence].
        positions: int [batch, tokens]: each token's place in its sequence. A negative one is skipped.
        kv_scale: as in `mla_decode`. A value beyond 448 times it is stored as that much.
        group, interleave: as in `mla_decode`. Positions are global, and each rank keeps its own. Nothing is sent.
    """
    kv_scale, kv_number = by_kind(kv_scale)
    check_tensors(cache=cache, kv=kv, block_table=block_table, positions=positions, **given(kv_scale=kv_scale))
    kv = autocast_for_cache(kv[:, :, None] if kv.ndim == 3 else kv, cache)
    check_layout("kv", kv, FLOATS, batch=None, tokens=None, heads=1, dim=None)
    _checks.check_cache(cache, "kv", kv)
    check_layout("block_table", block_table, INTEGERS, batch=kv.shape[0], pages=None)
    check_layout("positions", positions, INTEGERS, batch=kv.shape[0], tokens=kv.shape[1])
    check_backend(backend, "mla")
    ranks = ranks_of(group)
    sharding = Sharding(ranks.rank, ranks.size, check_interleave(interleave))
    check_positions(positions, block_table, cache, sharding)
    kv_factor = _checks.check_kv_scale(kv_scale, kv_number, cache, kv.shape[3])
    _ops.append_op(cache, kv, block_table, positions, list(sharding), backend, kv_scale, kv_factor)


def quantize_mla_cache(kv: Tensor, *, token_bytes: int = 656) -> Tensor:
    """Tokens to a grouped FP8 form, uint8 [..., token_bytes].

    Args:
        kv: [..., 576] for 656 bytes, and [..., 512] for 528. For 584 it is whole pages, [pages, page_size, 1, 512].
        token_bytes: 656 as in DeepSeek V3.2, 584 as in V4, or 528 as in V4.1.
    """
    if count("token_bytes", token_bytes) not in FORMS:
        raise ValueError(f"token_bytes is {token_bytes}, and must be 656, 584 or 528")
    _check_tokens("kv", kv, FLOATS, {FORMS[token_bytes].dim: token_bytes}, f" for {token_bytes} token_bytes")
    return _ops.quantize_op(kv, token_bytes)


def dequantize_mla_cache(raw: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The way back from `quantize_mla_cache`. The last axis of `raw` tells its form."""
    _check_tokens("raw", raw, BYTE_TYPES, {size: size for size in FORMS})
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}, and must be bfloat16, float16, float32 or float64")
    return _ops.dequantize_op(raw.view(torch.uint8), dtype)


def _check_tokens(name: str, x: Any, dtypes: tuple[torch.dtype, ...], forms: dict[int, int], reason: str = "") -> None:
    """`forms` has the bytes of a stored token, for each size that the last axis may have."""
    check_tensors(**{name: x})
    check_dtype(name, x, dtypes)
    if x.ndim == 0 or x.shape[-1] not in tuple(forms):
        shapes = " or ".join(f"[..., {size}]" for size in forms)
        raise ValueError(f"{name} has shape {list(x.shape)}, and must be {shapes}{reason}")
    for size, stored in forms.items():
        if x.shape[-1] == size and FORMS[stored].has_scales_apart and (x.ndim != 4 or x.shape[2] != 1):
            raise ValueError(
                f"{name} has shape {list(x.shape)}, and must be [pages, page_size, 1, {size}]: "
                f"with {stored} bytes a token, a page's scales follow its last token"
            )


def _as_bytes(cache: Any) -> Any:
    """The ops take an FP8 cache as uint8, whatever its label."""
    is_relabelled = isinstance(cache, Tensor) and cache.dtype in BYTE_TYPES and cache.dtype != torch.uint8
    return cache.view(torch.uint8) if is_relabelled else cache


def _prepare(q: Any, cache: Any, sinks: Any, scale: Any, v_dim: Any, backend: Any, **others: Any) -> Tensor:
    """Checks what dense and sparse attention share. Returns q as the ops take it."""
    check_tensors(q=q, cache=cache, **others, **given(sinks=sinks))
    q = autocast_for_cache(q, cache)
    is_ragged = "cu_seqlens_q" in others
    if "lengths" in others:
        check_raggedness(q, is_ragged)
    check_layout("q", q, FLOATS, **({} if is_ragged else {"batch": None}), tokens=None, heads=None, dim=None)
    _checks.check_cache(cache, "q", q)
    _checks.check_v_dim(v_dim, q)
    check_sinks(sinks, q)
    check_scale(scale)
    check_backend(backend, "mla")
    return q
