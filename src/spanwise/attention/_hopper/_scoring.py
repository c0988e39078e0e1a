"""From the products of q and k to scores, and in a backward on to probabilities."""

from spanwise._kernels.scores import Scoring, approximate_reciprocal, modify, times_slope
from spanwise._runtime.triton_private import gl, gluon


@gluon.jit
def score(dots: gl.tensor, scoring: Scoring) -> gl.tensor:
    return modify(dots, scoring, approximate_reciprocal)


@gluon.jit
def weigh(dots: gl.tensor, lse: gl.tensor, scoring: Scoring) -> tuple[gl.tensor, gl.tensor]:
    """(probabilities, slopes). A slope times `dprobs - delta` is the gradient of a scaled product."""
    x = score(dots, scoring)
    probs = gl.exp2(x * scoring.factor - lse)
    return probs, times_slope(probs, x, scoring)


@gluon.jit
def guard(dprobs: gl.tensor, slopes: gl.tensor) -> gl.tensor:
    """For a masked tile: a huge padding value can overflow `dout @ v.T`, and 0 * inf is NaN."""
    return gl.where(slopes == 0, 0.0, dprobs)
