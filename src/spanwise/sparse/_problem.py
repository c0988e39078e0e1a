"""What every back end of sparse attention is given, and what it must provide."""

from typing import NamedTuple, Protocol

from torch import Tensor

from spanwise._selections.selection import Selection
from spanwise._selections.torch_lists import sum_dtype
from spanwise.masks._plan import Plan
from spanwise.platform._target import Target
from spanwise.sparse._options import Options


class Problem(NamedTuple):
    """Checked inputs, with any strides."""

    q: Tensor
    k: Tensor
    v: Tensor | None
    indices: Tensor
    plan: Plan | None
    positions: Tensor | None
    """These three are as in `Selection`."""
    options: Options
    target: Target | None = None

    @property
    def selection(self) -> Selection:
        return Selection(self.indices, self.options.block, self.k.shape[1], self.plan, self.positions)

    @property
    def groups(self) -> int:
        """A *group* is the heads of a token that share a KV head and a plane."""
        return max(self.selection.planes, self.k.shape[2])

    @property
    def pitch(self) -> int:
        """A key's channels, then its value's."""
        return self.k.shape[3] + (0 if self.v is None else self.v.shape[3])

    def zero_sums(self) -> Tensor:
        """For the gradients of the keys and values: [B * Sk * kv_heads, pitch]."""
        return self.k.new_zeros(self.k.shape[:3].numel(), self.pitch, dtype=sum_dtype(self.k))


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
