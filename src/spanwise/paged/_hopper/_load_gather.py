"""The loader for pages of any size: a warpgroup that gathers tiles with `cp.async`.

What does not exist is never read, and becomes zeros: masking its score would not do, since 0 * NaN is NaN. An FP8 cache
is copied as it is, in 16-bit words.
"""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pages import locate_keys, look_up
from spanwise._kernels.split_kv.partials import locate_rows
from spanwise._runtime.triton_private import copy_async, gl, gluon
from spanwise.paged._hopper._shared import Queries, Shared, Work, end_of, table_row_of
from spanwise.paged._job import Job, Task, block_rows, has_task, next_task


@gluon.constexpr_function
def _by_line(width: int, warps: int) -> gl.BlockedLayout:
    """A lane copies 16 bytes at once, and up to eight lanes a token's line of 128."""
    lanes = min(width // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def by_thread(COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _spread(tokens: gl.tensor, exists: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """One thread finds a token, and hands its address to those that copy it. It is 0 for one that does not exist."""
    LAYOUT: gl.constexpr = gl.SliceLayout(1, _by_line(WIDTH, gl.num_warps()))
    return gl.convert_layout(gl.where(exists, tokens.to(gl.int64), 0), LAYOUT)


@gluon.jit
def find_tokens(cache: Strided, job: Job, entries: gl.tensor, keys: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """Their addresses, for `copy_tokens` into a tile of that width."""
    tokens, exists = locate_keys(cache, job.pages, entries, keys, False)
    return _spread(tokens + job.kv_head.to(gl.int64) * cache.head_stride, exists, WIDTH)


@gluon.jit
def copy_tokens(to: gl.shared_memory_descriptor, addresses: gl.tensor, WORDS: gl.constexpr) -> None:
    words = gl.arange(0, to.shape[1], gl.SliceLayout(0, _by_line(to.shape[1], gl.num_warps())))[None, :]
    starts = gl.multiple_of(addresses.to(gl.pointer_type(to.dtype)), 16)
    copy_async(to, starts[:, None] + words, (addresses != 0)[:, None] & (words < WORDS))


@gluon.jit
def present_bits(shared: Shared, job: Job, entries: gl.tensor) -> gl.tensor:
    KEYS: gl.constexpr = shared.k.shape[1]
    RUNS: gl.constexpr = shared.present.shape[1]
    exists = (entries >= 0) & (entries < job.pages.count)
    return gl.sum((exists.to(gl.int32) << by_thread(KEYS) % (KEYS // RUNS)).reshape(RUNS, KEYS // RUNS), 1)


@gluon.jit
def send_queries(queries: Queries, turn: gl.tensor, work: Work, task: Task, DIM: gl.constexpr) -> None:
    AT_ONCE: gl.constexpr = 32 * gl.num_warps()
    ROWS: gl.constexpr = queries.tile.shape[0]
    slot = queries.pipeline.reserve(turn)
    for first in gl.static_range(0, ROWS, AT_ONCE):
        rows = task.origin + block_rows(work.job, first + by_thread(AT_ONCE))
        at = locate_rows(work.q, task.extent, task.origin * 0, rows)
        copy_tokens(
            queries.tile.slice(first, AT_ONCE), _spread(at, rows < task.extent.count, queries.tile.shape[1]), DIM
        )
    queries.pipeline.post(slot, IS_COPYING=True)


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
            send_queries(queries, turn, work, task, WORDS)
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
