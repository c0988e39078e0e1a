"""The loader for pages that are whole multiples of 16 tokens: one warp that asks TMA for *boxes* of 16 or 64.

The rest of a sequence's last page may hold NaN. So its last box is moved back to end with the sequence, and what then
fills its front is earlier tokens, or the zeros that TMA gives outside a page. `_sight.py` moves its bits to match.
"""

from torch import Tensor

from spanwise._runtime.launcher import Tiled
from spanwise._runtime.triton_private import barrier, gl, gluon, mbarrier, reinterpret, tensor_descriptor, tma_load
from spanwise.mla._hopper._shared import KEYS, LATENT, ROPE, Job, Shared, Tiles, end_of, far_turn
from spanwise.mla._pages import look_up
from spanwise.mla._shares import next_stretch

_COLUMNS = gl.constexpr(64)


def describe(x: Tensor, tokens: int) -> Tiled:
    """For boxes of a cache or of q, as [pages or sequences, rows, dim]. The middle axes of x can be seen as one."""
    (count, length, heads, dim), (step, token_step, head_step, _) = x.shape, x.stride()
    # The stride of an axis of size 1 is arbitrary, but TMA checks it.
    strides = step if count > 1 else dim, head_step if heads > 1 else token_step if length > 1 else dim, 1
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
def _load_near(
    to: Tiles, slot: gl.tensor, source: tensor_descriptor, corners: gl.tuple, landed: gl.shared_memory_descriptor
) -> None:
    _load_part(to.near, slot, source, corners, 0, landed)
    _load_part(to.rope, slot, source, corners, LATENT, landed)


@gluon.jit
def _load_far(
    to: Tiles, slot: gl.tensor, source: tensor_descriptor, corners: gl.tuple, landed: gl.shared_memory_descriptor
) -> None:
    for part in gl.static_range(len(to.far)):
        _load_part(to.far[part], slot, source, corners, to.near.shape[2] + part * to.far[0].shape[2], landed)


@gluon.jit
def _send_far(shared: Shared, turn: gl.tensor, source: tensor_descriptor, corners: gl.tuple) -> None:
    landed = shared.far.send(turn, (), KEYS * 2 * (LATENT - shared.k.near.shape[2]))
    _load_far(shared.k, shared.far.slot(turn), source, corners, landed)


@gluon.jit
def _send_queries(shared: Shared, turn: gl.tensor, q: tensor_descriptor, corners: gl.tuple) -> None:
    """All but what is to be held."""
    CHANNELS: gl.constexpr = ROPE + (shared.q.near.shape[2] if len(shared.q.far) == 0 else LATENT)
    landed = shared.queries.send(turn, (), q.block_shape[1] * 2 * CHANNELS)
    _load_near(shared.q, 0, q, corners, landed)
    _load_far(shared.q, 0, q, corners, landed)


@gluon.jit
def _look_up(job: Job, listing: gl.tensor, first: gl.tensor, stop: gl.tensor, BOX: gl.constexpr) -> gl.tuple:
    entries: gl.tuple = ()
    for row in gl.static_range(0, KEYS, BOX):
        entries += (look_up(job.pages, listing, first + row, stop, False),)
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
def _send_near(
    shared: Shared, step: gl.tensor, cache: tensor_descriptor, corners: gl.tuple, present: gl.tensor
) -> None:
    slot = shared.near.reserve(step)
    shared.present.index(slot).store(present)
    barrier()
    mbarrier.expect(shared.near.full.index(slot), KEYS * 2 * (shared.k.near.shape[2] + ROPE))
    _load_near(shared.k, slot, cache, corners, shared.near.full.index(slot))


@gluon.jit
def load_boxes(
    shared: Shared, job: Job, lengths: gl.tensor, block_table: gl.tensor, q: tensor_descriptor, cache: tensor_descriptor
) -> None:
    BOX: gl.constexpr = cache.block_shape[1]
    share, turn, step = job.share, 0, 0
    while share.left > 0:
        stretch, share = next_stretch(job.pages, lengths, share, KEYS)
        listing = block_table + stretch.sequence.to(gl.int64) * job.pages.listed
        entries = _look_up(job, listing, stretch.start, stretch.stop, BOX)
        block = ((stretch.sequence, job.top_row),)
        if len(shared.q.far) == 0:
            _send_far(shared, step + turn, q, block)
        for first in range(stretch.start, end_of(stretch), KEYS):
            corners, present = _find_boxes(job, entries, first, stretch.stop)
            entries = _look_up(job, listing, first + KEYS, stretch.stop, BOX)
            _send_near(shared, step, cache, corners, present)
            _send_far(shared, far_turn(shared, step, turn), cache, corners)
            # Its slot is the last to be freed, so q follows the first tile.
            if first == stretch.start:
                _send_queries(shared, turn, q, block)
            step += 1
        turn += 1
