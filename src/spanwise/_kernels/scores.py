"""The one hook through which every attention kernel changes its scores. `torch_softmax.py` has its twin in PyTorch."""

from typing import Any, NamedTuple, Protocol

import triton
import triton.language as tl

from spanwise._kernels.softmax import LOG2E


class Scoring(NamedTuple):
    factor: tl.tensor
    """Turns what `modify` returns into a score in base 2. It is left to the softmax, where it costs nothing."""
    squash: tl.tensor
    """The scale over the soft cap, or None for no cap."""
    alibi: tl.tuple
    """None, or the operation's record of where its slopes are."""
    early_factor: tl.tensor
    """With ALiBi, `add_bias` applies this in place of `factor`, which is then 1. Otherwise it is None."""


class ScoreOptions(Protocol):
    """The part of an operation's options that changes its scores."""

    @property
    def scale(self) -> float: ...

    @property
    def softcap(self) -> float | None: ...


def scoring_of(options: ScoreOptions, alibi: tuple[Any, ...] | None = None) -> Scoring:
    scale, softcap = options.scale, options.softcap
    factor, squash = (scale * LOG2E.value, None) if softcap is None else (softcap * LOG2E.value, scale / softcap)
    return Scoring(factor, squash, None, None) if alibi is None else Scoring(1.0, squash, alibi, factor)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    return 1 / x


@triton.jit
def approximate_reciprocal(x: tl.tensor) -> tl.tensor:
    """On NVIDIA's GPUs: as precise as a division, without its five instructions for the ends of the range."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _tanh(x: tl.tensor, INVERT: tl.constexpr) -> tl.tensor:
    # The closed form cancels near 0. There, a minimax polynomial is within 1.2e-7 of the value.
    y = x * x
    near = x * (1 + y * (-0.33331882 + y * (0.13277624 + y * -0.04779395)))
    return tl.where(y < 0.16, near, 1 - 2 * INVERT(tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def modify(dots: tl.tensor, scoring: Scoring, INVERT: tl.constexpr = _reciprocal) -> tl.tensor:
    """From the products of q and k to their scores, less `scoring.factor`."""
    return dots if scoring.squash is None else _tanh(dots * scoring.squash, INVERT)


@triton.jit
def add_bias(modified: tl.tensor, scoring: Scoring, slopes: tl.tensor, distances: tl.tensor) -> tl.tensor:
    """ALiBi. A call that has it must pass what `modify` returned through this."""
    return modified * scoring.early_factor - (slopes * LOG2E) * tl.abs(distances)


@triton.jit
def times_slope(probs: tl.tensor, modified: tl.tensor, scoring: Scoring) -> tl.tensor:
    """Multiplies by the derivative of a score in its scaled product. `modified` is what `modify` returned."""
    return probs if scoring.squash is None else probs * (1 - modified * modified)
