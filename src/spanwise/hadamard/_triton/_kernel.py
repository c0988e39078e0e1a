"""The transform of one tile, and its quantisation."""

import triton
import triton.language as tl

from spanwise._kernels import torch_fp8
from spanwise._kernels.fp8 import as_bits, as_float, divide, to_e4m3
from spanwise._runtime.cache_keys import keep_keys_steady
from spanwise.hadamard._triton._signs import add_by_signs

_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")
_FP8_LARGEST, _LEAST_AMAX = tl.constexpr(torch_fp8.E4M3_MAX), tl.constexpr(torch_fp8.LEAST_AMAX)
_INFINITY, _FRACTION = tl.constexpr(0x7F800000), tl.constexpr(2**23 - 1)
_ROUND_TO_BF16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;")
"""One fast instruction, where two casts are a slow one and a shift."""


@triton.constexpr_function
def _log2(n: int) -> int:
    return n.bit_length() - 1


@triton.jit
def _butterflies(x: tl.tensor, SIZE: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Transforms the middle axis of x as [-1, SIZE, STRIDE], and leaves each element in the thread that has it."""
    signs = (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, :, None]
    for stage in tl.static_range(_log2(SIZE)):
        pairs = x.reshape(x.numel // (2 * STRIDE << stage), 2, STRIDE << stage)
        # The compiler cancels this sum and difference, and leaves at most a shuffle.
        partners = as_float(tl.sum(as_bits(pairs), 1, keep_dims=True) - as_bits(pairs))
        x = tl.fma(pairs, signs, partners).reshape(x.shape)
    return x


@triton.jit
def _gathered_butterflies(x: tl.tensor) -> tl.tensor:
    """Transforms the first axis of a matrix. To split it, the compiler moves each column into one thread, once."""
    if x.shape[0] == 1:
        return x
    else:
        upper, lower = x.reshape(2, x.shape[0] // 2, x.shape[1]).permute(1, 2, 0).split()
        upper, lower = _gathered_butterflies(upper), _gathered_butterflies(lower)
        return tl.join(upper + lower, upper - lower).permute(2, 0, 1).reshape(x.shape)


@triton.jit
def _head(x: tl.tensor) -> tl.tensor:
    """What bfloat16 holds of a float32."""
    return as_float(as_bits(x) & -65536)


@triton.jit
def _add_product(factor: tl.tensor, x: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """float32 goes in as three exact parts. Tensor cores truncate, so those are summed apart, the least first."""
    if x.dtype == tl.float32:
        rest = x - _head(x)
        step = tl.dot(factor, (rest - _head(rest)).to(factor.dtype))
        step = tl.dot(factor, _head(rest).to(factor.dtype), step)
        sums += tl.dot(factor, _head(x).to(factor.dtype), step)
    else:
        sums = tl.dot(factor, x, sums)
    return sums


@triton.jit
def _quantized(
    sums: tl.tensor,
    dtype: tl.constexpr,
    BLOCK: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    HAS_E4M3: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The codes of [height, rows, size], and the scales, whose first and last axes count blocks."""
    HEIGHT: tl.constexpr = sums.shape[0]
    SIZE: tl.constexpr = sums.shape[2]
    ACROSS: tl.constexpr = min(BLOCK, SIZE)
    DOWN: tl.constexpr = BLOCK // ACROSS
    # Rounding to the input's dtype gives the bits of a transform and a separate quantiser.
    if HAS_E4M3 and dtype == tl.bfloat16:
        rounded = tl.inline_asm_elementwise(_ROUND_TO_BF16, "=r,r", [sums], tl.float32, is_pure=True, pack=1)
    else:
        rounded = sums.to(dtype).to(tl.float32)
    if dtype == tl.float16:
        rounded = tl.where(tl.abs(rounded) == float("inf"), sums, rounded)
    blocks = rounded.reshape(HEIGHT // DOWN, DOWN, sums.shape[1], SIZE // ACROSS, ACROSS)
    # Compared as integers, so that a NaN is the largest.
    largest = tl.max(tl.max(as_bits(blocks) & 0x7FFFFFFF, 1, keep_dims=True), 4, keep_dims=True)
    steps = tl.div_rn(tl.maximum(as_float(largest), _LEAST_AMAX), _FP8_LARGEST)
    if POWER_OF_TWO:
        steps = as_float((as_bits(steps) + _FRACTION) & ~_FRACTION)
        scaled = blocks * as_float((254 << 23) - as_bits(steps))
    else:
        scaled = divide(blocks, steps, HAS_E4M3)
    scaled = tl.where(largest < _INFINITY, scaled, 0.0)
    codes = scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if HAS_E4M3 else to_e4m3(scaled)
    scales = tl.where(largest < _INFINITY, steps, float("nan"))
    return codes.reshape(sums.shape), scales.reshape(HEIGHT // DOWN, sums.shape[1], SIZE // ACROSS)


@triton.jit
def _prefetch(row: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Starts to bring a row into L2, a line of 128 bytes at a time."""
    STEP: tl.constexpr = 1024 // row.dtype.element_ty.primitive_bitwidth
    channels = tl.minimum(tl.arange(0, 2 << _log2((WIDTH - 1) // STEP)) * STEP, WIDTH - 1).to(tl.int64)
    tl.inline_asm_elementwise(_PREFETCH, "=r,l", [row + channels * stride], tl.int32, is_pure=False, pack=1)


@triton.jit
def _places(HEIGHT: tl.constexpr, ROWS: tl.constexpr, BY_LINE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The line and the row of each run of a tile whose first two axes are joined, in either order.

    Threads take neighbouring runs, and registers the far ones. So `BY_LINE` leaves all of a column in one thread.
    """
    runs = tl.arange(0, HEIGHT * ROWS)[:, None]
    return runs // ROWS if BY_LINE else runs % HEIGHT, runs % ROWS if BY_LINE else runs // HEIGHT


@triton.jit
def _store(
    out: tl.tensor,
    tile: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    band: tl.tensor,
    WIDTH: tl.constexpr,
    BY_LINE: tl.constexpr,
) -> None:
    """`out` is [count, WIDTH], and the tile holds that band of the rows from `first` on."""
    HEIGHT: tl.constexpr = tile.shape[0]
    SIZE: tl.constexpr = tile.shape[2]
    lines, rows = _places(HEIGHT, tile.shape[1], BY_LINE)
    lines += band * HEIGHT
    at = out + first * WIDTH + (rows * WIDTH + lines * SIZE + tl.arange(0, SIZE)[None, :])
    if BY_LINE:
        # Wider stores of FP8 would need other threads' elements.
        at = tl.max_contiguous(at, [1, min(SIZE, 8)])
    else:
        tile = tile.permute(1, 0, 2)
    tl.store(at, tile.reshape(at.shape), (first + rows < count) & (lines < WIDTH // SIZE))


@triton.jit(do_not_specialize=["count"])
def hadamard_kernel(
    x: tl.tensor,
    factor: tl.tensor | None,
    out: tl.tensor,
    scales: tl.tensor | None,
    count: tl.int64,
    row_stride: tl.tensor,
    stride: tl.tensor,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    SPREAD: tl.constexpr,
    SIGNS: tl.constexpr,
    AHEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    HAS_E4M3: tl.constexpr,
) -> None:
    """`factor` is square, and padded with zeros to a multiple of HEIGHT. With `scales`, `out` gets FP8 codes.

    A small factor comes as SIGNS instead, and then a tile is one row, padded.
    """
    ORDER: tl.constexpr = WIDTH // SIZE
    BANDS: tl.constexpr = (ORDER + HEIGHT - 1) // HEIGHT
    band, first = tl.program_id(0) % BANDS, (tl.program_id(0) // BANDS).to(tl.int64) * ROWS
    if factor is None:
        lines, rows = _places(HEIGHT, ROWS, True)
        channels = lines * SIZE + tl.arange(0, SIZE)[None, :]
        at = x + (first + rows) * row_stride + channels.to(tl.int64) * stride
        if SIGNS is None:
            tile = tl.load(at, first + rows < count).to(tl.float32)
            sums = _butterflies(tile, HEIGHT // SPREAD, SPREAD * ROWS * SIZE)
        else:
            tile = tl.load(at, lines < ORDER).reshape(HEIGHT // SPREAD, SPREAD * SIZE)
            sums = add_by_signs(tile, SIGNS, ORDER // SPREAD).reshape(at.shape)
        if AHEAD > 0:
            _prefetch(x + tl.minimum(first + AHEAD, count - 1) * row_stride, stride, WIDTH)
    else:
        columns, depths = tl.arange(0, ROWS * SIZE)[None, :], tl.arange(0, DEPTH)
        rows, lines = first + columns // SIZE, band * HEIGHT + tl.arange(0, HEIGHT)[:, None]
        source = x + rows * row_stride + (depths[:, None] * SIZE + columns % SIZE).to(tl.int64) * stride
        sums = tl.zeros([HEIGHT, ROWS * SIZE], tl.float32)
        for start in range(0, ORDER, DEPTH):
            exists = (rows < count) & (start + depths[:, None] < ORDER)
            part = tl.load(source + tl.cast(start * SIZE, tl.int64) * stride, exists, 0.0)
            sums = _add_product(tl.load(factor + lines * (BANDS * HEIGHT) + (start + depths[None, :])), part, sums)
    sums = _butterflies(sums, SIZE, 1)
    if SPREAD > 1:
        columns = sums.reshape(HEIGHT // SPREAD, SPREAD, ROWS * SIZE).permute(1, 0, 2)
        sums = _gathered_butterflies(columns.reshape(SPREAD, sums.numel // SPREAD))
        sums = sums.reshape(columns.shape).permute(1, 0, 2)
    sums = sums.reshape(HEIGHT, ROWS, SIZE) * scale
    if scales is None:
        _store(out, sums.to(out.dtype.element_ty), first, count, band, WIDTH, factor is None)
    else:
        codes, steps = _quantized(sums, x.dtype.element_ty, BLOCK, POWER_OF_TWO, HAS_E4M3)
        _store(out, codes, first, count, band, WIDTH, factor is None)
        _store(scales, steps, first, count, band, WIDTH // BLOCK, factor is None)


keep_keys_steady(hadamard_kernel)
