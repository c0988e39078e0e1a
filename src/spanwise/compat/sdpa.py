"""PyTorch's `scaled_dot_product_attention`, with span masks and placements."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spanwise._api import attention
from spanwise._api._dtensor import MeshLayout
from spanwise._core.checks import check_are_tensors, is_dtensor
from spanwise.compat._paddle_bridge import takes_paddle
from spanwise.context_parallel._placement import Placement
from spanwise.masks._mask import Mask, assemble

__all__ = ["scaled_dot_product_attention"]

_LAYOUT = "tensors are [..., heads, tokens, dim]"


@takes_paddle
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Mask | Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    placement: Placement | None = None,
) -> Tensor:
    """As `torch.nn.functional`'s: tensors are [..., heads, tokens, dim], and `is_causal` is aligned top-left.

    DTensors are [batch, heads, tokens, dim], and are otherwise as in `spanwise.attention`.

    Args:
        attn_mask: a `Mask`, torch's `causal_lower_right` or `causal_upper_left`, or a bool tensor that broadcasts to
            the scores. The last is converted in each call, which waits for the device. Scores to add are not supported.
        placement: as in `spanwise.attention`. The tensors are shards, and the mask is global.
    """
    inputs = {"query": query, "key": key, "value": value}
    if is_dtensor(query):
        attn_mask = _check_dtensors(inputs, attn_mask, placement)
    else:
        check_are_tensors(**inputs)
    for name, x in inputs.items():
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {list(x.shape)}, and needs at least 2 axes; {_LAYOUT}")
    axes = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (x[(None,) * (max(axes, 4) - x.ndim)] for x in inputs.values())
    batch, heads, kv_heads = _leading_shape(q, k, v, enable_gqa)
    q, k, v = (_flattened(x, batch, count).transpose(1, 2) for x, count in ((q, heads), (k, kv_heads), (v, kv_heads)))

    lengths = (placement.length,) * 2 if isinstance(placement, Placement) else (q.shape[1], k.shape[1])
    mask, is_bottom_right = attn_mask, False
    if _is_causal_bias(mask):
        mask, is_causal, is_bottom_right = None, True, _read_causal_bias(mask, is_causal, *lengths)
    elif isinstance(mask, Tensor):
        mask = _from_tensor(mask, batch, heads, *lengths)
        if isinstance(placement, Placement):
            placement.bind(mask, causal=is_causal)
    elif mask is not None and not isinstance(mask, Mask):
        raise TypeError(f"attn_mask must be a Mask, a causal bias or a bool tensor, not {type(mask).__name__}")
    if is_causal and not is_bottom_right and lengths[0] != lengths[1]:
        top_left = _top_left(*lengths, q.device)
        mask, is_causal = top_left if mask is None else mask & top_left, False

    out = attention(q, k, v, mask, causal=is_causal, scale=scale, dropout=dropout_p, placement=placement)
    return out.transpose(1, 2).view((*batch, heads, q.shape[1], v.shape[3])[-axes:])


def _check_dtensors(inputs: dict[str, Tensor], mask: Any, placement: Placement | None) -> Any:
    """In this call's names and axes. Returns the mask, gathered if it is a DTensor."""
    for name, x in inputs.items():
        if is_dtensor(x) and x.ndim != 4:
            raise ValueError(f"{name} is a DTensor of shape {list(x.shape)}, and must be [batch, heads, tokens, dim]")
    layout = MeshLayout(inputs, ("batch", "heads", "tokens", "dim"), placement)
    if not is_dtensor(mask):
        return mask
    layout.check("attn_mask", mask, ("batch", "heads", "rows", "keys")[-mask.ndim :])
    return mask.full_tensor()


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Sequence[int], int, int]:
    """(batch axes, query heads, KV heads), after broadcasting."""
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        (kv_heads,) = torch.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
        (heads,) = q.shape[-3:-2] if enable_gqa else torch.broadcast_shapes(q.shape[-3:-2], (kv_heads,))
    except RuntimeError:
        raise ValueError(
            f"query, key and value have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}, whose leading "
            f"axes must broadcast, except for fewer key and value heads under enable_gqa=True; {_LAYOUT}"
        ) from None
    return batch, heads, kv_heads


def _flattened(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    return x.expand(*batch, heads, -1, -1).reshape(math.prod(batch), heads, *x.shape[-2:])


def _is_causal_bias(mask: Any) -> bool:
    # Importing that module would import Dynamo, which takes a second.
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _read_causal_bias(bias: Any, is_causal: bool, q_len: int, k_len: int) -> bool:
    """Whether it is aligned bottom-right."""
    if is_causal:
        raise ValueError("attn_mask is a causal bias, which takes the place of is_causal=True; pass only one of them")
    if (bias.seq_len_q, bias.seq_len_kv) != (q_len, k_len):
        raise ValueError(
            f"attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, and needs {q_len} "
            f"and {k_len}; with a placement, those are the global lengths"
        )
    return bias.variant.name == "LOWER_RIGHT"


def _from_tensor(visible: Tensor, batch: Sequence[int], heads: int, q_len: int, k_len: int) -> Mask:
    check_are_tensors(attn_mask=visible)
    if visible.dtype != torch.bool:
        raise TypeError(f"attn_mask is {visible.dtype}, and must be bool or a Mask: scores to add are not supported")
    scores = (*batch, heads, q_len, k_len)
    sizes = zip(reversed(visible.shape), reversed(scores), strict=False)
    if visible.ndim > len(scores) or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(f"attn_mask has shape {list(visible.shape)}, and must broadcast to the scores' {list(scores)}")
    visible = visible[(None,) * (len(scores) - visible.ndim)]
    visible = _flattened(visible, batch if visible.shape[:-3].numel() > 1 else visible.shape[:-3], visible.shape[-3])
    if visible.shape[2] == 1:
        # Every row sees the same keys, as under key padding. That needs no table of rows by keys.
        end = visible[:, :, 0, :, None].expand(-1, -1, k_len, 1) * q_len
        return assemble("attn_mask", torch.stack((torch.zeros_like(end), end), -1), q_len)
    return Mask.from_dense(visible.expand(-1, -1, q_len, k_len))


def _top_left(q_len: int, k_len: int, device: torch.device) -> Mask:
    start = torch.arange(k_len, dtype=torch.int32, device=device)
    return assemble("is_causal", torch.stack((start, torch.full_like(start, q_len)), -1)[None, None, :, None], q_len)
