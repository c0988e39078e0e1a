"""`helpers.run` across ranks: real ones, or all in this process with their transfers as copies."""

import functools

import torch
import torch.distributed as dist

import spanwise as sw
from spanwise.testing._replay import replay_links, settle
from tests.helpers import run

STRATEGIES = ["ring", "gather", "heads"]
PADDING = 1e4
"""What a shard's padding holds, since any finite value is allowed."""


def make_placement(kind, mask, length, group, **options):
    """`kind` is "place", "contiguous" or "zigzag"."""
    if kind == "place":
        return sw.place(sw.masks.causal(length) if mask is None else mask, group, **options)
    placement = getattr(sw.Placement, kind)(length, group, **options)
    if mask is not None:
        placement.bind(mask)
    return placement


def _run_shard(placement, setup, q, k, v, mask, *, dout, dlse=None, **options):
    q, k, v, dout = (placement.shard(x, fill=PADDING) for x in (q, k, v, dout))
    dlse = None if dlse is None else placement.shard(dlse, 2, PADDING)
    got = run(setup, q, k, v, mask, dout=dout, dlse=dlse, placement=placement, **options)
    is_padding = placement.positions.to(q.device) < 0
    for name, x in got.items():
        if name == "lse":
            assert (x[:, :, is_padding] == -torch.inf).all()
        elif name != "dsinks":
            assert not x[:, is_padding].any(), f"{name} is not 0 in the padding"
    return got


def _run_replayed(world_size, strategy, kind, node_size, setup, q, k, v, mask=None, **options):
    links = replay_links(world_size, setup.device, node_size)
    placements = [make_placement(kind, mask, q.shape[1], link, strategy=strategy) for link in links]
    shards = settle(links, lambda rank: _run_shard(placements[rank], setup, q, k, v, mask, **options), strategy)
    positions = torch.cat([placement.positions for placement in placements])
    order = positions.argsort()[len(positions) - q.shape[1] :]
    assert positions[order].tolist() == list(range(q.shape[1]))

    def whole(name):
        parts, axis = [shard[name] for shard in shards], 2 if name == "lse" else 1
        return torch.stack(parts).sum(0) if name == "dsinks" else torch.cat(parts, axis).index_select(axis, order)

    return {name: whole(name) for name in shards[0]}


def replayed(world_size, strategy, kind="place", node_size=None):
    """A `runner` for `helpers.check`."""
    return functools.partial(_run_replayed, world_size, strategy, kind, node_size)


def run_on_placement(placement, setup, q, k, v, mask=None, **options):
    got = _run_shard(placement, setup, q, k, v, mask, **options)
    if "dsinks" in got:
        dist.all_reduce(got["dsinks"])
    return {name: x if name == "dsinks" else placement.unshard(x, 2 if name == "lse" else 1) for name, x in got.items()}


def on_world(strategy, kind="place", node_size=None):
    """A `runner` for `helpers.check`, inside `run_ranks`. Every rank must pass the same global tensors."""

    def runner(setup, q, k, v, mask=None, **options):
        placement = make_placement(kind, mask, q.shape[1], dist.group.WORLD, strategy=strategy, node_size=node_size)
        return run_on_placement(placement, setup, q, k, v, mask, **options)

    return runner
