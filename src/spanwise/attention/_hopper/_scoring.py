"""From the products of q and k to scores, with or without a soft cap, and in a backward on to probabilities."""

from typing import NamedTuple

from spanwise.attention._kernel_parts import LOG2E, tanh
from spanwise.attention._problem import Problem
from spanwise.platform._unstable import gl, gluon


class Scoring(NamedTuple):
    factor: gl.tensor
    """Turns what `cap` returns into a score in base 2."""
    squash: gl.tensor
    """The scale over the cap, or None for no cap."""


def scoring_of(problem: Problem) -> Scoring:
    if problem.softcap is None:
        return Scoring(problem.scale * LOG2E.value, None)
    return Scoring(problem.softcap * LOG2E.value, problem.scale / problem.softcap)


@gluon.jit
def _reciprocal(x: gl.tensor) -> gl.tensor:
    """As precise as a division, without its five instructions for numbers near the ends of the range."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def cap(dots: gl.tensor, scoring: Scoring) -> gl.tensor:
    return dots if scoring.squash is None else tanh(dots * scoring.squash, _reciprocal)


@gluon.jit
def weigh(dots: gl.tensor, lse: gl.tensor, scoring: Scoring) -> tuple[gl.tensor, gl.tensor]:
    """(probabilities, slopes). A slope times `dprobs - delta` is the gradient of a scaled product."""
    x = cap(dots, scoring)
    probs = gl.exp2(x * scoring.factor - lse)
    return probs, probs if scoring.squash is None else probs * (1 - x * x)


@gluon.jit
def guard(dprobs: gl.tensor, slopes: gl.tensor) -> gl.tensor:
    """For a masked tile: a huge padding value can overflow `dout @ v.T`, and 0 * inf is NaN."""
    return gl.where(slopes == 0, 0.0, dprobs)
