"""Reading q, K and V, and multiplying them, for 16-bit and FP8 caches.

A tile is a tuple of *slices* of its channels. A plain cache has one. An FP8 cache has two, its even and its odd
channels: `ldmatrix` can transpose only 16-bit words, so it is read as those, and each half is then made float16.
"""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, padded_dim, product
from spanwise._kernels.fp8 import as_bits, as_float, unpack_e4m3

PLAIN, BYTES, WORDS, WORDS_BY_CVT = map(tl.constexpr, range(4))
"""How a cache is read. FP8 is read byte by byte only where its words are not aligned."""

HEADROOM = tl.constexpr(14)
"""Beside an FP8 cache, q and the weights are float16 too. Scaled up to this power of two, their small values last."""


@triton.constexpr_function
def slice_count(form: int) -> int:
    return 1 if form == PLAIN.value else 2


@triton.constexpr_function
def slice_width(dim: int, form: int) -> int:
    return padded_dim(-(-dim // slice_count(form)))


@triton.jit
def channels(INDEX: tl.constexpr, DIM: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Those of one slice."""
    return (tl.arange(0, slice_width(DIM, FORM)) * slice_count(FORM) + INDEX)[None, :]


@triton.jit
def _load_slice(
    x: Strided, tokens: tl.tensor, exists: tl.tensor, INDEX: tl.constexpr, DIM: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    dims = channels(INDEX, DIM, FORM)
    return tl.load(tokens[:, None] + dims.to(tl.int64) * x.dim_stride, exists[:, None] & (dims < DIM), 0)


@triton.jit
def load_queries(
    q: Strided, rows: tl.tensor, exists: tl.tensor, sign: tl.tensor, DIM: tl.constexpr, FORM: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """(the tile times `sign`, what each row's products must be multiplied by). `rows` point into q."""
    first = _load_slice(q, rows, exists, 0, DIM, FORM).to(tl.float32) * sign
    factors = tl.full(exists.shape, 1.0, tl.float32)
    if FORM == PLAIN:
        tile = (first.to(q.data.dtype.element_ty),)
    else:
        second = _load_slice(q, rows, exists, 1, DIM, FORM).to(tl.float32) * sign
        if q.data.dtype.element_ty != tl.float32:
            largest = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1)
            exponent = tl.maximum((as_bits(largest) >> 23 & 0xFF) - HEADROOM, 1)
            factors, inverse = as_float(exponent << 23), as_float(254 - exponent << 23)[:, None]
            first, second = (first * inverse).to(tl.float16), (second * inverse).to(tl.float16)
        tile = (first, second)
    return tile, factors


@triton.jit
def _load_words(
    cache: Strided, tokens: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    if FORM == BYTES:
        first, second = (
            _load_slice(cache, tokens, exists, 0, DIM, FORM),
            _load_slice(cache, tokens, exists, 1, DIM, FORM),
        )
        words = first.to(tl.uint16) | second.to(tl.uint16) << 8
    else:
        each = tl.arange(0, slice_width(DIM, FORM))[None, :]
        words = tl.load(tokens.to(tl.pointer_type(tl.uint16))[:, None] + each, exists[:, None] & (each < DIM // 2), 0)
    return words


@triton.jit
def load_tile(
    cache: Strided,
    tokens: tl.tensor,
    exists: tl.tensor,
    like: tl.tensor,
    DIM: tl.constexpr,
    FORM: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    """In the dtype of `like`. A token that does not exist is never read: it may hold NaN, and 0 * NaN is NaN."""
    if FORM == PLAIN:
        whole = _load_slice(cache, tokens, exists, 0, DIM, FORM)
        tile = (tl.trans(whole) if TRANSPOSED else whole,)
    else:
        words = _load_words(cache, tokens, exists, DIM, FORM)
        if TRANSPOSED:
            words = tl.trans(words)
        HAS_CVT: tl.constexpr = FORM == WORDS_BY_CVT
        tile = (unpack_e4m3(words, 0, HAS_CVT).to(like.dtype), unpack_e4m3(words, 1, HAS_CVT).to(like.dtype))
    return tile


@triton.jit
def dots_of(queries: tl.tuple, keys: tl.tuple) -> tl.tensor:
    """`keys` are transposed."""
    dots = product(queries[0], keys[0], None)
    if len(queries) == 2:
        dots = product(queries[1], keys[1], dots)
    return dots
