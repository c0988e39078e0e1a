"""The `torch` back end: it gathers the keys of a few queries at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._core.dtypes import wide_dtype, without_autocast
from spanwise._kernels.torch_softmax import exponentiate, finite_or_zero
from spanwise._selections.chunks import Chunk, chunks, elements_at_once
from spanwise._selections.torch_lists import add_terms, batches_of, plane_of, selected_keys, sum_dtype
from spanwise.sparse._problem import Gradients, Problem, Result


class _Gathered(NamedTuple):
    """A chunk's operands, in the dtype of sums. A key that is not seen is zeros."""

    q: Tensor
    """[rows, groups, heads of a group, dim]."""
    k: Tensor
    v: Tensor
    """[rows, groups, width, dim]."""
    scores: Tensor
    """[rows, groups, heads of a group, width], scaled."""
    is_seen: Tensor
    slots: Tensor
    """[rows, groups, width]: each key's place among all of [B, Sk, kv_heads]."""


def _chunks(problem: Problem) -> Iterator[Chunk]:
    q, width = problem.q, problem.selection.width
    row = width * (problem.groups * (q.shape[3] + problem.options.v_dim) + q.shape[2]) + q[0, 0].numel()
    return chunks(q, elements_at_once(q.device) // row)


def _gather(problem: Problem, chunk: Chunk) -> _Gathered:
    (_, k_len, kv_heads, _), device, wide = problem.k.shape, problem.q.device, wide_dtype(problem.q.dtype)
    batches, groups = batches_of(chunk, device), torch.arange(problem.groups, device=device)
    (keys, is_seen), heads = selected_keys(problem.selection, chunk, groups), plane_of(groups, kv_heads)[:, None]

    def take(x: Tensor) -> Tensor:
        return x[batches, keys, heads].masked_fill_(~is_seen[..., None], 0).flatten(0, 1).to(wide)

    q, k = chunk.of(problem.q).to(wide).unflatten(1, (len(groups), -1)), take(problem.k)
    v = k[..., : problem.options.v_dim] if problem.v is None else take(problem.v)
    slots, is_seen = ((batches * k_len + keys) * kv_heads + heads).flatten(0, 1), is_seen.flatten(0, 1)
    scores = (q @ k.mT).mul_(problem.options.scale).masked_fill_(~is_seen[:, :, None], -torch.inf)
    return _Gathered(q, k, v, scores, is_seen, slots)


def forward(problem: Problem, result: Result, sinks: Tensor | None) -> None:
    with without_autocast(problem.q.device):
        for chunk in _chunks(problem):
            gathered = _gather(problem, chunk)
            row_max = gathered.scores.amax(3, keepdim=True)
            sink = row_max.new_full((), -torch.inf) if sinks is None else sinks.view(problem.groups, -1, 1)
            shift = finite_or_zero(torch.maximum(row_max, sink))
            weights = exponentiate(gathered.scores.sub_(shift))
            row_sum = weights.sum(3, keepdim=True) + (sink - shift).exp()
            chunk.of(result.out).copy_((weights @ gathered.v).div_(row_sum.masked_fill(row_sum == 0, 1)).flatten(1, 2))
            chunk.of(result.lse).copy_((shift + row_sum.log()).flatten(1))


def _zero_sums(grad: Tensor, q: Tensor) -> Tensor:
    return torch.zeros_like(grad, dtype=sum_dtype(q))


def _add(sums: Tensor, gathered: _Gathered, terms: Tensor) -> None:
    add_terms(sums.view(-1, sums.shape[3]), gathered.slots, terms.masked_fill_(~gathered.is_seen[..., None], 0))


def backward(problem: Problem, result: Result, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> Tensor:
    wide, deltas = result.lse.dtype, torch.empty_like(result.lse)
    dk, dv = _zero_sums(grads.k, problem.q), None if grads.v is None else _zero_sums(grads.v, problem.q)
    with without_autocast(problem.q.device):
        for chunk in _chunks(problem):
            gathered = _gather(problem, chunk)
            out, douts, lse = (
                chunk.of(x).to(wide).unflatten(1, (problem.groups, -1))
                for x in (result.out, dout, result.lse[..., None])
            )
            delta = (out * douts).sum(3, keepdim=True)
            if dlse is not None:
                delta -= chunk.of(dlse).reshape(delta.shape)
            chunk.of(deltas).copy_(delta.masked_fill_(lse == -torch.inf, 0).flatten(1))
            probs = exponentiate(gathered.scores.sub_(finite_or_zero(lse)))
            dscores = (douts @ gathered.v.mT).sub_(delta).mul_(probs).mul_(problem.options.scale)
            dscores.masked_fill_(~gathered.is_seen[:, :, None], 0)
            chunk.of(grads.q).copy_((dscores @ gathered.k).flatten(1, 2))
            by_key, by_value = dscores.mT @ gathered.q, probs.mT @ douts
            if dv is None:
                by_key[..., : by_value.shape[3]] += by_value
            else:
                _add(dv, gathered, by_value)
            _add(dk, gathered, by_key)
    grads.k.copy_(dk)
    if grads.v is not None and dv is not None:
        grads.v.copy_(dv)
    return deltas
