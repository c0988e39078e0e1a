"""What placement needs to know of a mask: three numbers for each place where it may cut.

They are summed on the mask's device.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spanwise.context_parallel._layout import Ints
from spanwise.masks._mask import Mask
from spanwise.masks._plan import TILE
from spanwise.masks._spans import count_covering

WHOLE = 2**20
_LEAST_GRAINS = 128
"""In a shard. With fewer, one grain of heavy rows would be too large a share of a rank's work."""


class Profile(NamedTuple):
    """Whole numbers, so that every device arrives at the same ones. Positions are `grain` tokens apart."""

    pairs_before: Ints
    """[S / grain + 1]: the visible pairs in the rows before each position, over all planes."""
    crossing: Ints
    """[S / grain + 1]: the keys that are seen from the other side of a cut at each position, in any plane."""
    audience_before: Ints
    """[S / grain + 1]: the sum of the audiences of the keys before each position.

    A key's audience is the share of all pairs, out of `WHOLE`, in the rows from the first to the last that see it.
    """
    planes: int
    grain: int


def imbalance(pairs: Ints) -> float:
    """The busiest rank's over the mean."""
    return float(pairs.max() / pairs.mean()) if pairs.any() else 1.0


def tile_grain(length: int, world_size: int) -> int:
    """Shards of whole tiles are cut between tiles. A tile with one heavy row takes as long as a tile of them."""
    shard, left_over = divmod(length, world_size)
    return 1 if left_over else math.gcd(shard, TILE, 1 << max((shard // _LEAST_GRAINS).bit_length() - 1, 0))


def span_edges(mask: Mask) -> list[Tensor]:
    """The spans' starts and ends, each [planes, slots, keys]."""
    return list(mask._plan.padded_spans.flatten(0, 1)[:, :, : mask.shape[3]].unbind(3))


def pairs_before(mask: Mask) -> Tensor:
    start, end = (edge.long() for edge in span_edges(mask))
    seen = count_covering(start, end, mask.shape[2])
    if mask._drops_rows:
        seen = seen * mask._keep().flatten(0, 1)
    return torch.nn.functional.pad(seen.sum(0).cumsum_(0), (1, 0))


def profile_of(mask: Mask, grain: int) -> Profile:
    batch, heads, length, _ = mask.shape
    if not mask.shape.numel():
        nothing = np.zeros(length // grain + 1, np.int64)
        return Profile(nothing, nothing, nothing, 1, grain)
    start, end = span_edges(mask)
    keys = torch.arange(length, device=mask.device)
    first = torch.minimum(start.masked_fill(start >= end, length).amin((0, 1)), keys)
    stop = torch.maximum(end.amax((0, 1)), keys.add_(1))
    crossing = count_covering(first[None] + 1, stop[None], length + 1)
    pairs = pairs_before(mask)
    shares = pairs // (pairs[-1] // WHOLE + 1)
    audience = torch.nn.functional.pad((shares.take(stop) - shares.take(first)).cumsum_(0), (1, 0))
    # Into pinned memory, which is reused, while fresh pages would each fault during the copy.
    rows = torch.stack([x[::grain] for x in (pairs, crossing, audience)]).to("cpu", non_blocking=pairs.is_cuda)
    if pairs.is_cuda:
        torch.cuda.current_stream(pairs.device).synchronize()
    return Profile._make((*rows.numpy(), batch * heads, grain))
