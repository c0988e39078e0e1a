"""Context parallelism for a causal language model: one collated batch in, this rank's share of it out."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig

from spanwise._comm.link import checksum, open_link
from spanwise._runtime.compiling import never_compiled
from spanwise.context_parallel._placement import _agreement, place
from spanwise.context_parallel._state import Strategy
from spanwise.integrations.transformers import _labels, _rules, _shard_rules
from spanwise.integrations.transformers._documents import Packing
from spanwise.integrations.transformers._labels import IGNORED
from spanwise.integrations.transformers._layer_mask import LayerMask
from spanwise.integrations.transformers._rules import Rule
from spanwise.masks import _checks
from spanwise.masks._checks import Device
from spanwise.masks._mask import Mask

_PER_TOKEN = ("input_ids", "position_ids", "attention_mask", "labels", "shift_labels")
_BOUNDARIES = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_OTHERS = (*_BOUNDARIES, "spanwise_mask", "num_items_in_batch")
_MEDIA = ("pixel", "image", "video", "audio", "input_features", "mm_")
"""Parts of the names of a processor's other outputs."""
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@never_compiled
def shard_batch(
    batch: Mapping[str, Any],
    config: PreTrainedConfig,
    group: Any,
    *,
    strategy: Strategy = "auto",
    device: Device = None,
) -> dict[str, Any]:
    """This rank's keywords for `model(**shard)`. Every rank of the group calls it, with the same batch.

    The model's loss is then this rank's share: the ranks' losses, and their gradients, add up to the whole batch's.
    FSDP and DDP average gradients, so under them multiply it by `shard["placement"].world_size`.

    Args:
        batch: `input_ids`, [B, S], with any of `position_ids`, `attention_mask`, `labels` or `shift_labels`,
            `cu_seq_lens_q` and `cu_seq_lens_k`, `seq_idx`, `spanwise_mask` and `num_items_in_batch`. With `labels`, a
            labelled token must come right after the token that predicts it.
        config: `model.config`, of a causal language model whose attention is "spanwise", or of DeepSeek V3.2 or GLM-5
            after `replace_sparse_layers`. Some multimodal models, such as Gemma 3, are taken for a batch of text alone.
        group: a process group, a 1-D `DeviceMesh`, or None for one rank.
        strategy: as in `spanwise.place`.
        device: the model's; by default that of `input_ids`.

    Returns:
        The shards `input_ids` and `position_ids`; `spanwise_mask`, the global masks by layer type; `placement`; an
        `attention_mask` that marks a shard; and `use_cache=False`. With labels, also their shifted shard, as
        `shift_labels` and as `labels`, and `num_items_in_batch`, their count over all the ranks unless the batch
        gave one.
    """
    link = open_link(group)
    with _agreement(link, "shard_batch") as claims:
        _shard_rules.check_model(config)
        if not isinstance(batch, Mapping):
            raise TypeError(f"batch must be a dict of tensors, as a collator returns, not {type(batch).__name__}")
        if config.model_type in _shard_rules.MULTIMODAL:
            batch, config = _text_alone(batch), config.get_text_config()
        tensors = _per_token(batch)
        if "position_ids" not in tensors and not getattr(config, "rope_parameters", None):
            raise ValueError(f"batch needs position_ids, since a {config.model_type} model may count in its own way")
        # The masks' digest would not show a sampler that gives each rank other rows of one length.
        claims += [f"{name} {checksum(x)}" for name, x in tensors.items()]
        count = batch.get("num_items_in_batch")
        claims.append(f"num_items_in_batch {None if count is None else float(count)}")
        tensors = {name: _checks.send(x, device) for name, x in tensors.items()}
        keep = tensors["attention_mask"].bool() if "attention_mask" in tensors else None
        masks = _global_masks(batch, tensors, keep, config)
        if "labels" in tensors and "shift_labels" not in tensors:
            _labels.check(tensors["labels"], masks, keep)
    tokens = tensors["input_ids"]
    placement = place(list(masks.values()), link, strategy=strategy, device=tokens.device)
    positions = tensors.get("position_ids", torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens))
    shard: dict[str, Any] = {
        "input_ids": placement.shard(tokens),
        "position_ids": placement.shard(positions),
        "spanwise_mask": masks,
        "placement": placement,
        "use_cache": False,
    }
    shard["attention_mask"] = _shard_rules.marker(
        shard["input_ids"], is_padded=keep is not None and not keep.all(), is_causal=batch.get("spanwise_mask") is None
    )
    if _shard_rules.shards_indexers(config):
        shard["attention_mask"] = _shard_rules.indexed_marker()
    # Labels are shifted first, since a token's successor may be on another rank.
    labels = tensors.get("shift_labels")
    if labels is None and "labels" in tensors:
        labels = pad(tensors["labels"][:, 1:], (0, 1), value=IGNORED)
    if labels is not None:
        # A model computes its loss only if it has `labels`, and then reads `shift_labels` in their place.
        shard["labels"] = shard["shift_labels"] = placement.shard(labels, fill=IGNORED)
        shard["num_items_in_batch"] = (labels != IGNORED).sum().clamp(min=1) if count is None else count
    return shard


def _text_alone(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Less the token types, which a processor returns for text too, as zeros."""
    given = {name: value for name, value in batch.items() if value is not None}
    media = [name for name in _TOKEN_TYPES if torch.as_tensor(given.pop(name, 0)).any()]
    if media := media + [name for name in given if any(part in name for part in _MEDIA)]:
        raise ValueError(
            f"batch holds images, video or audio, in {media}, and shard_batch can shard only text; give the model "
            "such a batch whole"
        )
    return given


def _per_token(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    given = [name for name, value in batch.items() if value is not None]
    if unknown := [name for name in given if name not in _PER_TOKEN + _OTHERS]:
        raise ValueError(
            f"batch holds {unknown}, which shard_batch cannot shard; leave them out, and cut any that has a value "
            "for each token with placement.shard"
        )
    if "input_ids" not in given:
        raise ValueError(f"batch needs input_ids, and holds {given}")
    tensors = {
        name: _checks.as_tensor(name, batch[name], (2,), "[batch, tokens]") for name in _PER_TOKEN if name in given
    }
    shape = tensors["input_ids"].shape
    if not shape.numel():
        raise ValueError(f"input_ids has shape {list(shape)}, and needs at least one token")
    for name, x in tensors.items():
        if x.shape != shape and (name != "position_ids" or x.shape != (1, shape[1])):
            raise ValueError(f"{name} has shape {list(x.shape)}, and must match input_ids' {list(shape)}")
        if name == "attention_mask":
            x = torch.where(x != 0, x.long().clamp(min=1), 0)
        x = _checks.integers(name, x, (2,), "[batch, tokens]").long()
        tensors[name] = x.expand(shape)
    return tensors


def _layer_types(config: PreTrainedConfig) -> list[str]:
    if _shard_rules.shards_indexers(config):
        return ["full_attention"]
    if kinds := getattr(config, "layer_types", None):
        return sorted(set(kinds))
    if getattr(config, "sliding_window", None):
        return ["sliding_attention"]
    return ["chunked_attention" if getattr(config, "attention_chunk_size", None) else "full_attention"]


def _global_masks(
    batch: Mapping[str, Any], tensors: dict[str, Tensor], padding: Tensor | None, config: PreTrainedConfig
) -> dict[str, Mask]:
    tokens, given, runs = tensors["input_ids"], batch.get("spanwise_mask"), None
    packing = Packing.of({**batch, **tensors, "numbered_mask": tensors.get("attention_mask")})
    if packing.position_ids is not None and padding is None and not _shard_rules.shards_indexers(config):
        # These are the documents that Transformers itself would find in the whole batch. For indexers it finds none.
        runs = pad(packing.position_ids.diff() != 1, (1, 0)).cumsum(1)
    keys = _rules.keys_of(tokens.shape[1], tokens.shape[1], 0, 0, tokens.device)
    masks = {}
    for kind in _layer_types(config):
        rule = Rule("causal")
        if kind == "sliding_attention":
            rule = Rule("and", (rule, Rule("window", size=config.sliding_window)))
        elif kind == "chunked_attention":
            lead = tokens.new_zeros(1) if padding is None else (padding.cumsum(1) == 0).sum(1)
            rule = Rule("and", (rule, Rule("chunk", size=config.attention_chunk_size, table=lead)))
        rule = rule if runs is None else Rule("by position", (rule,), table=packing.position_ids)
        own = LayerMask(rule, _rules.spans_of(rule, keys), keys, len(tokens), runs, padding)
        masks[kind] = own.packed(packing) if given is None else own.padded(own.replacement(given, packing))
    return masks
