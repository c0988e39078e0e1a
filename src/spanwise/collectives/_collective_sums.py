"""The all-reduce over `torch.distributed`. Its own would round after each addition, in an order that is not fixed."""

import torch
from torch import Tensor

from spanwise._comm.link import Link
from spanwise._core.dtypes import wide_dtype
from spanwise.collectives._staging._protocol import shots_for


def _in_order(terms: Tensor) -> Tensor:
    total = terms[0].to(wide_dtype(terms.dtype), copy=True)
    for term in terms[1:]:
        total += term
    return total.to(terms.dtype)


def summed(link: Link, x: Tensor) -> Tensor:
    """A new, contiguous tensor."""
    size, flat = link.world_size, x.contiguous().view(-1)
    if size == 1 or shots_for(x.nbytes, size) == 1:
        return _in_order(link.start_gather(flat[None]).finish()).view(x.shape)
    padding, each = -len(flat) % size, [1] * size
    shares = (torch.nn.functional.pad(flat, (0, padding)) if padding else flat).view(size, -1)
    own = _in_order(link.start(shares, torch.empty_like(shares), each, each).finish())
    return link.start_gather(own).finish()[: len(flat)].view(x.shape)
