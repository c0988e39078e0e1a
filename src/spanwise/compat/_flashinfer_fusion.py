"""FlashInfer's `allreduce_fusion`: it picks out the tensors that a pattern uses, and checks them."""

import math
from typing import Any

import torch
from torch import Tensor

from spanwise._comm.group import needs_gradient
from spanwise._core.checks import check_layout, check_number, check_on_one_device
from spanwise._core.dtypes import FLOATS
from spanwise._kernels.torch_fp8 import BYTE_TYPES, E4M3
from spanwise.collectives._all_reduce import check_norm
from spanwise.collectives._all_reduce_ops import all_reduce_into_op
from spanwise.collectives._norm import Norm, Results
from spanwise.collectives._staging._protocol import MOST_REDUCED_BYTES
from spanwise.compat._flashinfer_patterns import steps_of
from spanwise.compat._flashinfer_scales import check_mx, check_packed, fill_mx, fill_packed
from spanwise.compat._flashinfer_workspace import AllReduceFusionWorkspace, constant
from spanwise.compat._paddle_bridge import takes_paddle


@takes_paddle
def allreduce_fusion(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    pattern: int,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    residual_in: Tensor | None = None,
    rms_gamma: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale_factor: Tensor | float | None = None,
    layout_code: int | None = None,
    use_oneshot: bool | None = None,
    fp32_acc: bool = False,
    moe_reduction_device_num_experts: int | None = None,
    moe_reduction_scale_input: Tensor | None = None,
    moe_reduction_active_experts_token_input: Tensor | None = None,
    moe_reduction_token_input: Tensor | None = None,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    expert_scale_factor: Tensor | None = None,
    shared_expert_output: Tensor | None = None,
    block_quant_group_size: int | None = None,
    weight_bias: float = 0.0,
    *,
    moe_finalize_backend: str = "trtllm",
) -> Tensor:
    """Sums the ranks' `input`. As `pattern` says, it then adds a residual, applies RMSNorm and rounds to FP8.

    An output may be the very tensor of an input. What the pattern does not use is ignored, and so are the arguments
    for MoE, PDL, the number of shots and `fp32_acc`.

    Args:
        input: [tokens, hidden], a float.
        pattern: one of `AllReduceFusionPattern`'s, without FP4 or MoE.
        output: for the sum, in `kAllReduce` only.
        residual_out: for the sum plus `residual_in`.
        norm_out: for the RMSNorm of that, times `rms_gamma + weight_bias`.
        quant_out: for the norm in e4m3.
        scale_out: for its scales, in the patterns that compute them.
        scale_factor: what the others divide the norm by: a number, a tensor of one element, or None for 1.

    Returns:
        The pattern's last result, which is allocated if it was not given. As in FlashInfer, on a "trtllm" workspace
        the patterns 4, 9 and 11 return `norm_out`.
    """
    steps = steps_of(pattern)
    _check_workspace(workspace)
    _check_tensor("input", input, input)
    check_layout("input", input, FLOATS, tokens=None, hidden=None)
    if not steps.has_norm:
        output = _output("output", output, input, input.dtype)
        _reduce(workspace, input, None, Results(output))
        return output

    norm = _norm(input, residual_in, rms_gamma, rms_eps, weight_bias)
    if residual_out is not None:
        _output("residual_out", residual_out, input, norm.residual.dtype)
    if steps.scaling is None:
        norm_out = _output("norm_out", norm_out, input, input.dtype)
        _reduce(workspace, input, norm, Results(norm_out, residual_out))
        return norm_out

    normed = _output("norm_out", norm_out, input, input.dtype) if steps.writes_norm else None
    quant_out, values = _fp8_output(quant_out, input, may_be_wide=steps.scaling == "fixed")
    if steps.scaling == "fixed":
        norm = norm._replace(scale=_fixed_scale(workspace, scale_factor, input))
        # A wider tensor is filled from its front, where an input may have tokens that are yet to be read.
        filled = values if quant_out.dtype in BYTE_TYPES else torch.empty_like(values)
        _reduce(workspace, input, norm, Results(normed, residual_out, filled))
        if filled is not values:
            values.copy_(filled)
    elif steps.scaling == "token":
        scales = _check_tensor("scale_out", scale_out, input)
        check_layout("scale_out", scales, (torch.float32,), tokens=len(input), scales=1)
        _reduce(workspace, input, norm, Results(normed, residual_out, values, scales))
    else:
        scales = _check_tensor("scale_out", scale_out, input)
        is_mx = steps.scaling == "mx"
        check, fill = (check_mx, fill_mx) if is_mx else (check_packed, fill_packed)
        option: Any = layout_code if is_mx else block_quant_group_size
        check(input, scales, option)
        unrounded = input.new_empty(input.shape) if normed is None else normed
        _reduce(workspace, input, norm, Results(unrounded, residual_out))
        fill(unrounded, values, scales, option)
    return normed if normed is not None and workspace.backend == "trtllm" and steps.scaling != "mx" else quant_out


def _reduce(workspace: AllReduceFusionWorkspace, x: Tensor, norm: Norm | None, results: Results) -> None:
    residual, weight, *options = norm or (None, None, 0.0, None, 0.0)
    parts: list[tuple[Tensor | None, ...]] = [(x, residual, *results)]
    # vLLM passes its gloo group. A message too large for the kernel would go through the host, and break a capture.
    if workspace._is_on_gloo and x.numel() * x.element_size() > MOST_REDUCED_BYTES:
        step = max(MOST_REDUCED_BYTES // (x.shape[1] * x.element_size()), 1)
        parts = [
            tuple(None if each is None else each[first : first + step] for each in parts[0])
            for first in range(0, len(x), step)
        ]
    for tokens, residuals, *outputs in parts:
        all_reduce_into_op(tokens, residuals, weight, *options, *outputs, workspace._group_name, None)


def _check_workspace(workspace: Any) -> None:
    if not isinstance(workspace, AllReduceFusionWorkspace):
        kind = type(workspace).__name__
        raise TypeError(f"workspace is a {kind}, and must come from Spanwise's create_allreduce_fusion_workspace")
    if workspace._is_destroyed:
        raise ValueError("workspace has been destroyed; create another")


def _check_tensor(name: str, x: Tensor | None, input: Tensor) -> Tensor:
    if x is None:
        raise ValueError(f"{name} is None, and this pattern needs it")
    check_on_one_device(**{"input": input, name: x})
    if needs_gradient(x):
        raise ValueError(
            f"{name} requires a gradient, which this call has not. Call under no_grad, "
            "or use spanwise.all_reduce or all_reduce_rms_norm, which are differentiable"
        )
    return x


def _output(name: str, x: Tensor | None, input: Tensor, *dtypes: torch.dtype) -> Tensor:
    """The given tensor, checked, or else a new one of the first dtype."""
    if x is None:
        return input.new_empty(input.shape, dtype=dtypes[0])
    check_layout(name, _check_tensor(name, x, input), dtypes, tokens=len(input), hidden=input.shape[1])
    return x


def _fp8_output(quant_out: Tensor | None, input: Tensor, *, may_be_wide: bool) -> tuple[Tensor, Tensor]:
    """(the caller's tensor, its memory as e4m3). Under a fixed scale FlashInfer fills a wider one from the front."""
    quant_out = _output("quant_out", quant_out, input, *reversed(BYTE_TYPES), *((input.dtype,) if may_be_wide else ()))
    if quant_out.dtype in BYTE_TYPES:
        return quant_out, quant_out.view(E4M3)
    if not quant_out.is_contiguous():
        raise ValueError(f"quant_out is {quant_out.dtype}, which must be contiguous to be filled with bytes")
    return quant_out, quant_out.view(-1).view(E4M3)[: input.numel()].view(input.shape)


def _norm(input: Tensor, residual: Any, gamma: Any, eps: Any, bias: Any) -> Norm:
    residual, gamma = _check_tensor("residual_in", residual, input), _check_tensor("rms_gamma", gamma, input)
    eps = check_norm(eps, input=input, residual_in=residual, rms_gamma=gamma)
    if not math.isfinite(check_number("weight_bias", bias)):
        raise ValueError(f"weight_bias is {bias}, and must be finite")
    return Norm(residual, gamma, eps, weight_bias=float(bias))


def _fixed_scale(workspace: AllReduceFusionWorkspace, scale: Any, input: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        if _check_tensor("scale_factor", scale, input).numel() != 1:
            raise ValueError(f"scale_factor has shape {list(scale.shape)}, and must have one element")
        return scale.float()
    scale = 1.0 if scale is None else check_number("scale_factor", scale)
    if not 0 < abs(scale) < math.inf:
        raise ValueError(f"scale_factor is {scale}, and must be finite and not 0")
    return constant(workspace, scale, input)
