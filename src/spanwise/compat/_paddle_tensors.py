"""Runs a torch function on Paddle's tensors, in Paddle's stream and autograd. Imported when such a tensor arrives."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import paddle
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from spanwise._runtime.device import is_capturing
from spanwise.compat._paddle_bridge import real_torch


def _to_torch(name: str, x: Any) -> Tensor:
    if x.is_dist() or x.is_sparse():
        raise TypeError(f"{name} is a sparse or auto-parallel tensor; pass a dense one, with this rank's values")
    if not x.is_dense() or (x.size and not x._is_initialized()):
        raise ValueError(f"{name} has no memory: it was never filled, or has been released")
    if not (x.place.is_cpu_place() or x.place.is_gpu_place()):
        raise ValueError(f"{name} is on {x.place}, and must be on a CPU or a GPU to be shared with torch")
    # torch has no negative strides, which Paddle gives to `x[::-1]`.
    return from_dlpack(paddle.to_dlpack(x.detach().contiguous() if min(x.strides, default=0) < 0 else x))


def _to_paddle(x: Any) -> Any:
    # A bare capsule, here and above, so that neither side waits for the other: they share one stream.
    return paddle.from_dlpack(to_dlpack(x.detach())) if isinstance(x, Tensor) else x


@contextlib.contextmanager
def _in_paddles_stream(device: torch.device) -> Iterator[None]:
    """One stream orders the kernels of both frameworks, and also each allocator's reuse of what the other has read."""
    if device.type == "cpu":
        yield
        return
    _, handle = paddle.device.current_stream(f"gpu:{device.index}").__cuda_stream__()
    stream = torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        if is_capturing():
            raise ValueError("Paddle's CUDA graph would not hold the memory that torch allocates; call outside capture")
        yield


def _paddles_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if not paddle.is_autocast_enabled():
        return contextlib.nullcontext()
    return torch.autocast(device.type, getattr(torch, paddle.get_autocast_dtype()))


class _Shared(NamedTuple):
    """Memory that both frameworks see, each with its own count of the changes to it."""

    name: str
    ours: Tensor
    theirs: Any
    """Detached: it shares its source's count, and does not keep Paddle's graph alive."""
    version: int


def _share(name: str, ours: Tensor, theirs: Any) -> _Shared:
    return _Shared(name, ours, theirs.detach(), theirs.inplace_version)


class _Call(NamedTuple):
    """A finished call, with torch's graph of it."""

    name: str
    device: torch.device
    inputs: list[_Shared]
    outputs: list[Tensor]


class _Node(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Stands for a call's whole torch graph in Paddle's."""

    @staticmethod
    def forward(ctx: Any, call: _Call, has_run: list[bool], *inputs: Any) -> tuple[Any, ...]:
        outputs = tuple(map(_to_paddle, call.outputs))
        ctx.call, ctx.has_run = call, has_run
        ctx.shared = [*call.inputs, *(_share("a result", *pair) for pair in zip(call.outputs, outputs, strict=True))]
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        call: _Call = ctx.call
        if paddle.is_grad_enabled():
            raise NotImplementedError(f"{call.name} has first derivatives only in Paddle; use create_graph=False")
        with real_torch, _in_paddles_stream(call.device):
            found = _differentiate(call, ctx.shared, grads)
            # Paddle adds later gradients to these in place.
            returned = tuple(None if grad is None else _to_paddle(grad.contiguous()) for grad in found)
        ctx.has_run.append(True)
        return returned


def _differentiate(call: _Call, shared: list[_Shared], grads: Sequence[Any]) -> Sequence[Tensor | None]:
    # torch knows which tensors its backward reads, so it is told of the changes, and decides whether they matter.
    changed = [each for each in shared if each.theirs.inplace_version != each.version]
    torch.autograd.graph.increment_version([each.ours for each in changed])
    used = [index for index, grad in enumerate(grads) if grad is not None]
    try:
        return torch.autograd.grad(
            [call.outputs[index] for index in used],
            [each.ours for each in call.inputs if each.ours.requires_grad],
            [_to_torch("a gradient", grads[index]) for index in used],
            allow_unused=True,
        )
    except RuntimeError as error:
        if not changed or "inplace operation" not in str(error):
            raise
        raise RuntimeError(
            f"{' and '.join(each.name for each in changed)} of {call.name} changed in place before the backward, "
            "which needs the old values; change a clone instead"
        ) from None


def _attach(call: _Call, sources: Sequence[Any]) -> Sequence[Any]:
    """The call's outputs as Paddle tensors, whose gradients reach `sources`."""
    has_run: list[bool] = []

    def refuse_second_backward(grad: Any, name: str = call.name) -> None:
        # Paddle frees a PyLayer in its first backward, whatever `retain_graph` says, and would crash in a second.
        if has_run:
            raise RuntimeError(f"Paddle can go backward through {name} only once; add the losses up, or call it again")

    outputs = _Node.apply(call, has_run, *sources)
    for x in outputs:
        x.register_hook(refuse_second_backward)
    return outputs


@functools.cache
def _parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def call_from_paddle(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given, names = [*args, *kwargs.values()], _parameter_names(function)
    names = [*(names[index] if index < len(names) else f"argument {index}" for index in range(len(args))), *kwargs]
    values, inputs, sources = list(given), [], []
    with torch.inference_mode(False), torch.set_grad_enabled(paddle.is_grad_enabled()):
        for index, (name, x) in enumerate(zip(names, given, strict=True)):
            if isinstance(x, Tensor):
                raise TypeError(f"{name} is a torch tensor among Paddle's; convert it with paddle.from_dlpack")
            if isinstance(x, paddle.dtype):
                values[index] = getattr(torch, str(x).removeprefix("paddle."), x)
            elif isinstance(x, paddle.Tensor):
                values[index] = ours = _to_torch(name, x)
                inputs.append(_share(name, ours, x))
                if torch.is_grad_enabled() and not x.stop_gradient and ours.is_floating_point():
                    ours.requires_grad_()
                    sources.append(x)
        device = next((each.ours.device for each in inputs if each.ours.is_cuda), torch.device("cpu"))
        with _in_paddles_stream(device), _paddles_autocast(device):
            result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    results = result if isinstance(result, (tuple, list)) else [result]
    tracked = {index: x for index, x in enumerate(results) if isinstance(x, Tensor) and x.requires_grad}
    if tracked:
        call = _Call(function.__name__, device, inputs, list(tracked.values()))
        tracked = dict(zip(tracked, _attach(call, sources), strict=True))
    converted = [tracked[index] if index in tracked else _to_paddle(x) for index, x in enumerate(results)]
    return type(result)(converted) if results is result else converted[0]


def draw_seed_offset(rng_name: str) -> Tensor:
    """int64 [2], from the generator that `paddle.seed` sets and recomputation restores, or else from a named one."""
    if not rng_name:
        return from_dlpack(paddle.to_dlpack(paddle.randint(0, 2**31 - 1, [2], "int64")))
    try:
        generator = paddle.base.core.get_random_seed_generator(rng_name)
    except RuntimeError:
        raise ValueError(
            f"rng_name is {rng_name!r}, which Paddle does not know; "
            "make it with paddle.framework.random.set_random_seed_generator"
        ) from None
    return torch.tensor(divmod(generator.random(), 2**32), device="cpu")


def wants_determinism() -> bool:
    """Only Paddle's GPU builds have the flag."""
    flag = "FLAGS_cudnn_deterministic"
    return paddle.is_compiled_with_cuda() and paddle.get_flags(flag)[flag]
