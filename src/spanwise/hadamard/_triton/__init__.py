"""The back end in Triton. Its calls are those of `_torch`, with a target first."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import triton
from torch import Tensor

from spanwise._runtime.device import is_capturing
from spanwise.hadamard import _torch
from spanwise.hadamard._matrices import doubled_factor
from spanwise.hadamard._problem import Rotation
from spanwise.hadamard._triton._kernel import hadamard_kernel
from spanwise.hadamard._triton._signs import signs_of
from spanwise.hadamard._triton._tiles import Tile, choose_tile
from spanwise.platform._target import Target

_factors: dict[tuple[int, int, bool, torch.dtype, torch.device], Tensor] = {}
"""They are never freed, since a captured graph may read them."""


def transform(target: Target, rows: Tensor, rotation: Rotation, out: Tensor) -> None:
    _launch(target, rows, rotation, out)


def quantize(
    target: Target, rows: Tensor, rotation: Rotation, power_of_two: bool, values: Tensor, scales: Tensor
) -> None:
    width = rows.shape[1]
    block, tile = width // scales.shape[1], choose_tile(target, width, rotation.order, rows.dtype)
    if tile.can_quantize(block):
        _launch(target, rows, rotation, values.view(torch.uint8), scales, block, power_of_two)
        return
    step = _torch.DEVICE_CHUNK // width
    for chunk in (slice(start, start + step) for start in range(0, len(rows), step)):
        sums = rows.new_empty(rows[chunk].shape, dtype=torch.float32)
        _launch(target, rows[chunk], rotation, sums)
        _torch.quantize_sums(sums, rows.dtype, power_of_two, values[chunk], scales[chunk])


def _launch(
    target: Target,
    rows: Tensor,
    rotation: Rotation,
    out: Tensor,
    scales: Tensor | None = None,
    block: int = 0,
    power_of_two: bool = False,
) -> None:
    count, width = rows.shape
    tile = choose_tile(target, width, rotation.order, rows.dtype)
    matrix = _resident_factor(target, rows, rotation, tile) if tile.depth else None
    lines = width // (tile.size * tile.spread)
    signs = None if tile.depth or rotation.order == 1 else signs_of(rotation.order, lines, rotation.transposed)
    hadamard_kernel[(triton.cdiv(count, tile.rows) * triton.cdiv(width // tile.size, tile.height),)](
        *(rows, matrix, out, scales, count, *rows.stride(), rotation.scale),
        *(width, tile.height, tile.rows, tile.size, tile.depth, tile.spread, signs, tile.ahead, block, power_of_two),
        # For sm_89 Triton converts by way of float16, and so rounds twice.
        HAS_E4M3=target.kind == "cuda" and int(target.arch) >= 90,
        num_warps=tile.warps,
        num_stages=2 if target.shared_bytes > 2**17 else 1,
        enable_fp_fusion=False,
    )


def _resident_factor(target: Target, rows: Tensor, rotation: Rotation, tile: Tile) -> Tensor:
    # float32 is multiplied in parts that bfloat16 holds. The interpreter has no bfloat16, and needs none.
    dtype = torch.bfloat16 if rows.dtype == torch.float32 and target.kind != "interpreter" else rows.dtype
    order = rows.shape[1] // tile.size
    key = rotation.order, order, rotation.transposed, dtype, rows.device
    if key not in _factors:
        if is_capturing():
            raise ValueError(
                f"width {rows.shape[1]:,} needs its matrix on the device; make this call, and any backward, "
                "once before capturing a CUDA graph"
            )
        matrix = doubled_factor(rotation.order, order)
        padded = np.pad(matrix.T if rotation.transposed else matrix, (0, -order % tile.height))
        # Another thread allocates outside any graph's pool, and its copy has ended when it returns.
        with ThreadPoolExecutor(1) as pool:
            _factors[key] = pool.submit(lambda: torch.from_numpy(padded).contiguous().to(rows.device, dtype)).result()
    return _factors[key]
