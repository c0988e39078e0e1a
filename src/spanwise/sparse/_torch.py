"""The `torch` back end: it gathers the keys of a few queries at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._core.dtypes import wide_dtype, without_autocast
from spanwise._kernels.torch_softmax import exponentiate, finite_or_zero
from spanwise.masks._plan import WORD
from spanwise.sparse._chunks import Chunk, chunks
from spanwise.sparse._problem import Gradients, Problem, Result

_CPU_ELEMENTS, _DEVICE_ELEMENTS = 2**21, 2**25
"""Of a chunk's gathered keys and its scores."""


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
    q = problem.q
    row = problem.width * (problem.groups * (q.shape[3] + problem.options.v_dim) + q.shape[2]) + q[0, 0].numel()
    return chunks(q, (_CPU_ELEMENTS if q.device.type == "cpu" else _DEVICE_ELEMENTS) // row)


def _plane_of(groups: Tensor, planes: int) -> Tensor:
    return groups // (len(groups) // planes)


def _select(problem: Problem, chunk: Chunk, batches: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """(keys, whether they are seen): [entries, tokens, groups, width]. Every key is in range."""
    block, k_len, plan, device = problem.options.block, problem.k.shape[1], problem.plan, groups.device
    entries = problem.indices[chunk.batches, chunk.tokens][:, :, _plane_of(groups, problem.indices.shape[2])].long()
    keys = (entries.clamp(-1, k_len)[..., None] * block + torch.arange(min(block, k_len), device=device)).flatten(3)
    rows = torch.arange(chunk.tokens.start, chunk.tokens.stop, device=device)[:, None, None]
    rows = rows if problem.positions is None else problem.positions[rows]
    is_seen, keys, rows = (keys >= 0) & (keys < k_len) & (rows >= 0), keys.clamp(0, k_len - 1), rows.clamp(min=0)
    if plan is not None:
        plane = batches % plan.data.shape[0], _plane_of(groups, plan.data.shape[1])[:, None]
        is_inside = torch.zeros_like(is_seen)
        for spans in plan.padded_spans.unbind(2):
            start, end = spans[(*plane, keys)].unbind(-1)
            is_inside |= (start <= rows) & (rows < end)
        is_seen &= is_inside & ((plan.kept[(*plane, rows // WORD)] >> rows % WORD) & 1).bool()
    return keys, is_seen


def _gather(problem: Problem, chunk: Chunk) -> _Gathered:
    (_, k_len, kv_heads, _), device, wide = problem.k.shape, problem.q.device, wide_dtype(problem.q.dtype)
    batches = torch.arange(chunk.batches.start, chunk.batches.stop, device=device)[:, None, None, None]
    groups = torch.arange(problem.groups, device=device)
    (keys, is_seen), heads = _select(problem, chunk, batches, groups), _plane_of(groups, kv_heads)[:, None]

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
    """A key's terms are added one by one, and in float32 thousands of them would lose bits that float32 inputs need."""
    is_wider = q.dtype == torch.float32 and q.device.type in ("cpu", "cuda")
    return torch.zeros_like(grad, dtype=torch.float64 if is_wider else wide_dtype(q.dtype))


def _add(sums: Tensor, gathered: _Gathered, terms: Tensor) -> None:
    """Each of these two adds in a fixed order, on its own kind of device."""
    slots, terms = gathered.slots.flatten(), terms.masked_fill_(~gathered.is_seen[..., None], 0).flatten(0, 2)
    terms = terms.to(sums.dtype)
    if sums.device.type == "cpu":
        sums.view(-1, sums.shape[3]).index_add_(0, slots, terms)
    else:
        sums.view(-1, sums.shape[3]).index_put_((slots,), terms, accumulate=True)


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
