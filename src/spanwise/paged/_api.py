"""The public calls: they check their arguments, and hand tensors and numbers to the registered ops."""

import math
from typing import Any

import torch
from torch import Tensor

from spanwise._comm.group import compare_calls, ranks_of, request_digests
from spanwise._comm.link import values_of
from spanwise._core.checks import cap_in_range, check_layout, check_scale, check_sinks, check_slopes, count
from spanwise._core.dtypes import autocast_for_cache, wide_dtype
from spanwise._kernels.cache_calls import by_kind, delivered, given
from spanwise._kernels.page_checks import (
    INTEGERS,
    check_cache_scale,
    check_interleave,
    check_out,
    check_tensors,
    check_writable,
)
from spanwise._kernels.sharding import Sharding
from spanwise._runtime.eager import is_plain, is_unobserved
from spanwise._runtime.tracing import Traced
from spanwise.collectives import attend_across
from spanwise.paged import _checks, _ops
from spanwise.paged._problem import Options
from spanwise.platform._choice import BackendName, check_backend

_WIDEST_WINDOW = 2**31 - 1


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    draft_mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    group: Any = None,
    interleave: int = 1,
    backend: BackendName | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from each request's newest tokens to its cached ones. A row that sees no key gives 0 and -inf.

    Args:
        q: [batch, queries, heads, dim], or with `cu_seqlens_q` [tokens, heads, dim].
        k_cache: [pages, page_size, kv_heads, dim], with any strides, in q's dtype or e4m3. `kv_heads` divides `heads`.
        v_cache: [pages, page_size, kv_heads, v_dim], likewise.
        block_table: int [batch, pages of a request]. Entries that no query sees may hold anything.
        lengths: int [batch]. They include the new tokens, so append those first.
        cu_seqlens_q: int [batch + 1], from 0: where each request's queries start. Rows past the last are padding.
        causal: hide the later new tokens from each.
        window: how many earlier keys a query sees; by default all.
        draft_mask: bool [batch or 1, S, S], True = visible. It replaces `causal` among the new tokens. Without
            `cu_seqlens_q`, S is the count of queries. With it, a request of n <= S queries takes the first n rows and
            columns, and a longer one follows `causal`.
        scale: `dim ** -0.5` by default.
        softcap: replaces each scaled score s by `softcap * tanh(s / softcap)`.
        sinks: [heads], one more logit for each head. It takes weight but has no value, and is left out of the LSE.
        alibi_slopes: [heads] or [batch, heads]. After any cap, a score falls by its slope times the distance between
            its query and its key in the cache. With `group` it has the heads of all the ranks, in order.
        k_scale, v_scale: an FP8 value times its scale is the real one. A number, or a float32 tensor of one value or
            one for each KV head.
        out: where to write the output.
        out_dtype: that of `out`, or else q's; float32 for a partial result that `merge` will combine.
        batch_invariant: make a request's bits independent of the rest of its batch.
        group: the ranks that share the cache's tokens, and all make this call. `lengths` is then global, the caches and
            their table are this rank's, and q, `sinks` and the results hold this rank's heads.
        interleave: the ranks take a request's tokens in turn, this many at a time.
        backend: "hopper", "triton" or "torch"; by default the fastest that can serve the call.

    Returns:
        The output, in q's shape with `v_dim`, and the LSE: float32 [batch, heads, queries], or [heads, tokens].
    """
    (k_scale, k_number), (v_scale, v_number) = by_kind(k_scale), by_kind(v_scale)
    caches = _ops.as_bytes(k_cache, v_cache)
    tensors = (q, *caches, block_table, lengths, cu_seqlens_q, draft_mask, sinks, alibi_slopes, k_scale, v_scale, out)
    options = (causal, window, scale, softcap, k_number, v_number, out_dtype, batch_invariant, interleave, backend)
    if group is None and is_plain(*tensors):
        result, lse = _traced_attend(*tensors, *options)
    else:
        result, lse = _attend(*tensors, *options, group)
    return delivered(result, out), lse


def _attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None,
    draft_mask: Tensor | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    out: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    k_number: float | None,
    v_number: float | None,
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
    interleave: int,
    backend: BackendName | None,
    group: Any = None,
) -> tuple[Any, Tensor]:
    """The output is None if it is already in `out`."""
    optional = given(cu_seqlens_q=cu_seqlens_q, draft_mask=draft_mask, sinks=sinks, k_scale=k_scale, v_scale=v_scale)
    check_tensors(
        q=q, k_cache=k_cache, v_cache=v_cache, block_table=block_table, lengths=lengths, **optional, **given(out=out)
    )
    q, ranks = autocast_for_cache(q, k_cache), ranks_of(group)
    _checks.check_caches(k_cache, v_cache)
    _checks.check_queries(q, k_cache, cu_seqlens_q is not None, ranks.size)
    check_sinks(sinks, q)
    check_backend(backend, "paged")
    if scale is not None:
        check_scale(scale)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    options = Options(
        bool(causal),
        None if window is None else min(count("window", window), _WIDEST_WINDOW),
        scale * check_cache_scale("k_scale", k_scale, k_number, k_cache),
        None if softcap is None else cap_in_range(softcap, q.dtype),
        check_cache_scale("v_scale", v_scale, v_number, v_cache),
        check_out(out, out_dtype, q, v_cache.shape[3]),
        bool(batch_invariant),
        *Sharding(ranks.rank, ranks.size, check_interleave(interleave)),
        backend,
    )
    _checks.check_requests(q, k_cache, block_table, lengths, cu_seqlens_q, draft_mask, options)
    if alibi_slopes is not None:
        check_slopes(alibi_slopes, q, lengths.shape[0], q.shape[-2] * ranks.size)
    keys = (k_cache, v_cache, block_table, lengths, cu_seqlens_q, draft_mask)
    if ranks.size > 1:
        # A rank attends for all the heads, so its options shape the others' results. Its cache's scales are its own.
        shared = {
            "q": q,
            "causal": options.causal,
            "window": options.window,
            "scale": scale,
            "softcap": options.softcap,
        }
        shared |= {"interleave": options.interleave, "kv_heads": k_cache.shape[2], "v_dim": v_cache.shape[3]}

        def describe() -> dict[str, Any]:
            digests = request_digests(lengths, cu_seqlens_q, draft_mask)
            return shared | digests | {"alibi_slopes": values_of(alibi_slopes)}

        compare_calls(ranks, "paged_attention", "q", q, describe)
        partial = (*keys, None, k_scale, v_scale, options._replace(out_dtype=wide_dtype(q.dtype)), alibi_slopes)
        result, lse = attend_across(
            q, sinks, ranks, lambda whole: _ops.attend_op.registered(*_ops.attend_op.spread((whole, *partial)))
        )
        return result.to(options.out_dtype), lse
    tensors = (q, *keys, sinks, k_scale, v_scale)
    if not is_unobserved(*tensors, alibi_slopes, out):
        return _ops.attend_op.registered(*_ops.attend_op.spread((*tensors, options, alibi_slopes)))
    return _ops.attend(*tensors, options, alibi_slopes, out)


_traced_attend = Traced(_attend)


def paged_append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    backend: BackendName | None = None,
) -> None:
    """Writes keys and values into paged caches, and quantises them if those are FP8.

    Args:
        k: [tokens, kv_heads, dim], or [batch, tokens, kv_heads, dim].
        v: likewise, with `v_dim`.
        slots: int [tokens], or [batch, tokens]: each is `page * page_size + offset`. A negative one is skipped.
        k_scale, v_scale: as in `paged_attention`. A value beyond 448 times its scale is stored as that much.
    """
    (k_scale, k_number), (v_scale, v_number) = by_kind(k_scale), by_kind(v_scale)
    others = (k, v, slots, k_scale, v_scale)
    if is_plain(k_cache, v_cache, *others):
        _traced_append(*_ops.as_bytes(k_cache, v_cache), *others, k_number, v_number, backend)
        torch.autograd.graph.increment_version((k_cache, v_cache))
    else:
        _append(k_cache, v_cache, *others, k_number, v_number, backend)


def _append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_number: float | None,
    v_number: float | None,
    backend: BackendName | None,
) -> None:
    check_tensors(k_cache=k_cache, v_cache=v_cache, k=k, v=v, slots=slots, **given(k_scale=k_scale, v_scale=v_scale))
    k, v = autocast_for_cache(k, k_cache), autocast_for_cache(v, v_cache)
    _checks.check_caches(k_cache, v_cache)
    leading = dict(zip(("batch", "tokens"), k.shape, strict=False)) if k.ndim == 4 else {"tokens": None}
    _checks.check_fits("k", k, "k_cache", k_cache, **leading, kv_heads=k_cache.shape[2])
    leading = dict(zip(leading, k.shape, strict=False))
    _checks.check_fits("v", v, "v_cache", v_cache, **leading, kv_heads=k_cache.shape[2])
    check_layout("slots", slots, INTEGERS, **leading)
    check_writable("k_cache", k_cache)
    check_writable("v_cache", v_cache)
    check_backend(backend, "paged")
    k_factor = check_cache_scale("k_scale", k_scale, k_number, k_cache)
    v_factor = check_cache_scale("v_scale", v_scale, v_number, v_cache)
    _checks.check_slots(slots, k_cache)
    tensors = (k_cache, v_cache, k, v, slots, k_scale, v_scale)
    (_ops.append if is_plain(*tensors) else _ops.append_op)(*tensors, k_factor, v_factor, backend)


_traced_append = Traced(_append)
