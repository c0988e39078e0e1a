"""A CTA's share of a schedule, in every attention kernel: which blocks it takes, and where their results go.

A CTA keeps to one KV head, and to one tile of each block's rows: its queries times the heads of that KV head's group.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.pages import PAGE_ARGUMENTS, Pages
from spanwise._kernels.split_kv.launch import SPLIT_ARGUMENTS
from spanwise._kernels.split_kv.partials import (
    INVARIANT_OFFSET,
    Outputs,
    Partials,
    Rows,
    Stats,
    close_partial,
    close_result,
    normalize,
    partial_index,
    read_extent,
    store_acc,
)
from spanwise._kernels.split_kv.ranges import Range, Split, next_split, open_range, partial_of
from spanwise.paged._schedule import Block, Rule, Schedule, read_block

JOB_ARGUMENTS = [*SPLIT_ARGUMENTS, "kv_heads", "draft_stride", *Rule._fields, *PAGE_ARGUMENTS]
"""The integers that follow an attention kernel's `partials`. It should specialise on none."""


def unspecialized(*others: str) -> dict[str, list[str]]:
    """The options that let a kernel take any arguments from `launches`, and `others`, with no new compilation."""
    return {
        "do_not_specialize": [*JOB_ARGUMENTS, "k_scale_stride", "v_scale_stride", *others],
        "do_not_specialize_on_alignment": ["table", "draft_mask", "k_scale", "v_scale"],
    }


class Job(NamedTuple):
    schedule: Schedule
    shape: Rows
    max_partials: tl.tensor
    metadata_offset: tl.tensor
    capacity: tl.tensor
    ctas: tl.tensor
    draft_stride: tl.tensor
    rule: Rule
    pages: Pages
    cta: tl.tensor
    kv_head: tl.tensor
    group: tl.tensor
    first_row: tl.tensor
    is_writer: tl.tensor
    """Of the partials' metadata."""


class Cursor(NamedTuple):
    """What a CTA has yet to do."""

    waves: tl.tensor
    kv_range: Range


class Task(NamedTuple):
    """A CTA's part of one block."""

    split: Split
    block: Block
    origin: tl.tensor
    extent: Rows
    """As from `read_extent`."""
    start: tl.tensor
    stop: tl.tensor
    """The local positions of its keys."""


@triton.jit
def open_job(schedule: Schedule, splitting: tl.tuple, seeing: tl.tuple, ROWS: tl.constexpr) -> Job:
    """The tuples hold the JOB_ARGUMENTS, and the second starts with the rule. It reads no memory."""
    tokens, heads, row_count, max_partials, metadata_offset, capacity, ctas, kv_heads, draft_stride = splitting
    # Neighbouring CTAs read the same keys, which L2 then serves, or the heads beside them in memory.
    tiles = (row_count // kv_heads + ROWS - 1) // ROWS
    cta, place = tl.program_id(0) // (tiles * kv_heads), tl.program_id(0) % (tiles * kv_heads)
    shape, rule, pages = Rows(tokens, heads, row_count), Rule(*seeing[:3]), Pages(*seeing[3:])
    own = (cta, place // tiles, heads // kv_heads, place % tiles * ROWS, place == 0)
    return Job(schedule, shape, max_partials, metadata_offset, capacity, ctas, draft_stride, rule, pages, *own)


@triton.jit
def _unsharded(job: Job) -> Pages:
    """The schedule's key counts are local already."""
    zero = job.cta * 0
    return Pages(job.pages.count, job.pages.size, job.pages.table_width, zero, zero + 1, zero + 1)


@triton.jit
def open_cursor(job: Job, offsets: tl.tensor, KEYS: tl.constexpr) -> Cursor:
    """`offsets` is `open_range`'s."""
    size, dealt = tl.load(job.schedule.sizes), tl.load(job.schedule.sizes + 1)
    # Under batch invariance a block has CTAs of its own, whether it is in use or not.
    sequences = tl.where(job.metadata_offset == INVARIANT_OFFSET, job.capacity, size)
    first, step, left, steps, before = open_range(
        _unsharded(job), job.schedule.key_counts, sequences, job.cta, job.ctas, job.metadata_offset, offsets, KEYS
    )
    return Cursor(dealt // job.ctas, Range(first, step, tl.where(first < size, left, 0), steps, before))


@triton.jit
def has_task(cursor: Cursor) -> tl.tensor:
    return (cursor.waves > 0) | (cursor.kv_range.left > 0)


@triton.jit
def next_task(job: Job, cursor: Cursor, KEYS: tl.constexpr) -> tuple[Task, Cursor]:
    waves, kv_range = cursor
    if waves > 0:
        waves -= 1
        # Back and forth, since a causal request's blocks grow.
        index = job.capacity + waves * job.ctas + tl.where(waves % 2 == 0, job.cta, job.ctas - 1 - job.cta)
        count, zero = tl.load(job.schedule.key_counts + index), waves * 0
        split = Split(index, count, zero, count, zero, zero, zero == 0)
    else:
        split, kv_range = next_split(_unsharded(job), job.schedule.key_counts, kv_range, KEYS)
    block = read_block(job.schedule, split.sequence)
    origin, extent = read_extent(job.schedule.extents, job.shape, split.sequence)
    task = Task(split, block, origin, extent, block.first_key + split.start, block.first_key + split.stop)
    return task, Cursor(waves, kv_range)


@triton.jit
def block_rows(job: Job, offsets: tl.tensor) -> tl.tensor:
    """From places in the CTA's tile to rows of a block, which has all the heads."""
    places, group = (offsets + job.first_row).to(tl.uint32), job.group.to(tl.uint32)
    return (places // group).to(tl.int32) * job.shape.heads + (places % group).to(tl.int32) + job.kv_head * job.group


@triton.jit
def last_query(task: Task) -> tl.tensor:
    return task.block.first_query + (task.extent.count - task.origin) // task.extent.heads - 1


@triton.jit
def queries_of(job: Job, task: Task, offsets: tl.tensor) -> tl.tensor:
    """Among those of the request. A row that does not exist gets the block's last."""
    own = ((offsets + job.first_row).to(tl.uint32) // job.group.to(tl.uint32)).to(tl.int32)
    return tl.minimum(task.block.first_query + own, last_query(task))


@triton.jit
def close_task(
    job: Job,
    task: Task,
    outputs: Outputs,
    partials: Partials,
    rows: tl.tensor,
    dims: tl.tensor,
    stats: Stats,
    acc: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    """Stores the result of some `block_rows`, or their partial."""
    own = task.origin + rows
    exists = own < task.extent.count
    if task.split.is_whole:
        out = normalize(acc, close_result(outputs, task.extent, task.origin * 0, own, stats)[:, None])
        store_acc(outputs.out, own.to(tl.int64)[:, None], exists[:, None], dims[None, :], out, V_DIM)
    else:
        index = partial_index(job.max_partials, partial_of(task.split, job.cta, job.metadata_offset), rows)
        close_partial(partials, index, exists, stats)
        store_acc(partials.acc, index[:, None], exists[:, None], dims[None, :], acc, V_DIM)
