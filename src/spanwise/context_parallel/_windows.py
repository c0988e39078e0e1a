"""The search for a layout with even work and cheap cuts.

Ranks choose in turn. Each takes one or two windows of the tokens that are left, which hold exactly its count. A window
slides, or one grows as the other shrinks, until they also hold the mean work. Such windows always exist, since the
mean over all circular windows is that mean. Among them the rank takes those whose new cuts the fewest keys cross.

With several nodes, the nodes first choose in the same way, and then the ranks of each share out what it took.
Tokens are counted in the profiles' grains.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spanwise.context_parallel._costs import BURDEN, SENDING, TOTAL, WORK, Costs, Floats
from spanwise.context_parallel._layout import Ints, Layout, from_runs

Stretches = list[tuple[int, int]]

_TOLERANCE = 1.018
"""Up to this work over the mean, traffic is weighed against balance. Beyond it balance wins."""
_NODE_SLACK = 0.008
"""What a node's ranks may add to their mean, even beyond the tolerance."""
_HEAVY_ANCHORS = 3
_ANCHORS = 48
_PROBES = np.linspace(0, 1, 9)[:, None]
_NODE_CUT_PRICE = 4.0
"""Keys that cross a cut between nodes take slower links."""
_SPREAD = 1.0
"""The price of the square of what a rank sends. It deals the keys that many ranks see to many owners."""
_RELIEF = 8.0
"""The worth of taking tokens that would cause traffic later. It makes the heaviest go first, to the fewest ranks."""


class _Spots(NamedTuple):
    offset: Ints
    stretch: Ints
    position: Ints


def _in_windows(before: Floats) -> Floats:
    inside = before[1::2] - before[::2]
    return inside[0] if len(inside) == 1 else inside[0] + inside[1]


class _Rest:
    """The tokens that no rank has taken, as stretches laid end to end. An *offset* counts along those."""

    def __init__(self, stretches: Stretches, costs: Costs) -> None:
        self.stretches, self.costs = stretches, costs
        self.starts, self.stops = np.array(stretches).T
        self.joints = np.array([0, *itertools.accumulate(stop - start for start, stop in stretches)])
        self.size = int(self.joints[-1])
        self._inner_joints, self._shifts = self.joints[1:-1], self.starts - self.joints[:-1]
        at_starts, at_stops = costs.sums.take(self.starts, 1), costs.sums.take(self.stops, 1)
        sums = (at_stops - at_starts).cumsum(1)
        self._skipped, self.sums = at_stops - sums, sums[:, -1:]

    def locate(self, offsets: Ints) -> _Spots:
        stretch = self._inner_joints.searchsorted(offsets, "right")
        return _Spots(offsets, stretch, offsets + self._shifts[stretch])

    def held(self, edges: _Spots) -> Floats:
        """Each of the costs' sums, over one window or two: each is a start, then a stop."""
        return _in_windows(
            (self.costs.sums.take(edges.position, 1) - self._skipped.take(edges.stretch, 1)).swapaxes(0, 1)
        )

    def load(self, edges: Ints) -> Floats:
        _, stretch, position = self.locate(edges)
        return _in_windows(self.costs.sums[TOTAL].take(position) - self._skipped[TOTAL].take(stretch))

    def cut_costs(self, cuts: _Spots) -> Floats:
        is_new = (cuts.offset != self.joints[cuts.stretch]) & (cuts.offset != self.size)
        return self.costs.crossing[cuts.position] * is_new

    def anchors(self) -> Ints:
        """The offsets at which a window may start or stop cheaply."""
        cuts = self.costs.cheap_cuts
        stretch = self.starts.searchsorted(cuts, "right") - 1
        is_left = (stretch >= 0) & (self.starts[stretch] < cuts) & (cuts < self.stops[stretch])
        return np.sort(np.concatenate((self.joints, (cuts - self._shifts[stretch])[is_left])))

    def split(self, edges: Sequence[int]) -> tuple[Stretches, Stretches]:
        """The stretches inside two disjoint windows, and those outside them."""
        inside, outside = Stretches(), Stretches()
        marks = sorted({*self.joints.tolist(), *edges})
        starts = self.locate(np.array(marks[:-1])).position.tolist()
        for (offset, end), start in zip(itertools.pairwise(marks), starts, strict=True):
            side = inside if edges[0] <= offset < edges[1] or edges[2] <= offset < edges[3] else outside
            side.append((side.pop()[0] if side and side[-1][1] == start else start, start + end - offset))
        return inside, outside


class _Moves(NamedTuple):
    """Families of windows, whose four edges are `origin + t * direction` for `least <= t <= most`."""

    origin: Ints
    direction: Ints
    least: Ints
    most: Ints

    def at(self, t: Ints) -> Ints:
        """[4, points, families], from [points, families]."""
        return self.origin[:, None] + t * self.direction[:, None]


def _trading(rest: _Rest, count: int) -> _Moves:
    """One window grows from a heavy anchor, as another shrinks towards a cheap one."""
    anchors = rest.anchors()
    anchor, rightward = np.concatenate((anchors, anchors)), np.arange(2 * len(anchors)) < len(anchors)
    room = np.minimum(np.where(rightward, rest.size - anchor, anchor), count)
    anchor, rightward, room = anchor[room > 0], rightward[room > 0], room[room > 0]
    growth, probe = rightward - np.array([[1], [0]]), (room + 3) // 4
    density, price = rest.load(anchor + probe * growth) * count / probe, rest.cut_costs(rest.locate(anchor))
    heavy = (price - density).argsort(kind="stable")[:_HEAVY_ANCHORS]
    others = (price + density / 8).argsort(kind="stable")[:_ANCHORS]
    # The pair from the two ends is the circular window that wraps around.
    first = np.concatenate((heavy.repeat(len(others)), [0]))
    second = np.concatenate((*[others] * len(heavy), [len(anchor) - 1]))
    is_possible = room[first] + room[second] >= count
    first, second = first[is_possible], second[is_possible]
    return _Moves(
        np.concatenate(([anchor[first]] * 2, anchor[second] + count * growth.take(second, 1))),
        np.concatenate((growth.take(first, 1), -growth.take(second, 1))),
        count - room[second],
        room[first],
    )


def _sliding(rest: _Rest, count: int) -> _Moves:
    stops = np.linspace(0, rest.size - count, _ANCHORS).astype(np.int64)
    along = np.repeat([[1], [1], [0], [0]], len(stops) - 1, 1)
    return _Moves(along * np.array([[0], [count], [0], [0]]), along, stops[:-1], stops[1:])


def _candidates(rest: _Rest, moves: _Moves, target: float, is_exact: bool) -> Ints:
    """[4, n]: each family's ends, and where it holds the target, if it does.

    That place is interpolated between a few probes. To be exact, they close in on it.
    """
    low, high, families = moves.least, moves.most, np.arange(len(moves.least))
    while True:
        probes = low + ((high - low) * _PROBES).astype(np.int64)
        misses = rest.load(moves.at(probes)) - target
        is_under = misses < 0
        before = (is_under[1:] != is_under[0]).argmax(0)
        (low, high), (low_miss, high_miss) = (x[(before, before + 1), families] for x in (probes, misses))
        if not is_exact or (high - low).max() <= 1:
            break
    crosses = (low_miss < 0) != (high_miss < 0)
    middle = low + ((high - low) * low_miss / np.where(crosses, low_miss - high_miss, np.inf) + 0.5).astype(np.int64)
    edges = moves.at(np.array((moves.least, moves.most, middle))).reshape(4, -1)
    return edges.compress(np.maximum(edges[0], edges[2]) >= np.minimum(edges[1], edges[3]), 1)


class _Turn(NamedTuple):
    """Of one rank, or of a node."""

    tokens: int
    ranks: int
    ranks_left: int
    """These too."""
    peaks: Floats
    """The most work that a rank has so far, under each mask."""
    tolerance: float


class _Choice(NamedTuple):
    edges: list[int]
    loads: Floats
    """A rank's work under each mask."""
    is_level: bool


def _best(rest: _Rest, edges: Ints, turn: _Turn) -> _Choice:
    spots = rest.locate(edges)
    held = rest.held(spots)
    left, others = rest.sums - held, turn.ranks_left - turn.ranks
    # Every layer waits for its busiest rank, so each mask counts by itself.
    worst = np.maximum(held[WORK] / turn.ranks, left[WORK] / others)
    excess = np.maximum(np.maximum(worst, turn.peaks[:, None]).sum(0) - turn.tolerance, 0)
    cuts = rest.cut_costs(spots) * (edges[1::2] > edges[::2]).repeat(2, 0)
    score = cuts.sum(0) * (_NODE_CUT_PRICE if turn.ranks > 1 else 1) - _RELIEF * held[BURDEN] / np.maximum(
        held[TOTAL], 0.5
    )
    score += _SPREAD * (held[SENDING] ** 2 / turn.ranks + left[SENDING] ** 2 / others)
    best = (score + rest.costs.load_price * (worst.sum(0) + 100 * excess)).argmin()
    return _Choice(edges[:, best].tolist(), held[WORK, best] / turn.ranks, excess[best] == 0)


def _choose(rest: _Rest, turn: _Turn) -> _Choice:
    target, trading = rest.sums[TOTAL, 0] * turn.ranks / turn.ranks_left, _trading(rest, turn.tokens)
    choice = _best(rest, _candidates(rest, trading, target, is_exact=False), turn)
    if choice.is_level:
        return choice
    every = _Moves(*(np.concatenate(fields, -1) for fields in zip(trading, _sliding(rest, turn.tokens), strict=True)))
    return _best(rest, _candidates(rest, every, target, is_exact=True), turn)


def _deal(stretches: Stretches, costs: Costs, takers: list[list[int]], tolerance: float) -> list[Stretches]:
    """Each taker is the counts of its ranks."""
    peaks, ranks_left, dealt = np.zeros(len(costs.sums[WORK])), sum(map(len, takers)), []
    for counts in takers[:-1]:
        rest = _Rest(stretches, costs)
        edges, loads, _ = _choose(rest, _Turn(sum(counts), len(counts), ranks_left, peaks, tolerance))
        taken, stretches = rest.split(edges)
        dealt.append(taken)
        peaks, ranks_left = np.maximum(peaks, loads), ranks_left - len(counts)
    return [*dealt, stretches]


def by_windows(costs: Costs, counts: list[int], node_size: int) -> Layout:
    nodes = [counts[first : first + node_size] for first in range(0, len(counts), node_size)]
    total, by_rank = costs.sums[TOTAL], []
    for stretches, node in zip(_deal([(0, sum(counts))], costs, nodes, _TOLERANCE), nodes, strict=True):
        mean = math.fsum(total[stop] - total[start] for start, stop in stretches) / len(node)
        by_rank += _deal(stretches, costs, [[count] for count in node], max(_TOLERANCE, mean + _NODE_SLACK))
    runs = sorted((start, stop, rank) for rank, stretches in enumerate(by_rank) for start, stop in stretches)
    return from_runs(((stop - start, rank) for start, stop, rank in runs), len(counts))
