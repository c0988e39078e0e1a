"""Which keys each query may see, worked out once in a forward pass for all the replaced layers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from spanwise.context_parallel._placement import Placement
from spanwise.integrations.transformers import _rules
from spanwise.integrations.transformers._documents import Packing
from spanwise.integrations.transformers._layer_mask import LayerMask
from spanwise.integrations.transformers._mask_interface import key_padding
from spanwise.integrations.transformers._rules import Rule
from spanwise.integrations.transformers._sparse._loss import Losses
from spanwise.masks._compressed import Entries, find_entries
from spanwise.masks._mask import Mask, assemble
from spanwise.masks._spans import pair


class Compression(NamedTuple):
    """What DeepSeek V4's layers of one ratio need."""

    entries: Entries | None
    """None with a cache, which pools tokens as they arrive."""
    mask: Mask
    """Over the entries."""
    joined: Mask
    """Over the window's tokens, and then the entries."""


class Rows(NamedTuple):
    """One call's queries, before any kind of layer is thought of."""

    own: LayerMask
    """The model's causal rule and window, with the padding."""
    starts: Tensor
    """bool [B, Sq]: where a document starts, other than the first."""
    keep: Tensor
    """bool [B, Sq]: False for padding."""


class Layout:
    """What the replaced layers get as their `attention_mask`. It is no dataclass, which FSDP2 would rebuild."""

    placement: Placement | None = None
    counts: Tensor | None = None
    """With a cache: Transformers' running counts of tokens, by which it files the indexer's keys."""
    filed_at: Tensor | None = None
    """With a cache and padding, int64 [B, Sk]: where each token's indexer key is, since padding gets no place."""
    own_keys: Tensor
    """int32 [Sq]: the key that is the same token as each query."""
    losses: Losses | None = None

    def __init__(self, mask: Mask, keep: Tensor) -> None:
        """`mask` is over the tokens, cached ones too; `keep`, bool [B, Sq], is False for padding. Both are global."""
        self.mask, self.keep = mask, keep
        self.compressions: dict[int, Compression] = {}
        """By ratio."""


def layout_in(attention_mask: Any) -> Layout:
    """From what a layer was handed: V4's get the model's whole dict of masks."""
    layout = attention_mask.get("indexed_attention") if isinstance(attention_mask, Mapping) else attention_mask
    if not isinstance(layout, Layout):
        raise ValueError(
            "a layer from replace_sparse_layers did not get the mask that its model prepares for it; call the model "
            "itself, as model(...), and not its layers or its base model's forward"
        )
    return layout


def find_rows(config: Any, tokens: Tensor, attention_mask: Any, cache: Any, packing: Packing) -> Rows:
    """`tokens` is [B, Sq, ...], and gives only sizes and the device."""
    (batch, q_len), device = tokens.shape[:2], tokens.device
    q_offset: int | Tensor = 0
    k_len, k_offset = q_len, 0
    if cache is not None:
        q_offset, (k_len, k_offset) = cache.get_query_offset(0), cache.get_mask_sizes(q_len, 0)
        q_offset = q_offset.to(device) if isinstance(q_offset, Tensor) else q_offset
    keys = _rules.keys_of(q_len, k_len, q_offset, k_offset, device)
    padding, keep = None, torch.ones(batch, q_len, dtype=torch.bool, device=device)
    if attention_mask is not None:
        padding = key_padding(attention_mask, batch, k_len, k_offset).to(device)
        width, needed = attention_mask.shape[1], q_len + (q_offset if isinstance(q_offset, int) else 0)
        if width < needed or (cache is None and width > needed):
            raise ValueError(f"attention_mask has {width} columns, and needs {needed}: the cached tokens and the new")
        numbers = attention_mask.to(device)[:, (torch.arange(q_len, device=device) + q_offset).clamp(max=width - 1)]
        keep = numbers != 0
        packing = packing._replace(numbered_mask=None if numbers.dtype == torch.bool else numbers)
    rule = Rule("causal")
    if config.model_type == "deepseek_v4":
        rule = Rule("and", (rule, Rule("window", size=config.sliding_window)))
    own = LayerMask(rule, _rules.spans_of(rule, keys), keys, batch, None, padding)
    return Rows(own, own.starts(own.usable(packing)).expand(batch, -1), keep)


def of_documents(config: Any, rows: Rows) -> Layout:
    """For a call with no cache."""
    own, (batch, q_len) = rows.own, rows.keep.shape
    spans = _rules.spans_of(own.rule, own.keys)
    layout = Layout(LayerMask(own.rule, spans, own.keys, batch, rows.starts.cumsum(1), own.padding).mask, rows.keep)
    layout.own_keys = torch.arange(q_len, dtype=torch.int32, device=rows.keep.device)
    # Rounding up leaves a short row one unused entry, so that every parameter has a gradient, as DDP expects.
    entries = {ratio: find_entries(rows.starts, rows.keep, ratio, -(-q_len // ratio)) for ratio in _ratios(config)}
    layout.compressions = {ratio: _compression(layout.mask, found.spans, found) for ratio, found in entries.items()}
    return layout


def of_cache(config: Any, rows: Rows, attention_mask: Tensor | None, cache: Any) -> Layout:
    """For a call whose rows each continue one document in a cache."""
    own, (batch, q_len), device = rows.own, rows.keep.shape, rows.keep.device
    layout = Layout(own.mask, rows.keep)
    layout.own_keys = (torch.arange(q_len, device=device) - own.keys.row[0, 0]).int()
    if set(config.layer_types) == {"sliding_attention"}:
        return layout
    keep = None if attention_mask is None else attention_mask != 0
    layout.counts = counts = masking_utils.create_compression_mask(config, rows.keep, keep, cache)
    if own.padding is not None:
        layout.filed_at = (own.padding.cumsum(1) - 1).clamp(min=0)
    for ratio in _ratios(config):
        needed = torch.arange(ratio, counts.shape[1] - 1 + ratio, ratio, device=device).repeat(batch, 1)
        first = torch.searchsorted(counts[:, -q_len:].contiguous(), needed)
        spans = pair(first, torch.full_like(first, q_len))[:, None, :, None]
        layout.compressions[ratio] = _compression(layout.mask, spans, None)
    return layout


def of_given_mask(mask: Mask, batch: int, placement: Placement | None) -> Layout:
    """For `spanwise_mask`. Padding is whatever does not see itself."""
    if mask.shape[1] != 1:
        raise ValueError(f"spanwise_mask has {mask.shape[1]} heads, but an indexer picks the same keys for them all")
    start, end = mask._plan.spans[:, 0].unbind(-1)
    tokens = torch.arange(mask.shape[3], device=mask.device)[:, None]
    keep = ((start <= tokens) & (tokens < end)).any(2) & mask._keep()[:, 0]
    layout = Layout(mask, keep.expand(batch, -1))
    layout.placement = placement
    return layout


def _ratios(config: Any) -> set[int]:
    rates = getattr(config, "compress_rates", None) or {}
    return {rates[kind] for kind in config.layer_types if kind in rates}


def _compression(tokens: Mask, spans: Tensor, entries: Entries | None) -> Compression:
    q_len, name = tokens.shape[2], "attention_mask"
    joined = torch.cat((tokens._plan.spans.expand(len(spans), -1, -1, -1, -1), spans.int()), 2)
    return Compression(entries, assemble(name, spans, q_len), assemble(name, joined, q_len))
