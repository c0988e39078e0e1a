"""The function that is registered with `AttentionMaskInterface`: it runs once for each kind of layer in a pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import sdpa_mask
from transformers.utils.import_utils import is_tracing

from spanwise._runtime.compiling import never_compiled
from spanwise._runtime.device import is_capturing
from spanwise._runtime.warn import warn_once
from spanwise.integrations.transformers import _architecture, _call, _dense, _labels, _rules, _shard_rules
from spanwise.integrations.transformers._call import Call
from spanwise.integrations.transformers._documents import Packing
from spanwise.integrations.transformers._layer_mask import LayerMask

_FOR_THE_LAYERS = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "spanwise_mask", "output_router_logits")
_FOR_ONE_QUERY = {*_FOR_THE_LAYERS, "placement"} - {"position_ids"}


def create(**arguments: Any) -> LayerMask | Tensor | None:
    if _architecture.indexes_a_dense_mask(arguments.get("config")):
        arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return sdpa_mask(**arguments)
    given = arguments.get("attention_mask")
    # With a static cache, `generate` makes the masks ahead of the compiled forward pass, which then asks again.
    return given if isinstance(given, LayerMask) else _create(arguments)


@never_compiled
def _create(arguments: dict[str, Any]) -> LayerMask:
    k_len, k_offset = arguments["kv_length"], arguments.get("kv_offset", 0)
    q_len, q_offset, device = arguments["q_length"], arguments.get("q_offset", 0), arguments.get("device", "cpu")
    keys = _rules.keys_of(q_len, k_len, q_offset, k_offset, device)
    rule, runs = _rules.read(arguments["mask_function"], arguments.get("use_vmap", False))
    given = arguments.get("attention_mask")
    shard = _shard_rules.marked_by(given)
    is_padded = shard is None and given is not None
    padding = key_padding(given, arguments["batch_size"], k_len, k_offset) if is_padded else None
    spans = None
    # A step of `generate` is bound by the host, and mostly needs no mask. Transformers clears this flag for a cache
    # that may be compiled. Under it, its own `sdpa` too waits for the device to look at the padding.
    is_step = arguments.get("allow_is_causal_skip") and q_len == 1 and isinstance(q_offset, int) and runs is None
    if not (is_step and _rules.hides_nothing(rule, q_offset, k_offset, k_offset + k_len - 1)):
        spans = _dense.evaluated_spans(arguments, q_len) if rule.kind == "unknown" else _rules.spans_of(rule, keys)
        if spans.shape[2] > 1 and "blocks" in rule.kinds():
            # A block mostly touches the causal span, and one span is quicker than two. Finding blocks waited already.
            spans = spans[:, :, : max(int((spans[..., 0] < spans[..., 1]).sum(2).max()), 1)]
    elif padding is not None and _is_all(padding):
        padding = None
    mask = LayerMask(rule, spans, keys, arguments["batch_size"], runs, padding)
    mask.k_offset, mask.shard = k_offset, shard
    # Transformers' own back ends get None here, so models take no care over the lengths that they ask for.
    is_plain = rule.kind == "all" and runs is None and padding is None
    mask.fits_any_shape = is_plain and arguments.get("allow_is_bidirectional_skip", False)
    if (call := _call.find(arguments.get("config"))) is not None:
        _follow(call, mask, arguments["config"])
    return mask


def _is_all(padding: Tensor) -> bool:
    """False for a tensor without values, as in an export, and while a CUDA graph is captured."""
    return not is_tracing(padding) and not padding.is_meta and bool(padding.all())


def _follow(call: Call, mask: LayerMask, config: Any) -> None:
    """Keeps what the layers need of the model's call, and speaks up about what attention alone cannot get right."""
    if mask.shape[2] == 1 and _FOR_ONE_QUERY.isdisjoint(call.arguments):
        return
    numbers = _numbered_mask(call, mask)
    can_wait = mask.shape[2] > 1 and not (torch.compiler.is_compiling() or is_capturing())
    if call.has_cross_attention():
        if can_wait and numbers is not None and (numbers >= 2).any():
            warn_once(
                "attention_mask numbers several documents in a row, but they see each other in a model with "
                "cross-attention; give each document a row"
            )
        return
    mask.keywords = {name: call.arguments.get(name) for name in _FOR_THE_LAYERS} | {"numbered_mask": numbers}
    if not _architecture.packs_by_position(config):
        del mask.keywords["position_ids"]
    if "placement" in call.arguments:
        _shard_rules.check_call(call, config)
        mask.shard = mask.shard or _shard_rules.Shard()
    if can_wait and "spanwise_mask" in call.arguments:
        _check_labels(call, mask)
    elif can_wait:
        _warn_of_other_layers(call, mask, config)


def _numbered_mask(call: Call, mask: LayerMask) -> Tensor | None:
    """[B, Sq]: the queries' part of the caller's `attention_mask`, if its values may say more than a bool."""
    numbers, (batch, _, q_len, _) = call.arguments.get("attention_mask"), mask.shape
    if not isinstance(numbers, Tensor) or numbers.dtype == torch.bool or numbers.ndim != 2:
        return None
    if q_len == 1 or len(numbers) != batch or numbers.shape[1] < q_len:
        return None
    if numbers.shape[1] == q_len:
        return numbers
    keys = mask.keys
    queries = torch.arange(q_len, device=keys.row.device) + (keys.token[0, 0] - keys.row[0, 0])
    return numbers.to(queries.device)[:, queries.clamp(max=numbers.shape[1] - 1)]


def _check_labels(call: Call, mask: LayerMask) -> None:
    labels, (batch, _, q_len, k_len) = call.next_token_labels(), mask.shape
    if isinstance(labels, Tensor) and labels.shape == (batch, q_len) and q_len == k_len:
        given = mask.replacement(call.arguments["spanwise_mask"], Packing.of(mask.keywords))
        _labels.check(labels, {mask.layer_type: given}, mask.padding, call.arguments.get("ignore_index"))


def _warn_of_other_layers(call: Call, mask: LayerMask, config: Any) -> None:
    """Waits for the device only in a hybrid model whose call may be packed."""
    packing = Packing.of(mask.keywords)
    # Given boundaries, a layer with an indexer either keeps to them or is refused.
    ignored = () if packing.cu_seq_lens_q is None else _architecture.INDEXED
    kind = _architecture.leaking_layer_type(call.models[0], config, packing, mask.mask.device, ignored)
    if kind is None:
        return
    packing = mask.usable(packing)
    # Under `torch.compile`, Transformers numbers the documents even of a row that has one.
    if (mask.runs is not None and mask.runs.any()) or (not packing.is_empty() and mask.starts(packing).any()):
        _architecture.warn_of_leak(call.models[0], kind)


def key_padding(attention_mask: Any, batch: int, k_len: int, k_offset: int) -> Tensor:
    """bool [B, Sk]. Keys past the end of `attention_mask` are a static cache's unused slots."""
    if not isinstance(attention_mask, Tensor):
        raise TypeError(
            f"attention_mask must be a tensor, not {type(attention_mask).__name__}; pass a Mask as spanwise_mask="
        )
    if attention_mask.ndim != 2 or len(attention_mask) != batch:
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}, and must be [{batch}, tokens]")
    keep = attention_mask[:, k_offset : k_offset + k_len].bool()
    return keep if keep.shape[1] == k_len else pad(keep, (0, k_len - keep.shape[1]))
