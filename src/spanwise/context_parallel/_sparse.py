"""The registered ops `spanwise::sharded_sparse_attention` and its backward.

A selection is data on the device, so the host cannot tell which keys a rank needs without waiting. Each gathers all.
"""

import torch
from torch import Tensor

from spanwise._comm.link import Link
from spanwise._runtime.ops import Differentiable, Op
from spanwise.context_parallel._ops import TAGS, compare_compiled_calls, state_for
from spanwise.context_parallel._shard import Shard
from spanwise.sparse import _ops as local
from spanwise.sparse._checks import check_inputs
from spanwise.sparse._options import Options
from spanwise.sparse._problem import Problem

_ROUNDS = 8
"""In which a gradient returns. A round's two buffers each take this fraction of the whole gradient's memory."""


def _gather(link: Link, shard: Shard, x: Tensor) -> Tensor:
    """Every rank's [B, shard, ...] as [B, S, ...], in global order."""
    return link.start_gather(x.transpose(0, 1)).finish().transpose(0, 1).index_select(1, shard.slots)


def _reduce_scatter(link: Link, shard: Shard, whole: Tensor, dtype: torch.dtype) -> Tensor:
    """This rank's shard of the sum of every rank's [B, S, ...], which is rounded once.

    The owner adds the parts itself, since the order of a collective's own sum is not fixed.
    """
    ranks, length = link.world_size, shard.layout.shard
    own = whole.new_empty(whole.shape[0], length, *whole.shape[2:], dtype=dtype)
    if not own.numel():
        return own
    step = -(-length // _ROUNDS)
    for tokens, target in zip(shard.occupants.view(ranks, length).split(step, 1), own.split(step, 1), strict=True):
        outgoing, each = whole.transpose(0, 1).index_select(0, tokens.flatten()), [tokens.shape[1]] * ranks
        parts = link.start(outgoing, torch.empty_like(outgoing), each, each).finish()
        target.copy_(parts.unflatten(0, (ranks, -1)).sum(0).transpose(0, 1))
        del outgoing, parts
    # The padding's slots were sent token 0's gradient.
    own[:, len(shard.tokens) :] = 0
    return own


def _prepare(
    q: Tensor, k: Tensor, v: Tensor | None, indices: Tensor, placement: Tensor, mask: Tensor | None, options: Options
) -> tuple[Link, Shard, Problem]:
    """The problem has this rank's queries and all the keys."""
    state = state_for(placement, q)
    link, shard = state.link, state.shard(q.device)
    plan = None if mask is None else state.planned(mask, False, q.device).mask._plan
    # A back end that refuses does so before any transfer.
    problem = local.problem_of(q, k, v, indices, plan, options, shard.positions)
    k, v = _gather(link, shard, k), None if v is None else _gather(link, shard, v)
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
    dk = _reduce_scatter(link, shard, dk, k.dtype)
    return dq, dk, k.new_empty(0) if v is None else _reduce_scatter(link, shard, dv, v.dtype), dsinks


attend_sharded = Differentiable(
    Op("sharded_sparse_attention", _forward, local.fake_forward, tags=TAGS),
    Op("sharded_sparse_attention_backward", _backward, local.fake_backward, without=["out_dtype"], tags=TAGS),
    inputs=("q", "k", "v", "sinks"),
    handles=("placement", "mask"),
)
