"""The registered ops `spanwise::all_gather_matmul` and `matmul_reduce_scatter`. Each is the other's gradient."""

from typing import Any

import torch
from torch import Tensor

from spanwise._comm.group import link_for
from spanwise._core.dtypes import wide_dtype
from spanwise._runtime.transforms import check_no_tangent
from spanwise.collectives import _collective_matmuls
from spanwise.collectives._peers import take_path
from spanwise.collectives._product import Weights, is_bare
from spanwise.collectives._staging._protocol import SLOT_BYTES
from spanwise.collectives._workspace import Workspace
from spanwise.platform._choice import Needs
from spanwise.platform._target import Target


def _needs(x: Tensor, w: Tensor) -> Needs:
    """Of the two kinds of FP8, fewer GPUs have e4m3."""
    return Needs("collectives", x.device, w.dtype if w.dtype == torch.float8_e4m3fn else x.dtype)


def _objection(x: Tensor, row_bytes: int) -> str | None:
    if x.itemsize > 2:
        return f"its matmuls take bfloat16, float16, int8 and FP8, not {x.dtype}"
    return (
        f"one row needs {row_bytes:,} bytes, and the workspace has {SLOT_BYTES:,}" if row_bytes > SLOT_BYTES else None
    )


def _default(size: int, x: Tensor, x_scale: Tensor | None, weights: Weights, out_dtype: torch.dtype) -> str | None:
    """One rank's bare product leaves a kernel nothing to fuse."""
    return "torch" if size == 1 and is_bare(x, x_scale, weights, out_dtype) else None


@torch.library.custom_op("spanwise::all_gather_matmul", mutates_args=())
def all_gather_matmul_op(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    out_dtype: torch.dtype,
    group: str,
    world_size: int,
    backend: str | None,
    bias_first: bool,
) -> tuple[Tensor, Tensor]:
    link = link_for(group, "x", x)
    link.compare("all_gather_matmul", backend=backend, x=x, x_scale=x_scale)
    weights = Weights(w, w_scale, bias, bias_first)

    def with_collectives() -> tuple[Tensor, Tensor]:
        return _collective_matmuls.gather(link, x, x_scale, weights, out_dtype)

    def with_kernels(target: Target, workspace: Workspace | None) -> tuple[Tensor, Tensor]:
        from spanwise.collectives._staging._gather import launch

        if not len(x):
            return with_collectives()
        out, gathered = launch(target, workspace, x, x_scale, weights, out_dtype)
        return out, gathered if workspace else x.clone(memory_format=torch.contiguous_format)

    needs, objection = _needs(x, w), _objection(x, x.shape[1] * x.itemsize + 32)
    backend = backend or _default(world_size, x, x_scale, weights, out_dtype)
    return take_path(link, "staging", needs, backend, objection, with_kernels, with_collectives)


@all_gather_matmul_op.register_fake
def _(x: Tensor, w: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, out_dtype, _, world_size, _, _ = arguments
    rows = world_size * x.shape[0]
    return x.new_empty(rows, w.shape[1], dtype=out_dtype), x.new_empty(rows, x.shape[1])


@torch.library.custom_op("spanwise::matmul_reduce_scatter", mutates_args=())
def matmul_reduce_scatter_op(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    out_dtype: torch.dtype,
    group: str,
    world_size: int,
    backend: str | None,
    addend: Tensor | None = None,
) -> Tensor:
    """`addend` has the product's shape, and joins it before it is sent. Some ranks may have one and others not."""
    link = link_for(group, "x", x)
    needs, objection = _needs(x, w), _objection(x, 4 * world_size * w.shape[1])
    facts = {"rows": len(x), "n": w.shape[1], "sums": wide_dtype(x.dtype), "suits_kernels": objection is None}
    link.compare("matmul_reduce_scatter", backend=backend, **facts)
    weights = Weights(w, w_scale, bias)

    def with_collectives() -> Tensor:
        return _collective_matmuls.scatter(link, x, x_scale, weights, out_dtype, addend)

    def with_kernels(target: Target, workspace: Workspace | None) -> Tensor:
        from spanwise.collectives._staging import _gather, _scatter

        if not len(x) or not w.shape[1]:
            return x.new_empty(len(x) // world_size, w.shape[1], dtype=out_dtype)
        if workspace is None:
            out = _gather.launch(target, None, x, x_scale, weights, out_dtype)[0]
            return out if addend is None else out.add_(addend)
        return _scatter.launch(target, workspace, x, x_scale, weights, out_dtype, addend)

    backend = backend or _default(world_size, x, x_scale, weights, out_dtype)
    return take_path(link, "staging", needs, backend, objection, with_kernels, with_collectives)


@matmul_reduce_scatter_op.register_fake
def _(x: Tensor, w: Tensor, *arguments: Any) -> Tensor:
    out_dtype, _, world_size = arguments[3:6]
    return x.new_empty(x.shape[0] // world_size, w.shape[1], dtype=out_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """The gathered x is not kept: it is the size that sharding the tokens is meant to avoid."""
    x, w, bias, _, _, _, ctx.group, ctx.world_size, ctx.backend, *_ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, w)


def _bias_gradient(ctx: Any, dout: Tensor) -> Tensor | None:
    return dout.sum(0, dtype=wide_dtype(dout.dtype)).to(ctx.bias_dtype) if ctx.needs_input_grad[2] else None


def _save_gather(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save(ctx, inputs, output)
    ctx.set_materialize_grads(False)


def _differentiate_gather(ctx: Any, dout: Tensor | None, dgathered: Tensor | None) -> tuple[Tensor | None, ...]:
    """What is sent cannot depend on which of the two results a rank has used."""
    check_no_tangent(dout, dgathered)
    (x, w), ranks = ctx.saved_tensors, (ctx.group, ctx.world_size, ctx.backend)
    dx = dw = dbias = None
    if dout is None:
        dproduct, w = x.new_empty(ctx.world_size * x.shape[0], 0), w[:, :0]
    else:
        dproduct, dbias = dout.to(x.dtype), _bias_gradient(ctx, dout)
    if ctx.needs_input_grad[0]:
        dx = matmul_reduce_scatter_op(dproduct, w.T, None, None, None, x.dtype, *ranks, dgathered)
    if ctx.needs_input_grad[1]:
        _, gathered = all_gather_matmul_op(x, w[:, :0], None, None, None, x.dtype, *ranks, False)
        dw = None if dout is None else gathered.T @ dproduct
    return dx, dw, dbias, *(None,) * 7


def _differentiate_scatter(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    check_no_tangent(dout)
    (x, w), ranks = ctx.saved_tensors, (ctx.group, ctx.world_size, ctx.backend)
    dx, gathered = all_gather_matmul_op(dout.to(x.dtype), w.T, None, None, None, x.dtype, *ranks, False)
    dw = x.T @ gathered if ctx.needs_input_grad[1] else None
    return dx, dw, _bias_gradient(ctx, dout), *(None,) * 6, gathered if any(ctx.needs_input_grad[9:]) else None


all_gather_matmul_op.register_autograd(_differentiate_gather, setup_context=_save_gather)
matmul_reduce_scatter_op.register_autograd(_differentiate_scatter, setup_context=_save)
