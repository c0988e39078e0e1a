"""Masks that are known only pair by pair: a model's own mask function, and a prepared 4-D tensor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.masking_utils import sdpa_mask

from spanwise._runtime.compiling import never_compiled
from spanwise._runtime.torch_private import version_of
from spanwise.integrations.transformers._require import require
from spanwise.masks._mask import Mask, assemble
from spanwise.masks._spans import from_blocks

_HIDDEN = -9984.0
"""Older code hides a key by adding -10,000, which bfloat16 rounds to this."""
_BIAS = (
    "the 4-D attention mask is a bias: it needs a gradient, or holds values other than 0 and -inf. "
    "Spanwise adds nothing to the scores; use attn_implementation='sdpa'"
)


def evaluated_spans(arguments: dict[str, Any], q_len: int) -> Tensor:
    """[B, Sk, n, 2] for the arguments of the mask interface, in quadratic time and bounded memory."""
    plain: dict[str, Any] = {
        "attention_mask": None,
        "allow_is_causal_skip": False,
        "allow_is_bidirectional_skip": False,
    }

    def by_key(start: int, stop: int) -> Tensor:
        block = {"kv_length": stop - start, "kv_offset": arguments.get("kv_offset", 0) + start}
        visible: Any = sdpa_mask(**(arguments | plain | block))
        return visible.mT

    name = "the model's mask function (use attn_implementation='sdpa' for it)"
    return from_blocks(by_key, arguments["kv_length"], arguments["batch_size"] * q_len, name)[:, 0]


class _Converted(NamedTuple):
    mask: Mask
    state: tuple[Any, ...]
    layers: set[int]
    """Those that have been given `mask`."""


_converted = WeakIdKeyDictionary()


@never_compiled
def from_prepared(prepared: Tensor, layer: torch.nn.Module, q_len: int, device: torch.device) -> Mask:
    """Converts once for a forward pass. Between two the tensor may be edited, which its version need not show."""
    version = None if prepared.is_inference() else version_of(prepared)
    state, known = (q_len, device, version, id(getattr(layer, "config", None))), _converted.get(prepared)
    if known is None or known.state != state or id(layer) in known.layers or getattr(layer, "layer_idx", None) == 0:
        known = _converted[prepared] = _Converted(_convert(prepared, q_len).to(device), state, set())
    known.layers.add(id(layer))
    return known.mask


def _convert(prepared: Tensor, q_len: int) -> Mask:
    if prepared.ndim != 4 or prepared.shape[2] not in (1, q_len):
        raise ValueError(
            f"the attention layer was given a mask of shape {list(prepared.shape)}, and needs "
            f"[batch or 1, heads or 1, {q_len} or 1, keys]"
        )
    _check_dtype(prepared)

    def by_key(start: int, stop: int) -> Tensor:
        return _is_seen(prepared[..., start:stop].mT)

    spans = from_blocks(by_key, prepared.shape[3], prepared.shape[:3].numel(), "the 4-D attention mask")
    return assemble("attention_mask", spans if prepared.shape[2] == q_len else spans * q_len, q_len)


def without_hidden(indices: Tensor, prepared: Tensor) -> Tensor:
    """Keys, [B, Sq, 1, n], with -1 for those that `prepared` hides. Only they are read of it, [B|1, 1, Sq, Sk]."""
    _check_dtype(prepared)
    keys = indices.clamp(0, prepared.shape[3] - 1)
    pairs = prepared.expand(len(keys), -1, -1, -1).transpose(1, 2).gather(3, keys.long())
    return indices.masked_fill(~_is_seen(pairs) | (keys != indices), -1)


def _check_dtype(prepared: Tensor) -> None:
    if prepared.dtype != torch.bool and not prepared.is_floating_point():
        raise TypeError(f"a 4-D attention_mask must be bool, or floats that are 0 or -inf, not {prepared.dtype}")


def _is_seen(pairs: Tensor) -> Tensor:
    """Of values from a prepared mask."""
    if pairs.dtype == torch.bool:
        return pairs
    if pairs.requires_grad:
        raise ValueError(_BIAS)
    is_seen = pairs == 0
    require((is_seen | (pairs <= _HIDDEN)).all(), _BIAS)
    return is_seen
