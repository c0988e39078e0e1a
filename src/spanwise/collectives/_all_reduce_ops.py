"""The registered ops `spanwise::all_reduce`, `all_reduce_rms_norm`, and `all_reduce_into` for given outputs."""

from typing import Any

import torch
from torch import Tensor

from spanwise._comm.group import link_for
from spanwise._comm.link import Link
from spanwise._kernels.torch_fp8 import E4M3
from spanwise._runtime.transforms import check_no_tangent
from spanwise.collectives import _norm
from spanwise.collectives._collective_sums import summed
from spanwise.collectives._norm import Norm, Results
from spanwise.collectives._peers import take_path
from spanwise.collectives._staging._protocol import MOST_REDUCED_BYTES
from spanwise.collectives._workspace import Workspace
from spanwise.platform._choice import Needs
from spanwise.platform._target import Target

_WIDEST_NORM = 16384


def _objection(link: Link, x: Tensor, norm: Norm | None) -> str | None:
    if x.dtype == torch.float64:
        return "its sums are in float32, and x is float64"
    if link.world_size > 1 and x.nbytes > MOST_REDUCED_BYTES:
        return f"x has {x.nbytes:,} bytes, and it takes {MOST_REDUCED_BYTES:,}"
    if norm and x.shape[-1] > _WIDEST_NORM:
        return f"its norm takes {_WIDEST_NORM:,} values a token, and x has {x.shape[-1]:,}"
    return None


def _reduce(link: Link, x: Tensor, norm: Norm | None, results: Results, backend: str | None) -> Results:
    """A sum with no norm may come back in a tensor of its own, unless `results` names one."""

    def with_kernels(target: Target, workspace: Workspace | None) -> Results:
        from spanwise.collectives._staging._reduce import launch

        filled = Results(x.new_empty(x.shape)) if norm is None and results.out is None else results
        launch(target, workspace, x, norm, filled)
        return filled

    def with_collectives() -> Results:
        if norm is None:
            total = summed(link, x)
            return Results(total if results.out is None else results.out.copy_(total))
        if link.world_size > 1:
            # The norm keeps its kernel, and so a token its bits, however the sum has travelled.
            return _reduce(Link(), summed(link, x), norm, results, backend)
        _norm.fill(x, norm, results)
        return results

    if not x.numel():
        return results if norm else Results(x.new_empty(x.shape))
    needs = Needs("collectives", x.device, x.dtype)
    return take_path(link, "staging", needs, backend, _objection(link, x, norm), with_kernels, with_collectives)


def _run(x: Tensor, norm: Norm | None, results: Results, group: str, backend: str | None) -> Results:
    link = link_for(group, "x", x)
    link.compare("all_reduce", backend=backend, x=x, has_norm=norm is not None)
    return _reduce(link, x, norm, results, backend)


@torch.library.custom_op("spanwise::all_reduce", mutates_args=())
def all_reduce_op(x: Tensor, group: str, backend: str | None) -> Tensor:
    total = _run(x, None, Results(), group, backend).out
    assert total is not None
    # Autograd lets nobody change an op's result in place if that is a view.
    return total.detach()


@all_reduce_op.register_fake
def _(x: Tensor, group: str, backend: str | None) -> Tensor:
    return x.new_empty(x.shape)


def _save_route(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.route = inputs[-2:]


def _differentiate_sum(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    check_no_tangent(dout)
    return all_reduce_op(dout, *ctx.route), None, None


all_reduce_op.register_autograd(_differentiate_sum, setup_context=_save_route)


@torch.library.custom_op("spanwise::all_reduce_rms_norm", mutates_args=())
def all_reduce_rms_norm_op(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, quantize: bool, group: str, backend: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    """(the normed tokens, the new residual, their scales). Unless they are in FP8, the scales are empty."""
    out, hidden, scales = _allocate(x, residual, weight, eps, quantize)
    results = Results(None, hidden, out, scales) if quantize else Results(out, hidden)
    _run(x, Norm(residual, weight, eps), results, group, backend)
    return out, hidden, scales


@all_reduce_rms_norm_op.register_fake
def _allocate(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, quantize: bool, *route: Any
) -> tuple[Tensor, Tensor, Tensor]:
    scales = x.new_empty((*x.shape[:-1], 1) if quantize else 0, dtype=torch.float32)
    return x.new_empty(x.shape, dtype=E4M3 if quantize else x.dtype), residual.new_empty(x.shape), scales


def _save_hidden(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _save_route(ctx, inputs, output)
    ctx.eps = inputs[3]
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(output[1], inputs[2])


def _differentiate_norm(ctx: Any, dout: Tensor, dhidden: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    check_no_tangent(dout, dhidden)
    hidden, weight = ctx.saved_tensors
    dsum, dweight = _norm.gradients(hidden, weight, ctx.eps, dout, dhidden)
    dx = all_reduce_op(dsum.to(dout.dtype), *ctx.route) if ctx.needs_input_grad[0] else None
    return dx, dsum.to(hidden.dtype), dweight, *(None,) * 4


all_reduce_rms_norm_op.register_autograd(_differentiate_norm, setup_context=_save_hidden)


@torch.library.custom_op("spanwise::all_reduce_into", mutates_args=("out", "residual_out", "values", "scales"))
def all_reduce_into_op(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    scale: Tensor | None,
    weight_bias: float,
    out: Tensor | None,
    residual_out: Tensor | None,
    values: Tensor | None,
    scales: Tensor | None,
    group: str,
    backend: str | None,
) -> None:
    """The fields of `Norm` and `Results`. An output may be the very tensor of an input. It has no gradient."""
    norm = None if residual is None or weight is None else Norm(residual, weight, eps, scale, weight_bias)
    _run(x, norm, Results(out, residual_out, values, scales), group, backend)
