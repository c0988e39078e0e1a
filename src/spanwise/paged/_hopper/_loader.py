"""The producer: a warpgroup that gathers tiles with `cp.async`, from pages of any size, and runs ahead across tasks.

What does not exist is never read, and becomes zeros: masking its score would not do, since 0 * NaN is NaN. An FP8 cache
is copied as it is, in 16-bit words.
"""

from typing import NamedTuple

from spanwise._kernels.blocks import Strided
from spanwise._kernels.hopper.pipeline import Pipeline
from spanwise._kernels.pages import locate_keys, look_up
from spanwise._kernels.split_kv.partials import locate_rows
from spanwise._runtime.triton_private import copy_async, gl, gluon
from spanwise.paged._job import Cursor, Job, Task, block_rows, has_task, next_task

_BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Shared(NamedTuple):
    keys: Pipeline
    """Carries `k` and `present`."""
    vals: Pipeline
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    """[slots, keys, words]."""
    present: gl.shared_memory_descriptor
    """int32 [slots, runs]: a bit for each key that exists. A tile's keys are cut into runs of at most 32."""


class Queries(NamedTuple):
    pipeline: Pipeline
    tile: gl.shared_memory_descriptor


@gluon.jit
def end_of(task: Task) -> gl.tensor:
    """A task with no keys still gets one tile, all of it absent, so that it needs no case of its own."""
    return gl.maximum(task.stop, task.start + 1)


@gluon.jit
def in_elements(x: gl.tensor, strides: gl.tuple) -> Strided:
    """Strides come in units of 16 bytes, so that the compiler knows each token to be aligned."""
    words = x.to(gl.pointer_type(gl.uint16)) if x.dtype.element_ty == gl.uint8 else x
    return Strided(words, strides[0] * 8, strides[1] * 8, strides[2] * 8, gl.to_tensor(1))


@gluon.constexpr_function
def _by_line(width: int) -> gl.BlockedLayout:
    """A lane copies 16 bytes at once, and up to eight lanes a token's line of 128."""
    lanes = min(width // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def _spread(tokens: gl.tensor, exists: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """One thread finds a token, and hands its address to those that copy it. It is 0 for one that does not exist."""
    return gl.convert_layout(gl.where(exists, tokens.to(gl.int64), 0), gl.SliceLayout(1, _by_line(WIDTH)))


@gluon.jit
def _copy(to: gl.shared_memory_descriptor, addresses: gl.tensor, WORDS: gl.constexpr) -> None:
    words = gl.arange(0, to.shape[1], gl.SliceLayout(0, _by_line(to.shape[1])))[None, :]
    starts = gl.multiple_of(addresses.to(gl.pointer_type(to.dtype)), 16)
    copy_async(to, starts[:, None] + words, (addresses != 0)[:, None] & (words < WORDS))


@gluon.jit
def _send_queries(queries: Queries, turn: gl.tensor, job: Job, task: Task, q: Strided, DIM: gl.constexpr) -> None:
    rows = task.origin + block_rows(job, gl.arange(0, queries.tile.shape[0], _BY_THREAD))
    at = locate_rows(q, task.extent, task.origin * 0, rows)
    addresses = _spread(at, rows < task.extent.count, queries.tile.shape[1])
    slot = queries.pipeline.reserve(turn)
    _copy(queries.tile, addresses, DIM)
    queries.pipeline.post(slot, IS_COPYING=True)


@gluon.jit
def load(
    shared: Shared,
    queries: Queries,
    job: Job,
    cursor: Cursor,
    table: gl.tensor,
    q: Strided,
    k_cache: Strided,
    v_cache: Strided,
    WORDS: gl.constexpr,
    V_WORDS: gl.constexpr,
) -> None:
    """`queries` is None if the workers read q themselves."""
    KEYS: gl.constexpr = shared.k.shape[1]
    RUN: gl.constexpr = KEYS // shared.present.shape[1]
    offsets, kv_head, turn, step = gl.arange(0, KEYS, _BY_THREAD), job.kv_head.to(gl.int64), 0, 0
    while has_task(cursor):
        task, cursor = next_task(job, cursor, KEYS)
        table_row = table + task.block.request.to(gl.int64) * job.pages.table_width
        entries = look_up(job.pages, table_row, offsets + task.start, task.stop, False)
        if queries is not None:
            _send_queries(queries, turn, job, task, q, WORDS)
        for first in range(task.start, end_of(task), KEYS):
            k_tokens, exists = locate_keys(k_cache, job.pages, entries, offsets + first, False)
            v_tokens, _ = locate_keys(v_cache, job.pages, entries, offsets + first, False)
            entries = look_up(job.pages, table_row, offsets + (first + KEYS), task.stop, False)
            present = gl.sum((exists.to(gl.int32) << offsets % RUN).reshape(KEYS // RUN, RUN), 1)
            addresses = _spread(k_tokens + kv_head * k_cache.head_stride, exists, shared.k.shape[2])
            slot = shared.keys.reserve(step)
            _copy(shared.k.index(slot), addresses, WORDS)
            shared.present.index(slot).store(present)
            shared.keys.post(slot, IS_COPYING=True)
            v_addresses = _spread(v_tokens + kv_head * v_cache.head_stride, exists, shared.v.shape[2])
            slot = shared.vals.reserve(step)
            _copy(shared.v.index(slot), v_addresses, V_WORDS)
            shared.vals.post(slot, IS_COPYING=True)
            step += 1
        turn += 1
