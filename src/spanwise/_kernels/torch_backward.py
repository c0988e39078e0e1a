"""What a backward does in plain PyTorch, before and after its kernels."""

import torch
from torch import Tensor


def round_gradient(dout: Tensor, lse: Tensor, dtype: torch.dtype) -> Tensor:
    """That of an output in another dtype than q's, as a contiguous copy in q's. `lse` has all its axes but the last."""
    rounded = dout.to(dtype, memory_format=torch.contiguous_format, copy=True)
    # A padding row's finite gradient could round to infinity, and 0 * inf is NaN.
    return rounded.masked_fill_((lse == -torch.inf)[..., None], 0)


def sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """`lse` includes the sinks. It and `delta` are [B, H, Sq]."""
    weights = torch.where(lse == -torch.inf, 0, (sinks[:, None] - lse).exp())
    return -(weights * delta).sum((0, 2))
