"""Spans from a rule in FlexAttention's form, which is evaluated for a block of keys at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from spanwise.masks._checks import SpanLimitError
from spanwise.masks._spans import from_blocks

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_BYTES_A_PAIR = 16
"""A rule's steps often hold two int64 for each pair."""
_FOLDING = (
    "If it is a stride s, such as (row - key) % s == 0, fold that into the batch: pass q, k and v as "
    "x.unflatten(1, (-1, s)).transpose(1, 2).flatten(0, 1), under a mask for the shorter rows that has no stride. "
    "For scattered keys, use sparse_attention"
)


def spans_of(fn: Rule, batch: int, heads: int, q_len: int, k_len: int, device: torch.device) -> Tensor:
    """[batch, heads, k_len, n, 2]."""
    # It is slow to import. It maps the rule over scalars, which broadcasting would not match for `ids[b][row]`.
    from torch.nn.attention.flex_attention import create_mask

    def visible(start: int, stop: int) -> Tensor:
        if not batch * heads * q_len * (stop - start):
            return torch.zeros(batch, heads, stop - start, q_len, dtype=torch.bool, device=device)

        def shifted(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
            seen = fn(b, h, row, key + start)
            seen = torch.tensor(seen, device=device) if isinstance(seen, bool) else seen
            if not isinstance(seen, Tensor) or seen.dtype != torch.bool or seen.ndim:
                found = f"{seen.dtype} of shape {list(seen.shape)}" if isinstance(seen, Tensor) else type(seen).__name__
                raise TypeError(f"fn returned {found}, and must return one bool: whether the row sees the key")
            return seen

        return create_mask(shifted, batch, heads, q_len, stop - start, device).mT

    try:
        return from_blocks(visible, k_len, batch * heads * q_len * _BYTES_A_PAIR, "fn")
    except SpanLimitError as error:
        raise ValueError(f"{error}. {_FOLDING}") from None
