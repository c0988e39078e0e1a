"""The producers for pages that are whole multiples of 16 tokens: a warp for K, one for V, and two that walk the queue.

Each instruction of a producer delays the worker that shares its scheduler. So TMA copies *boxes* of 16 whole tokens.

A block's first and last box may hold slots that are not its own, and NaN in those. In K a mask hides them. In V that
would not do, since 0 * NaN is NaN, so the loader waits for such a tile, and clears them.
"""

from typing import NamedTuple

from torch import Tensor

from spanwise._kernels.blocks import has_aligned_rows
from spanwise._kernels.hopper.pipeline import Pipeline
from spanwise._runtime.launcher import Tiled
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
from spanwise.paged._hopper._orders import Orders, read_order, send_order, send_queries, start_walk, take_order
from spanwise.paged._hopper._shared import RUN, Shared, Work, end_of, table_row_of, tile_words
from spanwise.paged._job import Job, Task

_BOX = gl.constexpr(16)
_ATOM, _COLUMNS = gl.constexpr(8), gl.constexpr(64)
"""The tokens and channels of an *atom*, the unit of wgmma's swizzle."""
_BY_LINE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))
_LEAD = gl.constexpr(2)
"""A task is claimed when this many tiles of the last are still to be asked for. Any sooner would unbalance the CTAs."""


def atoms_per_page(cache: Tensor) -> int:
    """From the start of one page to that of the next."""
    return cache.stride()[0] // (_ATOM.value * cache.stride()[1])


def has_boxes(cache: Tensor) -> bool:
    (pages, page_size, _, dim), (page_stride, token_stride, _, _) = cache.shape, cache.stride()
    return (
        cache.itemsize == 2
        and page_size % _BOX.value == 0
        and dim % _COLUMNS.value == 0
        and has_aligned_rows(cache)
        and page_stride % (_ATOM.value * token_stride) == 0
        and 0 < pages * atoms_per_page(cache) < 2**30
    )


def describe(cache: Tensor) -> Tiled:
    """As [heads, atoms down all the pages, atoms across, tokens, channels], since TMA takes at most five axes."""
    (pages, page_size, heads, dim), (_, token_stride, head_stride, _) = cache.shape, cache.stride()
    tokens, columns = _ATOM.value, _COLUMNS.value
    shape = (heads, (pages - 1) * atoms_per_page(cache) + page_size // tokens, dim // columns, tokens, columns)
    # The stride of an axis of size 1 is arbitrary, but TMA checks it.
    strides = (head_stride if heads > 1 else dim, tokens * token_stride, columns, token_stride, 1)
    return Tiled(cache, shape, strides, (1, _BOX.value // tokens, tile_words(int(dim), 2) // columns, tokens, columns))


class Boxes(NamedTuple):
    """A tile's, with one in each lane."""

    keys: gl.tensor
    """The first."""
    pages: gl.tensor
    rows: gl.tensor
    """Where it is among the request's pages, and in its page."""
    entries: gl.tensor


@gluon.jit
def _look_up(table_row: gl.tensor, task: Task, keys: gl.tensor, pages: gl.tensor, rows: gl.tensor) -> Boxes:
    return Boxes(keys, pages, rows, gl.load(table_row + pages, keys < task.stop, -1))


@gluon.jit
def _first_boxes(work: Work, task: Task, KEYS: gl.constexpr) -> Boxes:
    keys, size = task.start + by_thread(32) % (KEYS // _BOX) * _BOX, work.job.pages.size
    return _look_up(table_row_of(work, task), task, keys, keys // size, keys % size)


@gluon.jit
def _next_boxes(work: Work, task: Task, boxes: Boxes, KEYS: gl.constexpr) -> Boxes:
    """With no division but those that stay the same."""
    size = work.job.pages.size
    pages, rows = boxes.pages + KEYS // size, boxes.rows + KEYS % size
    pages, rows = gl.where(rows < size, pages, pages + 1), gl.where(rows < size, rows, rows - size)
    return _look_up(table_row_of(work, task), task, boxes.keys + KEYS, pages, rows)


@gluon.jit
def _locate(job: Job, boxes: Boxes, page_atoms: gl.tensor) -> gl.tensor:
    """Each box's first atom. If its page does not exist that is negative, where TMA gives zeros."""
    exists = (boxes.entries >= 0) & (boxes.entries < job.pages.count)
    return gl.where(exists, boxes.entries.to(gl.int32) * page_atoms + (boxes.rows >> 3), -_BOX)


@gluon.jit
def _load_tile(
    to: gl.shared_memory_descriptor,
    slot: gl.tensor,
    cache: tensor_descriptor,
    task: Task,
    atoms: gl.tensor,
    landed: gl.shared_memory_descriptor,
) -> None:
    COUNT: gl.constexpr = to.shape[1] // _BOX
    SHAPE: gl.constexpr = [to.shape[0] * COUNT, 1, _BOX // _ATOM, to.shape[2] // _COLUMNS, _ATOM, _COLUMNS]
    boxes = reinterpret(to, to.dtype, SHAPE, cache.layout)
    mbarrier.expect(landed, 2 * to.shape[1] * to.shape[2])
    for box in gl.static_range(COUNT):
        atom = gl.sum(gl.where(by_thread(32) == box, atoms, 0), 0)
        tma_load(cache, [task.item.kv_head, atom, 0, 0, 0], landed, boxes.index(slot * COUNT + box))


@gluon.jit
def _clear_others(
    to: gl.shared_memory_descriptor, slot: gl.tensor, edge: gl.tensor, start: gl.tensor, end: gl.tensor
) -> None:
    """In the box that has `edge`, keeps the keys from `start` to `end`. All count from the tile's first."""
    DOWN: gl.constexpr = to.shape[1] // _ATOM
    ACROSS: gl.constexpr = to.shape[2] // _COLUMNS
    atoms = reinterpret(to, to.dtype, [to.shape[0] * DOWN * ACROSS, _ATOM, _COLUMNS], gl.NVMMASharedLayout(128, 16, 2))
    if (edge >= 0) & (edge < to.shape[1]):
        first = (edge & -_BOX) // _ATOM * ACROSS
        for index in range(first, first + _BOX // _ATOM * ACROSS):
            keys = (index // ACROSS * _ATOM + gl.arange(0, _ATOM, gl.SliceLayout(1, _BY_LINE)))[:, None]
            atom = atoms.index(slot * DOWN * ACROSS + index)
            atom.store(gl.where((keys >= start) & (keys < end), atom.load(_BY_LINE), 0.0).to(to.dtype))


@gluon.jit
def walk_queue(orders: Orders, due: Pipeline, work: Work, KEYS: gl.constexpr, DIM: gl.constexpr) -> None:
    """The loader of keys releases `due` once in each task."""
    walk, exists, turn = start_walk(), gl.to_tensor(True), 0
    while exists:
        due.reserve(turn)
        order, walk = send_order(orders, turn, work, walk, KEYS, _BOX)
        if order.exists:
            send_queries(orders, turn, work, order.task, DIM)
        exists, turn = order.exists, turn + 1


@gluon.jit
def load_keys(
    shared: Shared, orders: Orders, due: Pipeline, work: Work, cache: tensor_descriptor, page_atoms: gl.tensor
) -> None:
    KEYS: gl.constexpr = shared.k.shape[1]
    turn, step = 0, 0
    while take_order(orders, turn):
        task = read_order(orders, turn).task
        boxes, tiles = _first_boxes(work, task, KEYS), gl.cdiv(end_of(task) - task.start, KEYS)
        for tile in range(tiles):
            atoms, boxes = _locate(work.job, boxes, page_atoms), _next_boxes(work, task, boxes, KEYS)
            # Two boxes make a word, and each fills its own half.
            pairs = gl.sum((atoms >= 0).to(gl.int32) << by_thread(32), 0) >> by_thread(KEYS // RUN) * (RUN // _BOX)
            slot = shared.keys.reserve(step)
            shared.present.index(slot).store((pairs & 1) * 0xFFFF | (pairs & 2) * -0x8000)
            barrier()
            _load_tile(shared.k, slot, cache, task, atoms, shared.keys.full.index(slot))
            if tile == gl.maximum(tiles - 1 - _LEAD, 0):
                due.release(0)
            step += 1
        turn += 1


@gluon.jit
def load_values(
    shared: Shared,
    orders: Orders,
    landed: gl.shared_memory_descriptor,
    work: Work,
    cache: tensor_descriptor,
    page_atoms: gl.tensor,
) -> None:
    """`landed` is a barrier of the loader's own."""
    KEYS: gl.constexpr = shared.k.shape[1]
    turn, step, phase = 0, 0, 0
    while take_order(orders, turn):
        task = read_order(orders, turn).task
        boxes, start, end = (
            _first_boxes(work, task, KEYS),
            task.block.first_key,
            task.block.first_key + task.split.count,
        )
        for first in range(task.start, end_of(task), KEYS):
            atoms, boxes = _locate(work.job, boxes, page_atoms), _next_boxes(work, task, boxes, KEYS)
            slot = shared.vals.reserve(step)
            if (first < start) | ((first + KEYS > end) & (end & _BOX - 1 != 0)):
                _load_tile(shared.v, slot, cache, task, atoms, landed)
                mbarrier.wait(landed, phase)
                for side in range(2):
                    _clear_others(shared.v, slot, gl.where(side == 0, start, end) - first, start - first, end - first)
                fence_async_shared()
                shared.vals.post(slot)
                phase ^= 1
            else:
                _load_tile(shared.v, slot, cache, task, atoms, shared.vals.full.index(slot))
            step += 1
        turn += 1
