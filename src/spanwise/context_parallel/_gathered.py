"""Attention of a rank's queries over all the ranks' keys, where each rank knows only its own rows of the mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._comm.group import link_for
from spanwise._comm.link import Link
from spanwise._runtime.ops import Differentiable, Op
from spanwise.attention import _ops as local
from spanwise.attention._options import Options
from spanwise.attention._problem import Backend, Gradients, Origin, Partial, Problem, Stage, allocate_keys, split_keys
from spanwise.masks._plan import Plan


class _Gathered(NamedTuple):
    """Has a back end's `forward` and `backward`, for a problem with this rank's K and V and a plan of all the keys."""

    kernels: Backend
    link: Link

    def _with_all_keys(self, problem: Problem) -> Problem:
        q, k, v = problem.q, problem.k, problem.v
        own = allocate_keys(k, v, k.shape[1], k.dtype)
        for target, source in zip(split_keys(own, k, v), (k, v), strict=True):
            target.copy_(source)
        k, v = split_keys(self.link.start_gather(own).finish(), k, v)
        origin = None
        if problem.options.dropout:
            counts = (q.shape[2], q.shape[1], k.shape[1])
            heads, rows, keys = (torch.arange(count, dtype=torch.int32, device=q.device) for count in counts)
            origin = Origin(heads, rows + self.link.rank * q.shape[1], keys)
        return problem._replace(k=k, v=v, origin=origin)

    def forward(self, problem: Problem, result: Partial, sinks: Tensor | None) -> None:
        self.kernels.forward(self._with_all_keys(problem), result, sinks)

    def backward(
        self, problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None, grads: Gradients
    ) -> Tensor:
        """Keys are gathered again, since saving them would undo the sharding. dK and dV are rounded after their sum."""
        k, v, ranks = problem.k, problem.v, self.link.world_size
        sums = allocate_keys(k, v, ranks * k.shape[1], result.lse.dtype)
        delta = self.kernels.backward_in_stages(
            [Stage(self._with_all_keys(problem), sums)], result, dout, dlse, grads.q
        )
        each = [k.shape[1]] * ranks
        parts = self.link.start(sums, torch.empty_like(sums), each, each).finish()
        for grad, total in zip(grads[1:], split_keys(parts.unflatten(0, (ranks, -1)).sum(0), k, v), strict=True):
            grad.copy_(total)
        return delta


def _prepare(
    q: Tensor, k: Tensor, v: Tensor, plan: Tensor, seed: Tensor | None, group: str, span_count: int, options: Options
) -> tuple[_Gathered, Problem]:
    link = link_for(group, "query", q)
    link.compare("flashmask_attention", query=q, key=k, value=v)
    tiles = Plan(plan.contiguous(), q.shape[1], link.world_size * k.shape[1], span_count)
    kernels, problem = local.prepare(q, k, v, tiles, seed, options)
    return _Gathered(kernels, link), problem


def _forward(
    q: Tensor, k: Tensor, v: Tensor, plan: Tensor, seed: Tensor | None, group: str, span_count: int, options: Options
) -> tuple[Tensor, Tensor]:
    return local.run_forward(*_prepare(q, k, v, plan, seed, group, span_count, options), None)


def _backward(
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Tensor,
    seed: Tensor | None,
    group: str,
    span_count: int,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    passes, problem = _prepare(q, k, v, plan, seed, group, span_count, options)
    return local.run_backward(passes, problem, None, out, lse, dout, dlse)[:3]


# Paddle's call has none of these.
_WITHOUT = ("softcap", "out_dtype", "backend")

attend_gathered = Differentiable(
    Op("gathered_attention", _forward, local.fake_forward, without=_WITHOUT),
    Op("gathered_attention_backward", _backward, lambda **given: local.fake_backward(**given)[:3], without=_WITHOUT),
    inputs=("q", "k", "v"),
)
