"""The indexer's loss in plain PyTorch, a few queries at a time.

In the subscripts, g counts the sets of keys in a chunk, and r the rows that share one: each row has its own selection,
but all the rows of a batch entry share its keys. n counts a set's keys, and v the KV heads.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._core.dtypes import without_autocast
from spanwise._kernels.torch_softmax import exponentiate, finite_or_zero
from spanwise._selections.chunks import Chunk, chunks, elements_at_once
from spanwise._selections.torch_lists import add_terms, are_seen, batches_of, selected_keys
from spanwise.indexer._denominators import log_denominators
from spanwise.indexer._problem import Gradients, Loss


class _Keys(NamedTuple):
    chunk: Chunk
    batches: Tensor
    keys: Tensor
    """[g, n], and the batch entry of each set."""
    is_seen: Tensor
    """[g, r, n]."""

    def rows(self, x: Tensor) -> Tensor:
        """[B, Sq, ...] to [g, r, ...]."""
        return self.chunk.of(x).unflatten(0, self.is_seen.shape[:2])

    def take(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """[B, Sk, ...] to [g, n, ...]. A key that none of a set's rows sees is zeros."""
        is_hidden = ~self.is_seen.any(1).view(*self.keys.shape, *[1] * (x.ndim - 2))
        return x[self.batches, self.keys].masked_fill_(is_hidden, 0).to(dtype)


def _walk(problem: Loss) -> Iterator[_Keys]:
    selection, device, q, k = problem.selection, problem.q.device, problem.q, problem.k
    gathered = 0 if problem.indices is None else k[0, 0].numel() + problem.index_k.shape[2]
    row = selection.width * (gathered + q.shape[2] + problem.index_q.shape[2]) + q[0, 0].numel()
    every = torch.arange(k.shape[1], device=device)
    for chunk in chunks(q, elements_at_once(device) // row):
        batches, tokens = batches_of(chunk, device)[:, 0, 0], chunk.tokens.stop - chunk.tokens.start
        if problem.indices is None:
            is_seen = are_seen(problem.plan, problem.positions, chunk, every[:1], every)[:, :, 0]
            is_seen, keys = is_seen.expand(len(batches), tokens, len(every)), every
            if device.type == "cpu":
                # Elsewhere, skipping the hidden keys would wait for the device.
                keys = (is_seen.flatten(0, 1).any(0) | (every == 0)).nonzero()[:, 0]
            yield _Keys(chunk, batches, keys.expand(len(batches), -1), is_seen[..., keys])
        else:
            keys, is_seen = (x.flatten(0, 2) for x in selected_keys(selection, chunk, every[:1]))
            # The seen keys come first, as in a kernel's list, so that any back end can read the saved gradients.
            is_seen, order = is_seen.to(torch.uint8).sort(descending=True, stable=True)
            yield _Keys(chunk, batches.repeat_interleave(tokens, 0), keys.gather(1, order), is_seen[:, None].bool())


def _target(problem: Loss, keys: _Keys) -> Tensor:
    """[g, r, n]: p."""
    wide, (lse, other) = problem.weights.dtype, (problem.lse, problem.other_lse)
    q = keys.rows(problem.q).to(wide).unflatten(2, (problem.k.shape[2], -1))
    scores = torch.einsum("grvhd,gnvd->grvhn", q, keys.take(problem.k, wide)).flatten(2, 3) * problem.options.scale
    scores.masked_fill_(~keys.is_seen[:, :, None], -torch.inf)
    lse = scores.logsumexp(3) if lse is None else keys.rows(lse.mT)
    lse = log_denominators(lse, None if other is None else keys.rows(other.mT))
    weights = exponentiate(scores.sub_(finite_or_zero(lse)[..., None])).sum(2).masked_fill_(~keys.is_seen, 0)
    total = weights.sum(2, keepdim=True)
    return weights / total.masked_fill(total == 0, 1)


def _products(problem: Loss, keys: _Keys) -> tuple[Tensor, Tensor, Tensor]:
    """(q, k, their products after the ReLU: [g, r, heads, n])."""
    wide = problem.weights.dtype
    q, k = keys.rows(problem.index_q).to(wide), keys.take(problem.index_k, wide)
    return q, k, torch.einsum("grhd,gnd->grhn", q, k).relu_().masked_fill_(~keys.is_seen[:, :, None], 0)


def _divergence(problem: Loss, keys: _Keys, products: Tensor) -> tuple[Tensor, Tensor]:
    """(the losses, the scores' gradients)."""
    target, scores = _target(problem, keys), torch.einsum("grh,grhn->grn", keys.rows(problem.weights), products)
    logs = scores.masked_fill_(~keys.is_seen, -torch.inf).log_softmax(2)
    is_idle = ~keys.is_seen | (target.sum(2, keepdim=True) == 0)
    terms = (torch.xlogy(target, target) - target * logs).masked_fill_(is_idle, 0)
    return terms.sum(2), (logs.exp() - target).masked_fill_(is_idle, 0)


def loss(problem: Loss, losses: Tensor, dscores: Tensor | None) -> None:
    with without_autocast(losses.device):
        for keys in _walk(problem):
            found, slopes = _divergence(problem, keys, _products(problem, keys)[2])
            keys.rows(losses).copy_(found)
            if dscores is not None:
                keys.rows(dscores).copy_(slopes)


def loss_backward(problem: Loss, dscores: Tensor | None, dlosses: Tensor, grads: Gradients) -> None:
    with without_autocast(dlosses.device):
        for keys in _walk(problem):
            q, k, products = _products(problem, keys)
            slopes = _divergence(problem, keys, products)[1] if dscores is None else keys.rows(dscores)
            slopes = (slopes * keys.rows(dlosses)[..., None]).masked_fill_(~keys.is_seen, 0)
            keys.rows(grads.weights).copy_(torch.einsum("grhn,grn->grh", products, slopes))
            dproducts = (keys.rows(problem.weights)[..., None] * slopes[:, :, None]).masked_fill_(products == 0, 0)
            # Rows that share a set of keys may not see each other's. A NaN that a row sees is in its slopes already.
            q, k = (x.nan_to_num(0.0, 0.0, 0.0) for x in (q, k))
            keys.rows(grads.q).copy_(torch.einsum("grhn,gnd->grhd", dproducts, k))
            terms = torch.einsum("grhn,grhd->gnd", dproducts, q).masked_fill_(~keys.is_seen.any(1)[..., None], 0)
            add_terms(grads.k, keys.batches * problem.k.shape[1] + keys.keys, terms)
