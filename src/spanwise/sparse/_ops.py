"""The registered ops `spanwise::sparse_attention` and `spanwise::sparse_attention_backward`."""

from typing import Any

import torch
from torch import Tensor

from spanwise._core.dtypes import wide_dtype
from spanwise._kernels.torch_backward import sink_gradient
from spanwise._runtime.ops import Differentiable, Op
from spanwise._selections.selection import plan_of
from spanwise.masks._plan import Plan
from spanwise.platform._choice import choose
from spanwise.sparse._backends import needs_of, run
from spanwise.sparse._options import Options
from spanwise.sparse._problem import Gradients, Problem, Result


def problem_of(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    indices: Tensor,
    plan: Plan | None,
    options: Options,
    positions: Tensor | None = None,
) -> Problem:
    problem = Problem(q, k, v, indices[:, :, None] if indices.ndim == 3 else indices, plan, positions, options)
    choose(needs_of(problem), options.backend)
    return problem


def _has_work(problem: Problem) -> bool:
    return bool(problem.q.numel() and problem.k.numel() and problem.indices.numel())


def fake_forward(q: Tensor, options: Options, **others: Any) -> tuple[Tensor, Tensor]:
    batch, q_len, heads, _ = q.shape
    out = q.new_empty(batch, q_len, heads, options.v_dim, dtype=options.out_dtype)
    return out, q.new_empty(batch, heads, q_len, dtype=wide_dtype(q.dtype))


def fake_backward(
    q: Tensor, k: Tensor, v: Tensor | None, sinks: Tensor | None, **others: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dsinks = q.new_empty(0 if sinks is None else sinks.shape[0], dtype=wide_dtype(q.dtype))
    return q.new_empty(q.shape), k.new_empty(k.shape), k.new_empty(0 if v is None else v.shape), dsinks


def run_forward(problem: Problem, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    out, lse = fake_forward(problem.q, problem.options)
    result = Result(out, lse.new_empty(out.shape[:3]))
    if _has_work(problem):
        run(
            problem,
            lambda backend, given: backend.forward(given, result, None if sinks is None else sinks.contiguous()),
        )
    else:
        out.zero_()
        result.lse[:] = -torch.inf if sinks is None else sinks
    return out, lse.copy_(result.lse.mT)


def run_backward(
    problem: Problem,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    key_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and sinks, empty for what is None. `key_dtype` is for k's and v's."""
    q, k, v = problem.q, problem.k, problem.v
    result, dlse = Result(out.contiguous(), lse.mT.contiguous()), None if dlse is None else dlse.mT.contiguous()
    dq, dk, dv = q.new_empty(q.shape), *(k.new_empty(0 if x is None else x.shape, dtype=key_dtype) for x in (k, v))
    if _has_work(problem):
        grads = Gradients(dq, dk, None if v is None else dv)
        delta = run(problem, lambda backend, given: backend.backward(given, result, dout, dlse, grads))
    else:
        for grad in (dq, dk, dv):
            grad.zero_()
        delta = torch.zeros_like(result.lse) if dlse is None else -dlse
    return dq, dk, dv, lse.new_empty(0) if sinks is None else sink_gradient(sinks, lse, delta.mT)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    sinks: Tensor | None,
    indices: Tensor,
    plan: Tensor | None,
    span_count: int,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """(out, lse). Unlike the public call's, this LSE includes the sinks."""
    return run_forward(problem_of(q, k, v, indices, plan_of(plan, q, k, span_count), options), sinks)


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    sinks: Tensor | None,
    indices: Tensor,
    plan: Tensor | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    span_count: int,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    problem = problem_of(q, k, v, indices, plan_of(plan, q, k, span_count), options)
    return run_backward(problem, sinks, out, lse, dout, dlse)


attend = Differentiable(
    Op("sparse_attention", _forward, fake_forward),
    Op("sparse_attention_backward", _backward, fake_backward, without=["out_dtype"]),
    inputs=("q", "k", "v", "sinks"),
)
attend.forward.map_sample_by_sample()
attend.backward.map_sample_by_sample()
