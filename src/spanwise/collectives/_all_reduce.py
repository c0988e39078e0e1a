"""The public all-reduces, which check their arguments."""

import math
from typing import Any, Literal, overload

from torch import Tensor

from spanwise._comm.group import compare_calls, needs_gradient, ranks_of
from spanwise._core.checks import check_are_tensors, check_dtype, check_layout, check_number, check_on_one_device
from spanwise._core.dtypes import FLOATS, wide_dtype
from spanwise.collectives._all_reduce_ops import all_reduce_op, all_reduce_rms_norm_op
from spanwise.platform._choice import BackendName, check_backend


def all_reduce(x: Tensor, group: Any, *, backend: BackendName | None = None) -> Tensor:
    """The sum of the ranks' x, as a new tensor. It is taken in float32 and in rank order, and rounded once.

    Args:
        x: a float tensor, of the same shape on every rank.
        group: a process group, a 1-D `DeviceMesh`, or None for one rank.
        backend: "triton" for a kernel over peer memory, or "torch" for `torch.distributed`. All ranks name the same.
    """
    check_backend(backend, "collectives")
    ranks = ranks_of(group)
    check_are_tensors(x=x)
    check_dtype("x", x, FLOATS)
    compare_calls(ranks, "all_reduce", "x", x, lambda: {"backward": needs_gradient(x)})
    return all_reduce_op(x, ranks.name, backend)


@overload
def all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, group: Any, *, quantize: Literal[False] = False, **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, group: Any, *, quantize: Literal[True], **options: Any
) -> tuple[tuple[Tensor, Tensor], Tensor]: ...
def all_reduce_rms_norm(  # type: ignore[misc]
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    group: Any,
    *,
    eps: float = 1e-6,
    quantize: bool = False,
    backend: BackendName | None = None,
) -> tuple[Tensor | tuple[Tensor, Tensor], Tensor]:
    """`hidden = residual + all_reduce(x, group)`, and its RMSNorm along the last axis, in one kernel.

    Args:
        x: [..., width].
        residual: x's shape, in its dtype or float32. `hidden` has this dtype.
        weight: [width], of any float dtype.
        eps: is added to the mean square.
        quantize: round the normed tokens to FP8, each under the scale `max(largest magnitude, 1e-4) / 448`.
        backend: as in `all_reduce`.

    Returns:
        (normed, hidden). `normed` has x's dtype, or with `quantize` is (e4m3 values, float32 scales [..., 1]).
    """
    check_backend(backend, "collectives")
    ranks = ranks_of(group)
    eps = check_norm(eps, x=x, residual=residual, weight=weight)
    if quantize and needs_gradient(x, residual, weight):
        raise ValueError("an input requires a gradient, and FP8 has none; call under torch.no_grad(), or detach it")
    compare_calls(ranks, "all_reduce_rms_norm", "x", x, lambda: {"backward": needs_gradient(x)})
    out, hidden, scales = all_reduce_rms_norm_op(x, residual, weight, eps, bool(quantize), ranks.name, backend)
    return (out, scales) if quantize else out, hidden


def check_norm(eps: Any, **tensors: Any) -> float:
    """Takes x, the residual and the weight, under the caller's names for them."""
    check_on_one_device(**tensors)
    (x_name, x), (residual_name, residual), (weight_name, weight) = tensors.items()
    check_dtype(x_name, x, FLOATS)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"{x_name} has shape {list(x.shape)}, and must be [..., width], with a width of at least 1")
    check_dtype(residual_name, residual, tuple(dict.fromkeys((x.dtype, wide_dtype(x.dtype)))))
    if residual.shape != x.shape:
        raise ValueError(f"{residual_name} has shape {list(residual.shape)}, and must have {x_name}'s {list(x.shape)}")
    check_layout(weight_name, weight, FLOATS, width=x.shape[-1])
    if not 0 <= check_number("eps", eps) < math.inf:
        raise ValueError(f"eps is {eps}, and must be finite and at least 0")
    return float(eps)
