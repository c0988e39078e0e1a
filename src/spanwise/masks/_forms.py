"""The forms in which a data pipeline holds numbers: NumPy arrays of any layout, ranges, iterators and nests of them."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_row(value: Any) -> bool:
    """Whether it holds values in an order."""
    if isinstance(value, (list, tuple, range)):
        return True
    if isinstance(value, (int, str, bytes, Mapping, Set)):
        return False
    return value.ndim > 0 if hasattr(value, "ndim") else isinstance(value, Iterable)


def as_lists(value: Any) -> Any:
    """Nested lists of numbers, among which a tensor with no axes counts. Any other on a device is waited for."""
    if isinstance(value, Tensor):
        return value.tolist() if value.ndim else value
    if not isinstance(value, (list, tuple, int)) and hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    return [each if type(each) is int else as_lists(each) for each in value] if is_row(value) else value


def to_tensor(value: Any) -> Tensor:
    """On the host, except that a list of tensor rows stays on their device."""
    if isinstance(value, (list, tuple)) and value and all(isinstance(row, Tensor) for row in value):
        return torch.as_tensor(value, device="cpu") if value[0].numel() == 1 else torch.stack(list(value))
    # `torch.compile` has made tensors of the arrays already.
    if not torch.compiler.is_dynamo_compiling():
        is_numeric = hasattr(value, "__array__") and (value := np.asarray(value)).dtype != object
        value = _shareable(value) if is_numeric else as_lists(value)
    return torch.as_tensor(value, device="cpu")


def _shareable(array: np.ndarray) -> np.ndarray:
    """The array itself if a tensor can lie over its memory, or else a copy."""
    # This is in the machine's byte order, and has the one spelling of each width that torch knows.
    dtype = np.dtype(array.dtype.newbyteorder("=").str)
    has_whole_steps = all(step >= 0 and step % max(array.itemsize, 1) == 0 for step in array.strides)
    fits = has_whole_steps and array.flags.writeable and array.flags.aligned
    return array.astype(dtype, copy=not fits).view(dtype)
