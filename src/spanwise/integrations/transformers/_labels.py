"""Transformers' loss predicts each token from the one before it in the row. Under a mask, that may be the wrong one."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanwise._runtime.warn import warn_once
from spanwise.integrations.transformers._documents import last_kept
from spanwise.masks._mask import Mask

IGNORED = -100


def check(labels: Tensor, masks: Mapping[str, Mask], keep: Tensor | None, ignored: int | None = None) -> None:
    """Raises for a label on a branch's first token, and warns of one on a document's. Waits for the device.

    `labels` are [B, S], not yet shifted; `masks` are by layer type; and `keep` is False for padding.
    """
    # A chunk's first token sees no earlier one, and yet the one before it predicts it.
    mask = next((mask for kind, mask in masks.items() if kind != "chunked_attention"), None)
    if mask is None:
        return
    labels = labels.to(mask.device)
    keep = torch.ones_like(labels, dtype=torch.bool) if keep is None else keep.to(mask.device)
    before = last_kept(keep)
    is_suspect = (labels != (IGNORED if ignored is None else ignored)) & keep & (before >= 0) & ~_sees_neighbour(mask)
    if not is_suspect.any():
        return

    previous = mask.previous()
    previous = (previous if previous.ndim == 2 else previous.amax(1)).expand_as(labels)
    if len(branches := (is_suspect & (previous >= 0) & (previous < before)).nonzero()):
        row, token = branches[0].tolist()
        raise ValueError(
            f"labels[{row}, {token}] would be predicted from token {token - 1}, but under the mask it follows token "
            f"{int(previous[row, token])}. Repeat the prompt's last token before each answer, with the label "
            f"{IGNORED}; or pass shift_labels; or compute the loss from the logits at mask.previous()"
        )
    if (is_suspect & (previous < 0)).any():
        warn_once(
            "a packed document's first token has a label, so the loss trains the document before it to predict that "
            f"token; set its label to {IGNORED}, or pass shift_labels if this is meant"
        )


def _sees_neighbour(mask: Mask) -> Tensor:
    """bool [B|1, S]: whether, in any head, a token sees the one just before it. Far quicker than `previous`."""
    start, end = mask._plan.spans[:, :, :-1].unbind(-1)
    following = torch.arange(1, mask.shape[2], device=mask.device)[:, None]
    return pad(((start <= following) & (following < end)).any(3).any(1), (1, 0))
