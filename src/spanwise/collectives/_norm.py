"""What may follow an all-reduce: a residual, RMSNorm and FP8. Here it is in PyTorch; `_norm_kernel.py` is its twin."""

from typing import NamedTuple

from torch import Tensor

from spanwise._core.dtypes import wide_dtype
from spanwise._kernels.torch_fp8 import quantize, scale_blocks


class Norm(NamedTuple):
    residual: Tensor
    """x's shape, in its dtype or float32."""
    weight: Tensor
    eps: float
    scale: Tensor | None = None
    """float32, of one element: the FP8 values' fixed scale. Without it each token finds its own."""
    weight_bias: float = 0.0
    """Is added to the weight in float32, as in Gemma."""


class Results(NamedTuple):
    """The tensors to fill. Each has x's shape, but for `scales`."""

    out: Tensor | None = None
    """The sum, or with a `Norm` the normed tokens."""
    residual: Tensor | None = None
    values: Tensor | None = None
    """`out` in e4m3."""
    scales: Tensor | None = None
    """float32, one for each token."""


def _inverse_rms(wide: Tensor, eps: float) -> Tensor:
    return (wide.square().mean(-1, keepdim=True) + eps).rsqrt()


def fill(total: Tensor, norm: Norm, results: Results) -> None:
    """Each step starts from the rounded result of the one before, as separate calls would."""
    wide = wide_dtype(total.dtype)
    hidden = (total.to(wide) + norm.residual).to(norm.residual.dtype)
    widened = hidden.to(wide)
    out = (widened * _inverse_rms(widened, norm.eps) * (norm.weight.to(wide) + norm.weight_bias)).to(total.dtype)
    values = scales = None
    if results.values is not None and norm.scale is None:
        values, scales = scale_blocks(out.float())
    elif results.values is not None:
        values = quantize(out, norm.scale, 1.0).view(results.values.dtype)
    for target, source in zip(results, (out, hidden, values, scales), strict=True):
        if target is not None and source is not None:
            target.copy_(source.reshape(target.shape))


def gradients(hidden: Tensor, weight: Tensor, eps: float, dout: Tensor, dhidden: Tensor) -> tuple[Tensor, Tensor]:
    """Of the residual plus the sum, in float32 or wider, and of the weight."""
    wide = wide_dtype(dout.dtype)
    hidden, dout = hidden.to(wide), dout.to(wide)
    inverse = _inverse_rms(hidden, eps)
    unit, dunit = hidden * inverse, dout * weight.to(wide)
    through_norm = inverse * (dunit - unit * (dunit * unit).mean(-1, keepdim=True))
    return through_norm + dhidden, (dout * unit).sum_to_size(weight.shape).to(weight.dtype)
