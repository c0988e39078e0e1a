"""The pass before a GPU backward: the two numbers that it needs of each query row."""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import Strided, load_tokens, strided
from spanwise._kernels.softmax import INF, backward_stats
from spanwise._runtime.launcher import Launcher
from spanwise.sparse._problem import Result

_HEADS = 16


@triton.jit(do_not_specialize=["q_len", "heads"])
def row_stats_kernel(
    out: Strided,
    dout: Strided,
    lse: tl.tensor,
    dlse: tl.tensor,
    shifts: tl.tensor,
    deltas: tl.tensor,
    q_len: tl.int32,
    heads: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """`out` and `dout` have their tokens and heads swapped."""
    row, first = tl.program_id(0) // tl.cdiv(heads, HEADS), tl.program_id(0) % tl.cdiv(heads, HEADS) * HEADS
    products = load_tokens(out, row // q_len, row % q_len, first, heads, HEADS, DIM).to(tl.float32)
    products *= load_tokens(dout, row // q_len, row % q_len, first, heads, HEADS, DIM).to(tl.float32)
    delta, own = tl.sum(products, 1), first + tl.arange(0, HEADS)
    at = row.to(tl.int64) * heads + own
    if dlse is not None:
        delta -= tl.load(dlse + at, own < heads, 0.0)
    shift, delta = backward_stats(tl.load(lse + at, own < heads, -INF), delta)
    tl.store(shifts + at, shift, own < heads)
    tl.store(deltas + at, delta, own < heads)


_launch = Launcher(row_stats_kernel)


def row_stats(result: Result, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor, Tensor]:
    """`backward_stats`, as two of float32 [B, Sq, H]."""
    batch, q_len, heads, dim = result.out.shape
    stats = result.lse.new_empty(result.lse.shape), result.lse.new_empty(result.lse.shape)
    tensors = (strided(result.out.transpose(1, 2)), strided(dout.transpose(1, 2)), result.lse, dlse)
    _launch((batch * q_len * -(-heads // _HEADS),), *tensors, *stats, q_len, heads, _HEADS, dim)
    return stats
