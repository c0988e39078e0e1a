"""How ranks divide a sequence's tokens, on the host. It imports no Triton; `pages.py` has its twin for kernels."""

from typing import NamedTuple

from torch import Tensor


class Sharding(NamedTuple):
    """Block-cyclic: ranks take a sequence's tokens in turn, `interleave` at a time. Each keeps its own without gaps."""

    rank: int = 0
    world_size: int = 1
    interleave: int = 1

    def local_count(self, length: Tensor) -> Tensor:
        """How many of the first `length` tokens this rank holds. For one of them, that is its local position."""
        cycle = self.interleave * self.world_size
        last = (length % cycle - self.rank * self.interleave).clamp(0, self.interleave)
        return length // cycle * self.interleave + last

    def global_position(self, local: Tensor) -> Tensor:
        return (local // self.interleave * self.world_size + self.rank) * self.interleave + local % self.interleave
