"""The loader for any page size and any list of slots: a warpgroup that gathers tokens with `cp.async`.

What does not exist is never read, and becomes zeros: masking its score would not do, since 0 * NaN is NaN.
"""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pages import locate_keys, look_up
from spanwise._kernels.split_kv.partials import locate_rows
from spanwise._runtime.triton_private import copy_async, gl, gluon
from spanwise.mla._hopper._shared import KEYS, LATENT, Job, Shared, Tiles, end_of, high_turn, take_split
from spanwise.mla._sequences import place_of, table_row_of


@gluon.constexpr_function
def _spread(tokens: int, count: int, element_bits: int) -> gl.DistributedLinearLayout:
    """Of [tokens, count] elements. A warp has 16 tokens, alone if there are 64, and a lane reads 16 bytes at once.

    Eight neighbouring lanes store to all the banks: 16-bit values as they are, and FP8 words once they are converted.
    """
    run, lanes = (3, 3) if element_bits == 16 else (2, 2)
    columns = [[0, 1 << bit] for bit in range(count.bit_length() - 1)]
    rows = [[(1 << bit) % tokens, 0] for bit in range(6)]
    in_lane = columns[:run] + columns[run + lanes :] + rows[5 - lanes : 4]
    in_warp = columns[run : run + lanes] + rows[: 5 - lanes]
    return gl.DistributedLinearLayout(in_lane, in_warp, rows[4:], [], [tokens, count])


@gluon.jit
def count_tokens(TOKENS: gl.constexpr, ELEMENT_BITS: gl.constexpr) -> gl.tensor:
    """Each is in the lanes that will read it."""
    return gl.arange(0, TOKENS, gl.SliceLayout(1, _spread(TOKENS, 64, ELEMENT_BITS)))


@gluon.jit
def elements(tokens: gl.tensor, exists: gl.tensor, COUNT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Pointers to the COUNT elements from each of `tokens`, and which of them exist."""
    LAYOUT: gl.constexpr = _spread(tokens.shape[0], COUNT, tokens.dtype.element_ty.primitive_bitwidth)
    at = gl.convert_layout(tokens, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    exists = gl.convert_layout(exists, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    return at + gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))[None, :], exists


@gluon.jit
def mark_present(shared: Shared, slot: gl.tensor, keys: gl.tensor, exists: gl.tensor) -> None:
    shared.present.index(slot).store(gl.sum((exists.to(gl.int32) << (keys & 15)).reshape(4, 16), 1))


@gluon.jit
def _copy(to: gl.shared_memory_descriptor, tokens: gl.tensor, exists: gl.tensor) -> None:
    at, inside = elements(tokens, exists, to.shape[1])
    copy_async(to, at, inside)


@gluon.jit
def _copy_low(to: Tiles, slot: gl.tensor, tokens: gl.tensor, exists: gl.tensor) -> None:
    _copy(to.low.index(slot), tokens, exists)
    _copy(to.rope.index(slot), tokens + LATENT, exists)


@gluon.jit
def _copy_high(to: Tiles, slot: gl.tensor, tokens: gl.tensor, exists: gl.tensor) -> None:
    for part in gl.static_range(len(to.high)):
        _copy(to.high[part].index(slot), tokens + (to.low.shape[2] + part * to.high[0].shape[2]), exists)


@gluon.jit
def _send_high(shared: Shared, turn: gl.tensor, tokens: gl.tensor, exists: gl.tensor) -> None:
    slot = shared.high.reserve(turn)
    _copy_high(shared.k, slot, tokens, exists)
    shared.high.post(slot, IS_COPYING=True)


@gluon.jit
def send_queries(shared: Shared, step: gl.tensor, turn: gl.tensor, job: Job, q: Strided, sequence: gl.tensor) -> None:
    BLOCK: gl.constexpr = shared.p.shape[0]
    shape, sequence, origin = place_of(job.lists, job.shape, sequence)
    rows = count_tokens(BLOCK, 16) + (origin + job.first_row)
    at, exists = locate_rows(q, shape, sequence, rows), rows < shape.count
    if len(shared.q.high) == 0:
        _send_high(shared, step + turn, at, exists)
    slot = shared.queries.reserve(turn)
    _copy_low(shared.q, slot, at, exists)
    _copy_high(shared.q, slot, at, exists)
    shared.queries.post(slot, IS_COPYING=True)


@gluon.jit
def load_gather(shared: Shared, job: Job, lengths: gl.tensor, table: gl.tensor, q: Strided, cache: Strided) -> None:
    SPARSE: gl.constexpr = lengths is None
    kv_range, keys, turn, step = job.kv_range, count_tokens(KEYS, 16), 0, 0
    while kv_range.left > 0:
        split, kv_range = take_split(job, lengths, kv_range)
        table_row = table_row_of(job.lists, table, job.pages, split.sequence)
        entries = look_up(job.pages, table_row, keys + split.start, split.stop, SPARSE)
        send_queries(shared, step, turn, job, q, split.sequence)
        for first in range(split.start, end_of(split), KEYS):
            tokens, exists = locate_keys(cache, job.pages, entries, keys + first, SPARSE)
            entries = look_up(job.pages, table_row, keys + (first + KEYS), split.stop, SPARSE)
            slot = shared.low.reserve(step)
            _copy_low(shared.k, slot, tokens, exists)
            mark_present(shared, slot, keys, exists)
            shared.low.post(slot, IS_COPYING=True)
            _send_high(shared, high_turn(shared, step, turn), tokens, exists)
            step += 1
        turn += 1
