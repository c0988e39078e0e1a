"""Which request each token of a FlashAttention call belongs to, in a batch or in one ragged row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise._core.checks import MAX_DIM, check_are_tensors, check_layout, check_on_one_device, is_readable, refuse
from spanwise._core.dtypes import FLOATS
from spanwise._kernels.page_checks import INTEGERS, check_boundaries
from spanwise._kernels.torch_fp8 import E4M3

DTYPES = (*FLOATS, E4M3)


class Tokens(NamedTuple):
    """The leading axes of a tensor: [batch, length], or with `cu_seqlens` [length]."""

    batch: int
    length: int
    cu_seqlens: Tensor | None
    device: torch.device

    def counts(self) -> Any:
        """Each request's tokens: a tensor, or one int for all."""
        return self.length if self.cu_seqlens is None else self.cu_seqlens.diff()

    def boundaries(self) -> Tensor:
        """`cu_seqlens`, which for a batch are those of its flattened rows."""
        if self.cu_seqlens is not None:
            return self.cu_seqlens
        return torch.arange(self.batch + 1, dtype=torch.int32, device=self.device) * self.length

    def locate(self) -> tuple[Tensor, Tensor]:
        """Each token's request and its index there, which broadcast to the leading axes.

        Padding after the last boundary continues the last request, so its indices are beyond that one's count.
        """
        tokens = torch.arange(self.length, device=self.device)
        if self.cu_seqlens is None:
            return torch.arange(self.batch, device=self.device)[:, None], tokens[None]
        request = (torch.searchsorted(self.cu_seqlens, tokens, right=True) - 1).clamp(0, self.batch - 1)
        return request, tokens - self.cu_seqlens[request]


def tokens_of(name: str, x: Tensor, cu_name: str = "", cu_seqlens: Any = None, batch: int | None = None) -> Tokens:
    """Checks `x` and its boundaries. `batch` is the count of requests, if another tensor has settled it."""
    check_are_tensors(**{name: x})
    if cu_seqlens is None:
        check_layout(name, x, DTYPES, batch=batch, seqlen=None, heads=None, dim=None)
        return Tokens(x.shape[0], x.shape[1], None, x.device)
    check_on_one_device(**{name: x, cu_name: cu_seqlens})
    check_layout(name, x, DTYPES, total_tokens=None, heads=None, dim=None)
    check_layout(cu_name, cu_seqlens, INTEGERS, boundaries=None if batch is None else batch + 1)
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"{cu_name} has {cu_seqlens.shape[0]} values, and needs a 0 and then the end of each request")
    check_boundaries(cu_name, cu_seqlens, name, x.shape[0])
    return Tokens(cu_seqlens.shape[0] - 1, x.shape[0], cu_seqlens.contiguous(), x.device)


def check_heads(q: Tensor, **keys_and_values: Tensor) -> None:
    """The keys and the values, which may be caches, fit each other and q. The keys have a head axis."""
    check_on_one_device(q=q, **keys_and_values)
    (k_name, k), (v_name, v) = keys_and_values.items()
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"{v_name} has shape {list(v.shape)}, and must match {k_name}'s {list(k.shape)} up to the dim")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"{k_name} has head dim {k.shape[-1]}, and must match q's {q.shape[-1]}")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"{k_name} has {k.shape[-2]} heads, which does not divide q's {q.shape[-2]}")
    for name, x in keys_and_values.items():
        if not 1 <= x.shape[-1] <= MAX_DIM:
            raise ValueError(f"{name} has head dim {x.shape[-1]}, and it must be from 1 to {MAX_DIM}")


def check_counts(name: str, values: Any, q: Tensor, batch: int, most: Any, rule: str) -> None:
    """One integer for each request, from 0 to `most`. Only those on the host are read."""
    check_on_one_device(**{"q": q, name: values})
    check_layout(name, values, INTEGERS, batch=batch)
    if is_readable(values):
        refuse(name, values, (values < 0) | (values.long() > most), rule)


def as_batch(out: Tensor, lse: Tensor | None, queries: Tokens) -> tuple[Tensor, Any]:
    """The results of a call on flattened queries, in the layout of the original ones."""
    if queries.cu_seqlens is not None:
        return out, lse
    shape = (queries.batch, queries.length)
    return out.unflatten(0, shape), None if lse is None else lse.unflatten(1, shape).transpose(0, 1).contiguous()
