"""The planes of a mask that belong to some of a call's batch entries and heads."""

import weakref

import torch
from torch import Tensor

from spanwise._api._shards import handle_of
from spanwise._runtime import handles
from spanwise.context_parallel._ops import TAGS
from spanwise.context_parallel._placement import Placement
from spanwise.context_parallel._state import State
from spanwise.masks._mask import Identity, Mask

_parts: weakref.WeakKeyDictionary[Identity, dict[tuple[object, ...], Mask]] = weakref.WeakKeyDictionary()
"""What has been cut from each bound mask, so that a placement plans it once for all the layers."""


def take(x: Tensor, axis: int, indices: list[int]) -> Tensor:
    """`index_select` with no copy from the host. Neighbours come as a view."""
    if indices == list(range(indices[0], indices[0] + len(indices))):
        return x.narrow(axis, indices[0], len(indices))
    return torch.cat([x.narrow(axis, index, 1) for index in indices], axis)


def planes_of(mask: Mask, first: int, entries: int, heads: list[int], placement: Placement | None) -> Mask:
    """The mask of `entries` batch entries from `first` on, and of these heads. It is bound if `mask` is."""
    if entries == mask.shape[0] and heads == list(range(mask.shape[1])):
        return mask
    part = _cut(mask, first, entries, heads)
    if placement is not None:
        part._handle = _bind_planes(placement._handle, handle_of(mask), first, entries, heads)
    return part


def _cut(mask: Mask, first: int, entries: int, heads: list[int]) -> Mask:
    return mask._with_data(take(mask._plan.data.narrow(0, first, entries), 1, heads))


@torch.library.custom_op("spanwise::bind_planes", mutates_args=(), tags=TAGS)
def _bind_planes(placement: Tensor, mask: Tensor, first: int, entries: int, heads: list[int]) -> Tensor:
    """From the handle of a bound mask to that of a part. The ranks agreed on the whole, so each binds it alone."""
    state: State = handles.resolve(placement)
    whole = state.planned(mask, False, state.device).mask
    parts, key = _parts.setdefault(handles.resolve(mask), {}), (state.device, first, entries, *heads)
    if key not in parts:
        parts[key] = _cut(whole, first, entries, heads)
    part = parts[key]
    state.bind(part, part, state.describe_bound(mask), False)
    assert part._handle is not None
    # A new handle, since compiled code may reuse the memory of an op's result.
    return handles.create(handles.resolve(part._handle))


@_bind_planes.register_fake
def _allocate_handle(placement: Tensor, mask: Tensor, first: int, entries: int, heads: list[int]) -> Tensor:
    return torch.empty_like(mask)
