"""FlashAttention's calls without a cache, as `sw.attention` under a mask."""

from typing import Any

import torch
from torch import Tensor

from spanwise import masks
from spanwise._api import attention, attention_backward
from spanwise._core.checks import MAX_TOKENS, check_are_tensors, check_dtype, check_slopes
from spanwise._core.dtypes import wide_dtype
from spanwise._kernels.torch_fp8 import E4M3
from spanwise.attention._problem import Alibi
from spanwise.compat._flash_fp8 import NO_DESCALES, Descales, widened
from spanwise.compat._flash_options import Options
from spanwise.compat._flash_tokens import Tokens, as_batch, check_counts, check_heads, tokens_of
from spanwise.masks._mask import Mask


def unpack(name: str, packed: Tensor, parts: int, *leading: str) -> tuple[Tensor, ...]:
    """Views of the tensors that are stacked after the `leading` axes."""
    check_are_tensors(**{name: packed})
    if packed.ndim != len(leading) + 3 or packed.shape[-3] != parts:
        axes = ", ".join(leading)
        raise ValueError(f"{name} has shape {list(packed.shape)}, and must be [{axes}, {parts}, heads, dim]")
    return packed.unbind(-3)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    return_lse: bool,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    descales: Descales = NO_DESCALES,
    seed: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """(out, the LSE if it is asked for). A side is ragged if it has boundaries, and otherwise a batch."""
    queries = tokens_of("q", q, "cu_seqlens_q", cu_seqlens_q)
    keys = tokens_of("k", k, "cu_seqlens_k", cu_seqlens_k, queries.batch)
    check_heads(q, k=k, v=v)
    if E4M3 in (q.dtype, k.dtype, v.dtype):
        check_dtype("k", k, (q.dtype,))
        check_dtype("v", v, (q.dtype,))
    for name, used, tokens in (("seqused_q", seqused_q, queries), ("seqused_k", seqused_k, keys)):
        if used is not None:
            check_counts(name, used, q, queries.batch, tokens.counts(), "it must be from 0 to its request's length")
    descales = descales.checked(q, queries.batch, k.shape[-2])
    q, k, v = descales.fold_into(widened(q), queries), widened(k), widened(v)

    is_one_row = any(x is not None for x in (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k))
    mask: Mask | None
    alibi = options.slopes
    if is_one_row:
        alibi = None if alibi is None else _ragged_alibi(alibi, q, queries, keys)
        q, k, v = (x.flatten(0, -3)[None] for x in (q, k, v))
        cuts = (queries.boundaries(), keys.boundaries())
        mask = _ragged_mask(q.shape[1], k.shape[1], *cuts, seqused_q, seqused_k, options)
    else:
        mask = _batch_mask(queries, keys, options)
    result: Any = attention(  # type: ignore[call-overload, misc]
        q,
        k,
        v,
        mask,
        causal=mask is None and options.right == 0,
        scale=options.scale,
        softcap=options.softcap,
        alibi_slopes=alibi,
        dropout=options.dropout,
        seed=seed,
        return_lse=return_lse,
        out_dtype=descales.out_dtype,
        deterministic=options.deterministic,
    )
    out, lse = result if return_lse else (result, None)
    if is_one_row:
        # The gradient of `out[0]` would be a copy, where that of a squeeze is a view.
        out, lse = as_batch(out.squeeze(0), None if lse is None else lse.squeeze(0), queries)
    return descales.apply_to(out, queries), lse


def differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    options: Options,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    seed: Tensor | None,
) -> list[Tensor]:
    """The gradients of a call to `attend` that autograd did not see. Both sides are ragged, or neither is."""
    if is_ragged := cu_seqlens_q is not None:
        mask: Mask | None = _ragged_mask(len(q), len(k), cu_seqlens_q, cu_seqlens_k, None, None, options)
        q, k, v, out, lse, dout = (x[None] for x in (q, k, v, out, lse, dout))
    else:
        mask = _batch_mask(tokens_of("q", q), tokens_of("k", k), options)
    causal, numbers = mask is None and options.right == 0, (options.scale, options.softcap, options.dropout)
    gradients = attention_backward(q, k, v, out, lse, dout, mask, causal, seed, *numbers)
    return [x[0] for x in gradients] if is_ragged else gradients


def _ragged_alibi(slopes: Any, q: Tensor, queries: Tokens, keys: Tokens) -> Alibi:
    """For the row of all the requests. Each one's last query is at its last key."""
    check_slopes(slopes, q, queries.batch, q.shape[-2])
    request = queries.locate()[0]
    leads = (keys.boundaries() - queries.boundaries())[1:]
    by_row = slopes[:, None] if slopes.ndim == 1 else slopes[request].T
    return Alibi(by_row[None].to(wide_dtype(q.dtype)), torch.arange(len(request), device=q.device) + leads[request])


def _window(options: Options) -> tuple[int, int]:
    return MAX_TOKENS if options.left is None else options.left, MAX_TOKENS if options.right is None else options.right


def _batch_mask(queries: Tokens, keys: Tokens, options: Options) -> Mask | None:
    """None for full or causal attention, which need no mask."""
    if options.chunk is not None:
        cuts = [tokens._replace(batch=1).boundaries() for tokens in (queries, keys)]
        return _ragged_mask(queries.length, keys.length, cuts[0], cuts[1], None, None, options)
    if options.left is None and not options.right:
        return None
    return masks.window(queries.length, *_window(options), k_len=keys.length, device=queries.device)


def _ragged_mask(
    q_len: int, k_len: int, q_cuts: Tensor, k_cuts: Tensor, q_used: Any, k_used: Any, options: Options
) -> Mask:
    left, right = _window(options)
    if q_used is None and k_used is None and options.chunk is None:
        window = None if options.left is None and not options.right else (left, right)
        return masks.documents(
            cu_seqlens=q_cuts, cu_seqlens_k=k_cuts, length=q_len, k_len=k_len, causal=options.right == 0, window=window
        )
    request, key = Tokens(k_cuts.shape[0] - 1, k_len, k_cuts, k_cuts.device).locate()
    q_count, k_count = (
        (cuts.diff() if used is None else used.minimum(cuts.diff()))[request]
        for cuts, used in ((q_cuts, q_used), (k_cuts, k_used))
    )
    # First the positions that see each key, then the rows that have those positions.
    start, end = key - right, key + left + 1
    if options.chunk is not None:
        chunk_start = key - key % options.chunk
        start, end = start.maximum(chunk_start), end.minimum(chunk_start + options.chunk)
    spans = torch.stack((start, end), 1) + (q_count - k_count)[:, None]
    spans = spans.minimum(torch.where(key < k_count, q_count, 0)[:, None]).clamp(min=0) + q_cuts[request, None]
    return Mask.from_spans(spans[None, None, :, None], q_len)
