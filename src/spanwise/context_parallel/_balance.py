"""Deals the tokens to ranks: even counts, even work, and few keys that must travel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from spanwise.context_parallel._costs import costs_of, factors_of
from spanwise.context_parallel._layout import Ints, Layout, even_counts, folded
from spanwise.context_parallel._profile import Profile, profile_of, tile_grain
from spanwise.context_parallel._windows import by_windows
from spanwise.masks._mask import Mask

_LEVEL_ENOUGH = 1.035
"""Contiguous shards are kept if the busiest has at most this times the mean pairs."""


class Balanced(NamedTuple):
    layout: Layout
    pairs: list[Ints]
    """[W] for each mask: each rank's visible pairs."""


def _peak_load(profiles: Sequence[Profile], layout: Layout) -> float:
    """The sum, over the masks, of the busiest rank's work."""
    factors = factors_of(profiles, layout.world_size)
    return math.fsum(layout.totals(p.pairs_before).max() * factor for p, factor in zip(profiles, factors, strict=True))


def _in_grains(profiles: Sequence[Profile], world_size: int, node_size: int) -> Layout | None:
    """None if the grains are too coarse to level the work."""
    length = len(profiles[0].crossing) - 1
    counts = even_counts(length, world_size)
    contiguous = folded(counts, 1).on_nodes(node_size)
    if length <= world_size or _peak_load(profiles, contiguous) <= _LEVEL_ENOUGH:
        return contiguous
    layout = by_windows(costs_of(profiles, world_size), counts, contiguous.node_size)
    peak, sweeps = _peak_load(profiles, layout), 2
    most = 1.1 if len(profiles) > 1 else 1.08 if contiguous.nodes > 1 else 1.05
    if peak > most and profiles[0].grain > 1:
        return None
    # Two windows cannot always level several unlike masks at once. Finer stripes can, at the price of traffic.
    while peak > most and sweeps <= min(counts[0], 64):
        striped = folded(counts, sweeps)
        if (striped_peak := _peak_load(profiles, striped)) < peak - 0.03:
            layout, peak = striped, striped_peak
        sweeps *= 2
    return layout


def balance(masks: Sequence[Mask], world_size: int, node_size: int) -> Balanced:
    layout, grains = None, iter((tile_grain(masks[0].shape[2], world_size), 1))
    while layout is None:
        grain = next(grains)
        profiles = [profile_of(mask, grain) for mask in masks]
        layout = _in_grains(profiles, world_size, node_size)
    pairs = [layout.totals(profile.pairs_before) for profile in profiles]
    return Balanced(layout._replace(edges=layout.edges * grain, shard=layout.shard * grain).on_nodes(node_size), pairs)
