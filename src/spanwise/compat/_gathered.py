"""Attention of a rank's queries over all the ranks' keys, where each rank knows only its own rows of the mask."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.attention import _ops as local
from spanwise.attention._checks import check_no_tangent
from spanwise.attention._problem import Backend, Gradients, Origin, Partial, Problem, Stage, allocate_keys, split_keys
from spanwise.collectives._group import link_for
from spanwise.context_parallel._link import Link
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
        if problem.dropout:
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
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Tensor,
    seed: Tensor | None,
    group: str,
    span_count: int,
    scale: float,
    dropout: float,
    deterministic: bool,
) -> tuple[_Gathered, Problem]:
    link = link_for(group, "query", q)
    link.compare("flashmask_attention", query=q, key=k, value=v)
    tiles = Plan(plan.contiguous(), q.shape[1], link.world_size * k.shape[1], span_count)
    kernels, problem = local.prepare(q, k, v, tiles, seed, scale, None, dropout, deterministic, None)
    return _Gathered(kernels, link), problem


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor plan, Tensor? seed, "
    "str group, SymInt span_count, float scale, float dropout, bool deterministic"
)
"""Those of `_prepare`."""


@torch.library.custom_op("spanwise::gathered_attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def gathered_attention_op(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return local.run_forward(*_prepare(q, *arguments), None, q.dtype)


@torch.library.custom_op(
    "spanwise::gathered_attention_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
)
def _backward_op(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    return local.run_backward(*_prepare(*arguments), None, out, lse, dout, dlse)[:3]


@gathered_attention_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return local.fake_forward(q, k, v, q.dtype, False, None)


@_backward_op.register_fake
def _(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    check_no_tangent(dout, dlse)
    out, lse, *tensors = ctx.saved_tensors
    grads = _backward_op(out, lse, torch.zeros_like(out) if dout is None else dout, dlse, *tensors, *ctx.options)
    return *grads, *(None,) * 7


gathered_attention_op.register_autograd(_differentiate, setup_context=_save)
_backward_op.register_autograd(local.refuse_second_derivative)
