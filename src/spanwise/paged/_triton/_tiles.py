"""Reading q, K and V, and multiplying them.

A tile is a tuple of *slices* of its channels. A plain cache has one, and an FP8 cache two: see `paged/_fp8.py`.
"""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, padded_dim, product
from spanwise._kernels.fp8 import unpack_e4m3
from spanwise.paged._fp8 import to_halves

PLAIN, BYTES, WORDS, WORDS_BY_CVT = map(tl.constexpr, range(4))
"""How a cache is read. FP8 is read byte by byte only where its words are not aligned."""


@triton.constexpr_function
def _slice_count(form: int) -> int:
    return 1 if form == PLAIN.value else 2


@triton.constexpr_function
def slice_width(dim: int, form: int) -> int:
    return padded_dim(-(-dim // _slice_count(form)))


@triton.jit
def _load_slice(
    x: Strided, tokens: tl.tensor, exists: tl.tensor, INDEX: tl.constexpr, DIM: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    dims = (tl.arange(0, slice_width(DIM, FORM)) * _slice_count(FORM) + INDEX)[None, :]
    return tl.load(tokens[:, None] + dims.to(tl.int64) * x.dim_stride, exists[:, None] & (dims < DIM), 0)


@triton.jit
def load_queries(
    q: Strided, rows: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, FORM: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """(the tile, what each row's products must be multiplied by). `rows` point into q."""
    first, factors = _load_slice(q, rows, exists, 0, DIM, FORM), tl.full(exists.shape, 1.0, tl.float32)
    if FORM == PLAIN:
        tile: tl.tuple = (first,)
    else:
        second = _load_slice(q, rows, exists, 1, DIM, FORM)
        if first.dtype != tl.float32:
            first, second, factors = to_halves(first, second)
        tile = (first, second)
    return tile, factors


@triton.jit
def _load_words(
    cache: Strided, tokens: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    if FORM == BYTES:
        words = _load_slice(cache, tokens, exists, 0, DIM, FORM).to(tl.uint16)
        words |= _load_slice(cache, tokens, exists, 1, DIM, FORM).to(tl.uint16) << 8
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
        tile: tl.tuple = (tl.trans(whole) if TRANSPOSED else whole,)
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
