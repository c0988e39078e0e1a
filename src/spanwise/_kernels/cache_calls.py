"""How the public calls on a paged cache sort their arguments, and hand over their output."""

from typing import Any

import torch
from torch import Tensor


def by_kind(scale: Any) -> tuple[Tensor | None, Any]:
    """(the tensor, the number). A tensor is data, and a number an option."""
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def given(**tensors: Any) -> dict[str, Tensor]:
    return {name: x for name, x in tensors.items() if x is not None}


def delivered(result: Tensor | None, out: Tensor | None) -> Any:
    """The output, in `out` if there is one. `result` is None if the kernels wrote it there."""
    if out is None:
        return result
    if result is not None:
        return out.copy_(result)
    torch.autograd.graph.increment_version(out)
    return out
