"""How dK and dV leave a kernel: rounded into contiguous tensors, or in float32 into the layout of `allocate_keys`."""

import math
from typing import NamedTuple

from spanwise._kernels.hopper.stores import locate, store_rounded
from spanwise._runtime.triton_private import gl, gluon
from spanwise.attention._sizes import Sizes

ROUND, STORE, ADD = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


class Outlet(NamedTuple):
    """Where one of the two goes."""

    data: gl.tensor
    """A 16-bit view, whatever it holds."""
    mode: gl.tensor
    heads: gl.tensor
    """The KV heads; or more, if each part of a group of query heads stores a sum of its own."""


@gluon.constexpr_function
def _common_unit(dim: int, other: int) -> int:
    return math.gcd(dim, other)


@gluon.jit
def write(
    outlet: Outlet,
    gradient: gl.tensor,
    sizes: Sizes,
    batch: gl.tensor,
    head: gl.tensor,
    first_key: gl.tensor,
    DIM: gl.constexpr,
    OTHER_DIM: gl.constexpr,
) -> None:
    """`head` is a query head. In float32, heads of DIM lie beside as many of OTHER_DIM."""
    head = head // (sizes.heads // outlet.heads)
    if outlet.mode != ROUND:
        UNIT: gl.constexpr = _common_unit(DIM, OTHER_DIM)
        sums, units = outlet.data.to(gl.pointer_type(gl.float32)), (DIM + OTHER_DIM) // UNIT * outlet.heads
        unit = batch * units + head * (DIM // UNIT)
        at, exists = locate(gradient, 0, unit, first_key, sizes.k_len, sizes.batch * units, DIM, UNIT)
        if outlet.mode == ADD:
            # A mask costs a predicate for each pair of dims, so it is kept for where offsets can leave the tensor.
            inside = None if gradient.shape[1] == DIM else exists
            gl.atomic_add(sums + at, gl.where(exists, gradient, 0.0), inside, sem="relaxed")
        else:
            gl.store(sums + at, gradient, exists)
    else:
        store_rounded(outlet.data, gradient, batch, head, first_key, sizes.k_len, outlet.heads, DIM)
