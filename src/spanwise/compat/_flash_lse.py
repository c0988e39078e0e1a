"""FlashAttention 2 and FlashMLA give a row that sees no key an LSE of +inf, where Spanwise gives -inf."""

import torch
from torch import Tensor


def empty_as_infinity(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -torch.inf, torch.inf)
