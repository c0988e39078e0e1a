"""FlashAttention's caches and masks as `sw.paged_attention` takes them: views and tables, and never a copy."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise._core.cache_views import single_tokens
from spanwise.compat._flash_options import Options
from spanwise.compat._flash_tokens import Tokens


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    """[pages, page_size, kv_heads, dim]. An unpaged cache has one page for each batch entry."""
    table: Tensor
    """int [batch, pages of a request]."""

    @property
    def capacity(self) -> int:
        """The tokens that a request has room for."""
        return self.table.shape[1] * self.k.shape[1]

    def slots(self, request: Tensor, position: Tensor, steps: tuple[int, int] | None = None) -> Tensor:
        """`page * page_size + offset`, or with other `steps` for the two. It is -1 where the table has no page."""
        page_size = self.k.shape[1]
        page_step, token_step = steps or (page_size, 1)
        inside = position.clamp(0, self.capacity - 1)
        page = self.table[request, inside // page_size].long()
        return torch.where((position == inside) & (page >= 0), page * page_step + inside % page_size * token_step, -1)

    def starting_at(self, starts: Tensor, width: int, name: str) -> "Cache":
        """A cache to read, with a request for each of `starts`, [batch, n], that lists `width` tokens from there on.

        A request's first key must open a page, so these pages hold one token each.
        """
        (k, steps), (v, v_steps) = single_tokens(self.k), single_tokens(self.v)
        if steps != v_steps:
            raise NotImplementedError(
                f"{name} needs k_cache and v_cache in one layout, but their strides are {list(self.k.stride())} and "
                f"{list(self.v.stride())}; allocate them alike"
            )
        request = torch.arange(starts.shape[0], device=starts.device)[:, None, None]
        position = starts[..., None] + torch.arange(min(width, self.capacity), device=starts.device)
        return Cache(k, v, self.slots(request, position, steps).flatten(0, 1))


def split_at_chunks(lengths: Tensor, queries: Tokens, longest: int, chunk: int) -> tuple[Tensor, Tensor, Tensor]:
    """Makes a request of each chunk that may hold queries. Its last query is at its last key, so the alignment holds.

    Returns their first keys, [batch, n], their lengths, [batch * n], and the boundaries of their flattened queries.
    """
    cuts, count = queries.boundaries(), (longest + chunk - 2) // chunk + 1
    lengths = lengths[:, None]
    first_query = lengths - cuts.diff()[:, None]
    edges = (first_query // chunk + torch.arange(max(count, 1) + 1, device=lengths.device)) * chunk
    keys = edges.clamp(min=0).minimum(lengths)
    ends = cuts[1:, None] - (lengths - edges[:, 1:]).clamp(min=0)
    return keys[:, :-1], keys.diff().flatten().int(), torch.cat((cuts[:1], ends.flatten())).int()


def visibility(options: Options, longest: int, device: torch.device) -> dict[str, Any]:
    """The paged call's keywords. The keys after a query are all new ones, so a draft mask can limit them."""
    band = None
    if options.right and options.right < longest - 1:
        band = torch.ones(1, longest, longest, dtype=torch.bool, device=device).tril(options.right)
    return {"causal": options.right == 0, "window": options.left, "draft_mask": band}
