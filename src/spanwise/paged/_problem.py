"""What every back end of paged attention is given, and what it must provide."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from spanwise._kernels.sharding import Sharding
from spanwise._kernels.torch_fp8 import E4M3
from spanwise.platform._target import Target

FP8_LABELS = (E4M3, torch.uint8)


class Options(NamedTuple):
    """Checked, and in the form that the op takes. A new field needs a default."""

    causal: bool
    window: int | None
    scale: float
    """It includes a `k_scale` that is a number. In a `Problem` it is positive."""
    softcap: float | None
    v_factor: float
    """A `v_scale` that is a number, or 1."""
    out_dtype: torch.dtype
    batch_invariant: bool
    rank: int
    world_size: int
    interleave: int
    backend: str | None

    @property
    def sharding(self) -> Sharding:
        return Sharding(self.rank, self.world_size, self.interleave)


class Problem(NamedTuple):
    """Checked inputs. q is not empty. The integer tensors, and the mask, are contiguous, and may hold any values."""

    q: Tensor
    """[B, Sq, H, D], or with `cu_seqlens_q` [T, H, D]."""
    k_cache: Tensor
    v_cache: Tensor
    """[pages, page_size, kv_heads, dim] in q's dtype, or e4m3 as uint8."""
    block_table: Tensor
    lengths: Tensor
    cu_seqlens_q: Tensor | None
    draft_mask: Tensor | None
    """bool [B|1, S, S]. It replaces `causal` in each request of at most S queries."""
    sinks: Tensor | None
    """float32 [H], contiguous."""
    k_scale: Tensor | None
    v_scale: Tensor | None
    """float32 [], [1] or [kv_heads]."""
    options: Options
    target: Target | None
    slopes: Tensor | None
    """ALiBi's: float32 [H] or [B, H], contiguous."""


class Written(NamedTuple):
    """The new keys, or the new values, with their cache."""

    cache: Tensor
    tokens: Tensor
    """[T, kv_heads, dim] or [B, T, kv_heads, dim], not empty."""
    scale: Tensor | None
    factor: float
    """An FP8 cache holds the tokens divided by `scale`, or if that is None by `factor`."""


class Backend(Protocol):
    def attend(self, problem: Problem, out: Tensor, lse: Tensor) -> None:
        """Fills both, which are contiguous."""

    def append(self, keys: Written, values: Written, slots: Tensor, target: Target | None) -> None:
        """`slots` is [T] or [B, T]. One that is outside the cache is skipped."""
