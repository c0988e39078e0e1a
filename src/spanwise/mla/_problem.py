"""What every MLA back end is given, and what it must provide."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from spanwise._kernels.sharding import Sharding
from spanwise.platform._target import Target


class Paged(NamedTuple):
    """Keys by sequence. Any value in these tensors may be out of range; a key that cannot be found is skipped."""

    block_table: Tensor
    """[B, pages of a sequence]."""
    lengths: Tensor
    """[B], global, with the new tokens."""
    causal: bool
    draft_mask: Tensor | None
    """bool [B|1, S, S]. It overrides `causal` in each sequence of at most S queries."""
    sharding: Sharding
    cu_seqlens_q: Tensor | None
    are_lists: bool = False
    """Whether the sequences are neighbouring tokens, each with its own list of keys in pages of one."""


class Selected(NamedTuple):
    """Keys by token, from the cache and perhaps from an extra one of the same form."""

    indices: Tensor
    """[B, Sq, topk] of slots."""
    counts: Tensor | None = None
    """[B]: only that many of a token's first slots count. Any value may be out of range."""
    extra_cache: Tensor | None = None
    extra_indices: Tensor | None = None
    extra_counts: Tensor | None = None


class CacheScale(NamedTuple):
    """What the values of a plain FP8 cache are multiplied by: the tensor's one value, or if that is None the number."""

    tensor: Tensor | None
    number: float


class Problem(NamedTuple):
    """Checked inputs, with any strides. q is not empty."""

    q: Tensor
    """[B, Sq, H, D], or with `cu_seqlens_q` [T, H, D]."""
    cache: Tensor
    """[pages, page_size, 1, D] in q's dtype, or any FP8 form in uint8."""
    cache_scale: CacheScale
    keys: Paged | Selected
    scale: float
    sinks: Tensor | None
    """float32 [H], contiguous."""
    batch_invariant: bool
    target: Target | None


class Result(NamedTuple):
    """All are contiguous."""

    out: Tensor
    """In q's shape, with v_dim."""
    lse: Tensor
    """float32 [B, H, Sq] or [H, T], without the sinks."""
    row_max: Any
    """Likewise: each row's largest scaled score. It is None with ragged queries."""


class Backend(Protocol):
    def attend(self, problem: Problem, result: Result) -> None: ...

    def append(
        self, cache: Tensor, scale: CacheScale, kv: Tensor, block_table: Tensor, positions: Tensor, sharding: Sharding
    ) -> None:
        """kv is [B, S, 1, D] and not empty, and `positions` is [B, S]. A token with no slot here is skipped."""
