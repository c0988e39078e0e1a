"""An online softmax with conditional rescaling: it keeps its base until a score exceeds it by HEADROOM."""

from typing import NamedTuple

from spanwise._kernels.hopper.wgmma import BY_LANE, accumulator, narrow, scale_rows
from spanwise._kernels.softmax import INF, finite_or_zero
from spanwise._kernels.split_kv.partials import Stats
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._shared import KEYS, ROWS

SCORES = gl.constexpr(accumulator(KEYS.value))
BY_ROW = gl.constexpr(gl.SliceLayout(1, SCORES.value))
HEADROOM = gl.constexpr(8.0)
"""So a weight is at most 256, which float16 holds."""


class Softmax(NamedTuple):
    base: gl.tensor
    """[ROWS]: weights are exp2(score - base). It is -inf until a key is seen."""
    row_maxes: gl.tensor
    """[ROWS, 4]: the largest score that each of a row's four lanes has seen."""
    row_sums: gl.tensor
    """[ROWS, 4]: their sums of weights."""


@gluon.jit
def open_softmax(bases: gl.tensor) -> Softmax:
    row_maxes = gl.full([ROWS, 4], -INF, gl.float32, BY_LANE)
    return Softmax(bases, row_maxes, gl.full([ROWS, 4], 0.0, gl.float32, BY_LANE))


@gluon.jit
def lane_maxes(scores: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.max(gl.max(scores.reshape(ROWS, 8, 4, 2), 1), 2), BY_LANE, assert_trivial=True)


@gluon.jit
def _lane_sums(weights: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(gl.sum(weights.reshape(ROWS, 8, 4, 2), 1), 2), BY_LANE, assert_trivial=True)


@gluon.jit
def exceeds_base(softmax: Softmax, row_maxes: gl.tensor) -> gl.tensor:
    """int32 [4]: whether a row of each warp needs a new base, for a tile with these `lane_maxes`."""
    limit = gl.convert_layout(softmax.base + HEADROOM, gl.SliceLayout(1, BY_LANE), assert_trivial=True)[:, None]
    return gl.max((row_maxes > limit).to(gl.int32).reshape(4, 64), 1)


@gluon.jit
def keep_base(
    softmax: Softmax, scores: gl.tensor, row_maxes: gl.tensor, scale: gl.tensor, DTYPE: gl.constexpr
) -> tuple[Softmax, gl.tensor]:
    """Takes in a tile. Returns its weights too, as `narrow` does. `row_maxes` are scaled, and `scores` are not."""
    weights = gl.exp2(scores * scale - finite_or_zero(softmax.base)[:, None])
    after = Softmax(softmax.base, gl.maximum(softmax.row_maxes, row_maxes), softmax.row_sums + _lane_sums(weights))
    return after, narrow(weights, DTYPE, IS_PINNED=True)


@gluon.jit
def move_base(softmax: Softmax, row_maxes: gl.tensor) -> tuple[Softmax, gl.tensor]:
    """Makes room for a tile. Returns the factors that bring earlier sums up to date."""
    base = gl.maximum(softmax.base, gl.convert_layout(gl.max(row_maxes, 1), BY_ROW, assert_trivial=True))
    rescale = gl.exp2(softmax.base - finite_or_zero(base))
    return Softmax(base, softmax.row_maxes, scale_rows(softmax.row_sums, rescale)), rescale


@gluon.jit
def close_softmax(softmax: Softmax) -> Stats:
    row_max = gl.convert_layout(gl.max(softmax.row_maxes, 1), BY_ROW, assert_trivial=True)
    return Stats(row_max, softmax.base, gl.convert_layout(gl.sum(softmax.row_sums, 1), BY_ROW, assert_trivial=True))
