"""Which keys travel when, and by way of whom. This is counts alone, which every rank works out alike on its host.

A *lap* hands one set of keys round each node, in rounds. In lap 0 those are the ranks' own. A later lap begins with a
*crossing*: each owner sends once to a *gateway* in another node, which then stands in for it there.
"""

from typing import NamedTuple

import numpy as np

from spanwise.context_parallel._layout import Ints, Layout
from spanwise.context_parallel._routes import Routes, find_routes
from spanwise.context_parallel._shard import runs_of
from spanwise.masks._mask import Mask

_ONE_ROUND_SHARDS = 4
"""Traffic up to this goes in one round, as every stage has a cost of its own. Two rounds under way hold as much."""


class Traffic(NamedTuple):
    """Of all the ranks. With one node there is one lap, and each owner is its own gateway."""

    counts: Ints
    """[W, W]: the keys of each owner that each rank wants."""
    gateways: Ints
    """[W, nodes]: who hands an owner's keys round each node."""
    crossing: Ints
    """[W, nodes]: the keys that an owner sends to that gateway."""
    laps: Ints
    """[W, nodes]: in which lap."""
    rounds: Ints
    """[W, W]: in which round, counted over all the laps, each rank gets an owner's keys, if it wants any."""
    round_laps: Ints
    """Each round's lap."""
    node_size: int
    is_pairwise: bool

    def senders(self) -> Ints:
        """[W, W]: who hands each rank an owner's keys."""
        return self.gateways.repeat(self.node_size, 1)[:, : len(self.counts)]

    def moved(self) -> Ints:
        """[W, W]: all the keys that each rank sends to each other one, in crossings and in rounds."""
        ranks = np.arange(len(self.counts))
        moved = tally(self.counts.shape, (self.senders(), ranks), self.counts)
        moved += tally(self.counts.shape, (ranks[:, None], self.gateways), self.crossing)
        np.fill_diagonal(moved, 0)
        return moved


def between_nodes(counts: Ints, node_size: int) -> Ints:
    """[W, W], with 0 for the pairs of ranks that share a node."""
    nodes = np.arange(len(counts)) // node_size
    return counts * (nodes[:, None] != nodes)


def traffic_under(mask: Mask, layout: Layout) -> Traffic:
    """Of `auto`, for those who only count it."""
    return plan_traffic(find_routes(mask, layout, runs_of(layout, mask.device)), layout, "auto")


def tally(shape: tuple[int, ...], index: tuple[Ints, ...], counts: Ints) -> Ints:
    """Sums the counts that are not 0 at their indices, which broadcast."""
    sums, is_some = np.zeros(shape, np.int64), counts > 0
    np.add.at(sums, tuple(np.broadcast_to(x, counts.shape)[is_some] for x in index), counts[is_some])
    return sums


def _ring_rounds(counts: Ints, layout: Layout) -> Ints:
    """[rings, n, n]: each pair's round, for that many rings. In step s each rank sends to the rank s places on.

    Neighbouring steps share a round while no rank sends or receives over one shard, or two among 7 ranks or more.
    """
    rings, size, _ = counts.shape
    ranks = np.arange(size)
    steps = ranks[:, None]
    loads = np.concatenate((counts[:, ranks, (ranks + steps) % size], counts[:, ranks - steps, ranks]), 2)
    room, totals = np.full(rings, layout.shard), loads.sum(1).max(1)
    if layout.world_size >= 7:
        room *= np.where(totals <= _ONE_ROUND_SHARDS * layout.shard, _ONE_ROUND_SHARDS, 2)
    opens, used = np.zeros((rings, size), np.int64), np.zeros_like(loads[:, 0])
    for step in loads[totals > room].any((0, 2)).nonzero()[0]:
        load = loads[:, step]
        opens[:, step] = is_full = ((used + load).max(1) > room) & used.any(1) & load.any(1)
        used = used * ~is_full[:, None] + load
    return opens.cumsum(1)[:, ranks - steps]


def _on_one_node(routes: Routes, layout: Layout, strategy: str) -> Traffic:
    counts, owners = routes.counts, np.arange(layout.world_size)[:, None]
    if strategy == "auto":
        busiest = max(counts.sum(0).max(), counts.sum(1).max())
        strategy = "gather" if busiest <= _ONE_ROUND_SHARDS * layout.shard else "ring"
    rounds = _ring_rounds(counts[None], layout)[0] if strategy == "ring" else np.zeros_like(counts)
    round_laps, nothing = np.zeros(rounds.max() + counts.any(), np.int64), np.zeros_like(owners)
    return Traffic(counts, owners, nothing, nothing, rounds, round_laps, layout.world_size, strategy == "ring")


def plan_traffic(routes: Routes, layout: Layout, strategy: str) -> Traffic:
    """Keys go straight to each rank, unless some key would then cross to one node twice."""
    if layout.nodes == 1:
        return _on_one_node(routes, layout, strategy)
    counts, size, ranks = routes.counts, layout.node_size, np.arange(layout.world_size)
    owners, nodes, firsts = ranks[:, None], ranks // size, np.arange(0, layout.world_size, size)
    is_abroad = nodes[:, None] != nodes[firsts]
    crossing = routes.node_counts * is_abroad
    if crossing.sum() == (np.add.reduceat(counts, firsts, 1) * is_abroad).sum():
        return _on_one_node(routes, layout, strategy)

    # A gateway has its owner's place in the node: those two GPUs share a rail, where the network has rails.
    gateways = np.where(is_abroad, firsts + owners % size % np.diff(firsts, append=len(ranks)), owners)
    laps, rounds = is_abroad.astype(np.int64), np.zeros_like(counts)
    if strategy != "gather":
        crossings = tally(counts.shape, (owners, gateways), crossing)
        laps *= 1 + _ring_rounds(crossings[None], layout)[0, owners, gateways]
    pairs = (laps[:, nodes], nodes, gateways[:, nodes] % size, ranks % size)
    handed = tally((laps.max() + 1, len(firsts), size, size), pairs, counts)
    by_lap: Ints = np.sign(handed.sum((1, 2, 3)))
    if strategy != "gather":
        # Each node fills its own rounds, and sits out those that only others need.
        in_lap = _ring_rounds(handed.reshape(-1, size, size), layout).reshape(handed.shape)
        rounds, by_lap = in_lap[pairs], by_lap + in_lap.max((1, 2, 3))
    rounds += (by_lap.cumsum() - by_lap)[pairs[0]]
    return Traffic(counts, gateways, crossing, laps, rounds, np.arange(len(by_lap)).repeat(by_lap), size, True)
