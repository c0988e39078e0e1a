"""Gives every rank all the keys, and returns their gradients.

A selection is data on the device, so the host cannot tell which keys a rank needs without waiting. Each gathers all.
"""

import torch
from torch import Tensor

from spanwise._comm.link import Link
from spanwise.context_parallel._shard import Shard

_ROUNDS = 8
"""In which a gradient returns. A round's two buffers each take this fraction of the whole gradient's memory."""


def gather(link: Link, shard: Shard, x: Tensor) -> Tensor:
    """Every rank's [B, shard, ...] as [B, S, ...], in global order."""
    if x.dtype.itemsize == 1 and x.dtype != torch.uint8:
        # Not every device can index FP8.
        return gather(link, shard, x.view(torch.uint8)).view(x.dtype)
    return link.start_gather(x.transpose(0, 1)).finish().transpose(0, 1).index_select(1, shard.slots)


def reduce_scatter(link: Link, shard: Shard, whole: Tensor, dtype: torch.dtype) -> Tensor:
    """This rank's shard of the sum of every rank's [B, S, ...], which is rounded once.

    The owner adds the parts itself, since the order of a collective's own sum is not fixed.
    """
    ranks, length = link.world_size, shard.layout.shard
    own = whole.new_empty(whole.shape[0], length, *whole.shape[2:], dtype=dtype)
    if not own.numel():
        return own
    step = -(-length // _ROUNDS)
    for tokens, target in zip(shard.occupants.view(ranks, length).split(step, 1), own.split(step, 1), strict=True):
        outgoing, each = whole.transpose(0, 1).index_select(0, tokens.flatten()), [tokens.shape[1]] * ranks
        parts = link.start(outgoing, torch.empty_like(outgoing), each, each).finish()
        target.copy_(parts.unflatten(0, (ranks, -1)).sum(0).transpose(0, 1))
        del outgoing, parts
    # The padding's slots were sent token 0's gradient.
    own[:, len(shard.tokens) :] = 0
    return own
