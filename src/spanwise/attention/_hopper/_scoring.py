"""From the products of q and k to scores, and in a backward on to probabilities."""

from typing import NamedTuple

from spanwise._kernels.scores import Scoring, approximate_reciprocal, modify, times_slope
from spanwise._runtime.triton_private import gl, gluon
from spanwise.attention._alibi import with_alibi


class Corner(NamedTuple):
    """Where a worker's tile of scores begins."""

    alibi_offset: gl.tensor
    row: gl.tensor
    key: gl.tensor


@gluon.jit
def corner_of(number: gl.tensor, tile: gl.tensor, first_key: gl.tensor, ROWS: gl.constexpr) -> Corner:
    """Of a tile of rows, given its `number` among those of all the heads."""
    return Corner((number - tile).to(gl.int64) * ROWS, tile * ROWS, first_key)


@gluon.jit
def _biased(x: gl.tensor, scoring: Scoring, corner: Corner, TRANSPOSED: gl.constexpr) -> gl.tensor:
    down = gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]
    across = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    rows, keys = across if TRANSPOSED else down, down if TRANSPOSED else across
    return with_alibi(x, scoring, corner.alibi_offset, corner.row + rows, corner.key + keys)


@gluon.jit
def score(dots: gl.tensor, scoring: Scoring, corner: Corner) -> gl.tensor:
    return _biased(modify(dots, scoring, approximate_reciprocal), scoring, corner, False)


@gluon.jit
def weigh(
    dots: gl.tensor, lse: gl.tensor, scoring: Scoring, corner: Corner, TRANSPOSED: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """(probabilities, slopes). A slope times `dprobs - delta` is the gradient of a scaled product."""
    x = modify(dots, scoring, approximate_reciprocal)
    probs = gl.exp2(_biased(x, scoring, corner, TRANSPOSED) * scoring.factor - lse)
    return probs, times_slope(probs, x, scoring)


@gluon.jit
def guard(dprobs: gl.tensor, slopes: gl.tensor) -> gl.tensor:
    """For a masked tile: a huge padding value can overflow `dout @ v.T`, and 0 * inf is NaN."""
    return gl.where(slopes == 0, 0.0, dprobs)
