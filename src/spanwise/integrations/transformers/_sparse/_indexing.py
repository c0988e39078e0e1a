"""What every replaced layer does with its indexer, and around it."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise._api import select_keys
from spanwise._core.dtypes import autocast
from spanwise.integrations.transformers._sparse._layout import Layout
from spanwise.masks._mask import Mask


class Choice(NamedTuple):
    """An indexer's operands, as `select_keys` takes them, and its result. That is None in the dense stage."""

    q: Tensor
    k: Tensor
    weights: Tensor
    indices: Tensor | None


def gradients_for(layout: Layout) -> contextlib.AbstractContextManager[Any]:
    """Only its own loss trains an indexer."""
    return torch.no_grad() if layout.losses is None else contextlib.nullcontext()


def choose(q: Tensor, k: Tensor, weights: Tensor, topk: int, mask: Mask, layout: Layout) -> Choice:
    q = autocast(q)
    k = k.to(q.dtype)
    if layout.losses is not None and layout.losses.is_dense:
        return Choice(q, k, weights, None)
    return Choice(q, k, weights, select_keys(q, k, weights, min(topk, mask.shape[3]), mask, placement=layout.placement))


def check_dropout(layer: Any) -> None:
    if layer.training and layer.attention_dropout:
        raise ValueError(
            f"the layers from replace_sparse_layers have no dropout, but attention_dropout is "
            f"{layer.attention_dropout}; load the model with attention_dropout=0"
        )
