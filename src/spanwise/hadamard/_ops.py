"""The registered ops `spanwise::hadamard` and `hadamard_quantize`. They allocate, and a back end fills."""

from typing import Any

import torch
from torch import Tensor

from spanwise._runtime.device import made_current
from spanwise._runtime.transforms import check_no_tangent
from spanwise.hadamard import _torch
from spanwise.hadamard._problem import Rotation
from spanwise.platform._choice import BackendName, Needs, portable_refusal, register, serve, target_for

register("hadamard", {"triton": portable_refusal})


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _fill(call: str, x: Tensor, requested: str | None, *arguments: Any) -> None:
    """Makes a back end's `transform` or `quantize` call."""

    def run(backend: BackendName) -> None:
        if not x.numel():
            return
        if target := target_for(backend, x.device):
            from spanwise.hadamard import _triton

            with made_current(x.device):
                getattr(_triton, call)(target, _as_rows(x), *arguments)
        else:
            getattr(_torch, call)(_as_rows(x), *arguments)

    serve(Needs("hadamard", x.device, x.dtype, x.shape[-1]), requested, run)


@torch.library.custom_op("spanwise::hadamard", mutates_args=())
def hadamard_op(x: Tensor, order: int, scale: float, transposed: bool, backend: str | None) -> Tensor:
    """Applies a `Rotation` along the last axis."""
    out = x.new_empty(x.shape)
    _fill("transform", x, backend, Rotation(order, scale, transposed), _as_rows(out))
    return out


@hadamard_op.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.rotation, ctx.backend = Rotation(*inputs[1:4]), inputs[4]


def _differentiate(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    """The op is linear and is its own gradient, so derivatives of every order follow."""
    check_no_tangent(dout)
    order, scale, transposed = ctx.rotation
    return hadamard_op(dout, order, scale, not transposed, ctx.backend), None, None, None, None


hadamard_op.register_autograd(_differentiate, setup_context=_save)


def _allocate_quantized(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    scales = x.new_empty((*x.shape[:-1], x.shape[-1] // block), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales


@torch.library.custom_op("spanwise::hadamard_quantize", mutates_args=())
def quantize_op(
    x: Tensor, order: int, scale: float, block: int, power_of_two: bool, backend: str | None
) -> tuple[Tensor, Tensor]:
    values, scales = _allocate_quantized(x, block)
    _fill("quantize", x, backend, Rotation(order, scale, False), power_of_two, _as_rows(values), _as_rows(scales))
    return values, scales


@quantize_op.register_fake
def _(x: Tensor, order: int, scale: float, block: int, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _allocate_quantized(x, block)
