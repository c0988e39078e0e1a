"""The public calls: they check their arguments, and hand tensors and numbers to the registered ops."""

from typing import Any

import torch
from torch import Tensor

from spanwise._comm.group import compare_calls, digests, ranks_of
from spanwise._core.checks import check_dtype, check_layout, check_scale, check_sinks
from spanwise._core.dtypes import FLOATS, autocast_for_cache
from spanwise._kernels.page_checks import INTEGERS, check_interleave, check_lengths, check_tensors
from spanwise._kernels.sharding import Sharding
from spanwise._runtime.eager import is_plain, is_unobserved
from spanwise._runtime.tracing import Traced
from spanwise.collectives import gather_heads, merge_heads
from spanwise.mla import _checks, _ops
from spanwise.mla._checks import BYTE_TYPES
from spanwise.mla._format import BYTES, DIM, LATENT
from spanwise.mla._problem import Result
from spanwise.platform._choice import BackendName, check_backend


def mla_decode(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    v_dim: int = LATENT,
    causal: bool = True,
    draft_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    group: Any = None,
    interleave: int = 1,
    backend: BackendName | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from each sequence's newest tokens to all of its cached ones. A row that sees no key gives 0 and -inf.

    Args:
        q: [batch, new tokens, heads, dim], with the key projection absorbed.
        cache: [pages, page_size, 1, dim] in q's dtype, or the FP8 form. A token is the key of every head, and its first
            `v_dim` channels are the value.
        block_table: int [batch, pages of a sequence]. Entries past a sequence's length may hold anything.
        lengths: int [batch]. They include the new tokens, so append those first.
        causal: hide the later new tokens from each.
        draft_mask: bool [batch or 1, new tokens, new tokens], True = visible. It replaces `causal`.
        sinks: [heads], one more logit for each head. It takes weight but has no value, and is left out of the LSE.
        batch_invariant: make a sequence's bits independent of the rest of its batch.
        group: the ranks that share the cache's tokens, and all make this call. `lengths` is then global, the cache and
            its table are this rank's, and q, `sinks` and the results hold this rank's heads.
        interleave: the ranks take a sequence's tokens in turn, this many at a time.
        backend: "hopper", "triton" or "torch"; by default the fastest that can serve the call.

    Returns:
        The output, [batch, new tokens, heads, v_dim], and the LSE, float32 [batch, heads, new tokens].
    """
    tensors = (q, _as_bytes(cache), block_table, lengths, draft_mask, sinks)
    options = (scale, v_dim, causal, batch_invariant, interleave, backend)
    if group is None and is_plain(*tensors):
        return _traced_decode(*tensors, *options)
    return _decode(*tensors, *options, group)


def _decode(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    draft_mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    v_dim: int,
    causal: bool,
    batch_invariant: bool,
    interleave: int,
    backend: BackendName | None,
    group: Any = None,
) -> tuple[Tensor, Tensor]:
    drafts = {} if draft_mask is None else {"draft_mask": draft_mask}
    q = _prepare(q, cache, sinks, scale, v_dim, backend, block_table=block_table, lengths=lengths, **drafts)
    batch, tokens = q.shape[:2]
    ranks = ranks_of(group)
    sharding = Sharding(ranks.rank, ranks.size, check_interleave(interleave))
    check_lengths(lengths, block_table, cache, batch, sharding)
    if draft_mask is not None:
        entries = 1 if draft_mask.ndim and draft_mask.shape[0] == 1 else batch
        check_layout("draft_mask", draft_mask, (torch.bool,), batch=entries, queries=tokens, keys=tokens)
    keys = (block_table, lengths, draft_mask, bool(causal), tuple(sharding))
    options = (float(scale), bool(batch_invariant), v_dim)
    if ranks.size == 1:
        decode = _ops.decode if is_unobserved(q, cache, block_table, lengths, draft_mask, sinks) else _ops.decode_op
        out, lse, _ = decode(q, cache, *keys, sinks, *options, q.dtype, backend)
        return out, lse
    # A rank attends for all the heads, so its options shape the others' results.
    shared = {"scale": float(scale), "v_dim": v_dim, "causal": bool(causal), "interleave": sharding.interleave}
    compare_calls(ranks, "mla_decode", "q", q, lambda: shared | digests(batch, lengths=lengths, **drafts))
    wide = torch.promote_types(q.dtype, torch.float32)
    out, lse, _ = _ops.decode_op(gather_heads(q, ranks), cache, *keys, None, *options, wide, backend)
    out, lse = merge_heads(out, lse, ranks, sinks)
    return out.to(q.dtype), lse


_traced_decode = Traced(_decode)


def mla_sparse(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    v_dim: int = LATENT,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    backend: BackendName | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from each token to the cache slots that it names, for decode or prefill. See `mla_decode` for the rest.

    Args:
        indices: int [batch, tokens, topk], each `page * page_size + offset`. One that is negative or past the cache is
            skipped, and one that repeats counts again.
    """
    out, lse, _ = attend_sparsely(q, cache, indices, scale, v_dim, sinks, batch_invariant, backend)
    return out, lse


def attend_sparsely(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    scale: float,
    v_dim: int,
    sinks: Tensor | None,
    batch_invariant: bool = False,
    backend: BackendName | None = None,
    out_dtype: torch.dtype | None = None,
) -> Result:
    tensors = (q, _as_bytes(cache), indices, sinks)
    options = (scale, v_dim, batch_invariant, backend, out_dtype)
    if is_plain(*tensors):
        return Result(*_traced_sparse(*tensors, *options))
    return Result(*_sparse(q, tensors[1], indices, sinks, *options))


def _sparse(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    scale: float,
    v_dim: int,
    batch_invariant: bool,
    backend: BackendName | None,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    q = _prepare(q, cache, sinks, scale, v_dim, backend, indices=indices)
    check_layout("indices", indices, INTEGERS, batch=q.shape[0], tokens=q.shape[1], topk=None)
    options = (float(scale), bool(batch_invariant), v_dim, out_dtype or q.dtype, backend)
    sparse = _ops.sparse if is_unobserved(q, cache, indices, sinks) else _ops.sparse_op
    return sparse(q, cache, indices, sinks, *options)


_traced_sparse = Traced(_sparse)


def mla_append(
    cache: Tensor,
    kv: Tensor,
    block_table: Tensor,
    positions: Tensor,
    *,
    group: Any = None,
    interleave: int = 1,
    backend: BackendName | None = None,
) -> None:
    """Writes tokens into a paged cache, and quantises them if it is in the FP8 form.

    Args:
        kv: [batch, tokens, dim] or [batch, tokens, 1, dim]: the latent, then the rotated key.
        block_table: int [batch, pages of a sequence].
        positions: int [batch, tokens]: each token's place in its sequence. A negative one is skipped.
        group, interleave: as in `mla_decode`. Positions are global, and each rank keeps its own. Nothing is sent.
    """
    check_tensors(cache=cache, kv=kv, block_table=block_table, positions=positions)
    kv = autocast_for_cache(kv[:, :, None] if kv.ndim == 3 else kv, cache)
    check_layout("kv", kv, FLOATS, batch=None, tokens=None, heads=1, dim=None)
    _checks.check_cache(cache, "kv", kv)
    check_layout("block_table", block_table, INTEGERS, batch=kv.shape[0], pages=None)
    check_layout("positions", positions, INTEGERS, batch=kv.shape[0], tokens=kv.shape[1])
    check_backend(backend, "mla")
    ranks = ranks_of(group)
    sharding = Sharding(ranks.rank, ranks.size, check_interleave(interleave))
    _checks.check_positions(positions, block_table, cache, sharding)
    _ops.append_op(cache, kv, block_table, positions, list(sharding), backend)


def quantize_mla_cache(kv: Tensor) -> Tensor:
    """[..., 576] to the FP8 form, uint8 [..., 656]: 512 e4m3 values, 4 float32 scales and 64 bfloat16 values."""
    _check_last_axis("kv", kv, FLOATS, DIM)
    return _ops.quantize_op(kv)


def dequantize_mla_cache(raw: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The FP8 form, [..., 656], to [..., 576]."""
    _check_last_axis("raw", raw, BYTE_TYPES, BYTES)
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}, and must be bfloat16, float16, float32 or float64")
    return _ops.dequantize_op(raw.view(torch.uint8), dtype)


def _check_last_axis(name: str, x: Any, dtypes: tuple[torch.dtype, ...], size: int) -> None:
    check_tensors(**{name: x})
    check_dtype(name, x, dtypes)
    if x.ndim == 0 or x.shape[-1] != size:
        raise ValueError(f"{name} has shape {list(x.shape)}, and must be [..., {size}]")


def _as_bytes(cache: Any) -> Any:
    """The ops take an FP8 cache as uint8, whatever its label."""
    is_relabelled = isinstance(cache, Tensor) and cache.dtype in BYTE_TYPES and cache.dtype != torch.uint8
    return cache.view(torch.uint8) if is_relabelled else cache


def _prepare(q: Any, cache: Any, sinks: Any, scale: Any, v_dim: Any, backend: Any, **others: Any) -> Tensor:
    """Checks what dense and sparse attention share. Returns q as the ops take it."""
    check_tensors(q=q, cache=cache, **others, **({} if sinks is None else {"sinks": sinks}))
    q = autocast_for_cache(q, cache)
    check_layout("q", q, FLOATS, batch=None, tokens=None, heads=None, dim=None)
    _checks.check_cache(cache, "q", q)
    _checks.check_v_dim(v_dim, q)
    check_sinks(sinks, q)
    check_scale(scale)
    check_backend(backend, "mla")
    return q
