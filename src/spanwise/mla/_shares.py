"""Deals the keys of a batch to a fixed number of workers. Each works its share out by itself, from the lengths.

A sequence takes one *step* for each tile of keys, at least one, and a few more for its q and its result. The steps of
all the sequences are laid end to end, and cut into equal shares, unless whole sequences are nearly as even. For batch
invariance each sequence is cut by itself instead.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise.mla._pages import Pages, local_count
from spanwise.mla._results import Pieces

SCAN = tl.constexpr(128)
"""Sequences that are summed at once, in 32 bits. Their lengths are limited to 2**24."""
MOST_PIECES = tl.constexpr(256)
_LEAST_SHARE = tl.constexpr(2)
_EXTRA_STEPS = tl.constexpr(3)
"""What starting and ending a sequence costs, in tiles, on an H200. They are counted after its tiles."""
_SPLIT_STEPS, _SPLIT_PART = tl.constexpr(3), tl.constexpr(32)
"""Splitting must save more than these steps, and this part of a share, to pay for the pieces and their merge."""


class Share(NamedTuple):
    """What a worker has yet to do."""

    sequence: tl.tensor
    step: tl.tensor
    """Where it starts in that sequence."""
    left: tl.tensor
    """int64, in steps."""
    size: tl.tensor
    """The steps of a whole share."""
    pieces_before: tl.tensor
    """Those of that sequence that earlier workers take."""


class Stretch(NamedTuple):
    """A worker's part of one sequence: keys `start` to `stop` of `count`. It has none if the sequence is empty."""

    sequence: tl.tensor
    count: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    pieces_before: tl.tensor
    tiles_after: tl.tensor
    """What earlier and later workers take of it."""
    is_whole: tl.tensor


@triton.jit
def _key_count(pages: Pages, lengths: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """`lengths` is None for sparse attention, where every list is whole."""
    return pages.listed if lengths is None else local_count(pages, tl.load(lengths + sequence))


@triton.jit
def _tiles_for(keys: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    return (tl.maximum(keys, 1) + (KEYS - 1)) // KEYS


@triton.jit
def _scan_steps(
    pages: Pages, lengths: tl.tensor, each: tl.tensor, sequences: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    tiles = _tiles_for(_key_count(pages, lengths, tl.minimum(each, sequences - 1)), KEYS)
    return tl.where(each < sequences, tiles + _EXTRA_STEPS, 0)


@triton.jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def _even_share(
    pages: Pages,
    lengths: tl.tensor,
    sequences: tl.tensor,
    worker: tl.tensor,
    workers: tl.tensor,
    lanes: tl.tensor,
    KEYS: tl.constexpr,
) -> Share:
    zero, each = tl.cast(0, tl.int64), (sequences + workers - 1) // workers
    total, longest, own = zero, worker * 0, zero
    for first in range(0, sequences, SCAN):
        steps = _scan_steps(pages, lengths, lanes + first, sequences, KEYS)
        total, longest = total + tl.sum(steps, 0), tl.maximum(longest, tl.max(steps, 0))
        own += tl.sum(tl.where((lanes + first - worker * each).to(tl.uint32) < each.to(tl.uint32), steps, 0), 0)
    size = tl.maximum((total + workers - 1) // workers, tl.maximum(longest // (MOST_PIECES - 1) + 1, _LEAST_SHARE))
    sequence, step, left = worker * each, zero, own
    if each.to(tl.int64) * longest > size + size // _SPLIT_PART + _SPLIT_STEPS:
        start, scanned = size * worker, zero
        sequence, step, left = worker * 0, start, tl.minimum(size, total - start)
        for first in range(0, sequences, SCAN):
            steps = _scan_steps(pages, lengths, lanes + first, sequences, KEYS)
            reached = tl.minimum(tl.maximum(start - scanned, -1), 2**30).to(tl.int32)
            is_before = (tl.associative_scan(steps, 0, _add) - _EXTRA_STEPS <= reached) & (steps > 0)
            sequence += tl.sum(is_before.to(tl.int32), 0)
            step -= tl.sum(tl.where(is_before, steps, 0), 0)
            scanned += tl.sum(steps, 0)
    # A share that starts on an extra step has no work in that sequence.
    left += tl.minimum(step, 0)
    step, size = tl.maximum(step, 0).to(tl.int32), tl.minimum(size, 2**30).to(tl.int32)
    return Share(sequence, step, left, size, (step + size - 1) // size)


@triton.jit
def open_share(
    pages: Pages,
    lengths: tl.tensor,
    sequences: tl.tensor,
    worker: tl.tensor,
    workers: tl.tensor,
    starts_at: tl.tensor,
    lanes: tl.tensor,
    KEYS: tl.constexpr,
) -> Share:
    """`lanes` counts to SCAN. `starts_at` is 0 for batch invariance, where each sequence has as many workers."""
    if starts_at == 0:
        pieces = workers // sequences
        tiles = _tiles_for(_key_count(pages, lengths, worker // pieces), KEYS)
        size = tl.maximum((tiles + pieces - 1) // pieces, _LEAST_SHARE)
        start = size * (worker % pieces)
        share = Share(worker // pieces, start, tl.minimum(size, tiles - start).to(tl.int64), size, worker % pieces)
    else:
        share = _even_share(pages, lengths, sequences, worker, workers, lanes, KEYS)
    return share


@triton.jit
def next_stretch(pages: Pages, lengths: tl.tensor, share: Share, KEYS: tl.constexpr) -> tuple[Stretch, Share]:
    """For a share with steps left. Returns the rest of it too."""
    count = _key_count(pages, lengths, share.sequence)
    tiles = _tiles_for(count, KEYS)
    taken = tl.minimum(share.left, tiles - share.step).to(tl.int32)
    start, end = share.step, share.step + taken
    stop = tl.minimum(end * KEYS, count)
    stretch = Stretch(share.sequence, count, start * KEYS, stop, share.pieces_before, tiles - end, taken == tiles)
    return stretch, Share(share.sequence + 1, start * 0, share.left - taken - _EXTRA_STEPS, share.size, start * 0)


@triton.jit
def slot_of(stretch: Stretch, worker: tl.tensor, starts_at: tl.tensor) -> tl.tensor:
    """Where the piece goes, if the stretch is not whole. `starts_at` is 0 if no worker can have two."""
    return tl.where(starts_at == 0, worker, 2 * worker - stretch.pieces_before)


@triton.jit
def clear_labels(pieces: Pieces, worker: tl.tensor, starts_at: tl.tensor, is_writer: tl.tensor) -> None:
    tl.store(pieces.labels + 4 * worker, 0, is_writer)
    tl.store(pieces.labels + 4 * (starts_at + worker), 0, is_writer)


@triton.jit
def label_piece(
    pieces: Pieces,
    stretch: Stretch,
    share: Share,
    worker: tl.tensor,
    starts_at: tl.tensor,
    is_writer: tl.tensor,
) -> None:
    """The thread that cleared the labels must be the one to write them."""
    if is_writer & ~stretch.is_whole:
        at = pieces.labels + 4 * tl.where(stretch.start == 0, starts_at + worker, worker)
        tl.store(at + 1, stretch.sequence)
        tl.store(at + 2, slot_of(stretch, worker, starts_at) - stretch.pieces_before)
        tl.store(at, stretch.pieces_before + 1 + (stretch.tiles_after + share.size - 1) // share.size)
        tl.store(at + 3, stretch.pieces_before)
