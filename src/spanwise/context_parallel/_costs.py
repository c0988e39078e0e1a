"""What tokens cost the rank that takes them, in work and in traffic."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from spanwise.context_parallel._layout import Ints
from spanwise.context_parallel._profile import WHOLE, Profile

Floats = NDArray[np.floating[Any]]

TOTAL, BURDEN, SENDING, WORK = 0, 1, 2, slice(3, None)
_SENDING_SHARE = 0.03
"""The most that sending adds to the mean work. With the tolerance, this keeps every rank within 1.05 in pairs."""
_PAIRS_PER_KEY = 300
"""Moving a key is taken to cost as much as attending to this many pairs."""
_LEAST_LOAD_PRICE = 60.0
_CUTS_PER_RANK = 8


class Costs(NamedTuple):
    sums: Floats
    """[3 + masks, positions]. Each row sums something over the tokens before a position:

    - `TOTAL`: the work under all the masks, and `WORK` that under each;
    - `BURDEN`: work times crossing: the traffic that these tokens will cause, as each load's worth needs a cut;
    - `SENDING`: the shards that their owners will send, roughly.
    """
    crossing: Floats
    """By position, in shards."""
    cheap_cuts: Ints
    load_price: float
    """How many shards of traffic are as bad as one more mean load on the busiest rank."""


def factors_of(profiles: Sequence[Profile], world_size: int) -> list[float]:
    """What turns each mask's pairs into work, of which a rank's mean over all the masks is 1.

    A mask weighs as the root of its pairs, not as its pairs: a model often has more layers of its lighter masks.
    """
    pairs = [max(int(profile.pairs_before[-1]), 1) for profile in profiles]
    weights = [math.sqrt(count / profile.planes) for count, profile in zip(pairs, profiles, strict=True)]
    return [world_size * weight / math.fsum(weights) / count for weight, count in zip(weights, pairs, strict=True)]


def _work_of(profile: Profile, factor: float, world_size: int) -> Floats:
    """A token's pairs, and a little for each rank that will ask for its key, which its owner has to serve."""
    pairs, audience = max(int(profile.pairs_before[-1]), 1), max(int(profile.audience_before[-1]), 1)
    keys_sent = audience / WHOLE * world_size
    extra = min(keys_sent * _PAIRS_PER_KEY * profile.planes / pairs, _SENDING_SHARE)
    work = profile.pairs_before * (factor / (1 + extra))
    work += profile.audience_before * (factor * extra / (1 + extra) * pairs / audience)
    return work


def costs_of(profiles: Sequence[Profile], world_size: int) -> Costs:
    length, each = len(profiles[0].crossing) - 1, 1 / len(profiles)
    per_shard, sums = world_size / (length * profiles[0].grain), np.empty((3 + len(profiles), length + 1))
    for work, profile, factor in zip(sums[WORK], profiles, factors_of(profiles, world_size), strict=True):
        work[:] = _work_of(profile, factor, world_size)
    sums[WORK].sum(0, out=sums[TOTAL])
    crossing = functools.reduce(np.add, [profile.crossing for profile in profiles]) * (per_shard * each)
    audience = functools.reduce(np.add, [profile.audience_before for profile in profiles])
    np.multiply(audience, world_size / WHOLE * per_shard * each, out=sums[SENDING])
    burden = sums[BURDEN]
    burden[0] = 0
    np.subtract(sums[TOTAL, 1:], sums[TOTAL, :-1], out=burden[1:])
    burden[1:] *= crossing[:-1]
    # PyTorch adds in the same order, in a quarter of NumPy's time.
    torch.from_numpy(burden).cumsum_(0)
    block = max(length // (world_size * _CUTS_PER_RANK), 1)
    blocks = crossing[: length // block * block].reshape(-1, block)
    pairs_per_row = max(profile.pairs_before[-1] / profile.planes for profile in profiles) * per_shard / world_size
    load_price = max(pairs_per_row / _PAIRS_PER_KEY, _LEAST_LOAD_PRICE)
    return Costs(sums, crossing, np.arange(len(blocks)) * block + blocks.argmin(1), load_price)
