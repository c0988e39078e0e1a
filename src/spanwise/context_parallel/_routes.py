"""Which ranks see which keys. Every rank works it all out by itself, exactly, with no dense mask."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from spanwise.context_parallel._layout import Ints, Layout
from spanwise.context_parallel._profile import span_edges
from spanwise.context_parallel._shard import look_up
from spanwise.masks._checks import send
from spanwise.masks._mask import Mask

_SLAB_ELEMENTS = 2**23


class Routes(NamedTuple):
    """Neighbouring keys with one owner, whose spans meet the same runs, form a *bundle*."""

    bundles: Tensor
    """int32 [S]: each key's bundle."""
    wanted: Tensor
    """bool [bundles, W]: whether a rank other than the owner has a row that sees the bundle, in any plane.

    With several nodes, a column follows for each: whether any of its ranks wants the bundle.
    """
    counts: Ints
    """[W, W]: the keys of each rank that each rank wants."""
    node_counts: Ints
    """[W, nodes]: the same for whole nodes, if there are several."""


def _trimmed(start: Tensor, end: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Spans that start and end on kept rows. One that holds none becomes (0, 0)."""
    length = keep.shape[1]
    rows = torch.arange(length, dtype=torch.int32, device=keep.device)
    next_kept = pad(torch.where(keep, rows, length), (0, 1), value=length).flip(1).cummin(1).values.flip(1)
    after_kept = pad(torch.where(keep, rows + 1, 0), (1, 0)).cummax(1).values
    start, end = (
        table.gather(1, x.flatten(1).long()).view(x.shape) for table, x in ((next_kept, start), (after_kept, end))
    )
    return start * (start < end), end * (start < end)


def _with_nodes(wanted: Tensor, layout: Layout) -> Tensor:
    if layout.nodes == 1:
        return wanted
    by_node = pad(wanted, (0, -layout.world_size % layout.node_size)).unflatten(1, (layout.nodes, -1))
    return torch.cat((wanted, by_node.any(2)), 1)


def _runs_before(is_occupied: NDArray[np.bool_], layout: Layout) -> NDArray[np.int32]:
    """[planes * (runs + 1), W]: how many occupied runs each rank has before each run."""
    marks = np.zeros((len(is_occupied), len(layout.edges), layout.world_size), np.int32)
    marks[:, np.arange(1, len(layout.edges)), layout.ranks] = is_occupied
    return marks.cumsum(1, out=marks).reshape(-1, layout.world_size)


def find_routes(mask: Mask, layout: Layout, runs: Tensor) -> Routes:
    """The mask has at least one token and one plane, and is on the device of `runs`."""
    device, world_size = mask.device, layout.world_size
    start, end = span_edges(mask)
    is_occupied = np.ones((1, len(layout.ranks)), np.bool_)
    if mask._drops_rows:
        keep = mask._keep().flatten(0, 1)
        start, end = _trimmed(start, end, keep)
        is_occupied = (pad(keep.cumsum(1), (1, 0))[:, layout.edges].diff() > 0).cpu().numpy()
    runs_before, owners = (send(torch.from_numpy(x), device) for x in (_runs_before(is_occupied, layout), layout.ranks))
    # Each span meets the runs in [first, stop), and so the ranks whose count of occupied runs rises over them.
    first, stop = look_up(runs, start), look_up(pad(runs + 1, (1, 0)), end)
    if len(is_occupied) > 1:
        plane_starts = torch.arange(len(start), dtype=torch.int32, device=device)[:, None, None] * len(layout.edges)
        first, stop = first + plane_starts, stop + plane_starts
    facts = torch.cat((first.flatten(0, 1), stop.flatten(0, 1), runs[None]))

    is_leader = pad((facts[:, 1:] != facts[:, :-1]).view(torch.uint8).amax(0), (1, 0), value=1)
    bundles, leaders = is_leader.cumsum(0, dtype=torch.int32).sub_(1), is_leader.nonzero()[:, 0]
    sizes = pad(leaders, (0, 1), value=layout.length).diff()

    wanted, counts = [], sizes.new_zeros(world_size, world_size + layout.nodes * (layout.nodes > 1))
    step = max(_SLAB_ELEMENTS // (len(facts) // 2 * world_size), 1)
    for keys, size in zip(leaders.split(step), sizes.split(step), strict=True):
        own = facts.index_select(1, keys)
        (low, high), senders = look_up(runs_before, own[:-1]).chunk(2), owners.index_select(0, own[-1])
        wanted.append(_with_nodes((high > low).any(0).scatter_(1, senders[:, None], False), layout))
        counts.index_add_(0, senders, wanted[-1] * size[:, None])
    every = counts.cpu().numpy()
    return Routes(bundles, torch.cat(wanted), every[:, :world_size], every[:, world_size:])
