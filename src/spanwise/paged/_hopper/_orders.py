"""What the loader sends the two workers at the start of a task: q, and the task itself.

Finding a task takes some hundred scalar instructions, each of which waits for the last. The loader is ahead, and has
that time to spare. A worker would leave the tensor cores idle.
"""

from itertools import accumulate
from typing import NamedTuple

from spanwise._kernels.hopper.pipeline import Pipeline, open_pipeline
from spanwise._kernels.split_kv.lists import Block
from spanwise._kernels.split_kv.partials import Rows, locate_rows
from spanwise._kernels.split_kv.ranges import Split
from spanwise._runtime.triton_private import gl, gluon
from spanwise.paged._hopper._copies import by_thread, copy_tokens, spread
from spanwise.paged._hopper._shared import Work, allocate_tiles, tile_words
from spanwise.paged._job import Cursor, Job, Task, block_rows, has_task, seen_by_all

_WORDS = gl.constexpr(32)
_BLOCK_AT, _OWN_AT, _END = map(gl.constexpr, accumulate((len(Split._fields), len(Block._fields), 7)))
"""The words hold the task's split, its block, and seven of the order's own."""
_WHOLE_IN_EACH_LANE = gl.constexpr(gl.BlockedLayout([_WORDS.value], [32], [4], [0]))


class Queries(NamedTuple):
    pipeline: Pipeline
    tile: gl.shared_memory_descriptor
    words: gl.shared_memory_descriptor
    """int32: an `Order`."""


class Order(NamedTuple):
    task: Task
    common_start: gl.tensor
    common_end: gl.tensor
    """As from `seen_by_all`."""
    has_more: gl.tensor


@gluon.jit
def allocate_queries(ROWS: gl.constexpr, DIM: gl.constexpr, DTYPE: gl.constexpr) -> Queries:
    words = gl.allocate_shared_memory(gl.int32, [_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Queries(open_pipeline(1), allocate_tiles(1, ROWS, tile_words(DIM, 2), DTYPE).index(0), words)


@gluon.jit
def _write_order(queries: Queries, job: Job, task: Task, rest: Cursor) -> None:
    common_start, common_end = seen_by_all(job, task)
    own = (task.origin, task.extent.count, task.start, task.stop, common_start, common_end, has_task(rest))
    values, places = task.split + task.block + own, by_thread(_WORDS)
    words = places
    for place in gl.static_range(len(values)):
        words = gl.where(places == place, values[place].to(gl.int32), words)
    queries.words.store(words)


@gluon.jit
def take_order(queries: Queries, turn: gl.tensor, job: Job) -> Order:
    """Waits for q too."""
    queries.pipeline.take(turn)
    words, places = queries.words.load(_WHOLE_IN_EACH_LANE), gl.arange(0, _WORDS, _WHOLE_IN_EACH_LANE)
    values: gl.tuple = ()
    for place in gl.static_range(_WORDS):
        values += (gl.sum(gl.where(places == place, words, 0), 0),)
    origin, end_row, start, stop, common_start, common_end, has_more = values[_OWN_AT:_END]
    split = Split(*(values[: _BLOCK_AT - 1] + (values[_BLOCK_AT - 1] != 0,)))  # noqa: RUF005
    extent = Rows(job.shape.tokens, job.shape.heads, end_row)
    task = Task(split, Block(*values[_BLOCK_AT:_OWN_AT]), origin, extent, start, stop)
    return Order(task, common_start, common_end, has_more != 0)


@gluon.jit
def send_order(queries: Queries, turn: gl.tensor, work: Work, task: Task, rest: Cursor, DIM: gl.constexpr) -> None:
    """`rest` is what the CTA has to do after this task."""
    AT_ONCE: gl.constexpr = 32 * gl.num_warps()
    ROWS: gl.constexpr = queries.tile.shape[0]
    slot = queries.pipeline.reserve(turn)
    for first in gl.static_range(0, ROWS, AT_ONCE):
        rows = task.origin + block_rows(work.job, first + by_thread(AT_ONCE))
        at = locate_rows(work.q, task.extent, task.origin * 0, rows)
        addresses = spread(at, rows < task.extent.count, queries.tile.shape[1])
        copy_tokens(queries.tile.slice(first, AT_ONCE), addresses, DIM)
    _write_order(queries, work.job, task, rest)
    queries.pipeline.post(slot, IS_COPYING=True)
