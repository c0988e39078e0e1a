"""The pass before the backward: the two numbers that it needs of each query row."""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import Strided, with_batch
from spanwise._kernels.softmax import INF, backward_stats
from spanwise._runtime.launcher import Launcher
from spanwise._selections.rows import gather

_ROWS = 16


@triton.jit(do_not_specialize=["heads", "total"], do_not_specialize_on_alignment=["lse", "dlse", "deltas"])
def row_stats_kernel(
    out: Strided,
    dout: Strided,
    lse: tl.tensor,
    dlse: tl.tensor,
    shifts: tl.tensor,
    deltas: tl.tensor,
    heads: tl.int32,
    total: tl.int32,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tokens, own, exists = at // heads, at % heads, at < total
    products = gather(out, tokens, own, exists, DIM).to(tl.float32) * gather(dout, tokens, own, exists, DIM).to(
        tl.float32
    )
    delta = tl.sum(products, 1)
    if dlse is not None:
        delta -= tl.load(dlse + at, exists, 0.0)
    shift, delta = backward_stats(tl.load(lse + at, exists, -INF), delta)
    tl.store(shifts + at, shift, exists)
    tl.store(deltas + at, delta, exists)


_launch = Launcher(row_stats_kernel)


def row_stats(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, deltas: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk's `backward_stats`, as two of float32 [rows, heads]. The second is `deltas`, filled in."""
    shifts, total = lse.new_empty(lse.shape), lse.numel()
    tensors = (with_batch(out), with_batch(dout), lse, dlse, shifts, deltas)
    _launch((-(-total // _ROWS),), *tensors, lse.shape[1], total, _ROWS, out.shape[2])
    return shifts, deltas
