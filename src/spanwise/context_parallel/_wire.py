"""Keys into an outgoing buffer, and their gradients back out of one. `slots` is a round's table."""

import torch
from torch import Tensor

from spanwise.attention._problem import Problem, allocate_keys, split_keys


def pack(problem: Problem, slots: Tensor, count: int) -> Tensor:
    k, v = problem.k, problem.v
    wire = allocate_keys(k, v, count, k.dtype)
    if not count:
        return wire
    for x, packed in zip((k, v), split_keys(wire, k, v), strict=True):
        if problem.target is None:
            packed.copy_(x.index_select(1, (slots >= 0).nonzero()[:, 1]))
        else:
            from spanwise.context_parallel._wire_kernels import spread

            spread(x, slots, packed)
    return wire


def add_returned(
    problem: Problem, sums: Tensor, wire: Tensor, slots: Tensor, grads: tuple[Tensor, Tensor] | None = None
) -> None:
    """Adds to this rank's `sums` in the order of the ranks, in place. With `grads`, the totals go there instead."""
    k, v = problem.k, problem.v
    if problem.target is not None and len(wire):
        from spanwise.context_parallel._wire_kernels import collect

        for own, returned, grad in zip(
            split_keys(sums, k, v), split_keys(wire, k, v), grads or (None, None), strict=True
        ):
            collect(own, returned, slots, grad)
        return
    for row in slots:
        keys = torch.nonzero(row >= 0)[:, 0]
        sums.index_add_(0, keys, wire.narrow(0, int(row[keys[0]]), len(keys)))
    if grads:
        for grad, total in zip(grads, split_keys(sums, k, v), strict=True):
            grad.copy_(total)
