"""A CTA's share of a schedule, in every attention kernel: which blocks it takes, and where their results go.

A CTA keeps to one KV head, and to one tile of each block's rows: its queries times the heads of that KV head's group.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.pages import PAGE_ARGUMENTS, Pages, local_count
from spanwise._kernels.split_kv.launch import SPLIT_ARGUMENTS
from spanwise._kernels.split_kv.lists import Block, Rule, Schedule, end_key_of, first_key_of, first_new_of, read_block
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

JOB_ARGUMENTS = [*SPLIT_ARGUMENTS, "is_listed", "kv_heads", "draft_stride", *Rule._fields, *PAGE_ARGUMENTS]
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
    is_listed: tl.tensor
    """If not, each request is one block of all its keys, and the schedule has only `key_counts`: the call's lengths."""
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

    ctas: tl.tensor
    """Those that share the list."""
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
def open_job(
    schedule: Schedule,
    splitting: tl.tuple,
    is_listed: tl.tensor,
    kv_heads: tl.tensor,
    draft_stride: tl.tensor,
    seeing: tl.tuple,
    ROWS: tl.constexpr,
) -> Job:
    """`splitting` is the SPLIT_ARGUMENTS, and `seeing` the rule with the PAGE_ARGUMENTS. It reads no memory."""
    tokens, heads, row_count, max_partials, metadata_offset, capacity, ctas = splitting
    # Neighbouring CTAs read the same keys, which L2 then serves, or the heads beside them in memory.
    tiles = (row_count // kv_heads + ROWS - 1) // ROWS
    cta, place = tl.program_id(0) // (tiles * kv_heads), tl.program_id(0) % (tiles * kv_heads)
    shape, rule, pages = Rows(tokens, heads, row_count), Rule(*seeing[:3]), Pages(*seeing[3:])
    own = (cta, place // tiles, heads // kv_heads, place % tiles * ROWS, place == 0)
    return Job(
        schedule, shape, max_partials, metadata_offset, capacity, ctas, is_listed, draft_stride, rule, pages, *own
    )


@triton.jit
def _counting(job: Job) -> Pages:
    """For the key counts, which in a list are local already."""
    count, size, table_width, rank, world_size, interleave = job.pages
    return Pages(count, size, table_width, rank, tl.where(job.is_listed != 0, 1, world_size), interleave)


@triton.jit
def open_cursor(job: Job, offsets: tl.tensor, KEYS: tl.constexpr) -> Cursor:
    """`offsets` is `open_range`'s."""
    sizes, is_listed = job.schedule.sizes, job.is_listed != 0
    size, dealt = tl.load(sizes, is_listed, job.capacity), tl.load(sizes + 1, is_listed, 0)
    ctas = tl.load(sizes + 2, is_listed, job.ctas)
    # Under batch invariance a block has CTAs of its own, whether it is in use or not.
    is_invariant = job.metadata_offset == INVARIANT_OFFSET
    sequences, ctas = tl.where(is_invariant, job.capacity, size), tl.where(is_invariant, job.ctas, ctas)
    first, step, left, steps, before = open_range(
        _counting(job), job.schedule.key_counts, sequences, job.cta, ctas, job.metadata_offset, offsets, KEYS
    )
    kv_range = Range(first, step, tl.where(first < size, left, 0), steps, before)
    return Cursor(ctas, tl.where(job.cta < ctas, dealt // ctas, 0), kv_range)


@triton.jit
def has_task(cursor: Cursor) -> tl.tensor:
    return (cursor.waves > 0) | (cursor.kv_range.left > 0)


@triton.jit
def next_task(job: Job, cursor: Cursor, KEYS: tl.constexpr) -> tuple[Task, Cursor]:
    ctas, waves, kv_range = cursor
    zero, shape = waves * 0, job.shape
    if waves > 0:
        waves -= 1
        # The waves are the list's second half. They are dealt back and forth, since a causal request's blocks grow.
        index = job.capacity + waves * ctas + tl.where(waves % 2 == 0, job.cta, ctas - 1 - job.cta)
        count = tl.load(job.schedule.key_counts + index)
        split = Split(index, count, start=zero, stop=count, splits_before=zero, tiles_after=zero, is_whole=zero == 0)
    else:
        split, kv_range = next_split(_counting(job), job.schedule.key_counts, kv_range, KEYS)
    if job.is_listed != 0:
        block = read_block(job.schedule, split.sequence)
        origin, extent = read_extent(job.schedule.extents, shape, split.sequence)
    else:
        first_new = first_new_of(tl.load(job.schedule.key_counts + split.sequence), shape.tokens)
        block, origin = Block(split.sequence, zero, zero, shape.tokens, first_new), split.sequence * shape.count
        extent = Rows(shape.tokens, shape.heads, origin + shape.count)
    task = Task(split, block, origin, extent, block.first_key + split.start, block.first_key + split.stop)
    return task, Cursor(ctas, waves, kv_range)


@triton.jit
def seen_by_all(job: Job, task: Task) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that no rule hides from any row of the block."""
    block = task.block
    end = end_key_of(job.pages, job.rule, block.first_new, block.queries, block.first_query)
    end = tl.where(block.queries <= job.rule.draft_size, local_count(job.pages, block.first_new), end)
    return first_key_of(job.pages, job.rule, block.first_new, _last_query(task)), end


@triton.jit
def block_rows(job: Job, offsets: tl.tensor) -> tl.tensor:
    """From places in the CTA's tile to rows of a block, which has all the heads."""
    places, group = (offsets + job.first_row).to(tl.uint32), job.group.to(tl.uint32)
    return (places // group).to(tl.int32) * job.shape.heads + (places % group).to(tl.int32) + job.kv_head * job.group


@triton.jit
def _last_query(task: Task) -> tl.tensor:
    return task.block.first_query + (task.extent.count - task.origin) // task.extent.heads - 1


@triton.jit
def queries_of(job: Job, task: Task, offsets: tl.tensor) -> tl.tensor:
    """Among those of the request. A row that does not exist gets the block's last."""
    own = ((offsets + job.first_row).to(tl.uint32) // job.group.to(tl.uint32)).to(tl.int32)
    return tl.minimum(task.block.first_query + own, _last_query(task))


@triton.jit
def leave_partial(
    job: Job,
    task: Task,
    partials: Partials,
    rows: tl.tensor,
    dims: tl.tensor,
    stats: Stats,
    acc: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    index = partial_index(job.max_partials, partial_of(task.split, job.cta, job.metadata_offset), rows)
    exists = task.origin + rows < task.extent.count
    close_partial(partials, index, exists, stats)
    store_acc(partials.acc, index[:, None], exists[:, None], dims[None, :], acc, V_DIM)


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
    if task.split.is_whole:
        own = task.origin + rows
        out = normalize(acc, close_result(outputs, task.extent, task.origin * 0, own, stats)[:, None])
        store_acc(outputs.out, own.to(tl.int64)[:, None], (own < task.extent.count)[:, None], dims[None, :], out, V_DIM)
    else:
        leave_partial(job, task, partials, rows, dims, stats, acc, V_DIM)
