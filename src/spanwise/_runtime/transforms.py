"""What the registered ops need under `torch.func`, whose workings have only private names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack, get_unwrapped, maybe_get_level
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad

from spanwise._runtime.torch_private import may_have_tangents


def is_differentiating() -> bool:
    """Whether a transform such as `torch.func.grad` is under way. Those refuse a registered op's own gradient."""
    if torch.compiler.is_compiling():
        return False
    return any(level.key() in (TransformType.Grad, TransformType.Jvp) for level in get_interpreter_stack() or ())


def has_tangent(x: Tensor) -> bool:
    """In forward mode. Each transform wraps a tensor once more, and hides the tangents of those outside it."""
    if torch.compiler.is_compiling() or not get_interpreter_stack():
        return forward_ad.unpack_dual(x).tangent is not None
    innermost = retrieve_current_functorch_interpreter()
    if innermost.key() == TransformType.Jvp and forward_ad.unpack_dual(x).tangent is not None:
        return True
    with innermost.lower():
        return has_tangent(get_unwrapped(x) if maybe_get_level(x) == innermost.level() else x)


def transformable(op: Callable[..., Any], save: Callable[..., None], differentiate: Callable[..., Any]) -> Any:
    """An op with its gradient, in the form that `torch.func` takes. Its tensors are not in lists."""

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        setup_context, backward = staticmethod(save), staticmethod(differentiate)

        @staticmethod
        def forward(*inputs: Any) -> Any:
            return op(*inputs)

    return Transformable.apply


def fold(x: Tensor | None, mapped: int | None, axis: int, size: int) -> Any:
    """Lays the `size` samples of a `vmap` side by side along the heads, which are a sample's `axis`.

    Not along the batch, over which a sink's gradient is summed. A tensor that is not `mapped` is repeated.
    """
    if x is None:
        return None
    x = x.expand(size, *x.shape) if mapped is None else x.movedim(mapped, 0)
    return x.movedim(0, axis).flatten(axis, axis + 1)


def unfold(results: tuple[Tensor, ...], axes: tuple[int, ...], size: int) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Undoes `fold`, and gives what a rule for `vmap` returns."""
    return tuple(x.unflatten(axis, (size, -1)) for x, axis in zip(results, axes, strict=True)), axes


def sample_by_sample(
    op: Callable[..., tuple[Tensor, ...]], size: int, mapped: tuple[int | None, ...], inputs: tuple[Any, ...]
) -> tuple[tuple[Tensor, ...], int]:
    """A rule for `vmap` that serves any op, with one call for each sample."""
    pairs = list(zip(inputs, mapped, strict=True))
    results = [op(*(x if axis is None else x.select(axis, i) for x, axis in pairs)) for i in range(size)]
    return tuple(map(torch.stack, zip(*results, strict=True))), 0


def refuse_tangent(name: str, x: Tensor) -> None:
    """PyTorch would give a registered op's output a tangent of 0, with no error."""
    if (torch.compiler.is_compiling() or may_have_tangents()) and has_tangent(x):
        raise TypeError(f"{name} has a forward-mode tangent, but only reverse-mode derivatives are supported")


def check_no_tangent(*gradients: Tensor | None) -> None:
    """For a backward that calls a registered op. Its gradients have tangents if the loss had one."""
    for gradient in gradients:
        if gradient is not None:
            refuse_tangent("the output's gradient", gradient)
