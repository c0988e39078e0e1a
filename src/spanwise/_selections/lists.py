"""The pass before a GPU kernel: it turns each row's entries into a *list* of the keys that the row sees.

Blocks, holes and the mask end here, so that the kernels after it gather plain lists, and skip what is hidden.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._runtime.launcher import Launcher
from spanwise._selections.chunks import Chunk
from spanwise._selections.selection import Selection
from spanwise.masks._plan import Plan
from spanwise.masks._plan_reader import Plane, is_kept, open_plane, spans_at

_SEGMENT = 1024
LIST_BYTES = 2**28
"""A chunk's lists take no more, unless one token's do."""


class Lists(NamedTuple):
    slots: Tensor
    """int32 [rows, planes, width]: each key's place in [B, Sk]. Only the first `counts` are written."""
    counts: Tensor
    """int32 [rows, planes]."""


MASK_ARGUMENTS = ["first_batch", "first_token", "tokens", "q_len", "k_len", "mask_batch", "mask_heads", "span_count"]


class Masking(NamedTuple):
    """Where a chunk's rows lie in the mask. A kernel takes these one by one, after the plan."""

    first_batch: tl.tensor
    first_token: tl.tensor
    tokens: tl.tensor
    """Of each of the chunk's batch entries."""
    q_len: tl.tensor
    k_len: tl.tensor
    mask_batch: tl.tensor
    mask_heads: tl.tensor
    span_count: tl.tensor


def mask_arguments(plan: Plan | None, k_len: int, chunk: Chunk) -> tuple[Tensor | int | None, ...]:
    """The plan, and a `Masking`."""
    place = chunk.batches.start, chunk.tokens.start, chunk.tokens.stop - chunk.tokens.start
    if plan is None:
        return None, *place, 0, k_len, 1, 1, 0
    return plan.data, *place, plan.q_len, k_len, *plan.data.shape[:2], plan.span_count


@triton.jit
def batch_of(masking: Masking, row: tl.tensor) -> tl.tensor:
    return masking.first_batch + row // masking.tokens


@triton.jit
def position_of(positions: tl.tensor, first_token: tl.tensor, tokens: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The rows of the mask, for some of a chunk's. It is -1 for padding."""
    own = first_token + rows % tokens
    return own if positions is None else tl.load(positions + own).to(tl.int32)


@triton.jit
def plane_of(plan: tl.tensor, masking: Masking, batch: tl.tensor, part: tl.tensor, parts: tl.tensor) -> Plane:
    """For one of `parts` equal parts of the heads."""
    index = batch % masking.mask_batch * masking.mask_heads + part // (parts // masking.mask_heads)
    return open_plane(plan, index, masking.q_len, masking.k_len, masking.span_count)


@triton.jit
def load_spans(plane: Plane, span_tile: tl.tensor, keys: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(start, end) of one span of each key. `span_tile` is that of key 0."""
    at = spans_at(plane, span_tile) + 2 * keys
    return tl.load(at, exists, 0), tl.load(at + 1, exists, 0)


@triton.jit(
    do_not_specialize=[*MASK_ARGUMENTS, "index_planes", "planes", "entries", "block", "width"],
    do_not_specialize_on_alignment=["indices", "positions"],
)
def list_kernel(
    indices: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    plan: tl.tensor,
    first_batch: tl.int32,
    first_token: tl.int32,
    tokens: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    mask_batch: tl.int32,
    mask_heads: tl.int32,
    span_count: tl.int32,
    index_planes: tl.int32,
    planes: tl.int32,
    entries: tl.int32,
    block: tl.int32,
    width: tl.int32,
    SEGMENT: tl.constexpr,
) -> None:
    """`block` is at most `k_len`."""
    masking = Masking(first_batch, first_token, tokens, q_len, k_len, mask_batch, mask_heads, span_count)
    row, part = tl.program_id(0) // planes, tl.program_id(0) % planes
    batch, position = batch_of(masking, row), position_of(positions, first_token, tokens, row)
    indices += (row.to(tl.int64) * index_planes + part // (planes // index_planes)) * entries
    slots += tl.program_id(0).to(tl.int64) * width
    is_seeing, count = position >= 0, 0
    if plan is not None:
        plane = plane_of(plan, masking, batch, part, planes)
        is_seeing &= is_kept(plane, tl.maximum(position, 0))
    for first in range(0, tl.where(is_seeing, width, 0), SEGMENT):
        places = (first + tl.arange(0, SEGMENT)).to(tl.uint32)
        at = places // block.to(tl.uint32)
        entry = tl.load(indices + at, places < width, -1)
        keys = entry.to(tl.int32) * block + (places - at * block).to(tl.int32)
        is_seen = (entry >= 0) & (entry <= (k_len - 1) // block) & (keys < k_len)
        if plan is not None:
            is_inside = tl.zeros([SEGMENT], tl.int1)
            for span_tile in range(0, plane.span_tiles, plane.key_tiles):
                start, end = load_spans(plane, span_tile, keys, is_seen)
                is_inside |= (start <= position) & (position < end)
            is_seen = is_inside
        found = tl.sum(is_seen.to(tl.int32), 0)
        if found == tl.minimum(width - first, SEGMENT):
            tl.store(slots + count + tl.arange(0, SEGMENT), batch * k_len + keys, is_seen)
        else:
            tl.store(slots + (count - 1 + tl.cumsum(is_seen.to(tl.int32), 0)), batch * k_len + keys, is_seen)
        count += found
    tl.store(counts + tl.program_id(0), count)


_launch = Launcher(list_kernel)


def rows_with_lists(selection: Selection) -> int:
    """The most for a chunk."""
    return LIST_BYTES // (4 * selection.planes * selection.width)


def make_lists(selection: Selection, chunk: Chunk) -> Lists:
    indices, planes, width = chunk.of(selection.indices).contiguous(), selection.planes, selection.width
    rows, index_planes, entries = indices.shape
    lists = Lists(*(indices.new_empty(rows, planes, *shape, dtype=torch.int32) for shape in ([width], [])))
    masking = mask_arguments(selection.plan, selection.k_len, chunk)
    sizes = (index_planes, planes, entries, width // entries, width)
    _launch((rows * planes,), indices, *lists, selection.positions, *masking, *sizes, _SEGMENT)
    return lists
