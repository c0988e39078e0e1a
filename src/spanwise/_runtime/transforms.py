"""What the registered ops need under `torch.func`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from spanwise._runtime import torch_private
from spanwise._runtime.torch_private import GRAD, JVP, may_have_tangents


def is_differentiating() -> bool:
    """Whether a transform such as `torch.func.grad` may be under way. Those refuse a registered op's own gradient."""
    if torch.compiler.is_compiling():
        return False
    if torch_private.without_transforms is not None:
        torch_private.without_transforms.warn("its slower path for torch.func in every call")
        return True
    kinds = torch_private.transforms()
    return GRAD in kinds or JVP in kinds


def has_tangent(x: Tensor) -> bool:
    """In forward mode. Each transform wraps a tensor once more, and hides the tangents of those outside it."""
    if torch.compiler.is_compiling():
        return forward_ad.unpack_dual(x).tangent is not None
    if torch_private.without_unwrapping is not None:
        if _is_in_forward_mode():
            raise RuntimeError(torch_private.without_unwrapping.refusal("a call in forward mode"))
        return False
    if not (kinds := torch_private.transforms()):
        return forward_ad.unpack_dual(x).tangent is not None
    if kinds[-1] == JVP and forward_ad.unpack_dual(x).tangent is not None:
        return True
    suspended, unwrap = torch_private.outside_transform()
    with suspended:
        return has_tangent(unwrap(x))


def _is_in_forward_mode() -> bool:
    """By public names alone: outside a dual level, a tensor is its own primal."""
    probe = torch.empty(0, device="cpu")
    return forward_ad.unpack_dual(probe).primal is not probe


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
    op: Callable[..., Any], size: int, mapped: tuple[int | None, ...], inputs: tuple[Any, ...]
) -> tuple[Any, int]:
    """A rule for `vmap` that serves any op, with one call for each sample."""
    pairs = list(zip(inputs, mapped, strict=True))
    results = [op(*(x if axis is None else x.select(axis, i) for x, axis in pairs)) for i in range(size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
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
