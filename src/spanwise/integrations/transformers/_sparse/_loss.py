"""Carries the indexers' losses out of their layers, and their gradients back in.

A layer has no output for a loss, and a tensor that leaves by another way has no graph under reentrant checkpointing,
and passes by the hooks with which FSDP gathers the layer's weights. So only the value leaves. `_Collect` gives it a
place in the graph after the last layer, and notes its gradient. `_Attach`, on each layer's output, runs later in the
backward, and hands that gradient to the real loss. Any scaling of the model's loss thus reaches the indexers too.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from spanwise._runtime.compiling import never_compiled
from spanwise._runtime.warn import warn_once
from spanwise.integrations.transformers._labels import IGNORED

Stage = Literal["selected", "dense"]


class Losses:
    """Of one forward pass. Each is a sum over this rank's tokens, and is kept by its layer's index."""

    def __init__(self, stage: Stage, keep: Tensor) -> None:
        """`keep` is bool [B, Sq], and False for padding."""
        self.is_dense, self.keep = stage == "dense", keep
        self.values: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}

    @never_compiled
    def attach(self, layer: int, by_row: Tensor, out: Tensor) -> Tensor:
        """Records a layer's loss, [B, Sq]. The layer must return the result in place of `out`."""
        if torch.is_grad_enabled() and not by_row.requires_grad:
            warn_once("indexer_loss is on, but an indexer's parameters are all frozen; unfreeze them to train it")
        total = torch.where(self.keep.to(by_row.device), by_row, 0).sum()
        self.values[layer] = total.detach()
        return _Attach.apply(out, total, self, layer) if total.requires_grad else out

    def collect(self, last_hidden_state: Tensor) -> Tensor:
        """float32 [indexers], with a gradient."""
        return _Collect.apply(last_hidden_state, self)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, total: Tensor, losses: Losses, layer: int) -> Tensor:
        ctx.losses, ctx.layer = losses, layer
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.losses.gradients.pop(ctx.layer, None)
        if gradient is None:
            warn_once(
                "indexer_loss is on, but this backward is of a loss without it, so the indexers learn nothing; use the "
                "model's own loss, or add indexer_losses(model).sum() to yours"
            )
        return dout, None if gradient is None else gradient.to(dout.device), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, losses: Losses) -> Tensor:
        ctx.losses, ctx.zeros = losses, anchor.new_zeros(()).expand_as(anchor)
        return torch.stack([value.to(anchor.device) for value in losses.values.values()])

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        ctx.losses.gradients = dict(zip(ctx.losses.values, gradients, strict=True))
        return ctx.zeros, None


class Objective:
    """One model's choice of loss, and the losses of its last pass."""

    stage: Stage | None = None
    weight = 1.0
    last: tuple[Tensor, Tensor] | None = None
    """(each indexer's sum over this rank's tokens, the number of tokens on all the ranks)."""

    def __getstate__(self) -> dict[str, Any]:
        """A tensor with a graph can be neither copied nor pickled."""
        return {"stage": self.stage, "weight": self.weight}


class WithIndexerLoss:
    """A language model's `loss_function`, which adds the indexers' losses and divides them as it does its own."""

    def __init__(self, inner: Callable[..., Tensor], objective: Objective) -> None:
        functools.update_wrapper(self, inner, updated=())
        self.inner, self.objective = inner, objective

    def __call__(self, logits: Tensor, labels: Tensor, *args: Any, **keywords: Any) -> Tensor:
        loss = self.inner(logits, labels, *args, **keywords)
        if self.objective.last is None:
            return loss
        count = keywords.get("num_items_in_batch")
        if count is None:
            shifted = labels[..., 1:] if keywords.get("shift_labels") is None else keywords["shift_labels"]
            count = (shifted != keywords.get("ignore_index", IGNORED)).sum().clamp(min=1)
        count = count.to(loss.device) if isinstance(count, Tensor) else count
        return loss + self.objective.weight * self.objective.last[0].sum().to(loss.device) / count
