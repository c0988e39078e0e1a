"""The registered ops `spanwise::attention` and `spanwise::attention_backward`, and the autograd rule between them."""

from typing import Any

import torch
from torch import Tensor

from spanwise.attention._backends import Kernels
from spanwise.attention._problem import Backend, Gradients, Partial, Passes, Problem
from spanwise.masks._plan import Plan
from spanwise.platform._choice import Needs, choose, target_for
from spanwise.platform._target import made_current


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums, and of the op's LSE."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    seed: Tensor | None,
    scale: float,
    softcap: float | None,
    dropout: float,
    deterministic: bool,
    backend: str | None,
) -> tuple[Backend, Problem]:
    needs = Needs(q.device, q.dtype, q.shape[3], v.shape[3], softcap is not None, dropout != 0, deterministic)
    target = target_for(choose(needs, backend), q.device)
    problem = Problem(q, k, v, plan, scale, softcap, dropout, seed, target, deterministic=deterministic)
    return Kernels(needs, backend), problem


def _allocate_result(q: Tensor, v: Tensor, out_dtype: torch.dtype) -> Partial:
    batch, q_len, heads, _ = q.shape
    out = q.new_empty(batch, q_len, heads, v.shape[3], dtype=out_dtype)
    return Partial(out, q.new_empty(batch, heads, q_len, dtype=wide_dtype(q.dtype)))


def run_forward(
    passes: Passes, problem: Problem, sinks: Tensor | None, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    q, k, v = problem.q, problem.k, problem.v
    result = _allocate_result(q, v, out_dtype)
    if q.numel() and k.numel():
        with made_current(q.device):
            passes.forward(problem, result, None if sinks is None else sinks.contiguous())
    else:
        result.out.zero_()
        result.lse[:] = -torch.inf if sinks is None else sinks[:, None]
    return result.out, result.lse


def run_backward(
    passes: Passes, problem: Problem, sinks: Tensor | None, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, k, v = problem.q, problem.k, problem.v
    if dout.dtype != q.dtype:
        # A padding row's finite gradient could round to infinity, and 0 * inf is NaN.
        dout = dout.masked_fill((lse == -torch.inf).mT[..., None], 0).to(q.dtype)
    grads = Gradients(q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape))
    if q.numel() and k.numel():
        with made_current(q.device):
            delta = passes.backward(problem, Partial(out.contiguous(), lse.contiguous()), dout, dlse, grads)
    else:
        for grad in grads:
            grad.zero_()
        delta = torch.zeros_like(lse) if dlse is None else -dlse
    if sinks is None:
        return *grads, lse.new_empty(0)
    weights = torch.where(lse == -torch.inf, 0, (sinks[:, None] - lse).exp())
    return *grads, -(weights * delta).sum((0, 2))


def fake_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    *_, out_dtype, _, _ = options
    out, lse = _allocate_result(q, v, out_dtype)
    return out, lse


def fake_backward(
    q: Tensor, k: Tensor, v: Tensor, plan: Tensor, sinks: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dsinks = q.new_empty(0 if sinks is None else sinks.shape[0], dtype=wide_dtype(q.dtype))
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), dsinks


@torch.library.custom_op("spanwise::attention", mutates_args=())
def attention_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Tensor,
    sinks: Tensor | None,
    seed: Tensor | None,
    span_count: int,
    scale: float,
    softcap: float | None,
    dropout: float,
    out_dtype: torch.dtype,
    deterministic: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    """(out, lse). Unlike the public call's, this LSE includes the sinks."""
    tiles = Plan(plan.contiguous(), q.shape[1], k.shape[1], span_count)
    kernels, problem = prepare(q, k, v, tiles, seed, scale, softcap, dropout, deterministic, backend)
    return run_forward(kernels, problem, sinks, out_dtype)


@torch.library.custom_op("spanwise::attention_backward", mutates_args=())
def attention_backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Tensor,
    sinks: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    span_count: int,
    scale: float,
    softcap: float | None,
    dropout: float,
    deterministic: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and sinks. The last is empty if there are no sinks."""
    tiles = Plan(plan.contiguous(), q.shape[1], k.shape[1], span_count)
    kernels, problem = prepare(q, k, v, tiles, seed, scale, softcap, dropout, deterministic, backend)
    return run_backward(kernels, problem, sinks, out, lse, dout, dlse)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, span_count, scale, softcap, dropout, _, deterministic, backend = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.options = (span_count, scale, softcap, dropout, deterministic, backend)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, plan, sinks, seed, out, lse = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    dq, dk, dv, dsinks = attention_backward_op(q, k, v, plan, sinks, seed, out, lse, dout, dlse, *ctx.options)
    return dq, dk, dv, None, None if sinks is None else dsinks, *(None,) * 8


def refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("spanwise.attention has first derivatives only; its gradient cannot be differentiated")


attention_op.register_fake(fake_forward)
attention_op.register_autograd(_differentiate, setup_context=_save)
attention_backward_op.register_fake(fake_backward)
attention_backward_op.register_autograd(refuse_second_derivative)
