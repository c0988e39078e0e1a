"""The rotary embedding that `flash_attn_with_kvcache` gives to the queries and the new keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise._core.checks import check_layout, is_readable, refuse
from spanwise._core.dtypes import wide_dtype
from spanwise._kernels.page_checks import check_tensors
from spanwise.compat._flash_tokens import DTYPES, Tokens, check_counts


class Rotary(NamedTuple):
    cos: Any
    sin: Any
    """[positions, rotary_dim / 2]. The channels from `rotary_dim` on are left as they are."""
    interleaved: bool
    """Whether a pair is two neighbouring channels, as in GPT-J, and not one of each half, as in GPT-NeoX."""
    seqlens: Tensor | None = None
    """The position of each request's first new token, if that is not its place in the cache."""

    def check(self, q: Tensor, batch: int) -> None:
        check_tensors(q=q, rotary_cos=self.cos, rotary_sin=self.sin)
        check_layout("rotary_cos", self.cos, DTYPES, positions=None, pairs=None)
        positions, pairs = self.cos.shape
        check_layout("rotary_sin", self.sin, DTYPES, positions=positions, pairs=pairs)
        if positions == 0 or 2 * pairs > q.shape[-1]:
            raise ValueError(
                f"rotary_cos has shape {list(self.cos.shape)}, and needs at least one position, "
                f"and at most {q.shape[-1] // 2} pairs: half of q's head dim"
            )
        if self.seqlens is not None:
            check_counts("rotary_seqlens", self.seqlens, q, batch, torch.inf, "it must be at least 0")

    def rotate(self, x: Tensor, tokens: Tokens, cache_seqlens: Tensor, advances: bool = True) -> Tensor:
        """Unless the position `advances`, all of a request's tokens take that of its first."""
        name, first = ("cache_seqlens", cache_seqlens) if self.seqlens is None else ("rotary_seqlens", self.seqlens)
        positions, pairs = self.cos.shape
        if is_readable(first):
            counts = torch.as_tensor(tokens.counts(), device="cpu")
            is_beyond = (counts > 0) & (first.long() + (counts if advances else 1) > positions)
            refuse(name, first, is_beyond, f"its request's new tokens must be within rotary_cos's {positions} rows")
        request, index = tokens.locate()
        position = (first[request] + index if advances else first[request]).clamp(0, positions - 1)
        cos, sin = (table[position].unsqueeze(-2).to(wide_dtype(x.dtype)) for table in (self.cos, self.sin))
        shape, axis = ((pairs, 2), -1) if self.interleaved else ((2, pairs), -2)
        a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
        rotated = torch.stack((a * cos - b * sin, a * sin + b * cos), axis).flatten(-2).to(x.dtype)
        return rotated if 2 * pairs == x.shape[-1] else torch.cat((rotated, x[..., 2 * pairs :]), -1)
