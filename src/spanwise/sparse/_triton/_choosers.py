"""Turns a selection of blocks inside out: for each block, the rows of q that chose it, its *choosers*."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._runtime.launcher import Launcher
from spanwise._selections.chunks import Chunk
from spanwise._selections.lists import MASK_ARGUMENTS, Masking, batch_of, mask_arguments, plane_of, position_of
from spanwise.masks._plan_reader import is_kept
from spanwise.sparse._problem import Problem

_STEP = 1024


class Choosers(NamedTuple):
    """A chunk's entries, sorted. Those of one block, KV head and band are a *run*, in which the rows rise."""

    labels: Tensor
    """int64 [entries]: as `label_kernel` writes them."""
    ends: Tensor
    """int32 [entries]: where each one's run ends."""
    rows: Tensor
    """int32 [entries, heads of a group], as the rest are: each head's place in the chunk's [rows, heads]."""
    positions: Tensor
    """Its row of the mask."""
    shifts: Tensor
    deltas: Tensor
    """Its `backward_stats`. Copied here, they need no load that waits for another."""


def bytes_to_sort(problem: Problem) -> int:
    """For each token."""
    return problem.indices.shape[3] * (64 * problem.k.shape[2] + 16 * problem.q.shape[2])


@triton.jit(
    do_not_specialize=[*MASK_ARGUMENTS, "index_planes", "kv_heads", "entries", "block", "band", "batch"],
    do_not_specialize_on_alignment=["indices", "positions"],
)
def label_kernel(
    indices: tl.tensor,
    labels: tl.tensor,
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
    kv_heads: tl.int32,
    entries: tl.int32,
    block: tl.int32,
    band: tl.int32,
    batch: tl.int32,
) -> None:
    """Fills int64 [rows, kv_heads, n] with what to sort the entries by, or -1 for one that names nothing.

    Rows go in *bands*, so that the CTAs that run together find their rows of q, dout and dQ in L2.
    """
    masking = Masking(first_batch, first_token, tokens, q_len, k_len, mask_batch, mask_heads, span_count)
    row, kv_head, blocks = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads, tl.cdiv(k_len, block)
    entry_of_batch, position = batch_of(masking, row), position_of(positions, first_token, tokens, row)
    is_seeing = position >= 0
    if plan is not None:
        is_seeing &= is_kept(plane_of(plan, masking, entry_of_batch, kv_head, kv_heads), tl.maximum(position, 0))
    base = (((row // band).to(tl.int64) * kv_heads + kv_head) * batch + entry_of_batch) * blocks
    indices += (row.to(tl.int64) * index_planes + kv_head % index_planes) * entries
    for first in range(0, entries, 32):
        at = first + tl.arange(0, 32)
        entry = tl.load(indices + at, at < entries, -1)
        label = tl.where(is_seeing & (entry >= 0) & (entry < blocks), base + entry, -1)
        tl.store(labels + tl.program_id(0).to(tl.int64) * entries + at, label, at < entries)


@triton.jit(
    do_not_specialize=["first_token", "tokens", "heads", "group", "entries", "total"],
    do_not_specialize_on_alignment=["positions", "shifts", "deltas"],
)
def spread_kernel(
    order: tl.tensor,
    positions: tl.tensor,
    shifts: tl.tensor,
    deltas: tl.tensor,
    choosers: Choosers,
    first_token: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    entries: tl.int32,
    total: tl.int32,
    STEP: tl.constexpr,
) -> None:
    """Fills in each sorted entry's heads."""
    at = tl.program_id(0) * STEP + tl.arange(0, STEP)
    exists = at < total
    rows = tl.load(order + at // group, exists, 0).to(tl.int32) // entries * group + at % group
    tl.store(choosers.rows + at, rows, exists)
    tl.store(choosers.positions + at, position_of(positions, first_token, tokens, rows // heads), exists)
    tl.store(choosers.shifts + at, tl.load(shifts + rows), exists)
    tl.store(choosers.deltas + at, tl.load(deltas + rows), exists)


_label, _spread = Launcher(label_kernel), Launcher(spread_kernel)


def find_choosers(problem: Problem, chunk: Chunk, stats: tuple[Tensor, Tensor], block: int, band: int) -> Choosers:
    indices, (batch, _, kv_heads, _), heads = (
        chunk.of(problem.indices).contiguous(),
        problem.k.shape,
        problem.q.shape[2],
    )
    (rows, index_planes, entries), group = indices.shape, heads // kv_heads
    labels = indices.new_empty(rows * kv_heads * entries, dtype=torch.int64)
    sizes = (index_planes, kv_heads, entries, block, band, batch)
    _label(
        (rows * kv_heads,),
        indices,
        labels,
        problem.positions,
        *mask_arguments(problem.plan, problem.k.shape[1], chunk),
        *sizes,
        num_warps=1,
    )
    labels, order = labels.sort(stable=True)
    ends, total = torch.searchsorted(labels, labels, right=True, out_int32=True), len(labels) * group
    dtypes = (torch.int32, torch.int32, torch.float32, torch.float32)
    choosers = Choosers(labels, ends, *(labels.new_empty(total, dtype=dtype) for dtype in dtypes))
    sizes = (chunk.tokens.start, chunk.tokens.stop - chunk.tokens.start, heads, group, entries, total)
    _spread((-(-total // _STEP),), order, problem.positions, *stats, choosers, *sizes, _STEP)
    return choosers
