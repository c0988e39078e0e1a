"""The loaders for pages that are whole multiples of 16 tokens. They ask TMA for *boxes* of 16.

One warp cannot ask for a tile's 32 boxes as fast as the workers use them, so K, V and q each have their own.

A request's first and last box may hold slots that are not its own, and NaN in those. In K a mask hides them. In V that
would not do, since 0 * NaN is NaN, so the loader waits for such a tile, and clears them.
"""

from spanwise._kernels.pages import look_up
from spanwise._kernels.split_kv.lists import end_key_of, first_key_of
from spanwise._runtime.triton_private import (
    barrier,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    reinterpret,
    tensor_descriptor,
    tma_load,
)
from spanwise.paged._hopper._copies import by_thread
from spanwise.paged._hopper._queries import Queries, send_order
from spanwise.paged._hopper._shared import RUN, Shared, Work, end_of, table_row_of
from spanwise.paged._job import Job, Task, has_task, next_task

BOX, COLUMNS = gl.constexpr(16), gl.constexpr(64)
_BY_LINE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))


@gluon.jit
def _find_boxes(job: Job, entries: gl.tensor, keys: gl.tensor, BOXES: gl.constexpr) -> tuple[gl.tuple, gl.tensor]:
    """From a lane for each box: (each box's page and row in it, a bit for each that exists)."""
    lanes, exists = by_thread(32), (entries >= 0) & (entries < job.pages.count)
    # TMA gives zeros for a page past the last.
    pages = gl.where(exists, entries, job.pages.count).to(gl.int32)
    rows = (keys.to(gl.uint32) % job.pages.size.to(gl.uint32)).to(gl.int32)
    corners: gl.tuple = ()
    for box in gl.static_range(BOXES):
        corners += ((gl.max(gl.where(lanes == box, pages, 0), 0), gl.max(gl.where(lanes == box, rows, 0), 0)),)
    return corners, gl.sum(exists.to(gl.int32) << lanes, 0)


@gluon.jit
def _load_tile(
    to: gl.shared_memory_descriptor,
    slot: gl.tensor,
    source: tensor_descriptor,
    job: Job,
    corners: gl.tuple,
    landed: gl.shared_memory_descriptor,
) -> None:
    DOWN: gl.constexpr = to.shape[1] // BOX
    ACROSS: gl.constexpr = to.shape[2] // COLUMNS
    boxes = reinterpret(to, to.dtype, [to.shape[0] * ACROSS * DOWN, 1, 1, BOX, COLUMNS], source.layout)
    mbarrier.expect(landed, 2 * to.shape[1] * to.shape[2])
    for box in gl.static_range(DOWN):
        for column in gl.static_range(ACROSS):
            corner = [corners[box][0], job.kv_head, corners[box][1], column * COLUMNS]
            tma_load(source, corner, landed, boxes.index((slot * ACROSS + column) * DOWN + box))


@gluon.jit
def _clear_others(
    to: gl.shared_memory_descriptor, slot: gl.tensor, edge: gl.tensor, start: gl.tensor, end: gl.tensor
) -> None:
    """In the box that has `edge`, keeps the keys from `start` to `end`. All count from the tile's first."""
    DOWN: gl.constexpr = to.shape[1] // BOX
    ACROSS: gl.constexpr = to.shape[2] // COLUMNS
    boxes = reinterpret(to, to.dtype, [to.shape[0] * ACROSS * DOWN, BOX, COLUMNS], to.layout)
    if (edge > 0) & (edge < to.shape[1]):
        keys = (edge // BOX * BOX + gl.arange(0, BOX, gl.SliceLayout(1, _BY_LINE)))[:, None]
        for column in range(ACROSS):
            box = boxes.index((slot * ACROSS + column) * DOWN + edge // BOX)
            box.store(gl.where((keys >= start) & (keys < end), box.load(_BY_LINE), 0.0).to(to.dtype))


@gluon.jit
def _look_up(work: Work, task: Task, first: gl.tensor, KEYS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The table's entries for a tile's boxes, and their first keys."""
    keys = first + by_thread(32) % (KEYS // BOX) * BOX
    return look_up(work.job.pages, table_row_of(work, task), keys, task.stop, False), keys


@gluon.jit
def load_queries(queries: Queries, work: Work, KEYS: gl.constexpr, DIM: gl.constexpr) -> None:
    cursor, turn = work.cursor, 0
    while has_task(cursor):
        task, cursor = next_task(work.job, cursor, KEYS)
        send_order(queries, turn, work, task, cursor, DIM)
        turn += 1


@gluon.jit
def load_keys(shared: Shared, work: Work, cache: tensor_descriptor) -> None:
    KEYS: gl.constexpr = shared.k.shape[1]
    RUNS: gl.constexpr = shared.present.shape[1]
    job, cursor, step = work.job, work.cursor, 0
    while has_task(cursor):
        task, cursor = next_task(job, cursor, KEYS)
        entries, keys = _look_up(work, task, task.start, KEYS)
        for first in range(task.start, end_of(task), KEYS):
            corners, exists = _find_boxes(job, entries, keys, KEYS // BOX)
            entries, keys = _look_up(work, task, first + KEYS, KEYS)
            pairs, slot = exists >> by_thread(RUNS) * (RUN // BOX), shared.keys.reserve(step)
            # Two boxes make a word, and each fills its own half.
            shared.present.index(slot).store((pairs & 1) * 0xFFFF | (pairs & 2) * -0x8000)
            barrier()
            _load_tile(shared.k, slot, cache, job, corners, shared.keys.full.index(slot))
            step += 1


@gluon.jit
def load_values(shared: Shared, work: Work, cache: tensor_descriptor, landed: gl.shared_memory_descriptor) -> None:
    """`landed` is a barrier of the loader's own."""
    KEYS: gl.constexpr = shared.k.shape[1]
    job, cursor, step, phase = work.job, work.cursor, 0, 0
    while has_task(cursor):
        task, cursor = next_task(job, cursor, KEYS)
        start = first_key_of(job.pages, job.rule, task.block.first_new, 0)
        end = end_key_of(job.pages, job.rule, task.block.first_new, task.block.queries, task.block.queries - 1)
        entries, keys = _look_up(work, task, task.start, KEYS)
        for first in range(task.start, end_of(task), KEYS):
            corners, _ = _find_boxes(job, entries, keys, KEYS // BOX)
            entries, keys = _look_up(work, task, first + KEYS, KEYS)
            slot = shared.vals.reserve(step)
            if ((first < start) & (start % BOX != 0)) | ((first + KEYS > end) & (end % BOX != 0)):
                _load_tile(shared.v, slot, cache, job, corners, landed)
                mbarrier.wait(landed, phase)
                _clear_others(shared.v, slot, start - first, start - first, end - first)
                _clear_others(shared.v, slot, end - first, start - first, end - first)
                fence_async_shared()
                shared.vals.post(slot)
                phase ^= 1
            else:
                _load_tile(shared.v, slot, cache, job, corners, shared.vals.full.index(slot))
            step += 1
