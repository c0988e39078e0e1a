"""The loader of an FP8 cache for wgmma, which reads K and V from shared memory: it gathers a tile, then converts it.

It is a tile ahead of itself. While K's bytes are on their way, it converts the V before them, and the other way round.
"""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pages import look_up
from spanwise._runtime.triton_private import async_copy, barrier, gl, gluon
from spanwise.paged._hopper._copies import by_thread, copy_tokens
from spanwise.paged._hopper._load_gather import find_tokens, present_bits
from spanwise.paged._hopper._orders import Orders, send_order, send_queries, start_walk
from spanwise.paged._hopper._shared import Shared, Work, allocate_tiles, end_of, table_row_of, tile_words

_WORDS_AT_ONCE = gl.constexpr(2048)
_PAIRS = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
"""A lane reads 8 bytes and stores 16, so that eight lanes store to all the banks."""


@gluon.jit
def _convert(raw: gl.shared_memory_descriptor, to: gl.shared_memory_descriptor) -> None:
    """Once all but the latest group of copies have landed."""
    KEYS: gl.constexpr = _WORDS_AT_ONCE // raw.shape[1]
    ALL_KEYS: gl.constexpr = raw.shape[0]
    WIDTH: gl.constexpr = to.shape[1]
    async_copy.wait_group(1)
    barrier()
    for first in gl.static_range(0, ALL_KEYS, KEYS):
        even, odd = gl.inline_asm_elementwise(
            "{ .reg .b32 t; cvt.rn.f16x2.e4m3x2 t, $2; mov.b32 {$0, $1}, t; }",
            "=h,=h,h",
            [raw.slice(first, KEYS).load(_PAIRS)],
            (gl.float16, gl.float16),
            is_pure=True,
            pack=1,
        )
        to.slice(first, KEYS).store(gl.join(even, odd).reshape(KEYS, WIDTH))


@gluon.jit
def _send_keys(shared: Shared, raw: gl.shared_memory_descriptor, step: gl.tensor, present: gl.tensor) -> None:
    slot = shared.keys.reserve(step)
    _convert(raw, shared.k.index(slot))
    shared.present.index(slot).store(present)
    shared.keys.post(slot)


@gluon.jit
def _send_values(shared: Shared, raw: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    slot = shared.vals.reserve(step)
    _convert(raw, shared.v.index(slot))
    shared.vals.post(slot)


@gluon.jit
def load_fp8(
    shared: Shared,
    orders: Orders,
    work: Work,
    k_cache: Strided,
    v_cache: Strided,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = shared.k.shape[1]
    raw_k = allocate_tiles(1, KEYS, tile_words(DIM, 1), gl.uint16).index(0)
    raw_v = allocate_tiles(1, KEYS, tile_words(V_DIM, 1), gl.uint16).index(0)
    job, walk, exists, offsets, turn, step = work.job, start_walk(), gl.to_tensor(True), by_thread(KEYS), 0, 0
    # The loops carry it from tile to tile. This first value only gives its type.
    present = present_bits(shared, job, offsets)
    while exists:
        order, walk = send_order(orders, turn, work, walk, KEYS)
        task, exists = order.task, order.exists
        table_row = table_row_of(work, task)
        upcoming = look_up(job.pages, table_row, offsets + task.start, task.stop, False)
        for first in range(task.start, gl.where(exists, end_of(task), 0), KEYS):
            entries, upcoming = upcoming, look_up(job.pages, table_row, offsets + (first + KEYS), task.stop, False)
            if step > 0:
                _send_keys(shared, raw_k, step - 1, present)
            present = present_bits(shared, job, entries)
            copy_tokens(raw_k, find_tokens(k_cache, job, task, entries, offsets + first, raw_k.shape[1]), DIM // 2)
            async_copy.commit_group()
            if step > 0:
                _send_values(shared, raw_v, step - 1)
            copy_tokens(raw_v, find_tokens(v_cache, job, task, entries, offsets + first, raw_v.shape[1]), V_DIM // 2)
            async_copy.commit_group()
            # The last q may be held until the workers have had the tile before this one.
            if first == task.start:
                send_queries(orders, turn, work, task, DIM)
            step += 1
        turn += 1
    if step > 0:
        _send_keys(shared, raw_k, step - 1, present)
        # An empty group, so that the last V is not the latest.
        async_copy.commit_group()
        _send_values(shared, raw_v, step - 1)
