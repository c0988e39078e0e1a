"""Which rank holds which tokens, as runs of neighbours."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]


class Layout(NamedTuple):
    """Run i is the tokens `edges[i] <= t < edges[i + 1]`. No run is empty, and no rank holds more than `shard`."""

    edges: Ints
    ranks: Ints
    world_size: int

    @property
    def length(self) -> int:
        return int(self.edges[-1])

    @property
    def shard(self) -> int:
        return -(-self.length // self.world_size)

    def owners(self) -> Tensor:
        """int64 [S], on the host: each token's rank."""
        return torch.from_numpy(np.repeat(self.ranks, np.diff(self.edges)))

    def totals(self, before: Ints) -> Ints:
        """[W]: each rank's sum of a quantity, given its sum over the tokens before each position."""
        totals = np.zeros(self.world_size, np.int64)
        np.add.at(totals, self.ranks, np.diff(before[self.edges]))
        return totals


def from_runs(runs: Iterable[tuple[int, int]], world_size: int) -> Layout:
    """From (tokens, rank), in global order."""
    edges, ranks = [0], list[int]()
    for size, rank in runs:
        if size and ranks[-1:] == [rank]:
            edges[-1] += size
        elif size:
            edges.append(edges[-1] + size)
            ranks.append(rank)
    return Layout(np.array(edges, np.int64), np.array(ranks, np.int64), world_size)


def even_counts(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def folded(counts: list[int], sweeps: int) -> Layout:
    """Deals each rank's count in that many sweeps over the ranks, back and forth. One is contiguous, two zigzag."""
    parts = [even_counts(count, sweeps) for count in counts]
    ranks = range(len(counts))
    return from_runs(
        ((parts[rank][sweep], rank) for sweep in range(sweeps) for rank in ranks[:: -1 if sweep % 2 else 1]),
        len(counts),
    )


def padded_layout(length: int, world_size: int, sweeps: int) -> Layout:
    """`folded`, as if the tokens were padded at their end to whole shards."""
    whole = folded([-(-length // world_size)] * world_size, sweeps)
    return from_runs(zip(np.diff(whole.edges.clip(max=length)), whole.ranks, strict=True), world_size)
