"""A refusal that depends on values on the device."""

import torch
from torch import Tensor

from spanwise._runtime.device import is_capturing
from spanwise._runtime.torch_private import assert_async


def require(condition: Tensor, message: str) -> None:
    """Reads the flag back. A graph cannot, and fails on the device instead."""
    if torch.compiler.is_compiling() or is_capturing():
        assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
