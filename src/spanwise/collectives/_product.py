"""One rank's matrix product with its scales and bias, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanwise._core.dtypes import wide_dtype, without_autocast
from spanwise._runtime import torch_private

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
QUANTIZED = (torch.int8, *FP8)
MOST_INT8_TERMS = 2**17 - 1
"""A longer sum could exceed 2**31."""


class Weights(NamedTuple):
    w: Tensor
    scale: Tensor | None
    bias: Tensor | None
    bias_first: bool = False
    """Add the bias before the scales."""


def _has_integer_product(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if (absent := torch_private.lacking(torch_private.int_mm)) is not None:
        absent.warn("slower float32 products for int8")
    return absent is None


def _integer_sums(x: Tensor, w: Tensor) -> Tensor:
    (m, k), n = x.shape, w.shape[1]
    if not _has_integer_product(x.device):
        # A float32 holds any sum of 1,024 such products exactly.
        total = x.new_zeros(m, n, dtype=torch.int32)
        for left, right in zip(x.split(1024, 1), w.split(1024), strict=True):
            total += (left.float() @ right.float()).int()
        return total
    # cuBLAS needs over 16 rows, multiples of 16 bytes, and k as the weights' fast axis.
    padded = (pad(part, (0, -k % 16, 0, max(len(part) + -len(part) % 16, 32) - len(part))) for part in (x, w.T))
    left, right = (part.contiguous() for part in padded)
    return torch_private.int_mm(left, right.T)[:m, :n]


def _sums(x: Tensor, w: Tensor) -> Tensor:
    if not x.numel() or not w.numel():
        return x.new_zeros(len(x), w.shape[1], dtype=wide_dtype(x.dtype))
    if x.dtype == torch.int8:
        return _integer_sums(x, w)
    if x.device.type == "cuda" and x.itemsize <= 2:
        # bfloat16 holds every FP8 value.
        dtype = torch.bfloat16 if x.dtype in FP8 else x.dtype
        return torch.mm(x.to(dtype), w.to(dtype), torch.float32)
    return x.to(wide_dtype(x.dtype)) @ w.to(wide_dtype(x.dtype))


def is_bare(x: Tensor, x_scale: Tensor | None, weights: Weights, out_dtype: torch.dtype) -> bool:
    """Whether the product is one `torch.mm`, with no step after it."""
    return x.dtype == out_dtype and x_scale is None and weights.scale is None and weights.bias is None


def multiply(x: Tensor, x_scale: Tensor | None, weights: Weights, out: Tensor) -> None:
    """`out = x @ w * x_scale * w_scale + bias`, for matrices, rounded once."""
    w, w_scale, bias, bias_first = weights
    with without_autocast(x.device):
        if is_bare(x, x_scale, weights, out.dtype):
            torch.mm(x, w, out=out)
            return
        sums = _sums(x, w)
        if bias is not None and bias_first:
            # An int32 bias may cancel most of a sum that float32 would round.
            sums, bias = sums.long() + bias if bias.dtype == torch.int32 else sums.to(wide_dtype(x.dtype)) + bias, None
        sums = sums.to(wide_dtype(x.dtype))
        for scale in (x_scale, w_scale):
            if scale is not None:
                sums *= scale
        out.copy_(sums if bias is None else sums.add_(bias))
