"""`lists.py` and the sums of the keys' gradients, in plain PyTorch."""

import torch
from torch import Tensor

from spanwise._core.dtypes import wide_dtype
from spanwise._selections.chunks import Chunk
from spanwise._selections.selection import Selection
from spanwise.masks._plan import WORD, Plan


def plane_of(groups: Tensor, planes: int) -> Tensor:
    return groups // (len(groups) // planes)


def batches_of(chunk: Chunk, device: torch.device) -> Tensor:
    return torch.arange(chunk.batches.start, chunk.batches.stop, device=device)[:, None, None, None]


def are_seen(plan: Plan | None, positions: Tensor | None, chunk: Chunk, groups: Tensor, keys: Tensor) -> Tensor:
    """Of keys that are in range. They and the result broadcast to [entries, tokens, groups, n]."""
    rows = torch.arange(chunk.tokens.start, chunk.tokens.stop, device=keys.device)[None, :, None, None]
    rows = rows if positions is None else positions[rows]
    is_seeing, rows = rows >= 0, rows.clamp(min=0)
    if plan is None:
        return is_seeing
    plane = batches_of(chunk, keys.device) % plan.data.shape[0], plane_of(groups, plan.data.shape[1])[:, None]
    is_inside = is_seeing.new_zeros(())
    for spans in plan.padded_spans.unbind(2):
        start, end = spans[(*plane, keys)].unbind(-1)
        is_inside = is_inside | (start <= rows) & (rows < end)
    return is_inside & is_seeing & ((plan.kept[(*plane, rows // WORD)] >> rows % WORD) & 1).bool()


def selected_keys(selection: Selection, chunk: Chunk, groups: Tensor) -> tuple[Tensor, Tensor]:
    """(keys, whether they are seen): [entries, tokens, groups, width]. Every key is in range."""
    indices, block, k_len, plan, positions = selection
    entries = indices[chunk.batches, chunk.tokens][:, :, plane_of(groups, indices.shape[2])].long()
    inside = torch.arange(min(block, k_len), device=groups.device)
    keys = (entries.clamp(-1, k_len)[..., None] * block + inside).flatten(3)
    exists, keys = (keys >= 0) & (keys < k_len), keys.clamp(0, k_len - 1)
    return keys, exists & are_seen(plan, positions, chunk, groups, keys)


def sum_dtype(x: Tensor) -> torch.dtype:
    """A key's terms are added one by one, and in float32 thousands of them would lose bits that float32 inputs need."""
    return torch.float64 if x.dtype == torch.float32 and x.device.type in ("cpu", "cuda") else wide_dtype(x.dtype)


def add_terms(sums: Tensor, slots: Tensor, terms: Tensor) -> None:
    """To [slots, channels]. Each of these two adds in a fixed order, on its own kind of device."""
    slots, terms = slots.flatten(), terms.flatten(0, -2).to(sums.dtype)
    if sums.device.type == "cpu":
        sums.index_add_(0, slots, terms)
    else:
        sums.index_put_((slots,), terms, accumulate=True)
