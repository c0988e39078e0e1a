"""Which rank holds which tokens, as runs of neighbours."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]


class Layout(NamedTuple):
    """Run i is the tokens `edges[i] <= t < edges[i + 1]`. No run is empty."""

    edges: Ints
    ranks: Ints
    world_size: int
    shard: int
    """The most tokens that a rank holds."""
    node_size: int
    """Ranks `r // node_size` share a host. It is `world_size` wherever all the links are alike."""

    @property
    def length(self) -> int:
        return int(self.edges[-1])

    @property
    def nodes(self) -> int:
        return -(-self.world_size // self.node_size)

    def on_nodes(self, node_size: int) -> "Layout":
        return self._replace(node_size=node_size if 1 < node_size < self.world_size else self.world_size)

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
    sizes, ranks = np.array(list(runs), np.int64).reshape(-1, 2).T
    return _joined(sizes[sizes > 0], ranks[sizes > 0], world_size)


def from_owners(owners: Ints, world_size: int) -> Layout:
    return _joined(np.ones_like(owners), owners, world_size)


def _joined(sizes: Ints, ranks: Ints, world_size: int) -> Layout:
    """Neighbouring runs of one rank become one."""
    is_last = np.diff(ranks, append=-1) != 0
    shard = int(np.bincount(ranks, sizes, minlength=1).max())
    return Layout(np.concatenate(([0], sizes.cumsum()[is_last])), ranks[is_last], world_size, shard, world_size)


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
