"""`heads`, known as Ulysses: an all-to-all gives each rank all the tokens of some heads, and another undoes it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._comm.link import Link
from spanwise.attention._problem import Backend, Gradients, Origin, Partial, Problem, Stage, allocate_keys, split_keys
from spanwise.context_parallel._shard import Shard


class _Deal(NamedTuple):
    """Each rank's query heads, if any, and the KV heads that they use. Under GQA, ranks may share a KV head."""

    heads: list[range]
    kv_heads: list[range]
    is_shared: bool
    picks: list[int] | None
    """Which of this rank's KV heads serves each equal group of its query heads; None if they serve as they are."""


def _deal(problem: Problem, link: Link) -> _Deal:
    count, group = problem.q.shape[2], problem.q.shape[2] // problem.k.shape[2]
    heads = [range(r * count // link.world_size, (r + 1) * count // link.world_size) for r in range(link.world_size)]
    kv_heads = [range(own.start // group, (own.stop - 1) // group + 1) if own else range(0) for own in heads]
    own, own_kv = heads[link.rank], kv_heads[link.rank]
    step = math.gcd(group, own.start, own.stop)
    picks = [head // group - own_kv.start for head in own[::step]] if len(own_kv) > 1 and step < group else None
    return _Deal(heads, kv_heads, any(own.start % group for own in heads), picks)


def _picked(x: Tensor, axis: int, picks: list[int] | None) -> Tensor:
    return x if picks is None else torch.cat([x.narrow(axis, pick, 1) for pick in picks], axis)


def _unpicked(x: Tensor, picks: list[int] | None) -> Tensor:
    """The gradient of `_picked` along the heads."""
    if picks is None:
        return x
    return torch.stack([part.sum(2) for part in x.split([picks.count(head) for head in range(picks[-1] + 1)], 2)], 2)


def _by_token(stats: Tensor) -> Tensor:
    """[B, H, S] as [B, S, H, 1]."""
    return stats.mT[..., None]


Dealt = Sequence[tuple[Tensor, list[range]]]
"""Tensors of one dtype, [B, tokens, heads, dim], each with every rank's heads. They travel side by side."""


def _width(dealt: Dealt, rank: int) -> int:
    return sum(len(heads[rank]) * x.shape[3] for x, heads in dealt)


def _views(wire: Tensor, dealt: Dealt, rank: int, tokens: int) -> list[Tensor]:
    """A rank's heads of each tensor, in a buffer that is [tokens, B, width]."""
    shapes = [(len(heads[rank]), x.shape[3]) for x, heads in dealt]
    rows = wire.view(tokens, len(dealt[0][0]), _width(dealt, rank)).transpose(0, 1)
    return [
        part.unflatten(2, shape) for part, shape in zip(rows.split([h * d for h, d in shapes], 2), shapes, strict=True)
    ]


class Ulysses(NamedTuple):
    """Has a back end's `forward` and `backward`, for a problem that holds this rank's tensors and the global plan."""

    kernels: Backend
    link: Link
    shard: Shard
    has_sinks: bool = False
    """Whether the public call has them, though it may keep them from the op."""

    def _sizes(self, dealt: Dealt) -> tuple[list[int], list[int]]:
        """The elements of one shard in each rank's heads, and W times those in this rank's."""
        rows = len(dealt[0][0]) * self.shard.layout.shard
        each = [rows * _width(dealt, rank) for rank in range(self.link.world_size)]
        return each, [each[self.link.rank]] * len(each)

    def _to_heads(self, *dealt: tuple[Tensor, list[range]]) -> list[Tensor]:
        """From this rank's tokens to its heads."""
        layout, (sends, receives) = self.shard.layout, self._sizes(dealt)
        outgoing, incoming = (dealt[0][0].new_empty(sum(sizes)) for sizes in (sends, receives))
        for rank, part in enumerate(outgoing.split(sends)):
            for view, (x, heads) in zip(_views(part, dealt, rank, layout.shard), dealt, strict=True):
                view.copy_(x.narrow(2, heads[rank].start, len(heads[rank])))
        self.link.start(outgoing, incoming, sends, receives).finish()
        slots = incoming.view(len(self.shard.occupants), receives[0] // layout.shard)
        return _views(slots.index_select(0, self.shard.slots), dealt, self.link.rank, layout.length)

    def _to_tokens(self, sources: Sequence[Tensor], *dealt: tuple[Tensor, list[range]], add: bool = False) -> None:
        """The way back, from `sources` into the dealt tensors. Their padding is left for the caller to fill."""
        layout, (receives, sends) = self.shard.layout, self._sizes(dealt)
        columns = [x.transpose(0, 1).flatten(2) for x in sources]
        whole = columns[0] if len(columns) == 1 else torch.cat(columns, 2)
        outgoing = whole.index_select(0, self.shard.occupants).flatten()
        incoming = self.link.start(outgoing, outgoing.new_empty(sum(receives)), sends, receives).finish()
        write = Tensor.add_ if add else Tensor.copy_
        for rank, part in enumerate(incoming.split(receives)):
            for view, (x, heads) in zip(_views(part, dealt, rank, layout.shard), dealt, strict=True):
                write(x.narrow(2, heads[rank].start, len(heads[rank])), view)

    def _on_own_heads(self, whole: Problem, deal: _Deal, q: Tensor, k: Tensor, v: Tensor) -> Problem:
        heads, kv_heads = deal.heads[self.link.rank], deal.kv_heads[self.link.rank]
        planes, origin = whole.plan.data, None
        if planes.shape[1] == whole.q.shape[2]:
            planes = planes.narrow(1, heads.start, len(heads))
        elif planes.shape[1] > 1:
            planes = _picked(planes.narrow(1, kv_heads.start, len(kv_heads)), 1, deal.picks)
        if whole.uses_origin:
            tokens = torch.arange(q.shape[1], dtype=torch.int32, device=q.device)
            origin = Origin(torch.arange(heads.start, heads.stop, dtype=torch.int32, device=q.device), tokens, tokens)
        k, v = _picked(k, 2, deal.picks), _picked(v, 2, deal.picks)
        return whole._replace(q=q, k=k, v=v, plan=whole.plan.with_data(planes.contiguous()), origin=origin)

    def forward(self, problem: Problem, result: Partial, sinks: Tensor | None) -> None:
        deal = _deal(problem, self.link)
        q, k, v = self._to_heads((problem.q, deal.heads), (problem.k, deal.kv_heads), (problem.v, deal.kv_heads))
        # Each rank adds the sinks to its own tokens, here or in a later merge. What it is sent cannot depend on which.
        dtype = result.lse.dtype if self.has_sinks else result.out.dtype
        out = result.out.new_empty(*q.shape[:3], v.shape[3], dtype=dtype)
        lse = result.lse.new_empty(q.shape[0], q.shape[2], q.shape[1])
        if deal.heads[self.link.rank]:
            self.kernels.forward(self._on_own_heads(problem, deal, q, k, v), Partial(out, lse), None)
        own = result.out if sinks is None else result.out.new_empty(result.out.shape, dtype=dtype)
        self._to_tokens([out], (own, deal.heads))
        self._to_tokens([_by_token(lse)], (_by_token(result.lse), deal.heads))
        if sinks is not None:
            kept = (result.lse - sinks[:, None]).sigmoid_().masked_fill_(result.lse == -torch.inf, 0)
            torch.mul(own, _by_token(kept), out=result.out)
            torch.logaddexp(result.lse, sinks[:, None], out=result.lse)
        result.out[:, len(self.shard.tokens) :] = 0
        result.lse[:, :, len(self.shard.tokens) :] = -torch.inf

    def backward(
        self, problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None, grads: Gradients
    ) -> Tensor:
        deal, wide = _deal(problem, self.link), result.lse.dtype
        delta = result.out.to(wide, copy=True).mul_(dout).sum(3).mT
        delta = (delta if dlse is None else delta - dlse).masked_fill_(result.lse == -torch.inf, 0)
        inputs = ((problem.q, deal.heads), (problem.k, deal.kv_heads), (problem.v, deal.kv_heads))
        q, k, v, dout = self._to_heads(*inputs, (dout, deal.heads))
        # The output matters only through delta. So it stays home, and -delta travels as the LSE's gradient.
        stats = self._to_heads((_by_token(result.lse), deal.heads), (_by_token(-delta), deal.heads))
        lse, dlse = (x[..., 0].mT.contiguous() for x in stats)
        upstream = (Partial(dout.new_zeros(dout.shape[3]).expand(dout.shape), lse), dout, dlse)

        dq = q.new_empty(q.shape)
        if deal.is_shared:
            dk, dv = (x.new_empty(x.shape, dtype=wide) for x in (k, v))
            if dq.numel():
                own = self._on_own_heads(problem, deal, q, k, v)
                sums = allocate_keys(own.k, own.v, k.shape[1], wide)
                self.kernels.backward_in_stages([Stage(own, sums)], *upstream, dq)
                dk, dv = (_unpicked(x, deal.picks) for x in split_keys(sums, own.k, own.v))
            totals = [grad.new_zeros(grad.shape, dtype=wide) for grad in grads[1:]]
            self._to_tokens([dk, dv], *((total, deal.kv_heads) for total in totals), add=True)
            self._to_tokens([dq], (grads.q, deal.heads))
            grads.k.copy_(totals[0])
            grads.v.copy_(totals[1])
        else:
            own_grads = Gradients(dq, k.new_empty(k.shape), v.new_empty(v.shape))
            if dq.numel():
                self.kernels.backward(self._on_own_heads(problem, deal, q, k, v), *upstream, own_grads)
            self._to_tokens(own_grads, (grads.q, deal.heads), (grads.k, deal.kv_heads), (grads.v, deal.kv_heads))
        for grad in grads:
            grad[:, len(self.shard.tokens) :] = 0
        return delta
