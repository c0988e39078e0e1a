"""For blocks of many queries, one producer walks the queue, and sends the others each task as an *order*, with its q.

Finding a task takes some hundred scalar instructions, each of which waits for the last. A producer is ahead, and has
that time to spare. A worker would leave the tensor cores idle.
"""

from itertools import accumulate
from typing import NamedTuple

from spanwise._kernels.hopper.pipeline import Pipeline, open_one_way, open_pipeline
from spanwise._kernels.split_kv.lists import Block
from spanwise._kernels.split_kv.ranges import Range, Split
from spanwise._runtime.triton_private import gl, gluon
from spanwise.paged._hopper._copies import by_thread, copy_tokens, spread
from spanwise.paged._hopper._shared import Work, allocate_tiles, scan_offsets, tile_words
from spanwise.paged._job import (
    Item,
    Task,
    claim_item,
    locate_queries,
    next_task,
    seen_by_all,
    start_item,
    start_task,
    tile_rows,
)

_SLOTS = gl.constexpr(4)
"""An order follows the last one's q, which waits for the workers to start the task before. So none is released."""
_WORDS = gl.constexpr(32)
_SPLIT_AT, _BLOCK_AT, _OWN_AT, _END = map(
    gl.constexpr, accumulate((len(Item._fields), len(Split._fields), len(Block._fields), 8))
)
"""The words hold the task's item, its split, its block, and eight of the order's own."""


class Orders(NamedTuple):
    pipeline: Pipeline
    words: gl.shared_memory_descriptor
    """int32 [slots, words]. They last as long as their task, so a reader need keep none in a register."""
    queries: Pipeline
    q: gl.shared_memory_descriptor


class Order(NamedTuple):
    task: Task
    common_start: gl.tensor
    common_end: gl.tensor
    """As from `seen_by_all`."""
    exists: gl.tensor
    """The last order has no task, and no keys."""


class Walk(NamedTuple):
    """What a CTA has claimed and not yet ordered."""

    item: Item
    kv_range: Range
    can_claim: gl.tensor


@gluon.jit
def allocate_orders(ROWS: gl.constexpr, DIM: gl.constexpr, DTYPE: gl.constexpr) -> Orders:
    words = gl.allocate_shared_memory(gl.int32, [_SLOTS, _WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    q = allocate_tiles(1, ROWS, tile_words(DIM, 2), DTYPE).index(0)
    return Orders(open_one_way(_SLOTS), words, open_pipeline(1), q)


@gluon.jit
def start_walk() -> Walk:
    zero = gl.to_tensor(0)
    return Walk(Item(zero, zero, zero, zero != 0), Range(zero, zero, zero.to(gl.int64), zero, zero), zero == 0)


@gluon.jit
def _aligned(task: Task, exists: gl.tensor, UNIT: gl.constexpr) -> Task:
    """Moves every cut in the block's keys but their end back to a multiple of UNIT. The rule hides what that adds."""
    item, split, block, entry, token, tokens, start, stop = task
    stop = gl.where(split.tiles_after == 0, stop, stop & -UNIT)
    start, stop = gl.where(exists, start & -UNIT, 0), gl.where(exists, stop, 0)
    return Task(item, split, block, entry, token, tokens, start, stop)


@gluon.jit
def _write(orders: Orders, turn: gl.tensor, order: Order) -> None:
    item, split, block, entry, token, tokens, start, stop = order.task
    own = (entry, token, tokens, start, stop, order.common_start, order.common_end, order.exists)
    values, places = item + split + block + own, by_thread(_WORDS)
    words = places
    for place in gl.static_range(len(values)):
        words = gl.where(places == place, values[place].to(gl.int32), words)
    orders.words.index(orders.pipeline.slot(turn)).store(words)
    orders.pipeline.post(orders.pipeline.slot(turn))


@gluon.jit
def send_order(
    orders: Orders, turn: gl.tensor, work: Work, walk: Walk, KEYS: gl.constexpr, UNIT: gl.constexpr = 1
) -> tuple[Order, Walk]:
    """Finds the next task, whose keys will start at a multiple of UNIT. If it exists, `send_queries` must follow."""
    job, item, kv_range, can_claim = work.job, walk.item, walk.kv_range, walk.can_claim
    while (kv_range.left <= 0) & can_claim:
        item, kv_range, can_claim = claim_item(job, scan_offsets(), orders.q.shape[0], KEYS)
        start_item(job, item, work.partials)
    exists = kv_range.left > 0
    # With no task, any record of the list will do.
    task, kv_range = next_task(job, item, Range(gl.where(exists, kv_range.sequence, 0), *kv_range[1:]), KEYS)
    if exists:
        start_task(job, task, kv_range, work.partials)
    common_start, common_end = seen_by_all(job, task)
    order = Order(_aligned(task, exists, UNIT), common_start, common_end, exists)
    _write(orders, turn, order)
    return order, Walk(item, kv_range, can_claim)


@gluon.jit
def send_queries(orders: Orders, turn: gl.tensor, work: Work, task: Task, DIM: gl.constexpr) -> None:
    AT_ONCE: gl.constexpr = 32 * gl.num_warps()
    ROWS: gl.constexpr = orders.q.shape[0]
    slot = orders.queries.reserve(turn)
    for first in gl.static_range(0, ROWS, AT_ONCE):
        rows = tile_rows(work.job, task, first + by_thread(AT_ONCE))
        addresses = spread(locate_queries(work.q, task, rows), rows.exists, orders.q.shape[1])
        copy_tokens(orders.q.slice(first, AT_ONCE), addresses, DIM)
    orders.queries.post(slot, IS_COPYING=True)


@gluon.jit
def _with_flag(values: gl.tuple) -> gl.tuple:
    """The last becomes a boolean."""
    return values[: len(values) - 1] + (values[len(values) - 1] != 0,)  # noqa: RUF005


@gluon.jit
def read_order(orders: Orders, turn: gl.tensor) -> Order:
    """One that has been taken."""
    WHOLE_IN_EACH_LANE: gl.constexpr = gl.BlockedLayout([_WORDS], [32], [gl.num_warps()], [0])
    words = orders.words.index(orders.pipeline.slot(turn)).load(WHOLE_IN_EACH_LANE)
    places = gl.arange(0, _WORDS, WHOLE_IN_EACH_LANE)
    values: gl.tuple = ()
    for place in gl.static_range(_END):
        values += (gl.sum(gl.where(places == place, words, 0), 0),)
    item = Item(*_with_flag(values[:_SPLIT_AT]))
    split = Split(*_with_flag(values[_SPLIT_AT:_BLOCK_AT]))
    entry, token, tokens, start, stop, common_start, common_end, exists = values[_OWN_AT:]
    task = Task(item, split, Block(*values[_BLOCK_AT:_OWN_AT]), entry, token, tokens, start, stop)
    return Order(task, common_start, common_end, exists != 0)


@gluon.jit
def take_order(orders: Orders, turn: gl.tensor) -> gl.tensor:
    """Waits for it, and returns whether it has a task."""
    orders.pipeline.take(turn)
    return read_order(orders, turn).exists
