"""One tile of a matrix product with its scales and bias, and the choice of its size."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from spanwise.collectives._product import FP8, Weights
from spanwise.platform._target import Target

_BAND = tl.constexpr(8)
"""Tiles go down this many rows of tiles before they go across, so that what a wave reads stays in L2."""
SHAPES = ((128, 256), (128, 128), (64, 128), (64, 64), (64, 32))


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int

    @property
    def warps(self) -> int:
        return self.rows // 16

    def covering(self, rows: int, columns: int) -> int:
        """How many tiles a matrix takes."""
        return triton.cdiv(rows, self.rows) * triton.cdiv(columns, self.columns)


def choose_tile(target: Target, rows: int, columns: int, dtype: torch.dtype) -> Tile:
    """An SM's time goes with the bytes that it loads, so the fewest of those win."""
    tiles = []
    for height, width in SHAPES:
        depth_bytes = 128 if height + width > 128 else 256
        stages = min((target.shared_bytes - 1024) // ((height + width) * depth_bytes), 6)
        # The widest tile leaves no registers for FP8's second set of sums, or for stores that are not aligned.
        if stages >= 2 and not (width > 128 and (dtype in FP8 or columns % 16)):
            tiles.append(Tile(height, width, depth_bytes // dtype.itemsize, stages))
    return min(tiles, key=lambda t: triton.cdiv(t.covering(rows, columns), target.sm_count) * (t.rows + t.columns))


def is_aligned(x: Tensor) -> bool:
    """Whether a matrix can have a descriptor."""
    pitch = x.stride(0) * x.itemsize
    return x.numel() > 0 and x.stride(1) == 1 and x.stride(0) >= x.shape[1] and (pitch | x.data_ptr()) % 16 == 0


def aligned_pitch(x: Tensor) -> int:
    return triton.cdiv(max(x.shape[1], 1) * x.itemsize, 16) * 16 // x.itemsize


def aligned_copy(x: Tensor) -> Tensor:
    """An axis that is empty gets one zero."""
    rows, columns = x.shape
    copy = x.new_zeros(max(rows, 1), aligned_pitch(x))
    copy[:rows, :columns] = x
    return copy[:, : max(columns, 1)]


def describe_rows(x: Tensor, tile: Tile) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x if is_aligned(x) else aligned_copy(x), [tile.rows, tile.depth])


def product_arguments(weights: Weights, tile: Tile) -> dict[str, Any]:
    """The keywords that both kernels take."""
    w, is_k_major = weights.w, is_aligned(weights.w.T) or not is_aligned(weights.w)
    if is_k_major:
        w = w.T if is_aligned(w.T) else aligned_copy(w.T)
    return {
        "w": TensorDescriptor.from_tensor(w, [tile.columns, tile.depth] if is_k_major else [tile.depth, tile.columns]),
        "w_scale": None if weights.scale is None else weights.scale.contiguous(),
        "k": len(weights.w),
        "n": weights.w.shape[1],
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "IS_K_MAJOR": is_k_major,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        # Each scale and the bias round by themselves, as on the other path.
        "enable_fp_fusion": False,
    }


@triton.jit
def locate_tile(
    index: tl.tensor, start: tl.tensor, rows: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column. The order begins at row `start`, and wraps."""
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(n, COLUMNS)
    band_start, within = index // (_BAND * across) * _BAND, index % (_BAND * across)
    height = tl.minimum(down - band_start, _BAND)
    return (tl.cdiv(start, ROWS) + band_start + within % height) % down * ROWS, within // height * COLUMNS


@triton.jit
def tile_sums(
    x: tl.tensor_descriptor,
    w: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_K_MAJOR: tl.constexpr,
) -> tl.tensor:
    """int32 for int8, and otherwise float32. Descriptors give zeros past their ends."""
    sums = tl.zeros([ROWS, COLUMNS], tl.int32 if x.dtype == tl.int8 else tl.float32)
    for step in range(tl.cdiv(k, DEPTH)):
        left = x.load([row, step * DEPTH])
        right = w.load([column, step * DEPTH]).T if IS_K_MAJOR else w.load([step * DEPTH, column])
        # Hopper's FP8 products keep too few bits to add up all of k, so each 128 terms' sum is added in float32.
        sums = tl.dot(left, right, sums, max_num_imprecise_acc=128 if x.dtype.is_fp8() else 0, out_dtype=sums.dtype)
    return sums


@triton.jit
def finish_tile(
    sums: tl.tensor,
    row_scales: tl.tensor | None,
    w_scale: tl.tensor | None,
    bias: tl.tensor | None,
    columns: tl.tensor,
    n: tl.tensor,
    BIAS_FIRST: tl.constexpr,
) -> tl.tensor:
    """float32, by the steps of `_product.multiply`."""
    if bias is not None and BIAS_FIRST:
        if bias.dtype.element_ty == tl.int32:
            sums = sums.to(tl.int64) + tl.load(bias + columns, columns < n)[None, :]
        else:
            sums = sums.to(tl.float32) + tl.load(bias + columns, columns < n).to(tl.float32)[None, :]
    result = sums.to(tl.float32)
    if row_scales is not None:
        result *= row_scales[:, None]
    if w_scale is not None:
        result *= tl.load(w_scale + columns, columns < n)[None, :]
    if bias is not None and not BIAS_FIRST:
        result += tl.load(bias + columns, columns < n).to(tl.float32)[None, :]
    return result
