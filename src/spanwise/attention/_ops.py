"""The registered ops `spanwise::attention` and `spanwise::attention_backward`."""

import functools
from typing import Any

import torch
from torch import Tensor

from spanwise._core.dtypes import wide_dtype
from spanwise._kernels.torch_backward import round_gradient, sink_gradient
from spanwise._runtime.device import made_current
from spanwise._runtime.ops import Differentiable, Op
from spanwise._runtime.transforms import (
    fold,
    sample_by_sample,
    unfold,
)
from spanwise.attention._backends import Kernels
from spanwise.attention._options import Options, needs_of
from spanwise.attention._problem import NO_PLAN, Alibi, Backend, Gradients, Partial, Passes, Problem
from spanwise.masks._plan import Plan
from spanwise.platform._choice import choose, target_for


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    seed: Tensor | None,
    options: Options,
    causal: bool = False,
    slopes: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Backend, Problem]:
    needs, alibi = needs_of(options, q, v), None if slopes is None else Alibi(slopes, positions)
    target = target_for(choose(needs, options.backend), q.device)
    return Kernels(needs, options.backend), Problem(q, k, v, plan, options, seed, target, None, causal, alibi)


def _allocate_result(q: Tensor, v: Tensor, options: Options) -> Partial:
    batch, q_len, heads, _ = q.shape
    out = q.new_empty(batch, q_len, heads, v.shape[3], dtype=options.out_dtype or q.dtype)
    return Partial(out, q.new_empty(batch, heads, q_len, dtype=wide_dtype(q.dtype)))


def run_forward(passes: Passes, problem: Problem, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    q, k, v = problem.q, problem.k, problem.v
    result = _allocate_result(q, v, problem.options)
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
        dout = round_gradient(dout, lse.mT, q.dtype)
    grads = Gradients(*(x.new_empty(x.shape) for x in (q, k, v)))
    if q.numel() and k.numel():
        with made_current(q.device):
            delta = passes.backward(problem, Partial(out.contiguous(), lse.contiguous()), dout, dlse, grads)
    else:
        for grad in grads:
            grad.zero_()
        delta = torch.zeros_like(lse) if dlse is None else -dlse
    return *grads, lse.new_empty(0) if sinks is None else sink_gradient(sinks, lse, delta)


def fake_forward(q: Tensor, v: Tensor, options: Options, **others: Any) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_result(q, v, options)
    return out, lse


def fake_backward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, **others: Any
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
    options: Options,
    causal: bool = False,
    slopes: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(out, lse). Unlike the public call's, this LSE includes the sinks.

    With no plan, `span_count` is 0 and `causal` says what is visible. The last two are an `Alibi`'s fields.
    """
    kernels, problem = prepare(q, k, v, _plan_of(plan, q, k, span_count), seed, options, causal, slopes, positions)
    return run_forward(kernels, problem, sinks)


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
    options: Options,
    causal: bool = False,
    slopes: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and sinks. The last is empty if there are no sinks."""
    kernels, problem = prepare(q, k, v, _plan_of(plan, q, k, span_count), seed, options, causal, slopes, positions)
    return run_backward(kernels, problem, sinks, out, lse, dout, dlse)


attend = Differentiable(
    Op("attention", _forward, fake_forward, is_traced=True),
    Op("attention_backward", _backward, fake_backward, without=["out_dtype"], is_traced=True),
    inputs=("q", "k", "v", "sinks"),
)


def _vmap(op: Any, axes: tuple[int, ...], result_axes: tuple[int, ...], info: Any, mapped: Any, *inputs: Any) -> Any:
    """`axes` are those of the heads of the tensors that follow the seed."""
    (q, k, v, plan, sinks, seed, *rest), size = inputs, info.batch_size
    if seed is not None or any(isinstance(x, Tensor) for x in rest[len(axes) :]):
        # Which weights drop depends on the index of their head, and so do ALiBi's slopes.
        return sample_by_sample(op, size, mapped, inputs)
    q, k, v = (fold(x, axis, 2, size) for x, axis in zip((q, k, v), mapped, strict=False))
    if plan is not None and (mapped[3] is not None or plan.shape[1] > 1):
        plan = fold(plan, mapped[3], 1, size)
        plan = plan.repeat_interleave(max(k.shape[2] // plan.shape[1], 1), 1)
    rest[: len(axes)] = (fold(*each, size) for each in zip(rest, mapped[6:], axes, strict=False))
    return unfold(op(q, k, v, plan, fold(sinks, mapped[4], 0, size), None, *rest), result_axes, size)


for _op, _axes in ((attend.forward, ((), (2, 1))), (attend.backward, ((2, 1, 2, 1), (2, 2, 2, 0)))):
    _op.registered.register_vmap(functools.partial(_vmap, _op.registered, *_axes))
