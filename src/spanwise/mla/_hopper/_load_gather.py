"""The loader for any page size and any list of slots: a warpgroup that gathers tokens with `cp.async`.

What does not exist is never read, and becomes zeros: masking its score would not do, since 0 * NaN is NaN.
"""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.hopper.gather import copy_tokens, count_tokens
from spanwise._kernels.split_kv.partials import locate_rows
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._shared import KEYS, LATENT, Job, Shared, Tiles, end_of, high_turn, take_split
from spanwise.mla._sequences import place_of, table_row_of
from spanwise.mla._sources import locate_tile, look_up_tile, open_sources


@gluon.jit
def mark_present(shared: Shared, slot: gl.tensor, keys: gl.tensor, exists: gl.tensor) -> None:
    shared.present.index(slot).store(gl.sum((exists.to(gl.int32) << (keys & 15)).reshape(4, 16), 1))


@gluon.jit
def _copy_low(to: Tiles, slot: gl.tensor, tokens: gl.tensor, exists: gl.tensor) -> None:
    copy_tokens(to.low.index(slot), tokens, exists)
    if len(to.rope):
        copy_tokens(to.rope[0].index(slot), tokens + LATENT, exists)


@gluon.jit
def _copy_high(to: Tiles, slot: gl.tensor, tokens: gl.tensor, exists: gl.tensor) -> None:
    for part in gl.static_range(len(to.high)):
        copy_tokens(to.high[part].index(slot), tokens + (to.low.shape[2] + part * to.high[0].shape[2]), exists)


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
        sources = open_sources(job.extra, cache, job.pages, table_row, split)
        entries = look_up_tile(sources, split.start, keys, SPARSE)
        send_queries(shared, step, turn, job, q, split.sequence)
        for first in range(split.start, end_of(split), KEYS):
            tokens, _, exists = locate_tile(sources, first, keys, entries, SPARSE)
            entries = look_up_tile(sources, first + KEYS, keys, SPARSE)
            slot = shared.low.reserve(step)
            _copy_low(shared.k, slot, tokens, exists)
            mark_present(shared, slot, keys, exists)
            shared.low.post(slot, IS_COPYING=True)
            _send_high(shared, high_turn(shared, step, turn), tokens, exists)
            step += 1
        turn += 1
