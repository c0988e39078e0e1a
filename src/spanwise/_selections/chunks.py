"""Every pass takes its queries a *chunk* at a time, which bounds its scratch memory."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._kernels.torch_backward import round_gradient


class Chunk(NamedTuple):
    """Some whole batch entries, or a part of one. Its *rows* are their tokens, end to end."""

    batches: slice
    tokens: slice

    def of(self, x: Tensor) -> Tensor:
        """[B, Sq, ...] to [rows, ...]. Of a contiguous tensor it is a view."""
        return x[self.batches, self.tokens].flatten(0, 1)

    def rounded(self, dout: Tensor, lse: Tensor, dtype: torch.dtype) -> Tensor:
        """`of(dout)`, in q's dtype."""
        if dout.dtype == dtype:
            return self.of(dout)
        own = (self.batches, self.tokens)
        return round_gradient(dout[own], lse[own], dtype).flatten(0, 1)


def elements_at_once(device: torch.device) -> int:
    """For a chunk's largest tensors, in a `torch` back end."""
    return 2**21 if device.type == "cpu" else 2**25


def in_whole_waves(most_rows: int, wave: int) -> int:
    """A *wave* is the rows whose CTAs run at once. Fewer than one stay as they are."""
    return most_rows if most_rows < wave else most_rows // wave * wave


def chunks(q: Tensor, most_rows: int) -> Iterator[Chunk]:
    (batch, tokens), most_rows = q.shape[:2], max(most_rows, 1)
    entries = max(most_rows // tokens, 1)
    for entry in range(0, batch, entries):
        for first in range(0, tokens, most_rows):
            yield Chunk(slice(entry, min(entry + entries, batch)), slice(first, min(first + most_rows, tokens)))
