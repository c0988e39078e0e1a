"""Which keys each row selects and sees."""

from typing import NamedTuple

from torch import Tensor

from spanwise.masks._plan import Plan


class Selection(NamedTuple):
    indices: Tensor
    """[B, Sq, 1 or kv_heads, n], with any strides. An entry names `block` keys."""
    block: int
    k_len: int
    plan: Plan | None
    """Its data is contiguous."""
    positions: Tensor | None
    """int64 [Sq], contiguous: each query's row of the plan, or -1 for one that sees nothing. None counts from 0."""

    @property
    def planes(self) -> int:
        """How many different sets of keys a token's heads may see: 1, the KV heads, or the heads."""
        return max(self.indices.shape[2], 1 if self.plan is None else self.plan.data.shape[1])

    @property
    def width(self) -> int:
        """The most keys that a row can see."""
        return self.indices.shape[3] * min(self.block, self.k_len)


def plan_of(data: Tensor | None, q: Tensor, k: Tensor, span_count: int) -> Plan | None:
    """From the form in which an op takes it."""
    return None if data is None else Plan(data.contiguous(), q.shape[1], k.shape[1], span_count)
