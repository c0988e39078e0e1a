"""Products with an FP8 cache, in every attention kernel.

K and V are made float16, which is exact, and takes a third of the instructions of bfloat16. So q and the weights must
be float16 too. `ldmatrix` can transpose only 16-bit words, so where it reads a tile, the even and the odd channels are
converted, and multiplied, apart.
"""

import triton
import triton.language as tl

from spanwise._kernels.fp8 import as_bits, as_float

HEADROOM = tl.constexpr(14)
"""q and the weights are scaled up to this power of two, so that float16 keeps their small values."""


@triton.jit
def powers_for(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For rows of q with these largest magnitudes: a power of two to divide each by, and its inverse."""
    exponent = tl.maximum((as_bits(largest) >> 23 & 0xFF) - HEADROOM, 1)
    return as_float(exponent << 23), as_float(254 - exponent << 23)


@triton.jit
def to_halves(even: tl.tensor, odd: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Some rows of q in float16, and the power of two that each was divided by."""
    AXIS: tl.constexpr = len(even.shape) - 1
    even, odd = even.to(tl.float32), odd.to(tl.float32)
    powers, inverse = powers_for(tl.max(tl.maximum(tl.abs(even), tl.abs(odd)), AXIS))
    inverse = tl.expand_dims(inverse, AXIS)
    return (even * inverse).to(tl.float16), (odd * inverse).to(tl.float16), powers
