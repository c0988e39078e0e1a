"""The public calls: they check their arguments, and hand tensors and numbers to the registered ops."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import check_are_tensors, check_dtype, check_scale, count
from spanwise._core.dtypes import FLOATS
from spanwise.hadamard._ops import hadamard_op, quantize_op
from spanwise.hadamard._widths import MAX_WIDTH, neighbours, order_of
from spanwise.platform._choice import BackendName, check_backend


def hadamard(
    x: Tensor, scale: float | None = None, *, inverse: bool = False, backend: BackendName | None = None
) -> Tensor:
    """`scale * x @ H.T` for the width's Hadamard matrix H, which is the same in every release.

    Args:
        x: [..., width]. The width is a power of two times 1, 12, 20, 28 or one of Paley's orders up to 1,024, and at
            most 65,536. Any other raises, and names the nearest that do not.
        scale: by default `width ** -0.5`, which makes the transform orthonormal.
        inverse: undo the call that has the same `scale`, with `x @ H / (scale * width)`.
        backend: "triton" or "torch".

    Returns:
        A contiguous tensor of x's shape and dtype, under autocast too. Sums are float32, or float64 for float64.
    """
    width, order, multiplier = _prepare(x, scale, backend)
    if inverse and scale is not None:
        if multiplier == 0:
            raise ValueError(f"scale is {scale}, and must not be 0 with inverse=True: that transform has no inverse")
        multiplier = 1 / (multiplier * width)
    return hadamard_op(x, order, multiplier, bool(inverse), backend)


def hadamard_quantize(
    x: Tensor,
    scale: float | None = None,
    *,
    block: int = 128,
    power_of_two: bool = False,
    backend: BackendName | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises `hadamard(x, scale)` to FP8 without storing it. There is no gradient.

    Args:
        block: how many adjacent values share a scale. It divides the width.
        power_of_two: round each scale up to a power of two, as DeepSeek V3.2's indexer does.
        backend: "triton" or "torch".

    Returns:
        The values, float8_e4m3fn [..., width], and the scales that multiply them, float32 [..., width / block]. A
        block's scale is `max(its largest magnitude, 1e-4) / 448`, or NaN if it holds a NaN or an infinity.
    """
    width, order, multiplier = _prepare(x, scale, backend)
    block = count("block", block)
    if block == 0 or width % block:
        raise ValueError(
            f"block is {block}, and must divide x's width, {width:,}; try block={math.gcd(width, 128)}, "
            f"or block={width} for one scale a row"
        )
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "x requires a gradient, and hadamard_quantize has none; call under torch.no_grad(), or detach it"
        )
    return quantize_op(x, order, multiplier, block, bool(power_of_two), backend)


def checked_width(x: Any) -> int:
    """The size of a floating-point tensor's last axis."""
    check_are_tensors(x=x)
    check_dtype("x", x, FLOATS)
    if x.ndim == 0:
        raise ValueError("x has shape [], and must be [..., width]")
    # The width picks the matrix, so a compiled graph serves one width, even with dynamic shapes.
    return operator.index(x.shape[-1])


def _prepare(x: Any, scale: Any, backend: Any) -> tuple[int, int, float]:
    """The width, its factor's order, and the scale as a number."""
    width = checked_width(x)
    check_backend(backend, "hadamard")
    order = order_of(width)
    if order is None:
        fault = f"over the limit of {MAX_WIDTH:,}" if width > MAX_WIDTH else "which has no Hadamard matrix here"
        nearest = " or ".join(f"{good:,}" for good in neighbours(width))
        raise ValueError(f"x's last axis has width {width:,}, {fault}; the nearest width that works is {nearest}")
    if scale is None:
        return width, order, width**-0.5
    check_scale(scale)
    return width, order, float(scale)
