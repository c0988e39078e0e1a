"""A CTA's work in every attention kernel: which blocks of a schedule it takes, and where their results go.

A work *item* is a range of keys, for one KV head and one tile of each block's rows: its queries times the heads of
that KV head's group. On the list for few queries, a CTA has one item. The other list is a queue, from which CTAs claim
items: first its whole blocks, and then the ranges of the rest.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pages import PAGE_ARGUMENTS, Pages, counting_locally, local_count
from spanwise._kernels.split_kv.launch import SPLIT_ARGUMENTS
from spanwise._kernels.split_kv.lists import (
    CLAIMED,
    CTAS,
    SPLIT_BLOCKS,
    WHOLE_BLOCKS,
    Block,
    Rule,
    Schedule,
    end_key_of,
    first_key_of,
    first_new_of,
    read_block,
)
from spanwise._kernels.split_kv.partials import (
    INVARIANT_OFFSET,
    Outputs,
    Partials,
    Rows,
    Stats,
    close_heads,
    close_partial,
    locate_heads,
    normalize,
    partial_index,
    read_extent,
    store_acc,
)
from spanwise._kernels.split_kv.ranges import (
    Range,
    Split,
    clear_metadata,
    next_split,
    open_listed_range,
    partial_of,
    whole_range,
    write_metadata,
)

JOB_ARGUMENTS = [*SPLIT_ARGUMENTS, "is_listed", "kv_heads", "draft_stride", *Rule._fields, *PAGE_ARGUMENTS]
"""The integers that follow an attention kernel's `partials`. It should specialise on none."""

_TOGETHER = tl.constexpr(256)
"""So many whole blocks are taken for one KV head before the next, which keeps their keys in L2."""
_TRAILING = tl.constexpr(32)
"""The last whole blocks are each taken for all the heads, so that the shortest of all end the queue."""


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
    group: tl.tensor
    row_tiles: tl.tensor
    """Of a block, for each KV head."""
    places: tl.tensor
    """The same, for all of them: the items that have the same range."""


class Item(NamedTuple):
    cta: tl.tensor
    """The number of its range, as split-KV counts them."""
    kv_head: tl.tensor
    first_row: tl.tensor
    is_writer: tl.tensor
    """Of the partials' metadata."""


class Task(NamedTuple):
    """An item's part of one block."""

    item: Item
    split: Split
    block: Block
    entry: tl.tensor
    token: tl.tensor
    tokens: tl.tensor
    """Where the block starts in q, and its length there."""
    start: tl.tensor
    stop: tl.tensor
    """The local positions of its keys."""


class TileRows(NamedTuple):
    token: tl.tensor
    """Among those of the block."""
    head: tl.tensor
    exists: tl.tensor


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
    shape, rule, pages = Rows(tokens, heads, row_count), Rule(*seeing[:3]), Pages(*seeing[3:])
    tiles = (row_count // kv_heads + ROWS - 1) // ROWS
    own = (heads // kv_heads, tiles, tiles * kv_heads)
    return Job(
        schedule, shape, max_partials, metadata_offset, capacity, ctas, is_listed, draft_stride, rule, pages, *own
    )


@triton.jit
def _counting(job: Job) -> Pages:
    """For the key counts, which in a list are local already."""
    return counting_locally(job.pages, job.is_listed != 0)


@triton.jit
def _item(job: Job, cta: tl.tensor, place: tl.tensor, is_writer: tl.tensor, ROWS: tl.constexpr) -> Item:
    return Item(cta, place // job.row_tiles, place % job.row_tiles * ROWS, is_writer)


@triton.jit
def split_item(
    job: Job, number: tl.tensor, offsets: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> tuple[Item, Range]:
    """One of those that divide the list's first half. `offsets` is `open_range`'s."""
    # Neighbours read the same keys, which L2 then serves, or the heads beside them in memory.
    cta, place = number // job.places, number % job.places
    sizes, key_counts, is_listed = job.schedule.sizes, job.schedule.key_counts, job.is_listed != 0
    size = tl.load(sizes + SPLIT_BLOCKS, is_listed, job.capacity)
    ctas = tl.load(sizes + CTAS, is_listed & (job.metadata_offset != INVARIANT_OFFSET), job.ctas)
    kv_range = open_listed_range(
        _counting(job), key_counts, size, job.capacity, cta, ctas, job.metadata_offset, offsets, KEYS
    )
    return _item(job, cta, place, (place == 0) & (cta < job.ctas), ROWS), kv_range


@triton.jit
def _whole_item(
    job: Job, number: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> tuple[Item, Range]:
    block, leading = number // job.places, blocks - _TRAILING
    first = tl.where(block < leading, block // _TOGETHER * _TOGETHER, block)
    count = tl.where(block < leading, tl.minimum(leading - first, _TOGETHER), 1)
    within = number - first * job.places
    kv_range = whole_range(_counting(job), job.schedule.key_counts, job.capacity + first + within % count, KEYS)
    return _item(job, number * 0, within // count, number < 0, ROWS), kv_range


@triton.jit
def claim_item(job: Job, offsets: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr) -> tuple[Item, Range, tl.tensor]:
    """(the queue's next item, its range, whether any follow). Past the queue's end, the range is empty."""
    blocks = tl.load(job.schedule.sizes + WHOLE_BLOCKS)
    number = tl.atomic_add(job.schedule.sizes + CLAIMED, 1, sem="relaxed")
    if number < blocks * job.places:
        item, kv_range = _whole_item(job, number, blocks, ROWS, KEYS)
    else:
        item, kv_range = split_item(job, number - blocks * job.places, offsets, ROWS, KEYS)
    return item, kv_range, number + 1 < (blocks + job.ctas) * job.places


@triton.jit
def start_item(job: Job, item: Item, partials: Partials) -> None:
    """Every item needs this, with keys or not, and then `start_task` from the same thread."""
    clear_metadata(partials, item.cta, job.metadata_offset, item.is_writer)


@triton.jit
def start_task(job: Job, task: Task, kv_range: Range, partials: Partials) -> None:
    write_metadata(partials, task.split, kv_range, task.item.cta, job.metadata_offset, task.item.is_writer)


@triton.jit
def next_task(job: Job, item: Item, kv_range: Range, KEYS: tl.constexpr) -> tuple[Task, Range]:
    """For a range with steps left. Returns the rest of it too."""
    split, kv_range = next_split(_counting(job), job.schedule.key_counts, kv_range, KEYS)
    zero, shape = split.sequence * 0, job.shape
    if job.is_listed != 0:
        block = read_block(job.schedule, split.sequence)
        origin, extent = read_extent(job.schedule.extents, shape, split.sequence)
        first, tokens = origin // shape.heads, (extent.count - origin) // shape.heads
        entry, token = first // shape.tokens, first % shape.tokens
    else:
        first_new = first_new_of(tl.load(job.schedule.key_counts + split.sequence), shape.tokens)
        block = Block(split.sequence, zero, zero, shape.tokens, first_new)
        entry, token, tokens = split.sequence, zero, shape.tokens
    start, stop = block.first_key + split.start, block.first_key + split.stop
    return Task(item, split, block, entry, token, tokens, start, stop), kv_range


@triton.jit
def seen_by_all(job: Job, task: Task) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that no rule hides from any row of the block."""
    block = task.block
    end = end_key_of(job.pages, job.rule, block.first_new, block.queries, block.first_query)
    end = tl.where(block.queries <= job.rule.draft_size, local_count(job.pages, block.first_new), end)
    return first_key_of(job.pages, job.rule, block.first_new, block.first_query + task.tokens - 1), end


@triton.jit
def tile_rows(job: Job, task: Task, offsets: tl.tensor) -> TileRows:
    rows, group = (offsets + task.item.first_row).to(tl.uint32), job.group.to(tl.uint32)
    token = (rows // group).to(tl.int32)
    return TileRows(token, (rows % group).to(tl.int32) + task.item.kv_head * job.group, token < task.tokens)


@triton.jit
def queries_of(job: Job, task: Task, offsets: tl.tensor) -> tl.tensor:
    """Among those of the request. A row that does not exist gets the block's last."""
    return task.block.first_query + tl.minimum(tile_rows(job, task, offsets).token, task.tokens - 1)


@triton.jit
def locate_queries(q: Strided, task: Task, rows: TileRows) -> tl.tensor:
    return locate_heads(q, task.entry.to(tl.int64), task.token + rows.token, rows.head)


@triton.jit
def close_rows(job: Job, task: Task, outputs: Outputs, rows: TileRows, stats: Stats) -> tuple[tl.tensor, tl.tensor]:
    """Stores the statistics of a whole block. Returns (the rows of the output, their factors)."""
    shape, token = job.shape, task.token + rows.token
    factors = close_heads(outputs, shape, task.entry.to(tl.int64), token, rows.head, rows.exists, stats)
    return (task.entry * shape.tokens + token) * shape.heads + rows.head, factors


@triton.jit
def leave_partial(
    job: Job,
    task: Task,
    partials: Partials,
    rows: TileRows,
    dims: tl.tensor,
    stats: Stats,
    acc: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    partial = partial_of(task.split, task.item.cta, job.metadata_offset)
    index = partial_index(job.max_partials, partial, rows.token * job.shape.heads + rows.head)
    close_partial(partials, index, rows.exists, stats)
    store_acc(partials.acc, index[:, None], rows.exists[:, None], dims[None, :], acc, V_DIM)


@triton.jit
def close_task(
    job: Job,
    task: Task,
    outputs: Outputs,
    partials: Partials,
    rows: TileRows,
    dims: tl.tensor,
    stats: Stats,
    acc: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    """Stores the rows' result, or their partial."""
    if task.split.is_whole:
        own, factors = close_rows(job, task, outputs, rows, stats)
        out = normalize(acc, factors[:, None])
        store_acc(outputs.out, own.to(tl.int64)[:, None], rows.exists[:, None], dims[None, :], out, V_DIM)
    else:
        leave_partial(job, task, partials, rows, dims, stats, acc, V_DIM)
