"""The registered ops `spanwise::sharded_select_keys`, `spanwise::sharded_indexer_loss` and its backward."""

from torch import Tensor

from spanwise._comm.link import Link
from spanwise._core.checks import check_slot_count
from spanwise._runtime.ops import Differentiable, Op
from spanwise.attention._options import shared_by_ranks
from spanwise.context_parallel._all_keys import gather, reduce_scatter
from spanwise.context_parallel._ops import TAGS, compare_calls, state_for
from spanwise.context_parallel._shard import Shard
from spanwise.indexer import _loss_ops, _select_ops
from spanwise.indexer._backends import loss_needs
from spanwise.indexer._problem import KeySearch, Loss, LossOptions, SelectOptions
from spanwise.masks._plan import Plan
from spanwise.platform._choice import choose


def _look_up(placement: Tensor, mask: Tensor | None, q: Tensor) -> tuple[Link, Shard, Plan | None]:
    state = state_for(placement, q)
    return state.link, state.shard(q.device), None if mask is None else state.planned(mask, False, q.device).mask._plan


def _shaped_as_whole(shard: Shard, x: Tensor) -> Tensor:
    """What `gather` would return, for code that reads only its shape."""
    return x[:, :1].expand(-1, shard.layout.length, *x.shape[2:])


def _select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    k_scale: Tensor | None,
    placement: Tensor,
    mask: Tensor | None,
    is_compiled: bool,
    options: SelectOptions,
) -> Tensor:
    """`spanwise::select_keys` on one rank's tokens. `placement` and `mask` are handles."""
    if is_compiled:
        compare_calls(placement, "select_keys", mask, q=q, k=k, k_scale=k_scale, **shared_by_ranks(options))
    link, shard, plan = _look_up(placement, mask, q)
    # Whatever is refused is refused before any transfer.
    _select_ops.check_served(q, k, options)
    check_slot_count("k", _shaped_as_whole(shard, k))
    k, k_scale = gather(link, shard, k), None if k_scale is None else gather(link, shard, k_scale)
    return _select_ops.run_search(KeySearch(q, k, weights, k_scale, plan, shard.positions), options)


select_keys_sharded = Op("sharded_select_keys", _select_keys, _select_ops.fake_selection, tags=TAGS)


def _forward(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    k: Tensor,
    indices: Tensor | None,
    lse: Tensor | None,
    other_lse: Tensor | None,
    placement: Tensor,
    mask: Tensor | None,
    is_compiled: bool,
    options: LossOptions,
) -> tuple[Tensor, Tensor]:
    """`spanwise::indexer_loss` on one rank's tokens. `placement` and `mask` are handles."""
    if is_compiled:
        facts = {"index_q": index_q, "q": q, "k": k, "indices": indices, "lse": lse, "other_lse": other_lse}
        compare_calls(placement, "indexer_loss", mask, **facts, **shared_by_ranks(options))
    link, shard, plan = _look_up(placement, mask, q)
    problem = Loss(index_q, index_k, weights, q, k, indices, lse, other_lse, plan, shard.positions, options)
    # Whatever is refused is refused before any transfer.
    choose(loss_needs(problem), options.backend)
    check_slot_count("index_k", _shaped_as_whole(shard, index_k))
    return _loss_ops.run_forward(problem._replace(index_k=gather(link, shard, index_k), k=gather(link, shard, k)))


def _backward(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    k: Tensor,
    indices: Tensor | None,
    lse: Tensor | None,
    other_lse: Tensor | None,
    placement: Tensor,
    mask: Tensor | None,
    dscores: Tensor,
    dlosses: Tensor,
    options: LossOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keys are gathered again, since saving them would undo the sharding."""
    link, shard, plan = _look_up(placement, mask, q)
    # The attention's keys, which are the wider, serve only to find the scores' gradients.
    k = _shaped_as_whole(shard, k) if dscores.numel() else gather(link, shard, k)
    keys = gather(link, shard, index_k)
    problem = Loss(index_q, keys, weights, q, k, indices, lse, other_lse, plan, shard.positions, options)
    dq, dk, dweights = _loss_ops.run_backward(problem, dscores, dlosses)
    # The gathered keys make room for the transfers' buffers.
    del problem, keys, k
    return dq, reduce_scatter(link, shard, dk, index_k.dtype), dweights


find_losses_sharded = Differentiable(
    Op("sharded_indexer_loss", _forward, _loss_ops.fake_forward, tags=TAGS),
    Op("sharded_indexer_loss_backward", _backward, _loss_ops.fake_backward, tags=TAGS),
    inputs=("index_q", "index_k", "weights"),
    handles=("placement", "mask"),
    results=_loss_ops.RESULTS,
)
