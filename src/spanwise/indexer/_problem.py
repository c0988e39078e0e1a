"""What every back end of the indexer is given, and what it must provide. Tensors are checked, with any strides."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from spanwise._selections.selection import Selection
from spanwise.masks._plan import Plan
from spanwise.platform._target import Target


class SelectOptions(NamedTuple):
    """Schemas follow from this record and the next. A new field needs a default."""

    topk: int
    backend: str | None


class LossOptions(NamedTuple):
    scale: float
    """Positive."""
    saves: bool
    """Whether the forward saves the scores' gradients. Else a backward finds them again."""
    deterministic: bool
    backend: str | None


class KeySearch(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor
    k_scale: Tensor | None
    """[B, Sk]. It and the weights are in the dtype of sums."""
    plan: Plan | None
    positions: Tensor | None
    """Both are as in `Selection`."""


class SlotSearch(NamedTuple):
    q: Tensor
    cache: Tensor
    """uint8."""
    weights: Tensor
    block_table: Tensor
    lengths: Tensor
    """[B], or each token's: [B, tokens]."""


class Loss(NamedTuple):
    index_q: Tensor
    index_k: Tensor
    weights: Tensor
    q: Tensor
    k: Tensor
    indices: Tensor | None
    lse: Tensor | None
    other_lse: Tensor | None
    """[B, H, Sq]: of what else is in each head's softmax. Both LSEs and the weights are in the dtype of sums."""
    plan: Plan | None
    positions: Tensor | None
    options: LossOptions
    target: Target | None = None

    @property
    def selection(self) -> Selection:
        """With no indices, each row names all the keys as one block."""
        k_len = self.k.shape[1]
        if self.indices is not None:
            return Selection(self.indices[:, :, None], 1, k_len, self.plan, self.positions)
        everything = self.q.new_zeros((), dtype=torch.int32).expand(*self.q.shape[:2], 1, 1)
        return Selection(everything, k_len, k_len, self.plan, self.positions)


class Gradients(NamedTuple):
    """Contiguous."""

    q: Tensor
    k: Tensor
    """[B * Sk, dim]: zeros, to be added to."""
    weights: Tensor


class Backend(Protocol):
    """No input is empty, and the results are contiguous.

    `dscores` is [B, Sq, n]: a row's `softmax(scores) - p` for the keys that it sees, in their order, and then zeros.
    """

    def select_keys(self, search: KeySearch, out: Tensor) -> None: ...

    def select_slots(self, search: SlotSearch, out: Tensor) -> None: ...

    def append(self, cache: Tensor, k: Tensor, k_scale: Tensor | None, table: Tensor, positions: Tensor) -> None: ...

    def loss(self, problem: Loss, losses: Tensor, dscores: Tensor | None) -> None: ...

    def loss_backward(self, problem: Loss, dscores: Tensor | None, dlosses: Tensor, grads: Gradients) -> None: ...
