"""Checks of the builders' arguments. Values on the host are validated; values on a device are never read back."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MAX_TOKENS = 2**24
MAX_SPANS = 256

Device = torch.device | str | int | None
Integers = Tensor | Sequence[int] | Sequence[Sequence[int]]


def count(name: str, value: Any) -> int:
    """A whole number that is not negative."""
    try:
        number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if number < 0:
        raise ValueError(f"{name} is {number}, and must be at least 0")
    return number


def token_count(name: str, value: Any) -> int:
    number = count(name, value)
    if number > MAX_TOKENS:
        raise ValueError(f"{name} is {number:,} tokens, over the limit of {MAX_TOKENS:,}")
    return number


def check_span_count(name: str, span_count: int) -> None:
    if span_count > MAX_SPANS:
        raise ValueError(f"{name} needs {span_count} spans for one key, over the limit of {MAX_SPANS}")


def as_tensor(name: str, value: Any, ranks: tuple[int, ...], shape: str) -> Tensor:
    """`shape` describes, for the error message, the shapes that have one of the allowed `ranks`."""
    if not isinstance(value, Tensor):
        try:
            value = torch.as_tensor(value, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or a list of shape {shape} ({error})") from None
    if value.ndim not in ranks:
        raise ValueError(f"{name} has shape {list(value.shape)}, and must have shape {shape}")
    return value


def integers(name: str, value: Any, ranks: tuple[int, ...], shape: str) -> Tensor:
    """An int32 or int64 tensor."""
    tensor = as_tensor(name, value, ranks, shape)
    if tensor.dtype in (torch.int32, torch.int64):
        return tensor
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")
    return tensor.long()


def is_readable(tensor: Tensor) -> bool:
    """Whether looking at the values costs neither a wait for a device nor a graph break."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check_can_wait(what: str) -> None:
    if not torch.compiler.is_compiling() and is_capturing():
        raise ValueError(f"{what} waits for the device, so it cannot be captured in a CUDA graph; build it beforehand")


def refuse(name: str, values: Tensor, is_bad: Tensor, rule: str) -> None:
    """Raises for the first bad element of a readable tensor."""
    if is_bad.any():
        index = is_bad.nonzero()[0].tolist()
        raise ValueError(f"{name}{index if index else ''} is {values[tuple(index)].tolist()}, but {rule}")


def check_range(name: str, values: Tensor, limit: int | None = None, limit_name: str = "length") -> None:
    """On the host, refuses values below 0 or above the limit."""
    if is_readable(values):
        refuse(name, values, values < 0, "it must be at least 0")
        if limit is not None:
            refuse(name, values, values > limit, f"it must be at most {limit_name}, which is {limit}")


def send(tensor: Tensor, device: Device) -> Tensor:
    """Moves a tensor, with no wait if it goes from the host to a GPU. None leaves it where it is."""
    if device is None:
        return tensor
    if torch.device(device).type == "cuda" and is_readable(tensor):
        if is_capturing():
            raise ValueError("a mask cannot leave the host while a CUDA graph is captured; call mask.to(device) first")
        # Always a fresh buffer: the caller may refill a pinned one of theirs before the copy has run.
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return staged.copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)
