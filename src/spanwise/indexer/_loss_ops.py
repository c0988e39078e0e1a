"""The registered ops `spanwise::indexer_loss` and `spanwise::indexer_loss_backward`."""

from typing import Any

from torch import Tensor

from spanwise._runtime.ops import Differentiable, Op
from spanwise._selections.selection import plan_of
from spanwise._selections.torch_lists import sum_dtype
from spanwise.indexer._backends import loss_needs, run
from spanwise.indexer._problem import Gradients, Loss, LossOptions
from spanwise.platform._choice import choose


def fake_forward(weights: Tensor, indices: Tensor | None, options: LossOptions, **others: Any) -> tuple[Tensor, Tensor]:
    rows, saved = weights.shape[:2], indices.shape[2] if options.saves and indices is not None else 0
    return weights.new_empty(rows), weights.new_empty(*rows, saved)


def fake_backward(index_q: Tensor, index_k: Tensor, weights: Tensor, **others: Any) -> tuple[Tensor, Tensor, Tensor]:
    return index_q.new_empty(index_q.shape), index_k.new_empty(index_k.shape), weights.new_empty(weights.shape)


def _has_work(problem: Loss) -> bool:
    return bool(problem.q.numel() and problem.k.numel() and (problem.indices is None or problem.indices.numel()))


def run_forward(problem: Loss) -> tuple[Tensor, Tensor]:
    needs, options = loss_needs(problem), problem.options
    choose(needs, options.backend)
    losses, dscores = fake_forward(problem.weights, problem.indices, options)
    if not _has_work(problem):
        return losses.zero_(), dscores.zero_()
    saved = dscores if dscores.numel() else None
    run(needs, options.backend, lambda backend, target: backend.loss(problem._replace(target=target), losses, saved))
    return losses, dscores


def run_backward(problem: Loss, dscores: Tensor, dlosses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of index_q, index_k and the weights. That of index_k is not yet rounded."""
    q, k, weights = problem.index_q, problem.index_k, problem.weights
    dq, dk, dweights = q.new_empty(q.shape), k.new_empty(k.shape, dtype=sum_dtype(k)), weights.new_empty(weights.shape)
    if not _has_work(problem):
        return dq.zero_(), dk.zero_(), dweights.zero_()
    saved = dscores.contiguous() if dscores.numel() else None
    run(
        loss_needs(problem),
        problem.options.backend,
        lambda backend, target: backend.loss_backward(
            problem._replace(target=target), saved, dlosses, Gradients(dq, dk.zero_().flatten(0, 1), dweights)
        ),
    )
    return dq, dk, dweights


def _forward(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    k: Tensor,
    indices: Tensor | None,
    lse: Tensor | None,
    other_lse: Tensor | None,
    plan: Tensor | None,
    span_count: int,
    options: LossOptions,
) -> tuple[Tensor, Tensor]:
    """(losses, dscores). The second is empty unless the options say to save it."""
    planned = plan_of(plan, q, k, span_count)
    return run_forward(Loss(index_q, index_k, weights, q, k, indices, lse, other_lse, planned, None, options))


def _backward(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    k: Tensor,
    indices: Tensor | None,
    lse: Tensor | None,
    other_lse: Tensor | None,
    plan: Tensor | None,
    dscores: Tensor,
    dlosses: Tensor,
    span_count: int,
    options: LossOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    planned = plan_of(plan, q, k, span_count)
    problem = Loss(index_q, index_k, weights, q, k, indices, lse, other_lse, planned, None, options)
    dq, dk, dweights = run_backward(problem, dscores, dlosses)
    return dq, dk.to(index_k.dtype), dweights


RESULTS = ("losses", "dscores")
find_losses = Differentiable(
    Op("indexer_loss", _forward, fake_forward),
    Op("indexer_loss_backward", _backward, fake_backward),
    inputs=("index_q", "index_k", "weights"),
    results=RESULTS,
)
find_losses.forward.map_sample_by_sample()
find_losses.backward.map_sample_by_sample()
