"""What happens to a score besides the mask: scale, soft cap and dropout. And the matrix product that makes it."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise.attention import _dropout
from spanwise.attention._kernel_parts import LOG2E, tanh

_FIRST = tl.constexpr(_dropout.MULTIPLIERS[0])
_SECOND = tl.constexpr(_dropout.MULTIPLIERS[1])
_SALT = tl.constexpr(_dropout.SALT)
_BITS = tl.constexpr(_dropout.BITS)


class Scoring(NamedTuple):
    scale: tl.tensor
    softcap: tl.tensor
    """None for no cap."""
    seed: tl.tensor
    """A pointer, or None for no dropout."""
    threshold: tl.tensor
    """A whole number, passed as a float so that no value of it causes a compile."""
    boost: tl.tensor
    """1 / (1 - dropout)."""
    heads: tl.tensor
    rows: tl.tensor
    keys: tl.tensor
    """These three point at the problem's `Origin`, or are None."""


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`a @ b + total` in b's dtype, summed in float32. float32 inputs are never rounded to tf32."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def capped(scoring: Scoring, dots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(x, factor), whose product is the score in base 2. Under a cap, x is the tanh."""
    if scoring.softcap is None:
        factor = scoring.scale * LOG2E
    else:
        dots, factor = tanh(dots * (scoring.scale / scoring.softcap)), scoring.softcap * LOG2E
    return dots, factor


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 16)


@triton.jit
def dropout_stream(scoring: Scoring, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    stream = batch.to(tl.uint32)
    if scoring.seed is not None:
        seed = tl.load(scoring.seed)
        if scoring.heads is not None:
            head = tl.load(scoring.heads + head)
        start = _mix(_mix(seed.to(tl.uint32) ^ _SALT) + (seed >> 32).to(tl.uint32))
        stream = _mix(_mix(start + stream) + head.to(tl.uint32))
    return stream


@triton.jit
def dropout_factors(scoring: Scoring, stream: tl.tensor, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """0 for a dropped weight, and the boost for a kept one, by the rule in `_dropout.survivors`."""
    if scoring.rows is not None:
        # A dropped row is -1, and its weights are 0 already.
        rows, keys = tl.load(scoring.rows + tl.maximum(rows, 0)), tl.load(scoring.keys + keys)
    number = _mix(_mix(stream + rows.to(tl.uint32)) + _mix(_mix(stream ^ _SALT) + keys.to(tl.uint32)))
    return tl.where(number >> (32 - _BITS) >= tl.cast(scoring.threshold, tl.uint32), scoring.boost, 0.0)
