"""Deterministic sums of the keys' gradients, [B * Sk * kv_heads, pitch].

In place of adding its terms with atomics, a kernel writes each as a *record*. Those are then sorted by their keys, and
added in that order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import padded_dim
from spanwise._runtime.launcher import Launcher
from spanwise._selections.lists import Lists, rows_with_lists
from spanwise._selections.selection import Selection

RECORD_BYTES = 5 * 2**28
"""A chunk's records take no more, unless one token's do."""
_BYTES_TO_SORT = 40
"""For each record."""
_STEP = 4


def rows_with_records(selection: Selection, copies: int, pitch: int) -> int:
    """The most for a chunk, where a row has `copies` records for each place in its list."""
    row = copies * selection.width * (4 * pitch + _BYTES_TO_SORT)
    return min(RECORD_BYTES // row, rows_with_lists(selection))


def new_records(lists: Lists, groups: int, head_blocks: int, pitch: int) -> Tensor:
    """[rows, groups, head blocks, width, pitch]. Those past a list's end need not be written."""
    rows, _, width = lists.slots.shape
    return lists.slots.new_empty(rows, groups, head_blocks, width, pitch, dtype=torch.float32)


@triton.jit(do_not_specialize=["total"])
def add_records_kernel(
    sums: tl.tensor,
    records: tl.tensor,
    targets: tl.tensor,
    order: tl.tensor,
    total: tl.int32,
    PITCH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`targets` are sorted, and -1 for no record. The CTA at the start of each run of them adds the whole run."""
    first = tl.program_id(0)
    target = tl.load(targets + first)
    if (target >= 0) & (tl.load(targets + first - 1, first > 0, -1) != target):
        dims = tl.arange(0, padded_dim(PITCH))
        terms = tl.zeros([STEP, padded_dim(PITCH)], sums.dtype.element_ty)
        while tl.load(targets + first, first < total, -1) == target:
            at = first + tl.arange(0, STEP)
            is_own = tl.load(targets + at, at < total, -1) == target
            starts = records + tl.load(order + at, at < total, 0) * PITCH
            terms += tl.load(starts[:, None] + dims[None, :], is_own[:, None] & (dims < PITCH)[None, :], 0.0)
            first += STEP
        to = sums + target * PITCH + dims
        tl.store(to, tl.load(to, dims < PITCH) + tl.sum(terms, 0), dims < PITCH)


_add = Launcher(add_records_kernel)


def add_records(sums: Tensor, records: Tensor, lists: Lists, kv_heads: int) -> None:
    (_, groups, _, width, pitch), device = records.shape, records.device
    heads = torch.arange(groups, device=device)[:, None] // (groups // kv_heads)
    planes = lists.counts.shape[1]
    slots, counts = (x.repeat_interleave(groups // planes, 1) for x in lists)
    targets = torch.where(torch.arange(width, device=device) < counts[..., None], slots.long() * kv_heads + heads, -1)
    targets, order = targets[:, :, None].expand(records.shape[:4]).flatten().sort(stable=True)
    _add((len(order),), sums, records, targets, order, len(order), pitch, _STEP)
