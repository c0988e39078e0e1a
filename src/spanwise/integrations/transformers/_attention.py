"""The function that is registered with `AttentionInterface`: it settles each layer's mask, or refuses the layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from spanwise._api import attention
from spanwise._runtime.eager import is_plain
from spanwise._runtime.tracing import Traced
from spanwise.integrations.transformers import _dense, _paged, _selection, _shard_rules
from spanwise.integrations.transformers._architecture import has_cross_attention, other_layer_type
from spanwise.integrations.transformers._documents import Packing
from spanwise.integrations.transformers._layer_mask import LayerMask
from spanwise.masks._mask import Mask, assemble

_UNSUPPORTED = {
    "position_bias": "adds a position bias to its scores",
    "sinks": "has a sink for each token",
}
"""Keywords that change the result. Others pass by, as a model hands its layers all that it was called with."""
_WITHOUT_BATCHING = _UNSUPPORTED | dict.fromkeys(("block_table", "read_index"), "reads a paged cache of its own")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns ([batch, tokens, heads, dim], no weights)."""
    is_batching = keywords.get("write_index") is not None
    for name, what in (_UNSUPPORTED if is_batching else _WITHOUT_BATCHING).items():
        if keywords.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} {what} ({name}=), which Spanwise cannot do; use attn_implementation='sdpa'"
            )
    if keywords.get("output_attentions"):
        raise ValueError("output_attentions needs attn_implementation='eager': Spanwise never forms the weights")
    if keywords.get("indices") is not None or keywords.get("block_indices") is not None:
        return _selection.attend(module, query, key, value, attention_mask, dropout, scaling, keywords), None
    if is_batching:
        return _paged.attend(module, query, key, value, scaling, keywords), None
    if key.shape[0] > 1 and query.shape[0] == 1:
        # Learned queries, which serve the whole batch.
        query = query.expand(len(key), -1, -1, -1)

    if isinstance(attention_mask, LayerMask):
        # Some models drop the caller's keywords on the way to their layers.
        known = (*attention_mask.keywords.items(), *keywords.items())
        keywords = {name: value for name, value in known if value is not None}
        if attention_mask.shard is not None or "placement" in keywords:
            _shard_rules.check_layer(module, attention_mask.shard, "causal" in attention_mask.kinds, keywords)
    mask, causal = None, False
    if keywords.get("spanwise_mask") is not None or keywords.get("placement") is not None:
        mask = _callers_mask(module, attention_mask, query, keywords)
    elif isinstance(attention_mask, LayerMask):
        mask = _models_mask(module, attention_mask, query, key, Packing.of(keywords))
    elif Packing.of(keywords).is_explicit():
        raise ValueError(
            f"{type(module).__name__} has a prepared 4-D mask or none, so cu_seq_lens_q and seq_idx cannot apply "
            "to it; leave them out, or pass no 4-D attention_mask"
        )
    elif isinstance(attention_mask, Tensor):
        mask = _dense.from_prepared(attention_mask, module, query.shape[2], query.device)
    elif attention_mask is None:
        causal = _is_causal_without_mask(module, query.shape[2], key.shape[2], keywords)
    else:
        raise TypeError(
            f"attention_mask must be a tensor, not {type(attention_mask).__name__}; pass a Mask as spanwise_mask="
        )
    sinks, placement = keywords.get("s_aux"), keywords.get("placement")
    options = (causal, scaling, keywords.get("softcap"), dropout, bool(keywords.get("deterministic")))
    if mask is None and is_plain(query, key, value, sinks):
        return _traced(query, key, value, sinks, *options), None
    return _heads_first(query, key, value, sinks, *options, mask, placement), None


def _heads_first(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    deterministic: bool,
    mask: Mask | None = None,
    placement: Any = None,
) -> Tensor:
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        mask,
        causal=causal,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
        deterministic=deterministic,
        placement=placement,
    )
    return out.contiguous()


_traced = Traced(_heads_first)
"""For a step of `generate`, which is bound by the host. A trace makes no views."""


def _once(own: LayerMask, sources: tuple[Any, ...], device: torch.device, build: Callable[[], Mask]) -> Mask:
    """Builds for the first layer of a forward pass, and keeps the result for the others."""
    if own.finished is not None:
        known, place, mask = own.finished
        if place == device and len(known) == len(sources) and all(a is b for a, b in zip(known, sources, strict=True)):
            return mask
    mask = build()
    mask = mask if mask.device == device else mask.to(device)
    # Compiled code may not change an outside object under activation checkpointing.
    if not torch.compiler.is_compiling():
        own.finished = sources, device, mask
    return mask


def _models_mask(module: nn.Module, own: LayerMask, q: Tensor, k: Tensor, packing: Packing) -> Mask | None:
    q_len, k_len = q.shape[2], k.shape[2]
    is_same_shape = own.shape[2] == q_len and own.shape[3] == k_len
    is_self_attention = is_same_shape and (
        "causal" in own.kinds or (q_len == k_len and not has_cross_attention(module))
    )
    if packing.is_explicit() and (not is_self_attention or has_cross_attention(module)):
        raise ValueError(
            f"cu_seq_lens_q and seq_idx need self-attention alone, but {type(module).__name__} may attend to another "
            "sequence; pad the batch instead"
        )
    if not is_same_shape:
        if own.fits_any_shape:
            return None
        if own.shape[2] != 1 or own.shape[3] != k_len:
            raise ValueError(
                f"{type(module).__name__} has {q_len} queries and {k_len} keys, but its mask is for {own.shape[2]} and "
                f"{own.shape[3]}; attention_mask must cover the cached tokens and the new ones"
            )
        return assemble("attention_mask", own.mask._plan.spans * q_len, q_len, device=q.device)

    if own.hides_nothing and not packing.is_explicit():
        return None
    packing = own.usable(packing)
    if packing.is_empty() or not is_self_attention:
        return own.mask if own.mask.device == q.device else _once(own, (), q.device, lambda: own.mask)
    return _once(own, tuple(packing), q.device, lambda: own.packed(packing))


def _callers_mask(module: nn.Module, own: Any, q: Tensor, keywords: dict[str, Any]) -> Mask:
    """`spanwise_mask` takes the place of the model's causal rule, window and documents. Nothing else may be lost."""
    given, is_placed = keywords.get("spanwise_mask"), keywords.get("placement") is not None
    if given is None:
        raise ValueError(
            "placement= needs spanwise_mask=, the global mask, since a shard cannot tell where documents start; "
            "shard_batch makes both"
        )
    if not isinstance(own, LayerMask):
        raise ValueError(
            f"spanwise_mask cannot apply to {type(module).__name__}, which has a prepared 4-D mask or none; "
            "pass only one of spanwise_mask and a 4-D attention_mask, to a text model"
        )
    if has_cross_attention(module):
        raise ValueError("spanwise_mask cannot serve a model with cross-attention, whose layers need different masks")
    if kind := other_layer_type(getattr(module, "config", None)):
        raise ValueError(f"this model's {kind} layers would ignore spanwise_mask; give each sequence a row instead")

    mask = own.replacement(given, Packing.of(keywords), is_global=is_placed)
    if is_placed:
        return _once(own, (mask,), mask.device, lambda: _unless_padded(mask, own))
    return _once(own, (mask,), q.device, lambda: own.padded(mask))


def _unless_padded(mask: Mask, own: LayerMask) -> Mask:
    if own.padding is not None and not own.padding.all():
        raise ValueError("a padded attention_mask cannot go with placement=; put the padding in the global mask")
    return mask


def _is_causal_without_mask(module: nn.Module, q_len: int, k_len: int, keywords: dict[str, Any]) -> bool:
    """For a layer whose model made no mask, such as a vision tower's."""
    name, causal, window = type(module).__name__, keywords.get("is_causal"), keywords.get("sliding_window")
    if window is not None and not (isinstance(window, int) and window >= k_len):
        raise ValueError(f"{name} has a sliding window but was given no mask; use attn_implementation='eager'")
    causal = bool(getattr(module, "is_causal", False) if causal is None else causal) and q_len > 1
    if causal and q_len != k_len:
        raise ValueError(
            f"{name} is causal but was given no mask to align its {q_len} queries with its {k_len} keys; "
            "use attn_implementation='eager'"
        )
    return causal
