"""Masks over compressed keys: entries that each pool a fixed number of one document's tokens."""

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanwise._core.checks import token_count
from spanwise.masks._checks import Device, Integers, only_given
from spanwise.masks._documents import documents
from spanwise.masks._mask import Mask, assemble
from spanwise.masks._spans import pair, run_edges


class Entries(NamedTuple):
    """A row's entries, document after document. The unused ones come last."""

    spans: Tensor
    """int64 [B, 1, entries, 1, 2]: the rows that see each."""
    tokens: Tensor
    """int64 [B, entries, ratio]: the tokens that each pools, or -1 if it is unused."""
    positions: Tensor
    """int64 [B, entries]: how many of its document's tokens come before those, or 0 if it is unused."""


@overload
def compressed(
    lengths: Integers | None = None,
    *,
    ratio: int,
    position_ids: Integers | None = None,
    cu_seqlens: Integers | None = None,
    length: int | None = None,
    return_tokens: Literal[False] = False,
    device: Device = None,
) -> Mask: ...


@overload
def compressed(
    lengths: Integers | None = None,
    *,
    ratio: int,
    position_ids: Integers | None = None,
    cu_seqlens: Integers | None = None,
    length: int | None = None,
    return_tokens: Literal[True],
    device: Device = None,
) -> tuple[Mask, Tensor]: ...


def compressed(
    lengths: Integers | None = None,
    *,
    ratio: int,
    position_ids: Integers | None = None,
    cu_seqlens: Integers | None = None,
    length: int | None = None,
    return_tokens: bool = False,
    device: Device = None,
) -> Mask | tuple[Mask, Tensor]:
    """A document's token t sees its entry j once `j < (t + 1) // ratio`, as in DeepSeek V4.

    There are `length // ratio` keys: each document's entries, end to end, and then unused ones that no token sees.
    Give exactly one of `lengths`, `position_ids` and `cu_seqlens`.

    Args:
        lengths: as in `documents`, like `position_ids`, `cu_seqlens`, `length` and `device`.
        ratio: how many tokens an entry pools. Those left over at a document's end make no entry.
        return_tokens: also return the row's tokens that each entry pools: int64 [B, length // ratio, ratio], with -1
            throughout an unused entry.
    """
    name = only_given("compressed", lengths=lengths, position_ids=position_ids, cu_seqlens=cu_seqlens)
    ratio = token_count("ratio", ratio)
    if ratio == 0:
        raise ValueError("ratio is 0, and must be at least 1")
    own = documents(lengths, position_ids=position_ids, cu_seqlens=cu_seqlens, length=length, device=device)
    start, end = own._plan.read_spans()[:, 0, :, 0].unbind(2)
    length = own.shape[2]
    entries = find_entries(end != end.roll(1, 1), start < end, ratio, length // ratio)
    mask = assemble(name, entries.spans, length)
    return (mask, entries.tokens) if return_tokens else mask


def find_entries(starts: Tensor, keep: Tensor, ratio: int, capacity: int) -> Entries:
    """`starts` and `keep` are bool [B, S]: where a document starts, and False for padding, which is skipped."""
    first, end = run_edges(starts).unbind(2)
    kept = keep.cumsum(1)
    place = kept - pad(kept, (1, 0)).gather(1, first)
    completed = (keep & (place % ratio == 0)).cumsum(1)
    numbers = torch.arange(capacity, device=starts.device).repeat(starts.shape[0], 1)
    # The token that completes each entry. For an unused one it is S, where the padded tables hold 0.
    last = torch.searchsorted(completed, numbers, right=True)
    end, kept_by_last, place = (pad(table, (0, 1)).gather(1, last) for table in (end, kept, place))
    counts = kept_by_last[..., None] + torch.arange(1 - ratio, 1, device=starts.device)
    tokens = torch.searchsorted(kept, counts.flatten(1)).view_as(counts).masked_fill(end[..., None] == 0, -1)
    return Entries(pair(last, end)[:, None, :, None], tokens, (place - ratio).clamp(min=0))
