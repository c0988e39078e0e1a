"""Samples of the twelve mask families that FlashMask is measured on, each as its indices and as a rule."""

import random
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise.masks._mask import Mask

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(head, row, key) -> whether the row sees the key."""

_GLOBAL_TOKENS = 16


class Sample(NamedTuple):
    indices: Tensor
    """FlashMask's `startend_row_indices`."""
    causal: bool
    rule: Rule

    def mask(self) -> Mask:
        return Mask.from_flashmask(self.indices, causal=self.causal)


def random_cuts(length: int, pieces: int, rng: random.Random) -> list[int]:
    """The boundaries, 0 and `length` included, of that many pieces cut uniformly at random."""
    return [0, *sorted(rng.sample(range(1, length), min(pieces, length) - 1)), length]


class _Sampler:
    """Each public method is a family."""

    def __init__(self, length: int, heads: int, seed: int, device: torch.device | str) -> None:
        self._length, self._heads, self._rng = length, heads, random.Random(seed)
        self._keys = torch.arange(length, dtype=torch.int32, device=device)
        self._all = torch.full_like(self._keys, length)
        self._cuts = random_cuts(
            length, self._rng.randint(3, 7) if length <= 8192 else self._rng.randint(10, 14), self._rng
        )
        self._document, self._start, self._end = self._pieces(self._cuts)

    def _pieces(self, cuts: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """For each key, its piece's number, start and end."""
        edges = self._keys.new_tensor(cuts)
        piece = torch.bucketize(self._keys, edges, right=True).int()
        return piece, edges[piece - 1], edges[piece]

    def _sample(self, causal: bool, rule: Rule, *columns: Tensor) -> Sample:
        return Sample(torch.stack(columns, -1).view(1, -1, self._length, len(columns)), causal, rule)

    def full(self) -> Sample:
        return self._sample(False, lambda h, i, j: (i >= 0) & (j >= 0), self._all, self._all * 0)

    def causal(self) -> Sample:
        return self._sample(True, lambda h, i, j: i >= j, self._all)

    def window(self) -> Sample:
        size = self._length // 16
        return self._sample(True, lambda h, i, j: (i >= j) & (i - j <= size), self._keys + size + 1)

    def causal_documents(self) -> Sample:
        document = self._document
        return self._sample(True, lambda h, i, j: (i >= j) & (document[i] == document[j]), self._end)

    def bidirectional_documents(self) -> Sample:
        document = self._document
        return self._sample(False, lambda h, i, j: document[i] == document[j], self._end, self._start)

    def shared_prompt(self) -> Sample:
        end = self._end.clone()
        for first, last in pairwise(self._cuts):
            answers = random_cuts(last - first, 1 + self._rng.randint(2, 6), self._rng)[1:]
            for start, stop in pairwise(answers):
                end[first + start : first + stop] = first + stop
        return self._sample(True, lambda h, i, j: (i >= j) & (i < end[j]), end)

    def global_window(self) -> Sample:
        size, count = self._length // 16, _GLOBAL_TOKENS
        is_global = self._keys < count
        below = torch.where(is_global, self._length, self._keys + size + 1)
        above = torch.where(is_global, 0, (self._keys - size).clamp(min=0))

        def rule(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (i < count) | (j < count) | ((i - j).abs() <= size)

        return self._sample(False, rule, below, self._all, torch.full_like(above, count), above)

    def causal_blocks(self) -> Sample:
        block, last = self._document, self._cuts[-2]

        def rule(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (i >= j) & ((block[i] == block[j]) | (i >= last))

        return self._sample(True, rule, self._end, torch.full_like(self._end, last))

    def prefix_documents(self) -> Sample:
        document, is_prefix = self._document, self._keys < self._start + (self._end - self._start) // 3

        def rule(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return ((i >= j) | is_prefix[j]) & (document[i] == document[j])

        return self._sample(False, rule, self._end, torch.where(is_prefix, self._start, self._keys))

    def prefix(self) -> Sample:
        size = self._length // 2
        first = torch.where(self._keys < size, 0, self._keys)
        return self._sample(False, lambda h, i, j: (i >= j) | (j < size), self._all, first)

    def qk_sparse(self) -> Sample:
        piece, _, end = self._pieces(random_cuts(self._length, 7, self._rng))
        hidden_until = torch.where(piece % 2 == 0, end, self._keys)
        return self._sample(True, lambda h, i, j: i >= hidden_until[j], self._keys, hidden_until)

    def random_eviction(self) -> Sample:
        generator = torch.Generator().manual_seed(self._rng.getrandbits(32))
        shape = (self._heads, self._length)
        rows = torch.randint(self._length // 2, self._length, shape, generator=generator, dtype=torch.int32)
        expiry = torch.where(torch.rand(shape, generator=generator) < 0.5, rows, self._length).to(self._keys.device)
        return self._sample(True, lambda h, i, j: (i >= j) & (i < expiry[h, j]), expiry)


FAMILIES = tuple(name for name in vars(_Sampler) if not name.startswith("_"))


def sample(family: str, length: int, *, heads: int = 1, seed: int = 0, device: torch.device | str = "cpu") -> Sample:
    """Only random eviction differs from head to head."""
    return getattr(_Sampler(length, heads, seed, device), family)()
