"""A sharding that the caller chose: its layout, and how each rank's own order maps to the one that the ops take."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spanwise._comm.link import Link
from spanwise._core.checks import refuse, refuse_dtensor, token_count
from spanwise.context_parallel._layout import Ints, Layout, from_owners
from spanwise.context_parallel._shard import padded
from spanwise.masks._checks import send


class Order(NamedTuple):
    """The ops take a shard in global order, with its padding last. Both tables have -1 for padding."""

    inward: Tensor
    """int64 [shard]: where the caller keeps each of the ops' tokens."""
    outward: Tensor
    """int64 [n]: where the ops keep each of the caller's."""


def checked_positions(positions: Any) -> Tensor:
    """A copy on the host, in int64."""
    if not isinstance(positions, (Tensor, np.ndarray, list, tuple, range)):
        raise TypeError(f"positions must be a tensor or a list of ints, not {type(positions).__name__}")
    refuse_dtensor("positions", positions)
    own = positions.cpu() if isinstance(positions, Tensor) else torch.from_numpy(np.array(positions))
    if own.numel() and (own.is_floating_point() or own.is_complex() or own.dtype == torch.bool):
        raise TypeError(f"positions is {own.dtype}, and must hold integers")
    if own.ndim != 1:
        raise ValueError(f"positions has shape {list(own.shape)}, and needs one axis: a batch's rows are sharded alike")
    own = own.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    refuse("positions", own, own < -1, "a position is a global index, or -1 for padding")
    return own


def gather_layout(link: Link, own: Tensor) -> Layout:
    """Collective. Every rank checks all the positions, so all raise or none does."""
    tokens = own[own >= 0]
    counts = link.gather(torch.tensor([len(tokens)], device=link.device)).cpu().numpy()[:, 0]
    length = token_count("the ranks' count of positions", int(counts.sum()))
    every = link.gather(padded(tokens, 0, max(counts.max(), 1), -1).to(link.device)).cpu().numpy()
    positions, ranks = every[every >= 0], np.repeat(np.arange(link.world_size), counts)
    if length and (positions.max() >= length or not np.bincount(positions, minlength=length).all()):
        raise _fault(positions, ranks)
    owners = np.empty(length, np.int64)
    owners[positions] = ranks
    return from_owners(owners, link.world_size)


def _fault(positions: Ints, ranks: Ints) -> ValueError:
    values, times = np.unique(positions, return_counts=True)
    if (times > 1).any():
        twice = values[times > 1][0]
        cause = f"token {twice} is named more than once, by ranks {ranks[positions == twice][:8].tolist()}"
    else:
        cause = f"no rank names token {(values != np.arange(len(values))).argmax()}"
    return ValueError(
        f"the ranks' positions must name each of the tokens 0 to {len(positions) - 1} once, but {cause}. "
        "They are indices into the whole sequence, not position ids, which restart in each document"
    )


def order_of(own: Tensor, shard: int, device: torch.device) -> Order | None:
    """None if padding alone brings the caller's shard into the ops' form."""
    (kept,) = (own >= 0).nonzero(as_tuple=True)
    inward, in_order = kept[own[kept].argsort()], torch.arange(len(kept), device="cpu")
    if len(own) in (len(kept), shard) and torch.equal(inward, in_order):
        return None
    outward = torch.full_like(own, -1).index_put_((inward,), in_order)
    return Order(send(padded(inward, 0, shard, -1), device), send(outward, device))
