"""Converting floats by their bits inside a kernel, as not every GPU has e4m3 and bfloat16."""

import triton
import triton.language as tl

from spanwise._kernels import torch_fp8
from spanwise._kernels.softmax import INF

_E4M3_MAX, _E4M3_NAN = tl.constexpr(torch_fp8.E4M3_MAX), tl.constexpr(torch_fp8.E4M3_NAN)
_LEAST_AMAX, _INF_BITS, _NAN_BITS = map(tl.constexpr, (torch_fp8.LEAST_AMAX, 0x7F800000, 0x7FC00000))
_UNPACK_FIRST, _UNPACK_SECOND = (
    tl.constexpr(
        f"{{.reg .b32 t; .reg .b16 a, b; prmt.b32 t, $1, 0, {chosen}; mov.b32 {{a, b}}, t; cvt.rn.f16x2.e4m3x2 $0, a;}}"
    )
    for chosen in ("0x20", "0x31")
)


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
def from_e8m0(codes: tl.tensor) -> tl.tensor:
    """Each, an int32, is a float32's exponent. With the fraction's top bit, 0 becomes 2**-127 and 255 becomes NaN."""
    return as_float(codes << 23 | tl.where((codes + 1) & 0xFE == 0, 1 << 22, 0))


@triton.jit
def unpack_e4m3(words: tl.tensor, BYTE: tl.constexpr, HAS_CVT: tl.constexpr) -> tl.tensor:
    """The first or second e4m3 of each 16-bit word, as float16. NVIDIA's GPUs have a `cvt` for it from sm_89."""
    if HAS_CVT:
        ASM: tl.constexpr = _UNPACK_SECOND if BYTE else _UNPACK_FIRST
        values = tl.inline_asm_elementwise(ASM, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        values = from_e4m3(words >> 8 * BYTE & 0xFF).to(tl.float16)
    return values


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


@triton.jit
def divide(x: tl.tensor, steps: tl.tensor, HAS_FMA: tl.constexpr) -> tl.tensor:
    """Rounded as a true division is, at three operations an element. The signs are placed to keep that of a zero."""
    if HAS_FMA:
        inverse = tl.div_rn(1.0, steps)
        guess = x * inverse
        quotient = tl.fma(tl.fma(guess, steps, x * -1.0), inverse * -1.0, guess)
    else:
        quotient = tl.div_rn(x, steps)
    return quotient


@triton.jit
def _codes(scaled: tl.tensor, HAS_CVT: tl.constexpr) -> tl.tensor:
    scaled = tl.minimum(tl.maximum(scaled, -_E4M3_MAX), _E4M3_MAX)
    return scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if HAS_CVT else to_e4m3(scaled)


@triton.jit
def quantize(x: tl.tensor, scale: tl.tensor, HAS_CVT: tl.constexpr = False) -> tl.tensor:
    """As in `torch_fp8.py`."""
    wide = x.to(tl.float32)
    codes = _codes(tl.div_rn(wide, scale), HAS_CVT)
    return tl.where(tl.abs(wide) < INF, codes, _E4M3_NAN).to(tl.uint8)


@triton.jit
def quantize_rows(x: tl.tensor, HAS_CVT: tl.constexpr = False) -> tuple[tl.tensor, tl.tensor]:
    """Of float32 [rows, n]: (the codes, each row's scale), with the bits of `torch_fp8.scale_blocks`."""
    # As integers, magnitudes keep their order, and a NaN is the largest.
    largest = tl.max(as_bits(x) & 0x7FFFFFFF, 1)
    scales, is_finite = tl.div_rn(tl.maximum(as_float(largest), _LEAST_AMAX), _E4M3_MAX), largest < _INF_BITS
    codes = _codes(tl.where(is_finite[:, None], divide(x, scales[:, None], HAS_CVT), 0.0), HAS_CVT)
    return codes, as_float(tl.where(is_finite, as_bits(scales), _NAN_BITS))


@triton.jit
def factor_of(scale: tl.tensor, stride: tl.tensor, kv_head: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return otherwise if scale is None else tl.load(scale + kv_head * stride)
