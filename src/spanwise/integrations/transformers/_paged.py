"""A layer's attention under continuous batching, where one packed row holds all of a step's requests.

Transformers describes a step of decodes by a block table, and any other by the slot of each key. Release 5.17 hands the
layer its cache. Later ones have the model update it, and hand over either its pages or the keys that they gathered.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spanwise.paged._api import paged_append, paged_attention


class _Keys(NamedTuple):
    k_cache: Tensor
    v_cache: Tensor
    block_table: Tensor


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, keywords: dict[str, Any]
) -> Tensor:
    """Takes [1, heads, tokens, dim], and returns [1, tokens, heads, dim]."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    window = _window_of(module)
    kind, boundaries = "full_attention" if window is None else "sliding_attention", keywords["cu_seq_lens_q"]
    key_boundaries = _of_kind(keywords["cu_seq_lens_k"], kind)
    lengths = key_boundaries.diff()
    if keywords.get("block_table") is None:
        longest = _of_kind(keywords.get("max_length_k", keywords.get("max_seqlen_k")), kind)
        places = key_boundaries[:-1, None] + torch.arange(longest, dtype=torch.int32, device=q.device)
        keys = _by_slot(module, k, v, places, window is None, keywords)
    else:
        keys = _by_table(module, k, v, lengths, keywords)
        # Without boundaries a decode needs no scheduler. A request that only pads has no key, and so gives 0.
        if len(q) == len(lengths):
            q, boundaries = q[:, None], None
    scoring: dict[str, Any] = {"scale": scale, "softcap": keywords.get("softcap"), "sinks": keywords.get("s_aux")}
    out, _ = paged_attention(
        q, keys.k_cache, keys.v_cache, keys.block_table, lengths, cu_seqlens_q=boundaries, window=window, **scoring
    )
    return out.flatten(0, -3)[None]


def _window_of(module: Any) -> int | None:
    """By the rule of Transformers' cache, since not every model tells its attention function."""
    size, kinds = getattr(module.config, "sliding_window", None), getattr(module.config, "layer_types", None)
    return size - 1 if size and (kinds is None or kinds[module.layer_idx] == "sliding_attention") else None


def _of_kind(value: Any, kind: str) -> Any:
    return value[kind] if isinstance(value, dict) else value


def _by_table(module: nn.Module, k: Tensor, v: Tensor, lengths: Tensor, keywords: dict[str, Any]) -> _Keys:
    """Appends each request's one new token."""
    if (cache := keywords.get("cache")) is None:
        keys = _Keys(keywords["k_cache"], keywords["v_cache"], keywords["block_table"])
    else:
        group, layer = cache.layer_index_to_group_indices[module.layer_idx]
        k_cache, v_cache = (x[layer].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
        keys = _Keys(k_cache, v_cache, keywords["block_table"][group])
    page_size, last = keys.k_cache.shape[1], (lengths.long() - 1).clamp(min=0)
    pages = keys.block_table.gather(1, last[:, None] // page_size)[:, 0].long()
    slots = torch.where(lengths > 0, pages * page_size + last % page_size, -1)
    paged_append(keys.k_cache, keys.v_cache, k[: len(slots)], v[: len(slots)], slots)
    return keys


def _by_slot(module: nn.Module, k: Tensor, v: Tensor, places: Tensor, is_full: bool, keywords: dict[str, Any]) -> _Keys:
    """As pages of one token. `places` are those of each request's keys among all the step's."""
    if (cache := keywords.get("cache")) is not None:
        group, layer = cache.layer_index_to_group_indices[module.layer_idx]
        read, write = keywords["read_index"], keywords["write_index"]
        # A sliding layer's ring cannot be read in place: a long chunk overwrites keys that its own first rows see.
        if is_full and len(read[group]):
            k_cache, v_cache = cache.key_cache[layer][:, None], cache.value_cache[layer][:, None]
            paged_append(k_cache, v_cache, k, v, write[group])
            return _Keys(k_cache, v_cache, read[group][places.clamp(max=len(read[group]) - 1)].int())
        k, v = cache.update(k.transpose(0, 1)[None], v.transpose(0, 1)[None], module.layer_idx, read, write)
    return _Keys(k[:, None], v[:, None], places)
