"""Keys into an outgoing buffer, and their gradients back out of one. `slots` is a round's table."""

from collections.abc import Callable

import torch
from torch import Tensor

from spanwise.attention._problem import Problem, allocate_keys, split_keys
from spanwise.platform._choice import BackendName, Needs, portable_refusal, register, serve

register("key_transfer", {"triton": portable_refusal})


def _serve(problem: Problem, work: Callable[[BackendName], None]) -> None:
    """With kernels if attention has them."""
    if problem.target is None:
        work("torch")
    else:
        named = "triton" if problem.target.kind == "interpreter" else None
        serve(Needs("key_transfer", problem.k.device, problem.k.dtype), named, work)


def pack(problem: Problem, slots: Tensor, count: int) -> Tensor:
    k, v = problem.k, problem.v
    wire = allocate_keys(k, v, count, k.dtype)

    def fill(backend: BackendName) -> None:
        for x, packed in zip((k, v), split_keys(wire, k, v), strict=True):
            if backend == "torch":
                packed.copy_(x.index_select(1, (slots >= 0).nonzero()[:, 1]))
            else:
                from spanwise.context_parallel._wire_kernels import spread

                spread(x, slots, packed)

    if count:
        _serve(problem, fill)
    return wire


def add_returned(
    problem: Problem, sums: Tensor, wire: Tensor, slots: Tensor, grads: tuple[Tensor, Tensor] | None = None
) -> None:
    """Adds to this rank's `sums` in the order of the ranks, in place. With `grads`, the totals go there instead."""
    k, v = problem.k, problem.v
    # A part leaves the list once it is added, since dK's kernel may build where dV's does not.
    parts = list(zip(split_keys(sums, k, v), split_keys(wire, k, v), grads or (None, None), strict=True))

    def add(backend: BackendName) -> None:
        while parts:
            own, returned, grad = parts[0]
            if backend == "torch" or not len(wire):
                _collect(own, returned, slots, grad)
            else:
                from spanwise.context_parallel._wire_kernels import collect

                collect(own, returned, slots, grad)
            del parts[0]

    _serve(problem, add)


def _collect(sums: Tensor, wire: Tensor, slots: Tensor, out: Tensor | None) -> None:
    for row in slots:
        keys = torch.nonzero(row >= 0)[:, 0]
        sums.index_add_(1, keys, wire.narrow(1, int(row[keys[0]]), len(keys)))
    if out is not None:
        out.copy_(sums)
