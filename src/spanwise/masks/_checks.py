"""Checks of the builders' arguments. Values on the host are validated; values on a device are never read back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import MAX_TOKENS, count, is_readable, refuse, refuse_dtensor
from spanwise._runtime.device import is_capturing
from spanwise.masks._forms import is_row, to_tensor

MAX_SPANS = 256

Device = torch.device | str | int | None
Integers = Tensor | Sequence[int] | Sequence[Sequence[int]]


class SpanLimitError(ValueError):
    """A key needs more than MAX_SPANS."""


def only_given(call: str, **sources: Any) -> str:
    """The name of the one that is not None."""
    given = [name for name, value in sources.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"{call} takes exactly one of {', '.join(sources)}, but got {' and '.join(given) or 'none'}")
    return given[0]


def window_sides(name: str, value: Any) -> tuple[int, int | None]:
    """(left, right) from a pair, or (left, None) from one number. A side is cut to the longest row."""
    sides = [min(count(name, side), MAX_TOKENS) for side in (value if is_row(value) else [value])]
    if is_row(value) and len(sides) != 2:
        raise ValueError(f"{name} is {value}, and must be one number or (left, right)")
    return sides[0], sides[1] if len(sides) == 2 else None


def check_span_count(name: str, span_count: int) -> None:
    if span_count > MAX_SPANS:
        raise SpanLimitError(f"{name} needs {span_count} spans for one key, over the limit of {MAX_SPANS}")


def as_tensor(name: str, value: Any, ndims: tuple[int, ...], shape: str) -> Tensor:
    """`shape` describes, for the error message, the shapes that have one of the allowed `ndims`."""
    refuse_dtensor(name, value)
    if not isinstance(value, Tensor):
        try:
            value = to_tensor(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or a list of shape {shape} ({error})") from None
    if value.ndim not in ndims:
        raise ValueError(f"{name} has shape {list(value.shape)}, and must have shape {shape}")
    return value


def integers(name: str, value: Any, ndims: tuple[int, ...], shape: str) -> Tensor:
    """An int32 or int64 tensor."""
    return as_integers(name, as_tensor(name, value, ndims, shape))


def as_integers(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype in (torch.int32, torch.int64):
        return tensor
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")
    return tensor.long()


def spans(name: str, value: Any, q_len: int) -> Tensor:
    """Integers [B|1, Hm, Sk, n, 2]: each key's (start, end) pairs of rows."""
    edges = integers(name, value, (5,), "[batch, heads, keys, n, 2]")
    if edges.shape[4] != 2 or edges.shape[3] == 0:
        raise ValueError(f"{name} has shape {list(edges.shape)}, and must be [batch, heads, keys, n >= 1, 2]")
    check_range(name, edges, q_len, "q_len")
    if is_readable(edges):
        refuse(name, edges, edges[..., 0] > edges[..., 1], "a span's start cannot be after its end")
    check_span_count(name, edges.shape[3])
    return edges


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
