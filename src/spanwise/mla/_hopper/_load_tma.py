"""The loader for pages that are whole multiples of 16 tokens: one warp that asks TMA for *boxes* of 16 or 64.

The rest of a sequence's last page may hold NaN. So its last box is moved back to end with the sequence, and what then
fills its front is earlier tokens, or the zeros that TMA gives outside a page. `_visibility.py` moves its bits to match.
"""

from torch import Tensor

from spanwise._kernels.blocks import with_batch
from spanwise._kernels.pages import look_up
from spanwise._runtime.launcher import Tiled
from spanwise._runtime.triton_private import barrier, gl, gluon, mbarrier, reinterpret, tensor_descriptor, tma_load
from spanwise.mla._hopper._shared import (
    KEYS,
    LATENT,
    ROPE,
    Job,
    Shared,
    Tiles,
    end_of,
    high_turn,
    take_split,
)
from spanwise.mla._sequences import place_of, table_row_of

_COLUMNS = gl.constexpr(64)


def describe(x: Tensor, tokens: int) -> Tiled:
    """For boxes of a cache or of q, as [pages or sequences, rows, dim]. The middle axes of x can be seen as one."""
    (count, length, heads, dim), (_, outer_stride, token_stride, head_stride, _) = (1, *x.shape)[-4:], with_batch(x)
    # The stride of an axis of size 1 is arbitrary, but TMA checks it.
    strides = outer_stride if count > 1 else dim, head_stride if heads > 1 else token_stride if length > 1 else dim, 1
    return Tiled(x, (count, length * heads, dim), strides, (1, tokens, _COLUMNS.value))


@gluon.jit
def _load_part(
    to: gl.shared_memory_descriptor,
    slot: gl.tensor,
    source: tensor_descriptor,
    corners: gl.tuple,
    FIRST: gl.constexpr,
    landed: gl.shared_memory_descriptor,
) -> None:
    """`corners` has a page and a row in it for each box, from the top of the tile."""
    DOWN: gl.constexpr = len(corners)
    ACROSS: gl.constexpr = to.shape[2] // _COLUMNS
    boxes = reinterpret(to, to.dtype, [to.shape[0] * ACROSS * DOWN, 1, to.shape[1] // DOWN, _COLUMNS], source.layout)
    for row in gl.static_range(DOWN):
        for column in gl.static_range(ACROSS):
            box = boxes.index((slot * ACROSS + column) * DOWN + row)
            tma_load(source, [corners[row][0], corners[row][1], FIRST + column * _COLUMNS], landed, box)


@gluon.jit
def _load_low(
    to: Tiles, slot: gl.tensor, source: tensor_descriptor, corners: gl.tuple, landed: gl.shared_memory_descriptor
) -> None:
    _load_part(to.low, slot, source, corners, 0, landed)
    if len(to.rope):
        _load_part(to.rope[0], slot, source, corners, LATENT, landed)


@gluon.jit
def _load_high(
    to: Tiles, slot: gl.tensor, source: tensor_descriptor, corners: gl.tuple, landed: gl.shared_memory_descriptor
) -> None:
    for part in gl.static_range(len(to.high)):
        _load_part(to.high[part], slot, source, corners, to.low.shape[2] + part * to.high[0].shape[2], landed)


@gluon.jit
def _send_high(shared: Shared, turn: gl.tensor, source: tensor_descriptor, corners: gl.tuple) -> None:
    landed = shared.high.send(turn, (), KEYS * 2 * (LATENT - shared.k.low.shape[2]))
    _load_high(shared.k, shared.high.slot(turn), source, corners, landed)


@gluon.jit
def _send_queries(shared: Shared, turn: gl.tensor, q: tensor_descriptor, corners: gl.tuple) -> None:
    """All but what is to be held."""
    CHANNELS: gl.constexpr = ROPE * len(shared.q.rope) + (shared.q.low.shape[2] if len(shared.q.high) == 0 else LATENT)
    landed = shared.queries.send(turn, (), q.block_shape[1] * 2 * CHANNELS)
    _load_low(shared.q, 0, q, corners, landed)
    _load_high(shared.q, 0, q, corners, landed)


@gluon.jit
def _look_up(job: Job, table_row: gl.tensor, first: gl.tensor, stop: gl.tensor, BOX: gl.constexpr) -> gl.tuple:
    entries: gl.tuple = ()
    for row in gl.static_range(0, KEYS, BOX):
        entries += (look_up(job.pages, table_row, first + row, stop, False),)
    return entries


@gluon.jit
def _find_boxes(job: Job, entries: gl.tuple, first: gl.tensor, stop: gl.tensor) -> tuple[gl.tuple, gl.tensor]:
    """A tile's corners, and its words for `Shared.present`. A page that does not exist becomes -1, and so zeros."""
    BOX: gl.constexpr = KEYS // len(entries)
    boxes = gl.arange(0, 4, gl.BlockedLayout([1], [32], [1], [0])) * 16 // BOX
    corners: gl.tuple = ()
    present = boxes * 0
    for box in gl.static_range(len(entries)):
        key, exists = first + box * BOX, (entries[box] >= 0) & (entries[box] < job.pages.count)
        row = (key.to(gl.uint32) % job.pages.size.to(gl.uint32)).to(gl.int32)
        corners += ((gl.where(exists, entries[box], -1).to(gl.int32), row - gl.maximum(key + BOX - stop, 0)),)
        present = gl.where(exists & (boxes == box), 0xFFFF, present)
    return corners, present


@gluon.jit
def _send_low(shared: Shared, step: gl.tensor, cache: tensor_descriptor, corners: gl.tuple, present: gl.tensor) -> None:
    slot = shared.low.reserve(step)
    shared.present.index(slot).store(present)
    barrier()
    mbarrier.expect(shared.low.full.index(slot), KEYS * 2 * (shared.k.low.shape[2] + ROPE * len(shared.k.rope)))
    _load_low(shared.k, slot, cache, corners, shared.low.full.index(slot))


@gluon.jit
def load_tma(
    shared: Shared, job: Job, lengths: gl.tensor, block_table: gl.tensor, q: tensor_descriptor, cache: tensor_descriptor
) -> None:
    BOX: gl.constexpr = cache.block_shape[1]
    kv_range, turn, step = job.kv_range, 0, 0
    while kv_range.left > 0:
        split, kv_range = take_split(job, lengths, kv_range)
        table_row = table_row_of(job.lists, block_table, job.pages, split.sequence)
        entries = _look_up(job, table_row, split.start, split.stop, BOX)
        place = place_of(job.lists, job.shape, split.sequence)
        block = ((place.sequence, place.origin + job.first_row),)
        if len(shared.q.high) == 0:
            _send_high(shared, step + turn, q, block)
        for first in range(split.start, end_of(split), KEYS):
            corners, present = _find_boxes(job, entries, first, split.stop)
            entries = _look_up(job, table_row, first + KEYS, split.stop, BOX)
            _send_low(shared, step, cache, corners, present)
            _send_high(shared, high_turn(shared, step, turn), cache, corners)
            # Its slot is the last to be freed, so q follows the first tile.
            if first == split.start:
                _send_queries(shared, turn, q, block)
            step += 1
        turn += 1
