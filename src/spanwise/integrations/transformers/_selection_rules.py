"""What a layer with an indexer cannot be served with. The indexer has chosen before Spanwise sees the layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from spanwise._runtime.device import is_capturing
from spanwise.integrations.transformers import _architecture, _call
from spanwise.integrations.transformers._documents import Packing, find_starts
from spanwise.integrations.transformers._require import require

_REFUSED = {
    "softcap": "caps its scores; use attn_implementation='eager'",
    "placement": "was given a placement, though the indexer sees only this rank's tokens; run it unsharded",
    "spanwise_mask": "was given a spanwise_mask, which the indexer does not see; leave it out",
    "write_index": "is under continuous batching; use the model's generate",
}


def check_options(module: nn.Module, dropout: float, keywords: Mapping[str, Any]) -> None:
    reasons = [reason for name, reason in _REFUSED.items() if keywords.get(name) is not None]
    if dropout:
        reasons.append(f"has a dropout of {dropout}; set attention_dropout=0 in the config")
    if reasons:
        raise ValueError(
            f"Spanwise cannot serve {type(module).__name__}, which picks its keys with an indexer and {reasons[0]}"
        )


def check_padding(module: nn.Module, keep: Tensor | None) -> None:
    """For an indexer that cannot have read the mask, as MiniMax's in Transformers 5.17. `keep` is bool [B, Sk].

    It scores padding like any key, so its choice follows what attention gave the rows that see nothing.
    """
    if keep is not None:
        require(
            (keep[:, :-1] >= keep[:, 1:]).all(),
            f"{type(module).__name__}'s indexer does not see the padding, and would pick it in place of real keys; "
            "pad on the right only, or upgrade Transformers",
        )


def check_documents(module: nn.Module, entries: Tensor, keywords: Mapping[str, Any]) -> None:
    """Raises if a packed row's selection, [B, Sq, planes, n], reaches from one document into another.

    A mask would hide those keys, but could not bring back the ones that the indexer passed over for them.
    """
    batch, q_len = entries.shape[:2]
    if q_len == 1 or not entries.numel():
        return
    call = None if torch.compiler.is_compiling() else _call.innermost()
    packing, keep = _packing_of(call, keywords, batch, q_len)
    if packing.is_empty():
        return
    starts = find_starts(packing, None if keep is None else keep.to(entries.device), batch, q_len, entries.device)
    # Comparing rows with each other needs no offset between a query and its key, which a static cache hides.
    highest = pad(entries.amax((2, 3)).cummax(1).values[:, :-1], (1, 0), value=-1)
    taken = torch.where(starts, highest, -1).cummax(1).values[:, :, None, None]
    require(
        ~((entries >= 0) & (entries <= taken)).any(),
        f"{type(module).__name__}'s indexer picked keys across the documents of a packed row. Give each document a "
        "row, or if the indexer reads them, pass cu_seq_lens_q and cu_seq_lens_k, as "
        "DataCollatorWithFlattening(return_flash_attn_kwargs=True) does",
    )
    if call is not None and not is_capturing():
        model = call.models[0]
        kind = _architecture.leaking_layer_type(model, model.config, packing, entries.device, _architecture.INDEXED)
        if kind is not None and starts.any():
            _architecture.warn_of_leak(model, kind)


def _packing_of(
    call: _call.Call | None, keywords: Mapping[str, Any], batch: int, q_len: int
) -> tuple[Packing, Tensor | None]:
    """With bool [B, Sq], which is False for padding. Only the model's call shows that, and its `position_ids`."""
    packing = Packing.of(keywords)._replace(position_ids=None, numbered_mask=None)
    if call is None:
        return packing, None
    given, positions = call.arguments.get("attention_mask"), call.arguments.get("position_ids")
    # As elsewhere, a mask that is already prepared has no packing added.
    if given is not None and not (isinstance(given, Tensor) and given.ndim == 2 and given.shape[1] >= q_len):
        return packing, None
    if (
        isinstance(positions, Tensor)
        and positions.ndim in (2, 3)
        and positions.shape[-2:] in ((1, q_len), (batch, q_len))
    ):
        packing = packing._replace(position_ids=positions)
    if given is None:
        return packing, None
    own = given[:, -q_len:]
    return packing._replace(numbered_mask=None if own.dtype == torch.bool else own), own != 0
