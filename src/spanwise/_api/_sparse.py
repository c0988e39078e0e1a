"""`sparse_attention`, on one device or across a placement's ranks."""

import functools
from typing import Literal, overload

import torch
from torch import Tensor

from spanwise._api._on_mesh import sparse_attention_on_mesh
from spanwise._api._shards import as_given, check_own_tokens, handle_of, padded_shards
from spanwise._api._sinks import merge_sinks, route_sinks
from spanwise._core.checks import is_dtensor
from spanwise._core.dtypes import autocast
from spanwise.attention._checks import check_mask
from spanwise.context_parallel._placement import Placement
from spanwise.context_parallel._sparse import attend_sharded
from spanwise.masks._mask import Mask, plan_arguments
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

    It takes DTensors as `attention` does.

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
            Queries and keys are the same tokens, and every rank gathers all the keys.
        backend: "hopper", "triton" or "torch"; by default the fastest that can serve the call.

    Returns:
        The output, [batch, queries, heads, v_dim], or (output, lse).
    """
    q, k, v = autocast(q), autocast(k), None if v is None else autocast(v)
    given, options = q, Options(scale, v_dim, block, out_dtype, deterministic, backend)  # type: ignore[arg-type]
    if is_dtensor(q):
        call = functools.partial(sparse_attention, return_lse=return_lse, **options._asdict())
        return sparse_attention_on_mesh(call, q, k, v, indices, mask, sinks, placement)
    if placement is not None:
        shards = {"q": q, "k": k, "v": v, "indices": indices}
        q, k, v, indices = padded_shards("sparse_attention", placement, mask, options, shards, sinks=sinks)
    check_inputs(q, k, v)
    if placement is not None:
        check_own_tokens(q, k, placement)
    check_indices(indices, q, k)
    if mask is not None:
        check_mask(mask, q, k, None if placement is None else placement.length)
    q, options = resolved(options, q, k, v)
    own_sinks, sinks_later, own_options = route_sinks(sinks, q, options, return_lse)

    if placement is not None:
        bound, is_compiled = handle_of(mask), torch.compiler.is_compiling()
        out, lse = attend_sharded(
            q, k, v, own_sinks, indices, placement._handle, bound, is_compiled, sinks_later, own_options
        )
    else:
        out, lse = attend(q, k, v, own_sinks, indices, *plan_arguments(mask, q.device), own_options)
    if sinks_later:
        out = merge_sinks(out, lse, sinks, options.out_dtype)
    if placement is not None:
        out, lse = as_given(placement, out, lse, given)
    return (out, lse.float()) if return_lse else out
