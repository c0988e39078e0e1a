"""FP8 by groups under UE8M0 scales, which are bare float32 exponents, in FlashInfer's layouts. It is all PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanwise._core.checks import check_dtype, check_layout, positive_count
from spanwise._kernels.torch_fp8 import E4M3, E4M3_MAX, quantize

_MX_GROUP = 32
_LEAST_PACKED_SCALE = 1e-10
_FRACTION_BITS = 23


class QuantizationSFLayout:
    """The values of `allreduce_fusion`'s `layout_code`. Only the MXFP8 patterns read it."""

    SWIZZLED_128x4: int = 0
    SWIZZLED_8x4: int = 1
    LINEAR: int = 2


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _count_groups(x: Tensor, size: int) -> int:
    if x.shape[1] % size:
        raise ValueError(f"input has {x.shape[1]} values a token, and must have a multiple of the group size, {size}")
    return x.shape[1] // size


def _quantize_groups(x: Tensor, size: int, least_scale: float, values: Tensor) -> Tensor:
    """Fills `values`, and returns the scales: uint8 [tokens, groups]."""
    groups = x.unflatten(1, (-1, size))
    largest = groups.abs().amax(-1).float()
    # A GPU would multiply by a Python number's reciprocal, which rounds differently.
    scales = (largest / largest.new_full((), E4M3_MAX)).clamp(min=least_scale)
    exponents = (scales.view(torch.int32) + (2**_FRACTION_BITS - 1)) >> _FRACTION_BITS
    # A group of zeros may have the exponent 0, which as a float32 is no divisor.
    powers = (exponents.clamp(min=1) << _FRACTION_BITS).view(torch.float32)
    values.copy_(quantize(groups.flatten(0, 1), powers.contiguous(), 1.0).view(E4M3).reshape(x.shape))
    return exponents.to(torch.uint8)


def _in_fours(exponents: Tensor) -> Tensor:
    """[tokens, words, 4], with zeros after the last group."""
    return pad(exponents, (0, -exponents.shape[1] % 4)).unflatten(1, (-1, 4))


def check_packed(x: Tensor, scale_out: Tensor, size: Any) -> None:
    size = positive_count("block_quant_group_size", size)
    words, strides = _round_up(_count_groups(x, size), 4) // 4, (1, _round_up(len(x), 4))
    check_layout("scale_out", scale_out, (torch.int32,), tokens=len(x), words=words)
    axes = zip(scale_out.shape, scale_out.stride(), strides, strict=True)
    if len(x) and any(length > 1 and seen != needed for length, seen, needed in axes):
        raise ValueError(f"scale_out has strides {scale_out.stride()}, and must have {strides}")


def fill_packed(x: Tensor, values: Tensor, scale_out: Tensor, size: int) -> None:
    """DeepGEMM's layout: four scales to a word, in columns that are padded to 16 bytes for TMA."""
    exponents = _in_fours(_quantize_groups(x, size, _LEAST_PACKED_SCALE, values))
    scale_out.copy_(exponents.contiguous().view(torch.int32).squeeze(-1))
    # The padding is outside the tensor, where a compiled graph cannot write. The last column has none.
    if not torch.compiler.is_compiling():
        column = _round_up(len(x), 4)
        scale_out.as_strided((scale_out.shape[1] - 1, column), (column, 1))[:, len(x) :].zero_()


def check_mx(x: Tensor, scale_out: Tensor, layout: Any) -> None:
    if layout not in (None, QuantizationSFLayout.SWIZZLED_128x4, QuantizationSFLayout.LINEAR):
        raise ValueError(f"layout_code is {layout!r}, and for MXFP8 must be SWIZZLED_128x4, LINEAR or None")
    check_dtype("scale_out", scale_out, (torch.uint8,))
    groups = _count_groups(x, _MX_GROUP)
    needed = len(x) * groups if layout == QuantizationSFLayout.LINEAR else _round_up(len(x), 128) * _round_up(groups, 4)
    if scale_out.numel() < needed or not scale_out.is_contiguous():
        raise ValueError(f"scale_out has {scale_out.numel()} scales, and must be contiguous with at least {needed}")


def fill_mx(x: Tensor, values: Tensor, scale_out: Tensor, layout: int | None) -> None:
    """The swizzle is that of Blackwell's block-scaled MMA: tiles of 128 tokens by 4 groups, each stored [32, 4, 4]."""
    exponents = _quantize_groups(x, _MX_GROUP, 0.0, values)
    if layout != QuantizationSFLayout.LINEAR:
        tiles = _in_fours(pad(exponents, (0, 0, 0, -len(x) % 128))).unflatten(0, (-1, 4, 32))
        exponents = tiles.transpose(1, 3)
    scale_out.view(-1)[: exponents.numel()].view(exponents.shape).copy_(exponents)
