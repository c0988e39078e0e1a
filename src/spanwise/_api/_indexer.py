"""`select_keys` and `indexer_loss`, on one device or across a placement's ranks."""

import torch
from torch import Tensor

from spanwise._api._shards import check_own_tokens, handle_of, padded_shards
from spanwise._comm.group import needs_gradient
from spanwise._core.checks import check_layout, check_on_one_device, check_sinks, scale_or_default, with_positive_scale
from spanwise._core.dtypes import FLOATS, wide_dtype
from spanwise._kernels.cache_calls import given
from spanwise._kernels.page_checks import INTEGERS
from spanwise.attention._checks import check_mask
from spanwise.context_parallel._indexer import find_losses_sharded, select_keys_sharded
from spanwise.context_parallel._placement import Placement
from spanwise.indexer import _checks
from spanwise.indexer._loss_ops import find_losses
from spanwise.indexer._problem import LossOptions, SelectOptions
from spanwise.indexer._select_ops import select_keys_op
from spanwise.masks._mask import Mask, plan_arguments
from spanwise.platform._choice import BackendName, check_backend


def select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    mask: Mask | None = None,
    *,
    k_scale: Tensor | None = None,
    placement: Placement | None = None,
    backend: BackendName | None = None,
) -> Tensor:
    """Each query's best `topk` visible keys, by the score `k_scale[key] * sum_h weights[h] * relu(q[h] . k[key])`.

    Args:
        q: [batch, queries, heads, dim], in a float dtype or e4m3, with any strides.
        k: [batch, keys, dim], in q's dtype, unless one of them is e4m3.
        weights: [batch, queries, heads], of either sign. Fold q's scales, and any other, into them.
        mask: with one head. Nothing is causal unless it is.
        k_scale: [batch, keys] or [batch, keys, 1].
        placement: select across its ranks, as in `sparse_attention`. The result is this rank's, and its keys global.
        backend: "hopper", "triton" or "torch"; by default the fastest that can serve the call.

    Returns:
        int32 [batch, queries, topk]: the keys in rising order, then -1 if a row sees too few. A tie goes to the lower
        key, and a NaN score beats every number. There is no gradient.
    """
    q, k = _checks.autocast_floats(q), _checks.autocast_floats(k)
    given_q = q
    if placement is not None:
        shards = {"q": q, "k": k, "weights": weights, "k_scale": k_scale}
        # There is no backward, so the ranks may differ in what needs a gradient.
        with torch.no_grad():
            q, k, weights, k_scale = padded_shards("select_keys", placement, mask, SelectOptions(topk, backend), shards)
    check_on_one_device(q=q, k=k, weights=weights, **given(k_scale=k_scale))
    _checks.check_queries("q", q, weights, _checks.FLOATS_AND_FP8)
    _checks.check_keys("k", k, q, _checks.FLOATS_AND_FP8)
    dtype = _checks.product_dtype(q, k)
    k_scale = _checks.scales_of(k_scale, k, dtype)
    _check_tokens(q, k, "k", mask, placement)
    check_backend(backend, "indexer")
    options = SelectOptions(_checks.check_topk(topk), backend)
    tensors = (q.detach(), k.detach(), weights.detach().to(wide_dtype(dtype)), k_scale)
    if placement is None:
        return select_keys_op(*tensors, *plan_arguments(mask, q.device), options)
    keys = select_keys_sharded(*tensors, placement._handle, handle_of(mask), torch.compiler.is_compiling(), options)
    return placement._as_given(keys, 1, -1, given_q.shape[1])


def indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    k: Tensor,
    indices: Tensor | None = None,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    lse: Tensor | None = None,
    window_lse: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    placement: Placement | None = None,
    backend: BackendName | None = None,
) -> Tensor:
    """Each row's `KL(p || softmax(scores))` over its selected keys. A row that sees none gives 0.

    The scores are `select_keys`'s. `p` is the attention's weights on those keys, summed over heads and scaled to sum
    to 1. Only `index_q`, `index_k` and `weights` get gradients.

    Args:
        index_q, index_k, weights: as `select_keys` takes q, k and the weights, but not in FP8.
        q, k: the attention's, as `sparse_attention` takes them, in `index_q`'s dtype.
        indices: int [batch, queries, n], as in `sparse_attention`. None is all the keys that a row sees.
        mask: with one head. It also hides selected keys.
        scale: the attention's; `q.shape[3] ** -0.5` by default.
        lse: [batch, heads, queries]: the attention's own, which saves a pass. It may count a window's keys too.
        window_lse: the same shape: that of other keys in the attention's softmax, which `lse` does not count.
        sinks: [heads]. With `window_lse`, they give less say in `p` to a head that attends elsewhere.
        deterministic: make the gradients bitwise repeatable, as `torch.use_deterministic_algorithms` also does.
        placement: as in `sparse_attention`. The tensors and the result are this rank's shards.
        backend: "hopper", "triton" or "torch"; by default the fastest that can serve the call.

    Returns:
        float32 [batch, queries].
    """
    index_q, index_k, q, k = (_checks.autocast_floats(x) for x in (index_q, index_k, q, k))
    given_q, is_training = q, needs_gradient(*(x for x in (index_q, index_k, weights) if isinstance(x, Tensor)))
    if placement is not None:
        shards = {"index_q": index_q, "index_k": index_k, "weights": weights, "q": q, "k": k, "indices": indices}
        asked = LossOptions(scale, is_training, deterministic, backend)  # type: ignore[arg-type]
        index_q, index_k, weights, q, k, indices, lse, window_lse = padded_shards(
            "indexer_loss", placement, mask, asked, shards | {"lse": lse, "window_lse": window_lse}, sinks=sinks
        )
    lses = given(lse=lse, window_lse=window_lse)
    check_on_one_device(index_q=index_q, index_k=index_k, weights=weights, q=q, k=k, **given(indices=indices), **lses)
    _checks.check_queries("index_q", index_q, weights, FLOATS)
    _checks.check_keys("index_k", index_k, index_q, FLOATS)
    _check_tokens(index_q, index_k, "index_k", mask, placement)
    _checks.check_attention(q, k, index_q, index_k)
    if indices is not None:
        check_layout("indices", indices, INTEGERS, batch=q.shape[0], queries=q.shape[1], n=None)
    for name, x in lses.items():
        check_layout(name, x, FLOATS, batch=q.shape[0], heads=q.shape[2], queries=q.shape[1])
    check_sinks(sinks, q)
    check_backend(backend, "indexer_loss")

    q, scale = with_positive_scale(q.detach(), scale_or_default(scale, q))
    deterministic = bool(deterministic) or torch.are_deterministic_algorithms_enabled()
    options, wide = LossOptions(scale, is_training, deterministic, backend), wide_dtype(q.dtype)
    lse, window_lse, sinks = (None if x is None else x.detach().to(wide) for x in (lse, window_lse, sinks))
    tensors = (index_q, index_k, weights.to(wide), q, k.detach(), indices, lse, _joined(window_lse, sinks, q))
    if placement is None:
        return find_losses(*tensors, *plan_arguments(mask, q.device), options)[0].float()
    bound, is_compiled = handle_of(mask), torch.compiler.is_compiling()
    losses, _ = find_losses_sharded(*tensors, placement._handle, bound, is_compiled, options)
    return placement._as_given(losses, 1, 0, given_q.shape[1]).float()


def _check_tokens(q: Tensor, k: Tensor, k_name: str, mask: Mask | None, placement: Placement | None) -> None:
    """Of the indexer's q and k."""
    if placement is not None:
        check_own_tokens(q, k, placement, k_name)
    if mask is not None:
        _checks.check_one_head(mask)
        check_mask(mask, q, k[:, :, None], None if placement is None else placement.length)


def _joined(window_lse: Tensor | None, sinks: Tensor | None, q: Tensor) -> Tensor | None:
    """The LSE of both."""
    if sinks is None:
        return window_lse
    by_row = sinks[:, None].expand(q.shape[0], -1, q.shape[1])
    return by_row if window_lse is None else torch.logaddexp(window_lse, by_row)
