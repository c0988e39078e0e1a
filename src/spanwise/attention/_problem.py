"""What every back end is given, and what it must provide."""

from typing import NamedTuple, Protocol

from torch import Tensor

from spanwise.masks._plan import Plan
from spanwise.platform._target import Target


class Problem(NamedTuple):
    """Checked inputs, none of them empty."""

    q: Tensor
    """[B, Sq, H, D], with any strides."""
    k: Tensor
    """[B, Sk, Hkv, D]."""
    v: Tensor
    """[B, Sk, Hkv, Dv]."""
    plan: Plan
    scale: float
    """Positive."""
    softcap: float | None = None
    dropout: float = 0.0
    seed: Tensor | None = None
    """int64 [], on the device. Present if and only if `dropout` is not 0."""
    target: Target | None = None
    """None where Triton cannot run."""


class Partial(NamedTuple):
    """A result over some of the keys, or all of them. Both tensors are contiguous."""

    out: Tensor
    """[B, Sq, H, Dv]."""
    lse: Tensor
    """[B, H, Sq], natural log: float32, or float64 for float64 inputs."""


class Gradients(NamedTuple):
    """Contiguous, and shaped like the inputs."""

    q: Tensor
    k: Tensor
    v: Tensor


class Backend(Protocol):
    """A module that computes attention, whole or one stage of keys at a time."""

    def forward(self, problem: Problem, result: Partial, sinks: Tensor | None, *, resume: bool = False) -> None:
        """Fills `result`, whose LSE here includes `sinks`: contiguous [H], in the LSE's dtype.

        With `resume`, `result` is float32 or wider and holds earlier stages; this stage is merged into it in place.
        Sinks belong in one stage only.
        """

    def backward(
        self,
        problem: Problem,
        result: Partial,
        dout: Tensor,
        dlse: Tensor | None,
        grads: Gradients,
        *,
        add: bool = False,
    ) -> Tensor:
        """Fills `grads`, given the result over all stages. `dout` has q's dtype.

        With `add`, `grads` are float32 or wider, and this stage's share is added to them in place.

        Returns:
            [B, H, Sq]: each row's `sum(out * dout) - dlse`.
        """
