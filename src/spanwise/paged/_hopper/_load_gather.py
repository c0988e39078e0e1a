"""The loader for pages of any size: a warpgroup that gathers tiles with `cp.async`.

On pages of 16, TMA takes 32 small boxes for a tile. That measures no faster, and slower on short requests.

What does not exist is never read, and becomes zeros: masking its score would not do, since 0 * NaN is NaN. An FP8 cache
is copied as it is, in 16-bit words.
"""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pages import locate_keys, look_up
from spanwise._runtime.triton_private import gl, gluon
from spanwise.paged._hopper._copies import by_thread, copy_tokens, spread
from spanwise.paged._hopper._queries import Queries, send_order
from spanwise.paged._hopper._shared import Shared, Work, end_of, table_row_of
from spanwise.paged._job import Job, has_task, next_task


@gluon.jit
def find_tokens(cache: Strided, job: Job, entries: gl.tensor, keys: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """Their addresses, for `copy_tokens` into a tile of that width."""
    tokens, exists = locate_keys(cache, job.pages, entries, keys, False)
    return spread(tokens + job.kv_head.to(gl.int64) * cache.head_stride, exists, WIDTH)


@gluon.jit
def present_bits(shared: Shared, job: Job, entries: gl.tensor) -> gl.tensor:
    KEYS: gl.constexpr = shared.k.shape[1]
    RUNS: gl.constexpr = shared.present.shape[1]
    exists = (entries >= 0) & (entries < job.pages.count)
    return gl.sum((exists.to(gl.int32) << by_thread(KEYS) % (KEYS // RUNS)).reshape(RUNS, KEYS // RUNS), 1)


@gluon.jit
def load_gather(
    shared: Shared,
    queries: Queries,
    work: Work,
    k_cache: Strided,
    v_cache: Strided,
    WORDS: gl.constexpr,
    V_WORDS: gl.constexpr,
) -> None:
    """`queries` is None if the worker reads q itself."""
    KEYS: gl.constexpr = shared.k.shape[1]
    job, cursor, offsets, turn, step = work.job, work.cursor, by_thread(KEYS), 0, 0
    while has_task(cursor):
        task, cursor = next_task(job, cursor, KEYS)
        table_row = table_row_of(work, task)
        upcoming = look_up(job.pages, table_row, offsets + task.start, task.stop, False)
        if queries is not None:
            send_order(queries, turn, work, task, cursor, WORDS)
        for first in range(task.start, end_of(task), KEYS):
            entries, upcoming = upcoming, look_up(job.pages, table_row, offsets + (first + KEYS), task.stop, False)
            present = present_bits(shared, job, entries)
            addresses = find_tokens(k_cache, job, entries, offsets + first, shared.k.shape[2])
            slot = shared.keys.reserve(step)
            copy_tokens(shared.k.index(slot), addresses, WORDS)
            shared.present.index(slot).store(present)
            shared.keys.post(slot, IS_COPYING=True)
            v_addresses = find_tokens(v_cache, job, entries, offsets + first, shared.v.shape[2])
            slot = shared.vals.reserve(step)
            copy_tokens(shared.v.index(slot), v_addresses, V_WORDS)
            shared.vals.post(slot, IS_COPYING=True)
            step += 1
        turn += 1
