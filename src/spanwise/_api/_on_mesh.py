"""`attention` and `sparse_attention` on DTensors: each rank makes the plain call on its batch entries and heads.

The checks see the global shapes, so that every rank raises alike, and before any of them communicates.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanwise._api._dtensor import Axes, MeshLayout, outline
from spanwise._api._planes import planes_of, take
from spanwise._api._seeds import seed_tensor, seeds_at
from spanwise._core.checks import check_sinks, check_slopes
from spanwise._core.dtypes import autocast
from spanwise._kernels.cache_calls import given
from spanwise.attention import _checks as dense
from spanwise.context_parallel._placement import Placement
from spanwise.masks._mask import Mask
from spanwise.sparse import _checks as sparse

Result = Tensor | tuple[Tensor, Tensor]

_TOKEN_MAJOR = ("batch", "tokens", "heads", "dim")
_ALL_HEADS = ("batch", "tokens", "kv_heads", "dim")
"""Of a tensor whose heads the mesh does not split."""
_LSE = ("batch", "heads", "tokens")


def attention_on_mesh(
    attend: Callable[..., Result],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    slopes: Any,
    mask: Mask | None,
    seed: int | Tensor | None,
    placement: Placement | None,
    dropout: float,
    options: tuple[Any, ...],
) -> Result:
    """`attend` takes the arguments from q to the placement, as plain tensors, and then the `options`."""
    layout = MeshLayout({"q": q, "k": k, "v": v}, _TOKEN_MAJOR, placement)
    q, k, v = autocast(q), autocast(k), autocast(v)
    dense.check_inputs(outline(q), outline(k), outline(v))
    dense.check_seed(seed)
    part = _Part(layout, q, k, sinks, mask, placement)
    if slopes is not None:
        check_slopes(outline(slopes), outline(q), q.shape[0], q.shape[2])
        axes = ("batch", "heads")[-slopes.ndim :]
        layout.check("alibi_slopes", slopes, axes)
        slopes = layout.local(slopes, axes)
    q, k, v, sinks = layout.local(q, _TOKEN_MAJOR), part.keys(k), part.keys(v), layout.local(sinks, ("heads",))

    if dropout and seed is None:
        # Replicas must drop alike and shards must not, whether or not the ranks' generators are in step.
        seed = layout.of_first_replica(seed_tensor(None, q.device)) + (part.first_entry << 32) + part.first_head
    elif dropout and part.entries:
        count = part.entries if part.first_head else 1
        entries = torch.arange(part.first_entry, part.first_entry + count, dtype=torch.int32, device=q.device)
        seeds = seeds_at(seed_tensor(seed, q.device), entries, part.first_head)
        if count > 1:
            # One seed can move the heads of one entry only.
            slopes = [None] * count if slopes is None else slopes.expand(count, -1).split(1)
            calls = enumerate(zip(q.split(1), k.split(1), v.split(1), strict=True))
            results = [attend(*x, sinks, slopes[i], part.mask(i, 1), seeds[i], placement, *options) for i, x in calls]
            return _whole(layout, _joined(results))
        seed = seeds
    return _whole(layout, attend(q, k, v, sinks, slopes, part.mask(0, part.entries), seed, placement, *options))


def sparse_attention_on_mesh(
    attend: Callable[..., Result],
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    indices: Tensor,
    mask: Mask | None,
    sinks: Tensor | None,
    placement: Placement | None,
) -> Result:
    """`attend` is `sparse_attention` with the call's options."""
    layout = MeshLayout({"q": q, "k": k} | given(v=v), _TOKEN_MAJOR, placement)
    sparse.check_inputs(outline(q), outline(k), outline(v))
    sparse.check_indices(outline(indices), outline(q), outline(k))
    part = _Part(layout, q, k, sinks, mask, placement)
    has_heads = indices.ndim == 4 and indices.shape[2] == k.shape[2]
    axes: Axes = _TOKEN_MAJOR if has_heads else ("batch", "tokens")
    layout.check("indices", indices, axes)
    indices = part.keys(indices) if has_heads else layout.local(indices, axes)
    q, k, v = layout.local(q, _TOKEN_MAJOR), part.keys(k), None if v is None else part.keys(v)
    sinks = layout.local(sinks, ("heads",))
    return _whole(layout, attend(q, k, v, indices, part.mask(0, part.entries), sinks=sinks, placement=placement))


class _Part:
    """This rank's batch entries and query heads, with the KV heads and the planes of the mask that they use."""

    def __init__(
        self, layout: MeshLayout, q: Tensor, k: Tensor, sinks: Any, mask: Mask | None, placement: Placement | None
    ) -> None:
        self._layout, self._mask, self._placement = layout, mask, placement
        self.first_entry, self.entries = layout.own("batch")
        # Compiled code holds the head counts as constants.
        self.first_head, heads, group = map(operator.index, (*layout.own("heads"), q.shape[2] // k.shape[2]))
        self._heads, self._q_heads = list(range(self.first_head, self.first_head + heads)), q.shape[2]
        self._kv_heads = _kv_heads_of(self._heads, group)

        q = outline(q)
        check_sinks(outline(sinks), q)
        layout.check("sinks", sinks, ("heads",))
        self._has_own_batch = isinstance(mask, Mask) and mask.shape[0] == self.entries
        if mask is not None:
            length = None if placement is None else placement.length
            dense.check_mask(mask, q[: self.entries] if self._has_own_batch else q, outline(k), length)

    def keys(self, x: Tensor) -> Tensor:
        """Of a tensor with KV heads. Unless the ranks divide those, some serve several ranks, which gather them."""
        if x.shape[2] % self._layout.ways("heads") == 0:
            return self._layout.local(x, _TOKEN_MAJOR)
        return take(self._layout.local(x, _ALL_HEADS), 2, self._kv_heads)

    def mask(self, first: int, entries: int) -> Mask | None:
        """For some of this rank's batch entries."""
        if self._mask is None:
            return None
        batch, planes, _, _ = self._mask.shape
        heads = [0] if planes == 1 or not self._heads else self._heads if planes == self._q_heads else self._kv_heads
        if batch == 1:
            first, entries = 0, 1
        elif not self._has_own_batch:
            first += self.first_entry
        return planes_of(self._mask, first, entries, heads, self._placement)


def _kv_heads_of(heads: list[int], group: int) -> list[int]:
    """One for each equal run of these query heads. A call needs one even if it has no query head."""
    if not heads:
        return [0]
    if heads[0] // group == heads[-1] // group:
        return [heads[0] // group]
    return [head // group for head in heads[:: math.gcd(group, heads[0], len(heads))]]


def _joined(results: list[Any]) -> Result:
    """Along the batch."""
    if isinstance(results[0], Tensor):
        return torch.cat(results)
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])


def _whole(layout: MeshLayout, result: Result) -> Result:
    if isinstance(result, Tensor):
        return layout.whole(result, _TOKEN_MAJOR)
    return layout.whole(result[0], _TOKEN_MAJOR), layout.whole(result[1], _LSE)
