"""One rank's part in `ring` or `gather` under one mask: its rounds of transfers, and a tile plan for each stage."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spanwise.context_parallel._layout import Ints
from spanwise.context_parallel._routes import Routes
from spanwise.context_parallel._shard import Shard, look_up, padded
from spanwise.context_parallel._traffic import Traffic, tally
from spanwise.masks._checks import send
from spanwise.masks._mask import Mask
from spanwise.masks._plan import TILE, Plan, pack_flags
from spanwise.masks._plan_op import build_plan


class Keys(NamedTuple):
    """The keys of one stage, against all of this rank's rows."""

    plan: Plan
    positions: Tensor
    """Each key's global index."""


class Hop(NamedTuple):
    """One transfer of keys. Their gradients return the opposite way."""

    sends: list[int]
    receives: list[int]
    """Keys to and from each rank."""
    slots: Tensor
    """int32 [ranks sent to, keys held]: the row of the outgoing buffer that a key has for each of them, or -1."""


class Round(NamedTuple):
    hop: Hop
    keys: Keys | None
    """None if nothing arrives."""
    lap: int
    ends_lap: bool


class Schedule(NamedTuple):
    own: Keys
    parts: list[Keys]
    """`own` in parts, if it is long enough. A backward hides its first transfers behind one, and its last behind the
    rest: one for the way back inside a node, and one for a crossing."""
    rounds: list[Round]
    crossings: dict[int, Hop]
    """By lap. Every rank has as many rounds and crossings."""
    pairwise: bool


def _parts(spans: Tensor, count: int) -> list[slice]:
    """Of the keys of [B, Hm, keys, n, 2]: at most that many, of whole tiles, with about as many pairs in each."""
    if spans.shape[2] <= TILE:
        return [slice(None)]
    before = spans.diff().sum((0, 1, 3, 4)).cumsum(0).cpu().numpy()
    misses = abs(count * before[TILE - 1 : -1 : TILE] - before[-1] * np.arange(1, count)[:, None])
    cuts = [0, *(TILE + TILE * np.unique(misses.argmin(1))).tolist(), None]
    return [slice(*ends) for ends in itertools.pairwise(cuts)]


def _wanted_keys(shard: Shard, routes: Routes, column: int, counts: Ints, owners: Ints) -> Tensor:
    """The global index of the keys that a column of `routes.wanted` names, of which each rank owns `counts`.

    They come by owner, for these `owners` in turn.
    """
    is_wanted = torch.zeros_like(shard.occupants, dtype=torch.bool)
    is_wanted.index_put_((shard.slots,), look_up(routes.wanted[:, column], routes.bundles))
    keys = look_up(shard.occupants, is_wanted.nonzero()[:, 0])
    from_each = keys.split(counts.tolist())
    return torch.cat([keys[:0], *(from_each[owner] for owner in owners)])


def _hops(routes: Routes, held: Tensor, length: int, columns: Ints, sends: Ints, receives: Ints) -> list[Hop]:
    """[hops, W] each, from the keys with the global indices `held`, padded to `length`.

    Each rank is sent what its entry of `columns` names in `routes.wanted`. All the tables are made at once, since
    placing a batch is bound by the count of launches.
    """
    hops, peers = sends.nonzero()
    earlier = sends.sum(1).cumsum() - sends.sum(1)
    own, firsts = send(torch.from_numpy(np.array((columns[peers], earlier[hops]), np.int32)), held.device).unbind()
    is_sent = routes.wanted.T.index_select(0, own).index_select(1, look_up(routes.bundles, held))
    is_sent = padded(is_sent, 1, length)
    rows = is_sent.flatten().cumsum(0, dtype=torch.int32).view(is_sent.shape) - firsts[:, None]
    slots = rows.mul_(is_sent).sub_(1).split(np.count_nonzero(sends, 1).tolist())
    return [Hop(*each) for each in zip(sends.tolist(), receives.tolist(), slots, strict=True)]


def _crossings(shard: Shard, routes: Routes, traffic: Traffic) -> tuple[list[Hop], list[Tensor]]:
    """For each lap after the first: its crossing, and the global index of each key that this rank then holds."""
    if not (count := traffic.laps.max()):
        return [], []
    rank, ranks = shard.rank, np.arange(shard.layout.world_size)
    node, columns, shape = rank // traffic.node_size, len(ranks) + ranks // traffic.node_size, (count + 1, len(ranks))
    arriving = traffic.crossing[:, node] * (traffic.gateways[:, node] == rank)
    sends = tally(shape, (traffic.laps[rank], traffic.gateways[rank]), traffic.crossing[rank])[1:]
    receives = tally(shape, (traffic.laps[:, node], ranks), arriving)[1:]
    held = _wanted_keys(shard, routes, columns[rank], routes.node_counts[:, node], receives.nonzero()[1])
    hops = _hops(routes, shard.tokens, shard.layout.shard, columns, sends, receives)
    return hops, list(held.split(receives.sum(1).tolist()))


def _rounds(shard: Shard, routes: Routes, traffic: Traffic, held: list[Tensor]) -> tuple[list[Hop], Tensor]:
    """Their hops, and the global index of each key that this rank receives in them."""
    rank, ranks, senders = shard.rank, np.arange(shard.layout.world_size), traffic.senders()
    shape, counts, rounds = (len(traffic.round_laps), len(ranks)), traffic.counts[:, rank], traffic.rounds[:, rank]
    sends = tally(shape, (traffic.rounds, ranks), traffic.counts * (senders == rank))
    receives = tally(shape, (rounds, senders[:, rank]), counts)
    hops = []
    for lap, (keys, length) in enumerate([(shard.tokens, shard.layout.shard), *((keys, len(keys)) for keys in held)]):
        if (in_lap := traffic.round_laps == lap).any():
            hops += _hops(routes, keys, length, ranks, sends[in_lap], receives[in_lap])
    owners = np.lexsort((senders[:, rank], rounds))
    return hops, _wanted_keys(shard, routes, rank, counts, owners[counts[owners] > 0])


def make_schedule(mask: Mask, shard: Shard, routes: Routes, traffic: Traffic) -> Schedule:
    length, global_spans = shard.layout.shard, mask._plan.spans
    kept = pack_flags(padded(mask._keep()[..., shard.tokens], 2, length)) if mask._drops_rows else None

    def local_spans(keys: Tensor) -> Tensor:
        # Rows keep their order, so each bound becomes the count of this rank's rows before it.
        return look_up(shard.before, global_spans.index_select(2, keys))

    def planned(spans: Tensor, positions: Tensor) -> Keys:
        return Keys(build_plan(spans, kept, length, len(positions), False, mask.device), positions)

    spans = padded(local_spans(shard.tokens), 2, length)
    own = planned(spans, shard.positions)
    if not len(traffic.round_laps):
        return Schedule(own, [own], [], {}, pairwise=True)
    crossings, held = _crossings(shard, routes, traffic)
    crosses = any(any(hop.sends) or any(hop.receives) for hop in crossings[-1:])
    parts = [planned(spans[:, :, part], shard.positions[part]) for part in _parts(spans, 2 + crosses)]

    hops, arriving = _rounds(shard, routes, traffic, held)
    sizes, laps = [sum(hop.receives) for hop in hops], traffic.round_laps
    stages = zip(local_spans(arriving).split(sizes, 2), arriving.split(sizes), strict=True)
    keys = [planned(spans, positions) if len(positions) else None for spans, positions in stages]
    fields = zip(hops, keys, laps.tolist(), (np.diff(laps, append=-1) != 0).tolist(), strict=True)
    return Schedule(own, parts, [Round(*each) for each in fields], dict(enumerate(crossings, 1)), traffic.is_pairwise)
