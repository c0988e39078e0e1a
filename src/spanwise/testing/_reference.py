"""Attention written out with a dense mask. In float64 it is the truth; in another dtype it is "plain PyTorch"."""

import torch
from torch import Tensor


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_factors: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(out, lse), all in q's dtype. `visible` is bool [B|1, Hm, Sq, Sk], and the last two [B, H, Sq, Sk]."""
    heads = q.shape[2]
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    visible = visible.repeat_interleave(heads // visible.shape[1], 1)
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
    # An empty row is computed as if it saw every key and then cleared, which keeps NaN out of its gradient.
    is_empty = ~visible.any(3, keepdim=True)
    scores = scores.masked_fill(~(visible | is_empty), -torch.inf)
    lse = scores.logsumexp(3).masked_fill(is_empty[..., 0], -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(q.dtype)[:, None, None].expand(*scores.shape[:3], 1)), 3)
    weights = scores.softmax(3)[..., : k.shape[1]].masked_fill(is_empty, 0)
    if dropout_factors is not None:
        weights = weights * dropout_factors.to(q.dtype)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse
