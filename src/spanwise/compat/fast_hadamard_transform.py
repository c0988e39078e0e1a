"""fast-hadamard-transform's calls, on any device. As there, a width is padded with zeros to the next size and cut back.

Unlike there, the gradients of the 20N, 28N and 40N forms use the transpose, as their matrices are not symmetric.
"""

from torch import Tensor
from torch.nn.functional import pad

from spanwise._core.checks import check_scale
from spanwise.compat._paddle_bridge import takes_paddle
from spanwise.hadamard._api import checked_width
from spanwise.hadamard._ops import hadamard_op
from spanwise.hadamard._widths import MAX_WIDTH

__all__ = [
    "hadamard_transform",
    "hadamard_transform_12N",
    "hadamard_transform_20N",
    "hadamard_transform_28N",
    "hadamard_transform_40N",
]


@takes_paddle
def hadamard_transform(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """`scale * x @ H.T` along the last axis, for Sylvester's H, whose size is a power of two."""
    return _transform(x, scale, 1)


@takes_paddle
def hadamard_transform_12N(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """`hadamard_transform` at 12 times a power of two."""
    return _transform(x, scale, 12)


@takes_paddle
def hadamard_transform_20N(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """`hadamard_transform` at 20 times a power of two."""
    return _transform(x, scale, 20)


@takes_paddle
def hadamard_transform_28N(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """`hadamard_transform` at 28 times a power of two."""
    return _transform(x, scale, 28)


@takes_paddle
def hadamard_transform_40N(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """`hadamard_transform` at 40 times a power of two. `spanwise.hadamard` has 20N's matrix at these widths."""
    return _transform(x, scale, 40)


def _transform(x: Tensor, scale: float | Tensor, order: int) -> Tensor:
    width, scale = checked_width(x), _as_number(scale)
    padded = order
    while padded < width:
        padded *= 2
    if padded > MAX_WIDTH:
        most = order << ((MAX_WIDTH // order).bit_length() - 1)
        raise ValueError(
            f"x's last axis has width {width:,}, and must be at most {most:,}: "
            f"the next size, {padded:,}, is over the limit of {MAX_WIDTH:,}"
        )
    if padded == width:
        return hadamard_op(x, order, scale, False, None)
    return hadamard_op(pad(x, (0, padded - width)), order, scale, False, None)[..., :width].contiguous()


def _as_number(scale: float | Tensor) -> float:
    """The original converts a tensor of one element, and QuaRot relies on it."""
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale has shape {list(scale.shape)}, and must be one number")
        if scale.requires_grad:
            raise ValueError("scale requires a gradient, and gets none; detach it, or multiply the result by it")
        scale = scale.item()
    check_scale(scale)
    return float(scale)
