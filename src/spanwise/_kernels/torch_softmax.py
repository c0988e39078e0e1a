"""Parts of an online softmax, and the hook that changes scores, in plain PyTorch."""

import math

import torch
from torch import Tensor


def finite_or_zero(row_max: Tensor) -> Tensor:
    return row_max.masked_fill(row_max == -torch.inf, 0)


def exponentiate(x: Tensor) -> Tensor:
    """In place. An x86 CPU takes 20 to 100 times as long over -inf and underflows, so those are set to 0 instead."""
    if x.device.type != "cpu":
        return x.exp_()
    least = 8 * torch.finfo(x.dtype).tiny
    return torch.threshold_(x.clamp_(min=math.log(least / 2)).exp_(), least, 0)


def modify(scores: Tensor, softcap: float | None) -> Tensor:
    """`scores.modify` in PyTorch, in place, from scaled products."""
    return scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)


def add_bias(scores: Tensor, slopes: Tensor, distances: Tensor) -> Tensor:
    """`scores.add_bias` in PyTorch, in place."""
    return scores.addcmul_(slopes.to(scores.dtype), distances.abs().to(scores.dtype), value=-1)


def slope_at(scores: Tensor, softcap: float | None) -> Tensor | None:
    """The derivative of `modify`, from what it returned. None stands for 1."""
    return None if softcap is None else 1 - (scores / softcap).square_()
