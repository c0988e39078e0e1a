"""What sharding a model's tokens would silently change. Some of it shows in the config, and some only in the call."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    PreTrainedConfig,
)

from spanwise._runtime.warn import warn_once
from spanwise.integrations.transformers._architecture import other_layer_type
from spanwise.integrations.transformers._call import Call

_ROUTERS = (
    "the routers' balancing loss would cover {}; turn output_router_logits off (in TRL, with router_aux_loss_coef=0)"
)
ROUTERS_ON_ONE_RANK = _ROUTERS.format("only this rank's tokens")
SHARDED_INDEXERS = ("deepseek_v32", "glm_moe_dsa")
"""The model types whose layers take a placement after `replace_sparse_layers`."""
MULTIMODAL = ("gemma3", "gemma4", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl")
"""The multimodal types that are known to treat text as their language model does. PaliGemma, for one, does not."""


class Shard(NamedTuple):
    """What a layer cannot tell from a shard's keywords."""

    is_padded: bool = False
    """Whether the batch had padding, which is now in the global masks alone."""
    is_causal: bool = False
    """Whether `shard_batch` made the masks itself, with the causal rule."""


_markers = WeakIdKeyDictionary()


def marker(tokens: Tensor, *, is_padded: bool, is_causal: bool) -> Tensor:
    """An `attention_mask` of ones, by which a layer knows that it holds a shard even if its placement was lost."""
    ones = torch.ones_like(tokens, dtype=torch.bool)
    _markers[ones] = Shard(is_padded, is_causal)
    return ones


def marked_by(attention_mask: Any) -> Shard | None:
    return _markers.get(attention_mask) if isinstance(attention_mask, Tensor) else None


class _ForReplacedLayers:
    """No config shows whether its model's layers were replaced. Transformers' own ask their mask for its shape."""

    @property
    def shape(self) -> NoReturn:
        raise ValueError("this model's indexers would see only this rank's tokens; call replace_sparse_layers(model)")

    ndim = shape


def indexed_marker() -> dict[str, Any]:
    """In place of `marker`, for a model with an indexer. The model takes a dict for masks that are ready."""
    return {"indexed_attention": _ForReplacedLayers()}


def is_indexed_shard(attention_mask: Any) -> bool:
    return isinstance(attention_mask, Mapping) and isinstance(
        attention_mask.get("indexed_attention"), _ForReplacedLayers
    )


def shards_indexers(config: PreTrainedConfig) -> bool:
    """Transformers 5.17 has another name for the layers, which cannot be replaced there."""
    return config.model_type in SHARDED_INDEXERS and set(config.layer_types or ()) == {"indexed_attention"}


def check_model(config: PreTrainedConfig) -> None:
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config must be a model's config, as in model.config, not {type(config).__name__}")
    if reason := _obstacle(config):
        raise ValueError(f"shard_batch cannot shard a {config.model_type} model's tokens: {reason}")
    text = config.get_text_config()
    if text._attn_implementation != "spanwise" and not shards_indexers(text):
        raise ValueError(
            f"the model's attention is {text._attn_implementation!r}, which would ignore the placement; load it "
            "with attn_implementation='spanwise', and pass model.config"
        )


def check_call(call: Call, config: PreTrainedConfig) -> None:
    """For a call with a `placement`, which need not have come from `shard_batch`."""
    if not _is_split(call.arguments["placement"]):
        return
    if call.next_token_labels() is not None:
        raise ValueError(
            "labels would be shifted within this rank's shard, though a token's successor may be on another rank; "
            "shift them before sharding, and pass them as shift_labels too"
        )
    if "position_ids" not in call.arguments:
        warn_once("with no position_ids, each rank counts its shard from 0; pass placement.shard(position_ids)")
    # Dynamic RoPE and the like change nothing in rows that are short enough, so this is no refusal.
    if reason := _local_positions(config):
        warn_once(f"placement= may change a {config.model_type} model's results: {reason}")


def check_layer(layer: nn.Module, shard: Shard | None, is_causal: bool, keywords: Mapping[str, Any]) -> None:
    """For a layer that holds a shard. `is_causal` is the model's own rule, in this call."""
    if "placement" not in keywords:
        raise ValueError(
            f"{type(layer).__name__} was given a shard without its placement. Pass all of shard_batch's result to "
            "the model; if you did, this model does not hand keywords on to its attention, and cannot be sharded"
        )
    if shard is not None and shard.is_causal and not is_causal:
        raise ValueError(
            "the model attends both ways in this call, as with is_causal=False, but shard_batch made causal masks; "
            "give its batch a spanwise_mask"
        )
    if keywords.get("output_router_logits", getattr(getattr(layer, "config", None), "output_router_logits", False)):
        if _is_split(keywords["placement"]):
            raise ValueError(ROUTERS_ON_ONE_RANK)
        if shard is not None and shard.is_padded:
            raise ValueError(_ROUTERS.format("the padding, which a shard's attention_mask does not show"))


def _is_split(placement: Any) -> bool:
    return getattr(placement, "world_size", 1) > 1


def _obstacle(config: PreTrainedConfig) -> str | None:
    """Sharding is right if tokens meet in attention alone, and know their places by `position_ids` alone."""
    text = config.get_text_config()
    is_encoder = type(text) in MODEL_FOR_MASKED_LM_MAPPING or not getattr(text, "is_causal", True)
    if is_encoder or config.is_encoder_decoder:
        return "it must be a causal language model"
    if text is not config and config.model_type not in MULTIMODAL:
        return f"the multimodal types that it takes are {', '.join(MULTIMODAL)}; load the language model alone"
    if (other := other_layer_type(text)) and not shards_indexers(text):
        return f"its {other} layers would see only this rank's tokens"
    if reason := _local_positions(text):
        return reason
    if getattr(text, "output_router_logits", False):
        return ROUTERS_ON_ONE_RANK
    model: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(
        type(text), MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    )
    if model is None or not model.is_backend_compatible():
        return "Transformers does not list it as a causal language model that hands keywords on to its attention"
    return None


def _local_positions(config: PreTrainedConfig) -> str | None:
    """How the model's sense of position would depend on which tokens a rank holds."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, Mapping))):
        kind = parameters.get("rope_type") or ""
        if "dynamic" in kind or kind == "longrope":
            return f"its {kind} RoPE would follow each rank's own largest position; use a fixed kind, such as yarn"
    if getattr(config, "attn_temperature_tuning", False):
        return "attn_temperature_tuning counts tokens from the start of each shard; turn it off"
    return None
