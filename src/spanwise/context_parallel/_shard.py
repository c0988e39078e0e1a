"""A layout as one rank sees it: index tables on a device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spanwise.context_parallel._layout import Layout
from spanwise.masks._checks import send


class Shard(NamedTuple):
    """A *slot* is a place in all the ranks' padded shards, laid end to end."""

    layout: Layout
    rank: int
    tokens: Tensor
    """int64 [count]: this rank's tokens, in global order."""
    positions: Tensor
    """int64 [shard]: the same, padded with -1."""
    before: Tensor
    """int32 [S + 1]: how many of them come before each position."""
    runs: Tensor
    """int32 [S]: each token's run."""
    slots: Tensor
    """int32 [S]: each token's slot."""
    occupants: Tensor
    """int32 [W * shard]: each slot's token, or 0 for padding."""


def runs_of(layout: Layout, device: torch.device) -> Tensor:
    sizes = send(torch.from_numpy(np.diff(layout.edges).astype(np.int32)), device)
    return torch.repeat_interleave(sizes, output_size=layout.length)


def padded(x: Tensor, axis: int, length: int, fill: float = 0) -> Tensor:
    """At the end of an axis. Most shards need no padding, and then this launches nothing."""
    if x.shape[axis] == length:
        return x
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, length - x.shape[axis]), value=fill)


def shard_of(layout: Layout, rank: int, device: torch.device) -> Shard:
    runs = runs_of(layout, device)
    sizes, by_rank = np.diff(layout.edges), layout.ranks.argsort(kind="stable")
    counts = np.bincount(layout.ranks, sizes, layout.world_size).astype(np.int64)
    padding = layout.shard - counts
    first_slots = (padding.cumsum() - padding)[layout.ranks]
    first_slots[by_rank] += sizes[by_rank].cumsum() - sizes[by_rank]
    by_run = np.array([first_slots - layout.edges[:-1], layout.ranks == rank], np.int32)
    shifts, is_own = (row.index_select(0, runs) for row in send(torch.from_numpy(by_run), device).unbind())
    everyone = torch.arange(layout.length, dtype=torch.int32, device=device)
    slots = shifts.add_(everyone)
    occupants = everyone.new_zeros(layout.world_size * layout.shard).index_put_((slots,), everyone)
    tokens = occupants.narrow(0, rank * layout.shard, counts[rank]).long()
    positions = padded(tokens, 0, layout.shard, -1)
    before = torch.nn.functional.pad(is_own.cumsum_(0), (1, 0))
    return Shard(layout, rank, tokens, positions, before, runs, slots, occupants)


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`, several times as fast on a CPU. A GPU would spend a block of threads on each short row."""
    if table.ndim == 2 and table.device.type != "cpu":
        columns = torch.arange(table.shape[1], dtype=indices.dtype, device=table.device)
        return look_up(table.flatten(), torch.add(columns, indices[..., None], alpha=table.shape[1]))
    return table.index_select(0, indices.flatten()).view(*indices.shape, *table.shape[1:])
