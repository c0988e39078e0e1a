"""Lets a registered op, which takes tensors and numbers, reach a Python object.

A *handle* is a host tensor that holds the object's number, and whose memory keeps the object alive. As a tensor it is
an input of a compiled graph, so a new placement or mask compiles nothing, and a saved one lasts until the backward.
"""

import itertools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

_numbers = itertools.count()
_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Memory(np.ndarray):
    holds: Any


def create(value: Any) -> Tensor:
    memory = np.array([next(_numbers)], np.int64).view(_Memory)
    memory.holds = _objects[int(memory[0])] = value
    with torch.inference_mode(False):
        return torch.from_numpy(memory)


def resolve(handle: Tensor) -> Any:
    if (value := _objects.get(int(handle))) is None:
        raise RuntimeError("a placement or a mask was freed before its backward ran; keep a reference to both")
    return value
