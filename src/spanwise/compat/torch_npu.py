"""torch_npu's all-gather matmul, on any device."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from spanwise._comm.group import find_group, ranks_of
from spanwise._core.checks import check_layout, check_on_one_device
from spanwise._core.dtypes import FLOATS
from spanwise.collectives._matmul import gather_and_multiply
from spanwise.compat._paddle_bridge import takes_paddle
from spanwise.compat._paddle_groups import as_torch_group

__all__ = ["npu_all_gather_base_mm"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _takes_input(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """torch_npu has renamed its first argument from `x1` to `input`, and programs use both."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if "input" in kwargs:
            if args or "x1" in kwargs:
                raise TypeError("input is another name for x1; give only one of them")
            kwargs["x1"] = kwargs.pop("input")
        return function(*args, **kwargs)

    return call


@_takes_input
@takes_paddle
def npu_all_gather_base_mm(
    x1: Tensor,
    x2: Tensor,
    hcom: Any,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`(gathered(x1) @ x2 + bias) * gathered(x1_scale) * x2_scale`, and the gathered x1. The bias precedes the scales.

    Args:
        x1: [m, k], a float, or int8. It may also be given as `input`.
        x2: [k, n], in x1's dtype.
        hcom: a process group, its `group_name`, its HCCL communicator's name, or a Paddle group.
        bias: [n], a float, or int32 with int8. torch_npu itself supports only zeros.
        x1_scale: float32 [m, 1], with int8 only.
        x2_scale: [1, n], float32 or the int64 of `npu_trans_quant_param`. int8 needs it, and nothing else takes it.
        gather_output: if False, the second result has shape (0,).
        output_dtype: by default x1's, or for int8 bfloat16, or with an int64 `x2_scale` float16.
        comm_mode: "ai_cpu" for `torch.distributed`, or "aiv" for the default path. The results are the same.
    """
    group = find_group("hcom", hcom) if isinstance(hcom, str) else as_torch_group(hcom)
    if (size := ranks_of(group).size) != world_size:
        raise ValueError(f"world_size is {world_size}, but hcom's group has {size} rank(s)")
    for name, value in (("gather_index", gather_index), ("comm_turn", comm_turn)):
        if value != 0:
            raise ValueError(f"{name} is {value}, and must be 0")
    if comm_mode not in (None, "ai_cpu", "aiv"):
        raise ValueError(f"comm_mode is {comm_mode!r}, and must be None, 'ai_cpu' or 'aiv'")
    if isinstance(x2_scale, Tensor) and x2_scale.dtype == torch.int64:
        # Its low word is the float32. The high one has an offset, which applies only to an int8 output.
        x2_scale, output_dtype = x2_scale.int().view(torch.float32), output_dtype or torch.float16
    _check_tensors(x1, x2, bias, x1_scale, x2_scale)
    if output_dtype is not None and output_dtype not in FLOATS:
        raise TypeError(f"output_dtype is {output_dtype}, and must be a float dtype")
    options = (bias, x1_scale, x2_scale, output_dtype, "torch" if comm_mode == "ai_cpu" else None)
    out, gathered = gather_and_multiply(x1, x2, group, *options, bias_first=True)
    return out, gathered if gather_output else gathered.new_empty(0)


def _check_tensors(x1: Any, x2: Any, bias: Any, x1_scale: Any, x2_scale: Any) -> None:
    """The call beneath would find most of these faults, but under its own names."""
    options = {"bias": bias, "x1_scale": x1_scale, "x2_scale": x2_scale}
    check_on_one_device(x1=x1, x2=x2, **{name: x for name, x in options.items() if x is not None})
    check_layout("x1", x1, (*FLOATS, torch.int8), m=None, k=None)
    check_layout("x2", x2, (x1.dtype,), k=x1.shape[1], n=None)
    if x1.dtype == torch.int8 and x2_scale is None:
        raise ValueError("x1 is int8, which needs x2_scale")
    for name, scale, rows, columns in (("x1_scale", x1_scale, len(x1), 1), ("x2_scale", x2_scale, 1, x2.shape[1])):
        if scale is not None:
            if x1.dtype != torch.int8:
                raise ValueError(f"{name} is for int8, and x1 is {x1.dtype}")
            check_layout(name, scale, (torch.float32,), rows=rows, columns=columns)
