"""What every back end of sparse attention is given, and what it must provide."""

from typing import NamedTuple, Protocol

from torch import Tensor

from spanwise.masks._plan import Plan
from spanwise.platform._target import Target
from spanwise.sparse._options import Options


class Problem(NamedTuple):
    """Checked inputs, with any strides."""

    q: Tensor
    k: Tensor
    v: Tensor | None
    indices: Tensor
    """[B, Sq, 1 or kv_heads, n]."""
    plan: Plan | None
    """Its data is contiguous."""
    positions: Tensor | None
    """int64 [Sq], contiguous: each query's row of the plan, or -1 for one that sees nothing. None counts from 0."""
    options: Options
    target: Target | None = None

    @property
    def planes(self) -> int:
        """How many different sets of keys a token's heads may see: 1, the KV heads, or the heads."""
        return max(self.indices.shape[2], 1 if self.plan is None else self.plan.data.shape[1])

    @property
    def groups(self) -> int:
        """A *group* is the heads of a token that share a KV head and a plane."""
        return max(self.planes, self.k.shape[2])

    @property
    def width(self) -> int:
        """The most keys that a row can see."""
        return self.indices.shape[3] * min(self.options.block, self.k.shape[1])


class Result(NamedTuple):
    out: Tensor
    """Contiguous."""
    lse: Tensor
    """[B, Sq, H], contiguous, with the sinks."""


class Gradients(NamedTuple):
    """Contiguous, and to be overwritten. Those of k and v may be wider than q's dtype."""

    q: Tensor
    k: Tensor
    v: Tensor | None


class Backend(Protocol):
    """None of q, k and the indices is empty."""

    def forward(self, problem: Problem, result: Result, sinks: Tensor | None) -> None: ...

    def backward(self, problem: Problem, result: Result, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> Tensor:
        """Returns `sum(out * dout) - dlse`. It and dlse are [B, Sq, H]. `dout` may be wider than q."""
