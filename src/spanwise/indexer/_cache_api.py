"""The public calls on the indexer's paged cache."""

import torch
from torch import Tensor

from spanwise._core.checks import check_layout, is_readable, refuse
from spanwise._core.dtypes import wide_dtype
from spanwise._kernels.cache_calls import given
from spanwise._kernels.page_checks import INTEGERS, check_lengths, check_positions, check_tensors, check_writable
from spanwise._kernels.sharding import Sharding
from spanwise._kernels.torch_fp8 import E4M3
from spanwise._runtime.eager import is_unobserved
from spanwise.indexer import _checks, _select_ops
from spanwise.indexer._problem import SelectOptions
from spanwise.platform._choice import BackendName, check_backend


def select_slots(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    topk: int,
    *,
    backend: BackendName | None = None,
) -> Tensor:
    """`select_keys` over a paged cache, for each sequence's newest tokens.

    Args:
        q: [batch, new tokens, heads, dim], in a float dtype or e4m3.
        cache: uint8 [pages, page_size, 1, dim + 4], as `indexer_append` writes it.
        weights: [batch, new tokens, heads], with q's scales folded in.
        block_table: int [batch, pages of a sequence]. Entries past a sequence's length may hold anything.
        lengths: int [batch]. They include the new tokens, each of which sees itself and what comes before it. Or
            [batch, new tokens]: how many keys each token sees, as for compressed keys.
        backend: "hopper", "triton" or "torch"; by default the fastest that can serve the call.

    Returns:
        int32 [batch, new tokens, topk]: each selected key's `page * page_size + offset`, in the sequence's order, then
        -1. They are `mla_sparse`'s indices, for a cache with the same page size and block table.
    """
    check_tensors(q=q, cache=cache, weights=weights, block_table=block_table, lengths=lengths)
    q = _checks.autocast_floats(q)
    _checks.check_queries("q", q, weights, _checks.FLOATS_AND_FP8)
    cache, longest = _checks.cache_as_bytes(cache, "q", q), lengths
    if lengths.ndim == 2:
        check_layout("lengths", lengths, INTEGERS, batch=q.shape[0], tokens=q.shape[1])
        longest = lengths.new_empty(q.shape[0])
        if is_readable(lengths):
            refuse("lengths", lengths, lengths < 0, "it must be at least 0")
            longest = torch.nn.functional.pad(lengths, (0, 1)).amax(1)
    check_lengths(longest, block_table, cache, q.shape[0], Sharding())
    check_backend(backend, "indexer")
    options = SelectOptions(_checks.check_topk(topk), backend)
    return _select_ops.select_slots_op(q, cache, weights.to(wide_dtype(q.dtype)), block_table, lengths, options)


def indexer_append(
    cache: Tensor,
    k: Tensor,
    block_table: Tensor,
    positions: Tensor,
    *,
    k_scale: Tensor | None = None,
    backend: BackendName | None = None,
) -> None:
    """Writes an indexer's keys into its paged cache.

    Args:
        cache: uint8 [pages, page_size, 1, dim + 4]. A page holds its tokens' e4m3 values, then their float32 scales.
        k: [batch, tokens, dim]. Floats are quantised by `hadamard_quantize`'s rule, with no rotation. e4m3 is stored.
        block_table: int [batch, pages of a sequence].
        positions: int [batch, tokens]: each token's place in its sequence. A negative one is skipped.
        k_scale: [batch, tokens] or [batch, tokens, 1]: the scales of an e4m3 k.
    """
    check_tensors(cache=cache, k=k, block_table=block_table, positions=positions, **given(k_scale=k_scale))
    check_layout("k", k, _checks.FLOATS_AND_FP8, batch=None, tokens=None, dim=None)
    if (k.dtype == E4M3) != (k_scale is not None):
        raise ValueError(f"k is {k.dtype}; pass k_scale with an e4m3 k, and with no other")
    k_scale, as_bytes = _checks.scales_of(k_scale, k), _checks.cache_as_bytes(cache, "k", k)
    check_writable("cache", as_bytes)
    check_layout("block_table", block_table, INTEGERS, batch=k.shape[0], pages=None)
    check_layout("positions", positions, INTEGERS, batch=k.shape[0], tokens=k.shape[1])
    check_backend(backend, "indexer")
    check_positions(positions, block_table, as_bytes, Sharding())
    if is_unobserved(cache, k, k_scale, block_table, positions):
        _select_ops.append(as_bytes, k, k_scale, block_table, positions, backend)
        torch.autograd.graph.increment_version(cache)
    else:
        _select_ops.append_op(as_bytes, k, k_scale, block_table, positions, backend)
