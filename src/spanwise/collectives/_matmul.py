"""The public matmuls across ranks: they check their arguments, and hand matrices to the registered ops."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from spanwise._comm.group import compare_calls, needs_gradient, ranks_of
from spanwise._core.checks import check_dtype, check_layout, check_on_one_device
from spanwise._core.dtypes import FLOATS, autocast_dtype
from spanwise.collectives._matmul_ops import all_gather_matmul_op, matmul_reduce_scatter_op
from spanwise.collectives._product import FP8, MOST_INT8_TERMS, QUANTIZED
from spanwise.platform._choice import BackendName, check_backend


@overload
def all_gather_matmul(
    x: Tensor, w: Tensor, group: Any, *, return_gathered: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def all_gather_matmul(
    x: Tensor, w: Tensor, group: Any, *, return_gathered: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def all_gather_matmul(  # type: ignore[misc]
    x: Tensor,
    w: Tensor,
    group: Any,
    *,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_gathered: bool = False,
    backend: BackendName | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Joins the ranks' x along axis 0, and computes `x @ w * x_scale * w_scale + bias` with this rank's weights.

    Args:
        x: [m, ..., k], a float, int8 or FP8, of the same shape on every rank.
        w: [k, n], in x's dtype. The two kinds of FP8 may be mixed.
        group: a process group, a 1-D `DeviceMesh`, or None for one rank.
        bias: [n], a float.
        x_scale: float32 [m, ..., 1]. It travels with x.
        w_scale: float32 [1, n].
        out_dtype: by default x's, or bfloat16 for int8 and FP8.
        return_gathered: also return the joined x.
        backend: "triton" for kernels over peer memory, or "torch" for `torch.distributed`. All ranks name the same.

    Returns:
        [ranks * m, ..., n].
    """
    out, gathered = gather_and_multiply(x, w, group, bias, x_scale, w_scale, out_dtype, backend)
    return (out, gathered) if return_gathered else out


def gather_and_multiply(
    x: Any,
    w: Any,
    group: Any,
    bias: Any,
    x_scale: Any,
    w_scale: Any,
    out_dtype: Any,
    backend: Any,
    *,
    bias_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """With `bias_first` the bias is added before the scales, and beside int8 it may be int32."""
    check_backend(backend, "collectives")
    ranks = ranks_of(group)
    x, arguments = _prepare(x, w, bias, x_scale, w_scale, out_dtype, bias_first)
    # Each of these gradients has a transfer of its own.
    compare_calls(ranks, "all_gather_matmul", "x", x, lambda: {"dx": needs_gradient(x), "dw": needs_gradient(w)})
    out, gathered = all_gather_matmul_op(*arguments, ranks.name, ranks.size, backend, bias_first)
    leading = (ranks.size * x.shape[0], *x.shape[1:-1])
    return out.view(*leading, w.shape[1]), gathered.view(*leading, x.shape[-1])


def matmul_reduce_scatter(
    x: Tensor,
    w: Tensor,
    group: Any,
    *,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: BackendName | None = None,
) -> Tensor:
    """Sums `x @ w * x_scale * w_scale` over the ranks, and gives each its block of axis 0, plus its `bias`.

    x is [ranks * m, ..., k], where k may differ between ranks, and the result is [m, ..., n]. See `all_gather_matmul`.
    """
    check_backend(backend, "collectives")
    ranks = ranks_of(group)
    x, arguments = _prepare(x, w, bias, x_scale, w_scale, out_dtype)
    if x.shape[0] % ranks.size:
        raise ValueError(f"x has shape {list(x.shape)}, and the group's {ranks.size} ranks must divide its axis 0")
    compare_calls(ranks, "matmul_reduce_scatter", "x", x, lambda: {"backward": needs_gradient(x, w, bias)})
    out: Tensor = matmul_reduce_scatter_op(*arguments, ranks.name, ranks.size, backend)
    return out.view(x.shape[0] // ranks.size, *x.shape[1:-1], w.shape[1])


def _prepare(
    x: Any, w: Any, bias: Any, x_scale: Any, w_scale: Any, out_dtype: Any, bias_first: bool = False
) -> tuple[Tensor, tuple[Any, ...]]:
    """Returns x as it will be multiplied, and the arguments that both ops share."""
    options = {"bias": bias, "x_scale": x_scale, "w_scale": w_scale}
    tensors = {"x": x, "w": w} | {name: tensor for name, tensor in options.items() if tensor is not None}
    check_on_one_device(**tensors)
    check_dtype("x", x, FLOATS + QUANTIZED)
    if (dtype := autocast_dtype(x)) is not None and x.dtype in FLOATS and w.dtype in FLOATS:
        x, w = x.to(dtype), w.to(dtype)
    if x.ndim < 2:
        raise ValueError(f"x has shape {list(x.shape)}, and must be [m, ..., k]")
    check_layout("w", w, FP8 if x.dtype in FP8 else (x.dtype,), k=x.shape[-1], n=None)
    if x.dtype == torch.int8 and len(w) > MOST_INT8_TERMS:
        raise ValueError(f"w has {len(w):,} rows, and an int32 holds the sum of at most {MOST_INT8_TERMS:,} products")
    if bias is not None:
        check_layout("bias", bias, FLOATS + (torch.int32,) * (bias_first and x.dtype == torch.int8), n=w.shape[1])
    for name, shape in (("x_scale", [*x.shape[:-1], 1]), ("w_scale", [1, w.shape[1]])):
        if name in tensors:
            check_dtype(name, tensors[name], (torch.float32,))
            if list(tensors[name].shape) != shape:
                raise ValueError(f"{name} has shape {list(tensors[name].shape)}, and must be {shape}")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype}, and must be bfloat16, float16, float32 or float64")
    if torch.is_grad_enabled() and (x.dtype in QUANTIZED or x_scale is not None or w_scale is not None):
        for name, tensor in tensors.items():
            if tensor.requires_grad:
                raise ValueError(
                    f"{name} requires a gradient, and a quantised or scaled product has none; "
                    "call under torch.no_grad(), or detach it"
                )
    out_dtype = out_dtype or (torch.bfloat16 if x.dtype in QUANTIZED else x.dtype)
    return x, (x.flatten(0, -2), w, bias, None if x_scale is None else x_scale.flatten(0, -2), w_scale, out_dtype)
