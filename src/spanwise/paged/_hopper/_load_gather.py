"""The loader for pages of any size: a warpgroup that gathers tiles with `cp.async`.

What does not exist is never read, and becomes zeros: masking its score would not do, since 0 * NaN is NaN. An FP8 cache
is copied as it is, in 16-bit words.
"""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pages import locate_keys, look_up
from spanwise._kernels.split_kv.ranges import Range
from spanwise._runtime.triton_private import gl, gluon
from spanwise.paged._hopper._copies import by_thread, copy_tokens, spread
from spanwise.paged._hopper._orders import Orders, send_order, send_queries, start_walk
from spanwise.paged._hopper._shared import Shared, Work, end_of, table_row_of
from spanwise.paged._job import Item, Job, Task, next_task


@gluon.jit
def find_tokens(
    cache: Strided, job: Job, task: Task, entries: gl.tensor, keys: gl.tensor, WIDTH: gl.constexpr
) -> gl.tensor:
    """Their addresses, for `copy_tokens` into a tile of that width."""
    tokens, exists = locate_keys(cache, job.pages, entries, keys, False)
    return spread(tokens + task.item.kv_head.to(gl.int64) * cache.head_stride, exists, WIDTH)


@gluon.jit
def present_bits(shared: Shared, job: Job, entries: gl.tensor) -> gl.tensor:
    KEYS: gl.constexpr = shared.k.shape[1]
    RUNS: gl.constexpr = shared.present.shape[1]
    exists = (entries >= 0) & (entries < job.pages.count)
    return gl.sum((exists.to(gl.int32) << by_thread(KEYS) % (KEYS // RUNS)).reshape(RUNS, KEYS // RUNS), 1)


@gluon.jit
def _send_tiles(
    shared: Shared,
    step: gl.tensor,
    work: Work,
    task: Task,
    k_cache: Strided,
    v_cache: Strided,
    WORDS: gl.constexpr,
    V_WORDS: gl.constexpr,
) -> gl.tensor:
    """Returns the next step."""
    KEYS: gl.constexpr = shared.k.shape[1]
    job, offsets, table_row = work.job, by_thread(KEYS), table_row_of(work, task)
    upcoming = look_up(job.pages, table_row, offsets + task.start, task.stop, False)
    for first in range(task.start, end_of(task), KEYS):
        entries, upcoming = upcoming, look_up(job.pages, table_row, offsets + (first + KEYS), task.stop, False)
        present = present_bits(shared, job, entries)
        addresses = find_tokens(k_cache, job, task, entries, offsets + first, shared.k.shape[2])
        slot = shared.keys.reserve(step)
        copy_tokens(shared.k.index(slot), addresses, WORDS)
        shared.present.index(slot).store(present)
        shared.keys.post(slot, IS_COPYING=True)
        v_addresses = find_tokens(v_cache, job, task, entries, offsets + first, shared.v.shape[2])
        slot = shared.vals.reserve(step)
        copy_tokens(shared.v.index(slot), v_addresses, V_WORDS)
        shared.vals.post(slot, IS_COPYING=True)
        step += 1
    return step


@gluon.jit
def gather_few(
    shared: Shared,
    work: Work,
    item: Item,
    kv_range: Range,
    k_cache: Strided,
    v_cache: Strided,
    WORDS: gl.constexpr,
    V_WORDS: gl.constexpr,
) -> None:
    step = 0
    while kv_range.left > 0:
        task, kv_range = next_task(work.job, item, kv_range, shared.k.shape[1])
        step = _send_tiles(shared, step, work, task, k_cache, v_cache, WORDS, V_WORDS)


@gluon.jit
def gather_many(
    shared: Shared,
    orders: Orders,
    work: Work,
    k_cache: Strided,
    v_cache: Strided,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
) -> None:
    walk, exists, turn, step = start_walk(), gl.to_tensor(True), 0, 0
    while exists:
        order, walk = send_order(orders, turn, work, walk, shared.k.shape[1])
        if order.exists:
            send_queries(orders, turn, work, order.task, DIM)
            step = _send_tiles(shared, step, work, order.task, k_cache, v_cache, DIM, V_DIM)
        exists, turn = order.exists, turn + 1
