"""Converting floats by their bits inside a kernel, as not every GPU has e4m3 and bfloat16."""

import triton
import triton.language as tl


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """The fields fit those of a float16, subnormals too, with a bias that is 8 greater."""
    codes = codes.to(tl.uint16)
    half = tl.where(codes & 0x7F == 0x7F, 0x7E00, (codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def rounded(bits: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """Shifts to the right, to the nearest and on a tie to the even."""
    return (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """For magnitudes of at most 448."""
    size = tl.abs(x)
    # Beside 2**14 a float32 has steps of 2**-9, which are those of the subnormals.
    subnormal = as_bits(size + 16384.0) - 0x46800000
    code = tl.where(size < 2.0**-6, subnormal, rounded(as_bits(size), 20) - (120 << 3))
    return (code | as_bits(x) >> 24 & 0x80).to(tl.uint8)
