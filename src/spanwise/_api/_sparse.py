"""`sparse_attention`, on one device or across a placement's ranks."""

from typing import Literal, overload

import torch
from torch import Tensor

from spanwise._core.checks import check_sinks
from spanwise._core.dtypes import autocast, wide_dtype
from spanwise.attention._checks import check_mask
from spanwise.attention._merge import merge
from spanwise.context_parallel._placement import Placement
from spanwise.masks._mask import Mask, complete
from spanwise.platform._choice import BackendName
from spanwise.sparse._checks import check_indices, check_inputs
from spanwise.sparse._ops import attend
from spanwise.sparse._options import Options, resolved


@overload
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    indices: Tensor,
    mask: Mask | None = None,
    *,
    v_dim: int | None = None,
    block: int = 1,
    scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    placement: Placement | None = None,
    backend: BackendName | None = None,
) -> Tensor: ...


@overload
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    indices: Tensor,
    mask: Mask | None = None,
    *,
    v_dim: int | None = None,
    block: int = 1,
    scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    placement: Placement | None = None,
    backend: BackendName | None = None,
) -> tuple[Tensor, Tensor]: ...


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    indices: Tensor,
    mask: Mask | None = None,
    *,
    v_dim: int | None = None,
    block: int = 1,
    scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    placement: Placement | None = None,
    backend: BackendName | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` from each query to the keys that it selects. A row that sees no key gives 0.

    Args:
        q: [batch, queries, heads, dim], with any strides.
        k: [batch, keys, kv_heads, dim]; `kv_heads` divides `heads`.
        v: [batch, keys, kv_heads, v_dim], or None for a latent: the value is then k's first `v_dim` channels.
        indices: int [batch, queries, n], or [batch, queries, kv_heads, n], in any order. Entry i names the keys from
            `i * block` up to `(i + 1) * block`. A key out of range is skipped, and one named twice counts twice.
        mask: also hides the selected keys that it hides. Nothing is causal unless this or the selection is.
        v_dim: of a latent. By default it is all of k's channels, up to 512.
        block: how many keys an entry names.
        scale: `dim ** -0.5` by default.
        sinks: [heads], one more logit for each head. It takes weight but has no value, and is left out of the LSE.
        return_lse: also return the log of each row's sum of exponentials: float32 [batch, heads, queries].
        out_dtype: q's dtype by default; float32 for a partial result that `merge` will combine.
        deterministic: make the gradients bitwise repeatable, as `torch.use_deterministic_algorithms` also does.
        placement: attend across its ranks, which all make this call. The tensors and the results are this rank's
            shards. The entries of `indices` are global, and `mask` is the global one, bound to the placement.
        backend: "hopper", "triton" or "torch"; by default the fastest that can serve the call.

    Returns:
        The output, [batch, queries, heads, v_dim], or (output, lse).
    """
    q, k, v = autocast(q), autocast(k), None if v is None else autocast(v)
    check_inputs(q, k, v)
    check_indices(indices, q, k)
    check_sinks(sinks, q)
    if mask is not None:
        check_mask(mask, q, k, None)
    q, options = resolved(Options(scale, v_dim, block, out_dtype, deterministic, backend), q, k, v)  # type: ignore[arg-type]
    # As in `attention`, a merge adds the sinks where the LSE without them is needed.
    sinks_later = sinks is not None and (bool(return_lse) or options.out_dtype != q.dtype)
    own_sinks = None if sinks is None or sinks_later else sinks.to(wide_dtype(q.dtype))
    own_options = options._replace(out_dtype=wide_dtype(q.dtype)) if sinks_later else options

    plan = None if mask is None else complete(mask, False, q.shape[1], k.shape[1], q.device)._plan
    data, span_count = (None, 0) if plan is None else (plan.data, plan.span_count)
    out, lse = attend(q, k, v, own_sinks, indices, data, span_count, own_options)
    if sinks_later:
        out = merge([out], [lse], sinks=sinks)[0].to(options.out_dtype)
    return (out, lse.float()) if return_lse else out
