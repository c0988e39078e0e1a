"""Dropout's counter-based generator, in plain PyTorch. `_dropout_kernels.py` computes the same bits.

A weight's number is a hash of the seed, batch, head, row and key alone, so it does not depend on tiles or back ends.
Every value is a 32-bit word, and arithmetic wraps.
"""

import torch
from torch import Tensor

# The multipliers of Chris Wellons's public-domain hash "lowbias32".
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)
SALT = 0x3C6EF372
BITS = 24


def threshold(dropout: float) -> int:
    """A weight is kept if its number, of `BITS` bits, is at least this."""
    return min(round(dropout * 2**BITS), 2**BITS - 1)


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 32 - bits) - 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 16)) * MULTIPLIERS[0]
    x = (x ^ _shifted(x, 15)) * (MULTIPLIERS[1] - 2**32)
    return x ^ _shifted(x, 16)


def survivors(seed: Tensor, dropout: float, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
    """Whether each weight is kept. The four indices are int32 tensors that broadcast against each other."""
    low, high = seed.to(torch.int32), (seed >> 32).to(torch.int32)
    head_key = _mix(_mix(_mix(_mix(low ^ SALT) + high) + batch) + head)
    number = _mix(_mix(head_key + row) + _mix(_mix(head_key ^ SALT) + key))
    return _shifted(number, 32 - BITS) >= threshold(dropout)
