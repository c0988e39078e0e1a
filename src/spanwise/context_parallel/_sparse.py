"""The registered ops `spanwise::sharded_sparse_attention` and its backward."""

from torch import Tensor

from spanwise._comm.link import Link
from spanwise._runtime.ops import Differentiable, Op
from spanwise.context_parallel._all_keys import gather, reduce_scatter
from spanwise.context_parallel._ops import TAGS, compare_compiled_calls, state_for
from spanwise.context_parallel._shard import Shard
from spanwise.sparse import _ops as local
from spanwise.sparse._checks import check_inputs
from spanwise.sparse._options import Options
from spanwise.sparse._problem import Problem


def _prepare(
    q: Tensor, k: Tensor, v: Tensor | None, indices: Tensor, placement: Tensor, mask: Tensor | None, options: Options
) -> tuple[Link, Shard, Problem]:
    """The problem has this rank's queries and all the keys."""
    state = state_for(placement, q)
    link, shard = state.link, state.shard(q.device)
    plan = None if mask is None else state.planned(mask, False, q.device).mask._plan
    # A back end that refuses does so before any transfer.
    problem = local.problem_of(q, k, v, indices, plan, options, shard.positions)
    k, v = gather(link, shard, k), None if v is None else gather(link, shard, v)
    # The limit on a batch's keys is on all of them.
    check_inputs(q, k, v)
    return link, shard, problem._replace(k=k, v=v)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    sinks: Tensor | None,
    indices: Tensor,
    placement: Tensor,
    mask: Tensor | None,
    is_compiled: bool,
    sinks_later: bool,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """`spanwise::sparse_attention` on one rank's tokens. The other arguments are `spanwise::sharded_attention`'s."""
    if is_compiled:
        has_sinks = sinks_later or sinks is not None
        compare_compiled_calls(placement, "sparse_attention", mask, options, has_sinks, q=q, k=k, v=v, indices=indices)
    _, _, problem = _prepare(q, k, v, indices, placement, mask, options)
    return local.run_forward(problem, sinks)


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    sinks: Tensor | None,
    indices: Tensor,
    placement: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Keys are gathered again, since saving them would undo the sharding."""
    link, shard, problem = _prepare(q, k, v, indices, placement, mask, options)
    dq, dk, dv, dsinks = local.run_backward(problem, sinks, out, lse, dout, dlse, key_dtype=lse.dtype)
    # The gathered keys make room for the transfers' buffers.
    del problem
    dk = reduce_scatter(link, shard, dk, k.dtype)
    return dq, dk, k.new_empty(0) if v is None else reduce_scatter(link, shard, dv, v.dtype), dsinks


attend_sharded = Differentiable(
    Op("sharded_sparse_attention", _forward, local.fake_forward, tags=TAGS),
    Op("sharded_sparse_attention_backward", _backward, local.fake_backward, without=["out_dtype"], tags=TAGS),
    inputs=("q", "k", "v", "sinks"),
    handles=("placement", "mask"),
)
