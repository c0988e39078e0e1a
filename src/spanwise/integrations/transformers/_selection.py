"""Layers that pick their keys with an indexer, and pass the choice as `indices=` or `block_indices=`.

Eager attention folds the choice into a dense mask. What else an attention function is handed depends on the release:

- `indices`, int [B, Sq, n], come with a dense mask. In 5.17 it is the causal one, which hides some of the entries.
  Later it is the selection itself, and -1 fills a short row.
- `block_indices`, int [B, kv_heads, Sq, n], name whole blocks, with the future and the padding in them. 5.17 passes the
  layer's mask too. Later releases pass none, and only `cache_position`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from spanwise._api import sparse_attention
from spanwise._runtime.compiling import never_compiled
from spanwise.integrations.transformers import _call, _dense, _selection_rules
from spanwise.integrations.transformers._layer_mask import LayerMask
from spanwise.masks._mask import Mask, assemble
from spanwise.masks._spans import pair


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float,
    scale: float | None,
    keywords: Mapping[str, Any],
) -> Tensor:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
    _selection_rules.check_options(module, dropout, keywords)
    is_of_tokens = keywords.get("indices") is not None
    entries, block = (_tokens if is_of_tokens else _blocks)(module, query, key, keywords)
    mask = None
    if isinstance(attention_mask, LayerMask):
        _selection_rules.check_padding(module, attention_mask.padding)
        mask = None if attention_mask.hides_nothing else attention_mask.mask
    elif isinstance(attention_mask, Tensor):
        if is_of_tokens and attention_mask.shape[1:] == (1, query.shape[2], key.shape[2]):
            # A selection's own mask would take far more spans than a `Mask` can hold.
            entries = _dense.without_hidden(entries, attention_mask)
        else:
            mask = _dense.from_prepared(attention_mask, module, query.shape[2], query.device)
    elif attention_mask is not None:
        raise TypeError(f"attention_mask must be a tensor, not {type(attention_mask).__name__}")
    elif not is_of_tokens:
        mask = _withheld_mask(module, key, keywords.get("cache_position"))
    _selection_rules.check_documents(module, entries, keywords)
    out = sparse_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        _without_repeats(entries),
        mask,
        block=block,
        scale=scale,
        sinks=keywords.get("s_aux"),
        deterministic=bool(keywords.get("deterministic")),
    )
    return out.contiguous()


def _tokens(module: nn.Module, query: Tensor, key: Tensor, keywords: Mapping[str, Any]) -> tuple[Tensor, int]:
    """(the entries, [B, Sq, 1, n]; the keys that each names)."""
    indices, (batch, _, q_len, _) = keywords["indices"], query.shape
    if not _is_integers(indices) or indices.shape[:-1] != (batch, q_len) or keywords.get("block_indices") is not None:
        raise _unknown(module, "indices", f"integers of shape [{batch}, {q_len}, n], with no block_indices")
    return indices[:, :, None], 1


def _blocks(module: nn.Module, query: Tensor, key: Tensor, keywords: Mapping[str, Any]) -> tuple[Tensor, int]:
    """(the entries, [B, Sq, 1 or kv_heads, n]; the keys that each names)."""
    indices, (batch, _, q_len, _), kv_heads = keywords["block_indices"], query.shape, key.shape[1]
    # Transformers' own kernel reads it there too.
    block = getattr(getattr(module, "indexer", None), "block_size", None)
    shapes = ((batch, 1, q_len), (batch, kv_heads, q_len))
    if block is None or not _is_integers(indices) or indices.shape[:-1] not in shapes:
        needs = f"integers of shape [{batch}, {kv_heads} or 1, {q_len}, n], from a layer with an indexer.block_size"
        raise _unknown(module, "block_indices", needs)
    return indices.transpose(1, 2), block


def _is_integers(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64)


def _unknown(module: nn.Module, name: str, needs: str) -> ValueError:
    return ValueError(
        f"{type(module).__name__} passes {name}= in a form that Spanwise does not know. It needs {needs}; "
        "use attn_implementation='eager'"
    )


def _without_repeats(entries: Tensor) -> Tensor:
    """A key that is named twice counts once in eager attention's mask, and twice in `sparse_attention`."""
    entries = entries.sort(3).values
    return entries.masked_fill(entries == pad(entries, (1, 0), value=-1)[..., :-1], -1)


@never_compiled
def _withheld_mask(module: nn.Module, key: Tensor, cache_position: Any) -> Mask:
    """The causal rule and the padding, from the `attention_mask` that the layer itself was called with.

    That is int [B, slots + 1]: how many real tokens come before each slot of the cache. A static cache's unused slots
    come first there, counted up from minus their number.
    """
    counts: Any = _call.arguments_of(module).get("attention_mask")
    if not (_is_integers(counts) and counts.ndim == 2 and isinstance(cache_position, Tensor)):
        raise _unknown(module, "block_indices", "a mask, or else cache_position and the layer's counts of tokens")
    counts, keys = counts.to(key.device), torch.arange(key.shape[2], device=key.device)
    is_real = counts.diff().gather(1, (keys - counts[:, :1]).clamp(max=counts.shape[1] - 2)) > 0
    q_len = len(cache_position)
    spans = pair(keys - cache_position[0].to(key.device), torch.full_like(keys, q_len)) * is_real[..., None]
    return assemble("attention_mask", spans[:, None, :, None], q_len)
