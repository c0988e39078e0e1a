"""What runs before and after a base model's forward. A dict of masks keeps Transformers from making its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from spanwise._runtime.compiling import never_compiled
from spanwise.integrations.transformers import _call, _labels, _shard_rules
from spanwise.integrations.transformers._documents import Packing
from spanwise.integrations.transformers._require import require
from spanwise.integrations.transformers._sparse import _layout
from spanwise.integrations.transformers._sparse._layout import Layout, Rows
from spanwise.integrations.transformers._sparse._loss import Losses, Objective
from spanwise.masks._mask import Mask
from spanwise.masks._spans import run_edges

OBJECTIVE = "_spanwise_objective"
"""The attribute of a base model whose layers were replaced."""
_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")
_PACKED_CACHE = "a cache cannot keep packed documents apart; give each document a row, or use no cache"


def before(model: PreTrainedModel, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...] | None:
    call = dict(zip(_POSITIONAL, args, strict=False)) | keywords
    if call.get("output_attentions", model.config.output_attentions):
        raise ValueError("output_attentions needs a model without replace_sparse_layers: Spanwise forms no weights")
    if call.get("is_causal", getattr(model.config, "is_causal", True)) is False:
        raise ValueError("the layers from replace_sparse_layers are causal, so is_causal=False cannot apply")
    if getattr(model, OBJECTIVE).last is not None:
        getattr(model, OBJECTIVE).last = None
    given = call.get("attention_mask")
    if isinstance(given, Mapping) and isinstance(given.get("indexed_attention"), Layout):
        return None
    if (call.get("input_ids") is None) == (call.get("inputs_embeds") is None):
        return None
    return (), _prepared(model, call)


def after(model: PreTrainedModel, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
    layout = keywords["attention_mask"]["indexed_attention"]
    if layout.losses is not None:
        _collect(getattr(model, OBJECTIVE), layout, output[0])


@never_compiled
def _collect(objective: Objective, layout: Layout, last_hidden_state: Tensor) -> None:
    assert layout.losses is not None
    objective.last = layout.losses.collect(last_hidden_state), layout.keep.sum().to(last_hidden_state.device)


def masks_for_generate(
    config: Any, inputs_embeds: Tensor, attention_mask: Any, cache: Any, position_ids: Any = None, **others: Any
) -> dict[str, Any]:
    """With a static cache, `generate` makes the masks ahead of the forward pass, which it may compile."""
    rows = _layout.find_rows(config, inputs_embeds, attention_mask, cache, Packing.of({"position_ids": position_ids}))
    return _as_masks(_cached(config, rows, attention_mask, cache))


@never_compiled
def _prepared(model: PreTrainedModel, call: dict[str, Any]) -> dict[str, Any]:
    """The model's keywords, with a `Layout` for its mask."""
    tokens = call["inputs_embeds"] if call.get("input_ids") is None else call["input_ids"]
    if (older := call.pop("past_key_values", None)) is not None:
        call["cache"] = older
    stage = getattr(model, OBJECTIVE).stage if model.training else None
    is_learning = model.training and torch.is_grad_enabled()
    # Checkpointed layers drop a cache, and the loss needs a gradient for every key.
    is_cacheless = is_learning and (stage is not None or model.gradient_checkpointing)
    if (cache := call.get("cache")) is not None and not isinstance(cache, Cache):
        raise TypeError(
            f"the layers from replace_sparse_layers need a DynamicCache or a StaticCache, not {type(cache).__name__}; "
            "in place of continuous batching, use the model's generate"
        )
    if is_cacheless and (cache is not None or (call.get("use_cache") and stage is not None)):
        raise ValueError("a cache cannot go with indexer_loss or gradient checkpointing in training; ask for none")
    if cache is not None or call.get("use_cache"):
        stage = None
    if call.get("spanwise_mask") is not None or call.get("placement") is not None:
        layout = _callers(model, tokens, call)
    else:
        layout = _models_own(model.config, tokens, call, can_cache=not is_cacheless and stage is None)
    if stage is not None:
        keep = layout.keep if layout.placement is None else layout.placement.shard(layout.keep, fill=False)
        # A shard that was cut by hand may lack the placement's padding.
        layout.losses = Losses(stage, keep[:, : tokens.shape[1]])
    return call | {"attention_mask": _as_masks(layout), "use_cache": call.get("cache") is not None}


def _as_masks(layout: Layout) -> dict[str, Any]:
    """Given no `position_ids`, V4 takes them from the counts under "compression"."""
    return {"indexed_attention": layout} | ({} if layout.counts is None else {"compression": layout.counts})


def _rows(config: Any, tokens: Tensor, call: dict[str, Any]) -> Rows:
    given = call.get("attention_mask")
    if _shard_rules.is_indexed_shard(given):
        raise ValueError("the model was given a shard without its placement; pass all of shard_batch's result")
    if isinstance(given, Mapping) or (isinstance(given, Tensor) and given.ndim == 4):
        raise ValueError(
            "the layers from replace_sparse_layers take no prepared attention_mask; pass a 2-D one, or a Mask as "
            "spanwise_mask=. For generate, call replace_sparse_layers on the model that has the head"
        )
    return _layout.find_rows(config, tokens, given, call.get("cache"), Packing.of(call))


def _models_own(config: Any, tokens: Tensor, call: dict[str, Any], can_cache: bool) -> Layout:
    """Sets the `cache` and `position_ids` of `call`, where the model would have made its own."""
    rows = _rows(config, tokens, call)
    if call.get("cache") is None and can_cache:
        # A cache that only the config asks for is not worth refusing a packed row.
        is_wanted = call.get("use_cache")
        if is_wanted or (is_wanted is None and config.use_cache and not rows.starts.any()):
            call["cache"] = DynamicCache(config=config)
    if call.get("cache") is not None:
        return _cached(config, rows, call.get("attention_mask"), call["cache"])
    layout = _layout.of_documents(config, rows)
    if layout.compressions and call.get("position_ids") is None:
        # An entry's position counts its document's tokens, so a query's must.
        kept = rows.keep.cumsum(1)
        earlier = (kept - rows.keep.long()).gather(1, run_edges(rows.starts)[..., 0])
        call["position_ids"] = (kept - earlier - 1).clamp(min=0)
    return layout


def _cached(config: Any, rows: Rows, attention_mask: Tensor | None, cache: Cache) -> Layout:
    if rows.starts.shape[1] > 1:
        require(~rows.starts.any(), _PACKED_CACHE)
    return _layout.of_cache(config, rows, attention_mask, cache)


def _callers(model: PreTrainedModel, tokens: Tensor, call: dict[str, Any]) -> Layout:
    """For a `spanwise_mask`, which takes the place of the causal rule and the documents."""
    config, given, placement = model.config, call.get("spanwise_mask"), call.get("placement")
    if config.model_type not in _shard_rules.SHARDED_INDEXERS:
        raise ValueError(
            f"{config.model_type} pools neighbouring tokens, which can follow neither a spanwise_mask nor a placement; "
            "describe its documents with position_ids, and run it unsharded"
        )
    if given is None:
        raise ValueError("placement= needs spanwise_mask=, the global mask; shard_batch makes both")
    if call.get("cache") is not None or call.get("use_cache"):
        raise ValueError("the layers from replace_sparse_layers take no cache with a spanwise_mask; leave one out")
    if placement is not None and _shard_rules.is_indexed_shard(call.get("attention_mask")):
        call["attention_mask"] = None
    rows = _rows(config, tokens, call)
    mask: Mask = rows.own.replacement(given, Packing.of(call), is_global=placement is not None)
    outer = _call.find(config)
    if placement is None:
        labels = None if outer is None else outer.next_token_labels()
        if isinstance(labels, Tensor) and labels.shape == rows.keep.shape:
            _labels.check(labels, {"full_attention": mask}, rows.keep, call.get("ignore_index"))
        return _layout.of_given_mask(rows.own.padded(mask).to(tokens.device), len(tokens), None)
    if outer is not None:
        _shard_rules.check_call(outer, config)
    if rows.own.padding is not None:
        require(
            rows.keep.all(), "a padded attention_mask cannot go with placement=; put the padding in the global mask"
        )
    return _layout.of_given_mask(mask, len(tokens), placement)
