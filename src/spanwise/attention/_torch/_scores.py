"""One block's scores in plain PyTorch, as matrices [batch * kv_heads, group * rows, keys]."""

import torch
from torch import Tensor

from spanwise._kernels.torch_softmax import add_bias, modify, slope_at
from spanwise.attention._dropout import survivors
from spanwise.attention._problem import AlibiTerms, Problem
from spanwise.attention._torch._schedule import Block, Slab
from spanwise.masks._spans import rows_inside


def _size(part: slice) -> int:
    return part.stop - part.start


class RowTile:
    """Some rows of a slab. The query heads that share a KV head are stacked, so K and V are never repeated."""

    def __init__(self, problem: Problem, slab: Slab, rows: slice, dtype: torch.dtype, alibi: AlibiTerms | None) -> None:
        self.problem, self.slab, self.rows, self.dtype, self.alibi = problem, slab, rows, dtype, alibi
        self.shape = (_size(slab.batch), _size(slab.heads), _size(rows))
        self.q = self.read(problem.q)

    def tokens(self, x: Tensor) -> Tensor:
        """A view of [B, Sq, H, D] as [batch, heads, rows, D]."""
        return x[self.slab.batch, self.rows, self.slab.heads].transpose(1, 2)

    def stats(self, x: Tensor) -> Tensor:
        """A view of [B, H, Sq] as [batch, heads, rows, 1]."""
        return x[self.slab.batch, self.slab.heads, self.rows, None]

    def stack(self, x: Tensor) -> Tensor:
        """[batch, heads, rows, n] as matrices."""
        return x.reshape(self.shape[0] * _size(self.slab.kv_heads), -1, x.shape[3])

    def unstack(self, x: Tensor) -> Tensor:
        return x.view(*self.shape, x.shape[2])

    def read(self, x: Tensor) -> Tensor:
        return self.stack(self.tokens(x).to(self.dtype, memory_format=torch.contiguous_format))

    def scores(self, k: Tensor) -> Tensor:
        scores = torch.baddbmm(self.q.new_empty(()), self.q, k.mT, beta=0, alpha=self.problem.options.scale)
        return modify(scores, self.problem.options.softcap)

    def with_alibi(self, scores: Tensor, block: Block) -> Tensor:
        if self.alibi is not None:
            slopes, rows, keys = self.alibi
            add_bias(self.unstack(scores), self.stats(slopes), rows[self.rows, None] - keys[block.keys])
        return scores

    def slope(self, scores: Tensor) -> Tensor | None:
        return slope_at(scores, self.problem.options.softcap)

    def hidden(self, block: Block) -> list[tuple[slice, Tensor]]:
        """For each masked stretch of a block, bool [b|1, mask heads, 1, rows, keys]."""
        rows, keep = self._indices(self.rows), self.slab.keep[:, :, self.rows, None]
        spans = self.slab.spans[:, :, block.keys]
        return [(keys, ~(rows_inside(spans[:, :, keys], rows) & keep)[:, :, None]) for keys in block.masked]

    def fill(self, x: Tensor, hidden: list[tuple[slice, Tensor]], value: float) -> Tensor:
        for keys, is_hidden in hidden:
            self.unstack(x).unflatten(1, (is_hidden.shape[1], -1))[..., keys].masked_fill_(is_hidden, value)
        return x

    def dropout_factors(self, block: Block) -> Tensor:
        """0 for a dropped weight, and 1 / (1 - dropout) for a kept one."""
        seed, dropout = self.problem.seed, self.problem.options.dropout
        assert seed is not None
        batch, head, row, key = map(self._indices, (self.slab.batch, self.slab.heads, self.rows, block.keys))
        if origin := self.problem.origin:
            head, row, key = origin.heads[self.slab.heads], origin.rows[self.rows], origin.keys[block.keys]
        kept = survivors(seed, dropout, batch[:, None, None, None], head[:, None, None], row[:, None], key)
        return self.stack(kept).to(self.dtype).div_(1 - dropout)

    def _indices(self, part: slice) -> Tensor:
        return torch.arange(part.start, part.stop, dtype=torch.int32, device=self.q.device)
