"""Dropout inside a kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise.attention import _dropout

_FIRST = tl.constexpr(_dropout.MULTIPLIERS[0])
_SECOND = tl.constexpr(_dropout.MULTIPLIERS[1])
_SALT = tl.constexpr(_dropout.SALT)
_BITS = tl.constexpr(_dropout.BITS)


class Dropout(NamedTuple):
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
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 16)


@triton.jit
def dropout_key(dropout: Dropout, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    head_key = batch.to(tl.uint32)
    if dropout.seed is not None:
        seed = tl.load(dropout.seed)
        if dropout.heads is not None:
            head = tl.load(dropout.heads + head)
        start = _mix(_mix(seed.to(tl.uint32) ^ _SALT) + (seed >> 32).to(tl.uint32))
        head_key = _mix(_mix(start + head_key) + head.to(tl.uint32))
    return head_key


@triton.jit
def dropout_factors(dropout: Dropout, head_key: tl.tensor, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """0 for a dropped weight, and the boost for a kept one, by the rule in `_dropout.survivors`."""
    if dropout.rows is not None:
        # A dropped row is -1, and its weights are 0 already.
        rows, keys = tl.load(dropout.rows + tl.maximum(rows, 0)), tl.load(dropout.keys + keys)
    number = _mix(_mix(head_key + rows.to(tl.uint32)) + _mix(_mix(head_key ^ _SALT) + keys.to(tl.uint32)))
    return tl.where(number >> (32 - _BITS) >= tl.cast(dropout.threshold, tl.uint32), dropout.boost, 0.0)
