"""What every MLA back end is given, and what it must provide."""

from typing import NamedTuple, Protocol

from torch import Tensor

from spanwise._kernels.sharding import Sharding
from spanwise.platform._target import Target


class Paged(NamedTuple):
    """Keys by sequence. Any value in these tensors may be out of range; a key that cannot be found is skipped."""

    block_table: Tensor
    """[B, pages of a sequence]."""
    lengths: Tensor
    """[B], global, with the new tokens."""
    causal: bool
    draft_mask: Tensor | None
    """bool [B|1, Sq, Sq]. It overrides `causal`."""
    sharding: Sharding


class Problem(NamedTuple):
    """Checked inputs, with any strides. q is not empty."""

    q: Tensor
    """[B, Sq, H, D]."""
    cache: Tensor
    """[pages, page_size, 1, D] in q's dtype, or the FP8 form in uint8."""
    keys: Paged | Tensor
    """The tensor is [B, Sq, topk] of slots."""
    scale: float
    sinks: Tensor | None
    """float32 [H], contiguous."""
    batch_invariant: bool
    target: Target | None


class Result(NamedTuple):
    """All are contiguous."""

    out: Tensor
    """[B, Sq, H, v_dim]."""
    lse: Tensor
    """float32 [B, H, Sq], without the sinks."""
    row_max: Tensor
    """Likewise: each row's largest scaled score."""


class Backend(Protocol):
    def attend(self, problem: Problem, result: Result) -> None: ...

    def append(self, cache: Tensor, kv: Tensor, block_table: Tensor, positions: Tensor, sharding: Sharding) -> None:
        """kv is [B, S, 1, D] and not empty, and `positions` is [B, S]. A token with no slot here is skipped."""
