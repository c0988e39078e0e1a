"""The online softmax of the Triton kernels. Scores and LSEs are in base 2 inside a kernel."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import product

LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))
INF = tl.constexpr(math.inf)


class Softmax(NamedTuple):
    """An online softmax over the keys so far."""

    row_max: tl.tensor
    """[rows]: the largest score, or -inf."""
    row_sum: tl.tensor
    """[rows]: the sum of the weights, each exp2(score - row_max)."""
    acc: tl.tensor
    """[rows, dim]: the sum of the values, so weighted."""


@triton.jit
def start_softmax(ROWS: tl.constexpr, DIM: tl.constexpr) -> Softmax:
    return Softmax(tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIM], tl.float32))


@triton.jit
def add_scores(softmax: Softmax, scores: tl.tensor, factor: tl.tensor) -> tuple[Softmax, tl.tensor]:
    """Takes in `scores * factor`, where `factor` is positive. Returns the state and the weights for `add_values`."""
    row_max = tl.maximum(softmax.row_max, tl.max(scores, 1) * factor)
    shift = finite_or_zero(row_max)
    weights, rescale = tl.exp2(scores * factor - shift[:, None]), tl.exp2(softmax.row_max - shift)
    return Softmax(row_max, softmax.row_sum * rescale + tl.sum(weights, 1), softmax.acc * rescale[:, None]), weights


@triton.jit
def add_values(softmax: Softmax, weights: tl.tensor, values: tl.tensor) -> Softmax:
    return Softmax(softmax.row_max, softmax.row_sum, product(weights, values, softmax.acc))


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """A maximum that is safe to subtract in a row that has seen no key yet."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def close_rows(
    row_max: tl.tensor, row_sum: tl.tensor, is_seeing: tl.tensor, sink: tl.tensor, earlier_lse: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Ends an online softmax: (weight of its sum of values, weight of the earlier stages' output, natural LSE).

    `sink` and `earlier_lse` are natural logs, -inf if absent. Rows that are not `is_seeing` add nothing of their own.
    """
    row_max = tl.where(is_seeing, row_max, -INF)
    sink, earlier_lse = tl.cast(sink, tl.float32) * LOG2E, tl.cast(earlier_lse, tl.float32) * LOG2E
    peak = finite_or_zero(tl.maximum(row_max, tl.maximum(sink, earlier_lse)))
    own, earlier = tl.exp2(row_max - peak), tl.exp2(earlier_lse - peak)
    whole = tl.where(is_seeing, row_sum * own, 0.0) + earlier + tl.exp2(sink - peak)
    inverse = tl.where(whole == 0, 0.0, 1 / whole)
    return own * inverse, earlier * inverse, (peak + tl.log2(whole)) * LN2


@triton.jit
def backward_stats(lse: tl.tensor, delta: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(what to subtract from a row's scores in base 2, its `sum(out * dout) - dlse`). An empty row gets +inf and 0."""
    shift = lse * LOG2E
    # Rounding can leave a huge LSE below its row's largest score, by enough to make a probability infinite.
    shift += tl.where(tl.abs(shift) > 2.0**20, tl.abs(shift) * 2.0**-22, 0.0)
    return tl.where(lse == -INF, INF, shift), tl.where(lse == -INF, 0.0, delta)
