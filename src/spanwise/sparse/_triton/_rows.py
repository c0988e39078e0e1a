"""What the kernels share that walk a row's list. A CTA takes one token, and some heads of one of its groups."""

from typing import NamedTuple

import triton
import triton.language as tl

SIZES = ["heads", "kv_heads", "groups", "planes", "width"]


class Place(NamedTuple):
    row: tl.tensor
    heads: tl.tensor
    exists: tl.tensor
    """Both are [HEADS]."""
    index: tl.tensor
    """Of each head, in a contiguous [rows, heads]."""
    kv_head: tl.tensor
    slots: tl.tensor
    count: tl.tensor
    """The row's list, and its length."""


@triton.jit
def find_place(slots: tl.tensor, counts: tl.tensor, sizes: tl.tuple, HEADS: tl.constexpr) -> Place:
    heads, kv_heads, groups, planes, width = sizes
    size = heads // groups
    blocks = tl.cdiv(size, HEADS)
    row, group = (tl.program_id(0) // blocks // groups).to(tl.int64), tl.program_id(0) // blocks % groups
    inside, at = tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS), row * planes + group // (groups // planes)
    own = group * size + inside
    kv_head = group // (groups // kv_heads)
    return Place(row, own, inside < size, row * heads + own, kv_head, slots + at * width, tl.load(counts + at))
