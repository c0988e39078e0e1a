"""Deals the tokens to ranks: even counts, even work, and few keys that must travel.

Ranks choose in turn. Each takes one or two windows of the tokens that are left, which hold exactly its count. A window
slides, or one grows as the other shrinks, until they also hold the mean work. Such windows always exist, since the
mean over all circular windows is that mean. Among them the rank takes those whose new cuts the fewest keys cross.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanwise.context_parallel._layout import Ints, Layout, even_counts, folded, from_pieces
from spanwise.context_parallel._profile import Profile, imbalance

Floats = NDArray[np.float64]

_TOLERANCE = 1.035
"""Up to this load over the mean, traffic is weighed against balance. Beyond it balance wins."""
_SHARDS_PER_LOAD = 20.0
"""How many shards of traffic are as bad as one more mean load on the busiest rank."""
_CUTS_PER_RANK = 8
_HEAVY_ANCHORS = 3
_ANCHORS = 64
_RELIEF = 4.0
"""The worth of taking tokens that would cause traffic later. It makes the heaviest go first, to the fewest ranks."""


class _Costs(NamedTuple):
    """Each is indexed by global position."""

    work: Floats
    """[masks, S + 1]: the work before a position, where a rank's mean over all the masks is 1."""
    total: Floats
    """The sum of those."""
    crossing: Floats
    """In shards."""
    burden: Floats
    """The sum of work times crossing: the traffic that these tokens will cause, as each load's worth needs a cut."""
    cheap_cuts: Ints


def _costs_of(profiles: Sequence[Profile], world_size: int) -> _Costs:
    work = np.stack([profile.pairs_before / profile.planes for profile in profiles])
    work *= world_size / max(work[:, -1].sum(), 1)
    total, length = work.sum(0), work.shape[1] - 1
    crossing = sum(profile.crossing for profile in profiles) * (world_size / length / len(profiles))
    assert isinstance(crossing, np.ndarray)
    burden = np.concatenate(([0], np.cumsum(np.diff(total) * crossing[:-1])))
    block = max(length // (world_size * _CUTS_PER_RANK), 1)
    blocks = crossing[: length // block * block].reshape(-1, block)
    return _Costs(work, total, crossing, burden, np.arange(len(blocks)) * block + blocks.argmin(1))


class _Rest:
    """The tokens that no rank has taken, as stretches laid end to end. An *offset* counts along those."""

    def __init__(self, stretches: list[tuple[int, int]], costs: _Costs) -> None:
        self.stretches, self.costs = stretches, costs
        self.starts, self.stops = np.array(stretches).T
        self.joints = np.concatenate(([0], np.cumsum(self.stops - self.starts)))
        self.size = int(self.joints[-1])
        self._shifts = self.starts - self.joints[:-1]
        self._skipped_total = self._skipped(costs.total)

    def _skipped(self, before: Floats) -> Floats:
        return np.cumsum(before[self.starts] - np.concatenate(([0], before[self.stops[:-1]])))

    def locate(self, offsets: Ints) -> tuple[Ints, Ints]:
        """(stretch, global position)."""
        stretch = self.joints[1:-1].searchsorted(offsets, "right")
        return stretch, offsets + self._shifts[stretch]

    def held(self, edges: Ints, before: Floats | None = None) -> Floats:
        """The sum of a quantity, by default the total work, over windows with edges [start, stop, start, stop]."""
        skipped = self._skipped_total if before is None else self._skipped(before)
        stretch, at = self.locate(edges)
        sums = (self.costs.total if before is None else before)[at] - skipped[stretch]
        return sums[1] - sums[0] + (sums[3] - sums[2])

    def cut_costs(self, offsets: Ints) -> Floats:
        stretch, at = self.locate(offsets)
        return np.where((offsets == self.joints[stretch]) | (offsets == self.size), 0, self.costs.crossing[at])

    def anchors(self) -> Ints:
        """The offsets at which a window may start or stop cheaply."""
        cuts = self.costs.cheap_cuts
        stretch = self.starts.searchsorted(cuts, "right") - 1
        is_left = (stretch >= 0) & (cuts < self.stops[stretch])
        return np.union1d(self.joints, (cuts - self._shifts[stretch])[is_left])

    def split(self, edges: Sequence[int]) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """The stretches inside two disjoint windows, and those outside them."""
        inside, outside = list[tuple[int, int]](), list[tuple[int, int]]()
        marks = np.union1d(self.joints, edges)
        for offset, start, size in zip(
            *(x.tolist() for x in (marks, self.locate(marks)[1], np.diff(marks))), strict=False
        ):
            side = inside if edges[0] <= offset < edges[1] or edges[2] <= offset < edges[3] else outside
            side.append((side.pop()[0] if side and side[-1][1] == start else start, start + size))
        return inside, outside


class _Moves(NamedTuple):
    """Families of windows, whose four edges are `origin + t * direction` for `least <= t <= most`."""

    origin: Ints
    direction: Ints
    least: Ints
    most: Ints

    def at(self, t: Ints) -> Ints:
        return self.origin + t * self.direction


def _moves(rest: _Rest, count: int) -> _Moves:
    anchors = rest.anchors()
    # A window grows from its anchor to the right, or to the left.
    anchor, rightward = np.tile(anchors, 2), np.repeat([1, 0], len(anchors))
    room = np.minimum(np.where(rightward, rest.size - anchor, anchor), count)
    anchor, rightward, room = anchor[room > 0], rightward[room > 0], room[room > 0]
    growth, probe = np.stack((rightward - 1, rightward)), (room + 3) // 4
    density = rest.held(np.concatenate((anchor + probe * growth, 0 * growth))) * count / probe
    price = rest.cut_costs(anchor)
    heavy = np.argsort(price - density, kind="stable")[:_HEAVY_ANCHORS]
    others = np.argsort(price + density / 8, kind="stable")[:_ANCHORS]
    # The pair from the two ends is the circular window that wraps around.
    first = np.append(np.repeat(heavy, len(others)), 0)
    second = np.append(np.tile(others, len(heavy)), len(anchor) - 1)
    trading = _Moves(
        np.concatenate((anchor[first] + 0 * growth[:, first], anchor[second] + count * growth[:, second])),
        np.concatenate((growth[:, first], -growth[:, second])),
        count - room[second],
        room[first],
    )
    last = rest.size - count
    stops = np.union1d(np.linspace(0, last, _ANCHORS).astype(np.int64), rest.joints[rest.joints < last])
    along = np.repeat([[1], [1], [0], [0]], len(stops) - 1, 1)
    sliding = _Moves(along * np.array([[0], [count], [0], [0]]), along, stops[:-1], stops[1:])
    is_possible = trading.least <= trading.most
    return _Moves(*(np.concatenate((a[..., is_possible], b), -1) for a, b in zip(trading, sliding, strict=True)))


def _candidates(rest: _Rest, count: int, target: float) -> Ints:
    """[4, n]: each family's ends, and where it holds the target if that lies between them."""
    moves = _moves(rest, count)
    ends = moves.at(moves.least), moves.at(moves.most)
    starts_light = rest.held(ends[0]) < target
    crosses = starts_light != (rest.held(ends[1]) < target)
    moves, starts_light = _Moves(*(x[..., crosses] for x in moves)), starts_light[crosses]
    low, high = moves.least, moves.most
    for _ in range(int((high - low).max(initial=0)).bit_length()):
        middle = (low + high) >> 1
        is_before = (rest.held(moves.at(middle)) < target) == starts_light
        low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
    edges = np.concatenate((*ends, moves.at(low), moves.at(high)), 1)
    return edges[:, np.maximum(edges[0], edges[2]) >= np.minimum(edges[1], edges[3])]


def _choose(rest: _Rest, count: int, ranks_left: int, peaks: Floats) -> tuple[list[int], Floats]:
    """The next rank's windows, and its work under each mask. `peaks` is the most that any rank has of each so far."""
    everything = np.array([0, rest.size, 0, 0])
    edges = _candidates(rest, count, float(rest.held(everything)) / ranks_left)
    loads = np.stack([rest.held(edges, work) for work in rest.costs.work])
    left = np.array([[rest.held(everything, work)] for work in rest.costs.work])
    # Every layer waits for its busiest rank, so each mask counts by itself.
    worst = np.maximum(loads, (left - loads) / (ranks_left - 1))
    load, overall = worst.sum(0), np.maximum(worst, peaks[:, None]).sum(0)
    cuts = rest.cut_costs(edges) * np.repeat(edges[1::2] > edges[::2], 2, 0)
    score = cuts.sum(0) - _RELIEF * rest.held(edges, rest.costs.burden)
    score += _SHARDS_PER_LOAD * (load + 100 * np.maximum(overall - _TOLERANCE, 0))
    best = score.argmin()
    return edges[:, best].tolist(), loads[:, best]


def _by_windows(costs: _Costs, counts: list[int]) -> Layout:
    stretches, peaks, pieces = [(0, sum(counts))], np.zeros(len(costs.work)), []
    for rank, count in enumerate(counts[:-1]):
        rest = _Rest(stretches, costs)
        edges, loads = _choose(rest, count, len(counts) - rank, peaks)
        taken, stretches = rest.split(edges)
        pieces += [(start, stop, rank) for start, stop in taken]
        peaks = np.maximum(peaks, loads)
    pieces += [(start, stop, len(counts) - 1) for start, stop in stretches]
    return from_pieces(((stop - start, rank) for start, stop, rank in sorted(pieces)), len(counts))


def _peak_load(profiles: Sequence[Profile], costs: _Costs, layout: Layout) -> float:
    shares = costs.work[:, -1] / layout.world_size
    return sum(share * imbalance(profile.pairs_before, layout) for share, profile in zip(shares, profiles, strict=True))


def balance(profiles: Sequence[Profile], world_size: int) -> Layout:
    length = len(profiles[0].crossing) - 1
    counts = even_counts(length, world_size)
    if world_size == 1 or length <= world_size:
        return folded(counts, 1)
    costs = _costs_of(profiles, world_size)
    layout = _by_windows(costs, counts)
    # Two windows cannot always level several unlike masks at once. Finer stripes can, at the price of traffic.
    peak, sweeps = _peak_load(profiles, costs, layout), 2
    while peak > 1.05 and sweeps <= min(counts[0], 64):
        striped = folded(counts, sweeps)
        if (striped_peak := _peak_load(profiles, costs, striped)) < peak - 0.02:
            layout, peak = striped, striped_peak
        sweeps *= 2
    return layout
