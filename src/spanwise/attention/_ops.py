"""The registered ops `spanwise::attention` and `spanwise::attention_backward`, and the autograd rule between them."""

import functools
from typing import Any

import torch
from torch import Tensor

from spanwise.attention._backends import Kernels
from spanwise.attention._checks import check_no_tangent
from spanwise.attention._problem import NO_PLAN, Backend, Gradients, Partial, Passes, Problem
from spanwise.attention._transforms import fold, is_differentiating, sample_by_sample, transformable, unfold
from spanwise.masks._plan import Plan
from spanwise.platform._choice import Needs, choose, target_for
from spanwise.platform._direct import is_unobserved
from spanwise.platform._recording import Replayed, allocate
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
    causal: bool = False,
) -> tuple[Backend, Problem]:
    device = q.device
    needs = Needs(device, q.dtype, q.shape[3], v.shape[3], softcap is not None, dropout != 0, deterministic)
    target = target_for(choose(needs, backend), device)
    problem = Problem(q, k, v, plan, scale, softcap, dropout, seed, target, None, deterministic, causal)
    return Kernels(needs, backend), problem


def _allocate_result(q: Tensor, v: Tensor, out_dtype: torch.dtype) -> Partial:
    batch, q_len, heads, _ = q.shape
    out = allocate(q, batch, q_len, heads, v.shape[3], dtype=out_dtype)
    return Partial(out, allocate(q, batch, heads, q_len, dtype=wide_dtype(q.dtype)))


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
    grads = Gradients(*(allocate(x, *x.shape, dtype=x.dtype) for x in (q, k, v)))
    if q.numel() and k.numel():
        with made_current(q.device):
            delta = passes.backward(problem, Partial(out.contiguous(), lse.contiguous()), dout, dlse, grads)
    else:
        for grad in grads:
            grad.zero_()
        delta = torch.zeros_like(lse) if dlse is None else -dlse
    if sinks is None:
        return *grads, allocate(lse, 0, dtype=lse.dtype)
    weights = torch.where(lse == -torch.inf, 0, (sinks[:, None] - lse).exp())
    return *grads, -(weights * delta).sum((0, 2))


def fake_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    [out_dtype] = [x for x in options if isinstance(x, torch.dtype)]
    out, lse = _allocate_result(q, v, out_dtype)
    return out, lse


def fake_backward(
    q: Tensor, k: Tensor, v: Tensor, plan: Tensor, sinks: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dsinks = q.new_empty(0 if sinks is None else sinks.shape[0], dtype=wide_dtype(q.dtype))
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), dsinks


def _plan_of(data: Tensor | None, q: Tensor, k: Tensor, span_count: int) -> Plan:
    return Plan(NO_PLAN if data is None else data.contiguous(), q.shape[1], k.shape[1], span_count)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    span_count: int,
    scale: float,
    softcap: float | None,
    dropout: float,
    out_dtype: torch.dtype,
    deterministic: bool,
    backend: str | None,
    causal: bool = False,
) -> tuple[Tensor, Tensor]:
    """(out, lse). Unlike the public call's, this LSE includes the sinks.

    With no plan, `span_count` is 0 and `causal` says what is visible.
    """
    tiles = _plan_of(plan, q, k, span_count)
    kernels, problem = prepare(q, k, v, tiles, seed, scale, softcap, dropout, deterministic, backend, causal)
    return run_forward(kernels, problem, sinks, out_dtype)


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Tensor | None,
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
    causal: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and sinks. The last is empty if there are no sinks."""
    tiles = _plan_of(plan, q, k, span_count)
    kernels, problem = prepare(q, k, v, tiles, seed, scale, softcap, dropout, deterministic, backend, causal)
    return run_backward(kernels, problem, sinks, out, lse, dout, dlse)


_replayed_forward, _replayed_backward = Replayed(_forward), Replayed(_backward)
attention_op = torch.library.custom_op("spanwise::attention", _forward, mutates_args=())
attention_backward_op = torch.library.custom_op("spanwise::attention_backward", _backward, mutates_args=())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, span_count, scale, softcap, dropout, _, deterministic, backend, causal = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.options = (span_count, scale, softcap, dropout, deterministic, backend, causal)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, plan, sinks, seed, out, lse = ctx.saved_tensors
    check_no_tangent(dout, dlse)
    tensors = (q, k, v, plan, sinks, seed, out, lse, torch.zeros_like(out) if dout is None else dout, dlse)
    # With gradients on, the op is needed to refuse a second derivative.
    if not torch.is_grad_enabled() and is_unobserved(*tensors):
        dq, dk, dv, dsinks = _replayed_backward(tensors, ctx.options)
    else:
        backward = _transformable_backward if is_differentiating() else attention_backward_op
        dq, dk, dv, dsinks = backward(*tensors, *ctx.options)
    return dq, dk, dv, None, None if sinks is None else dsinks, *(None,) * 9


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _replayed_forward(inputs[:6], inputs[6:])
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_differentiate)


_apply = super(torch.autograd.Function, _Attention).apply
"""Past the wrapper that serves `torch.func`, whose calls take the op."""


def attend(*inputs: Any) -> tuple[Tensor, Tensor]:
    """`attention_op`, past the dispatcher where nothing could tell."""
    q, k, v, plan, sinks, seed = inputs[:6]
    if not is_unobserved(q, k, v, plan, sinks, seed):
        return (_transformable_forward if is_differentiating() else attention_op)(*inputs)
    has_leaf = q.requires_grad or k.requires_grad or v.requires_grad or (sinks is not None and sinks.requires_grad)
    if has_leaf and torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return _apply(*inputs)
    return _replayed_forward(inputs[:6], inputs[6:])


def refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("spanwise.attention has first derivatives only; its gradient cannot be differentiated")


def _vmap(op: Any, axes: tuple[int, ...], result_axes: tuple[int, ...], info: Any, mapped: Any, *inputs: Any) -> Any:
    """`axes` are those of the heads of the tensors that follow the seed."""
    (q, k, v, plan, sinks, seed, *rest), size = inputs, info.batch_size
    if seed is not None:
        # Which weights drop depends on the index of their head.
        return sample_by_sample(op, size, mapped, inputs)
    q, k, v = (fold(x, axis, 2, size) for x, axis in zip((q, k, v), mapped, strict=False))
    if plan is not None and (mapped[3] is not None or plan.shape[1] > 1):
        plan = fold(plan, mapped[3], 1, size)
        plan = plan.repeat_interleave(max(k.shape[2] // plan.shape[1], 1), 1)
    rest[: len(axes)] = (fold(*each, size) for each in zip(rest, mapped[6:], axes, strict=False))
    return unfold(op(q, k, v, plan, fold(sinks, mapped[4], 0, size), None, *rest), result_axes, size)


_transformable_forward = transformable(attention_op, _save, _differentiate)
_transformable_backward = transformable(attention_backward_op, lambda *_: None, refuse_second_derivative)

attention_op.register_vmap(functools.partial(_vmap, attention_op, (), (2, 1)))
attention_backward_op.register_vmap(functools.partial(_vmap, attention_backward_op, (2, 1, 2, 1), (2, 2, 2, 0)))
attention_op.register_fake(fake_forward)
attention_op.register_autograd(_differentiate, setup_context=_save)
attention_backward_op.register_fake(fake_backward)
attention_backward_op.register_autograd(refuse_second_derivative)
