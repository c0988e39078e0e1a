"""Divides the keys of a batch among a fixed number of CTAs. Each works out its own range, from the lengths.

A sequence takes one *step* for each tile of keys, at least one, and a few more for its q and its result. As in
stream-K, the steps of all the sequences are laid end to end and cut into equal *ranges*, unless whole sequences, or
equal parts of each, are as even. Batch invariance always takes equal parts. A range's part of a sequence is a *split*.

`cta` counts the `ctas` CTAs that take the same block of rows. `metadata_offset` is as in `Partials.metadata`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.pages import Pages, count_of_both, local_count
from spanwise._kernels.split_kv.partials import (
    FIRST_PARTIAL,
    INVARIANT_OFFSET,
    METADATA_WORDS,
    SEQUENCE,
    SPLIT_COUNT,
    SPLIT_INDEX,
    Partials,
)

SCAN = tl.constexpr(128)
"""Sequences that are summed at once, in 32 bits. Their lengths are limited to 2**24."""
MAX_SPLITS = tl.constexpr(256)
_MIN_RANGE = tl.constexpr(2)
_EXTRA_STEPS = tl.constexpr(3)
"""What starting and ending a sequence costs, in tiles, on an H200. They are counted after its tiles."""
_SPLIT_STEPS, _SPLIT_PART = tl.constexpr(3), tl.constexpr(32)
"""Splitting must save more than these steps, and this part of a range, to pay for the partials and combining them."""


class Range(NamedTuple):
    """What a CTA has yet to do."""

    sequence: tl.tensor
    step: tl.tensor
    """Where it starts in that sequence."""
    left: tl.tensor
    """int64, in steps."""
    size: tl.tensor
    """The steps of a whole range."""
    splits_before: tl.tensor
    """The splits of that sequence that earlier CTAs take."""


class Split(NamedTuple):
    """A CTA's part of one sequence: keys `start` to `stop` of `count`. It has none if the sequence is empty."""

    sequence: tl.tensor
    count: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    splits_before: tl.tensor
    tiles_after: tl.tensor
    """What earlier and later CTAs take of it."""
    is_whole: tl.tensor


@triton.jit
def _key_count(pages: Pages, lengths: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """For sparse attention `lengths` is `TwoLists`, or None if there is one list and each of its rows is full."""
    if lengths is None:
        count = pages.table_width
    elif isinstance(lengths, tl.tensor):
        count = local_count(pages, tl.load(lengths + sequence))
    else:
        count = count_of_both(pages, lengths, sequence)
    return count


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
def _equal_part(pages: Pages, lengths: tl.tensor, cta: tl.tensor, parts: tl.tensor, KEYS: tl.constexpr) -> Range:
    """Where each sequence has `parts` CTAs to itself."""
    tiles = _tiles_for(_key_count(pages, lengths, cta // parts), KEYS)
    size = tl.maximum((tiles + parts - 1) // parts, _MIN_RANGE)
    start = size * (cta % parts)
    return Range(cta // parts, start, tl.minimum(size, tiles - start).to(tl.int64), size, cta % parts)


@triton.jit
def _stream_k_range(
    pages: Pages,
    lengths: tl.tensor,
    sequences: tl.tensor,
    cta: tl.tensor,
    total: tl.tensor,
    size: tl.tensor,
    offsets: tl.tensor,
    KEYS: tl.constexpr,
) -> Range:
    start, scanned = size * cta, tl.cast(0, tl.int64)
    sequence, step, left = cta * 0, start, tl.minimum(size, total - start)
    for first in range(0, sequences, SCAN):
        steps = _scan_steps(pages, lengths, offsets + first, sequences, KEYS)
        reached = tl.minimum(tl.maximum(start - scanned, -1), 2**30).to(tl.int32)
        is_before = (tl.associative_scan(steps, 0, _add) - _EXTRA_STEPS <= reached) & (steps > 0)
        sequence += tl.sum(is_before.to(tl.int32), 0)
        step -= tl.sum(tl.where(is_before, steps, 0), 0)
        scanned += tl.sum(steps, 0)
    # A range that starts on an extra step has no work in that sequence.
    left += tl.minimum(step, 0)
    step, size = tl.maximum(step, 0).to(tl.int32), tl.minimum(size, 2**30).to(tl.int32)
    return Range(sequence, step, left, size, (step + size - 1) // size)


@triton.jit
def _balanced_range(
    pages: Pages,
    lengths: tl.tensor,
    sequences: tl.tensor,
    cta: tl.tensor,
    ctas: tl.tensor,
    offsets: tl.tensor,
    KEYS: tl.constexpr,
) -> Range:
    zero, each = tl.cast(0, tl.int64), (sequences + ctas - 1) // ctas
    total, longest, own = zero, cta * 0, zero
    for first in range(0, sequences, SCAN):
        steps = _scan_steps(pages, lengths, offsets + first, sequences, KEYS)
        total, longest = total + tl.sum(steps, 0), tl.maximum(longest, tl.max(steps, 0))
        own += tl.sum(tl.where((offsets + first - cta * each).to(tl.uint32) < each.to(tl.uint32), steps, 0), 0)
    size = tl.maximum((total + ctas - 1) // ctas, tl.maximum(longest // (MAX_SPLITS - 1) + 1, _MIN_RANGE))
    parts = tl.minimum(ctas // tl.maximum(sequences, 1), MAX_SPLITS)
    if each.to(tl.int64) * longest <= size + size // _SPLIT_PART + _SPLIT_STEPS:
        kv_range = Range(cta * each, cta * 0, own, longest, cta * 0)
    elif (parts > 1) & (longest - _EXTRA_STEPS <= size * parts):
        # No CTA then ends one sequence and starts another, and there are fewer partials.
        sequence, step, left, steps, before = _equal_part(
            pages, lengths, tl.minimum(cta, sequences * parts - 1), parts, KEYS
        )
        kv_range = Range(sequence, step, tl.where(cta < sequences * parts, left, 0), steps, before)
    else:
        kv_range = _stream_k_range(pages, lengths, sequences, cta, total, size, offsets, KEYS)
    return kv_range


@triton.jit
def open_range(
    pages: Pages,
    lengths: tl.tensor,
    sequences: tl.tensor,
    cta: tl.tensor,
    ctas: tl.tensor,
    metadata_offset: tl.tensor,
    offsets: tl.tensor,
    KEYS: tl.constexpr,
) -> Range:
    """`offsets` counts to SCAN, in a layout that suits the caller."""
    if metadata_offset == INVARIANT_OFFSET:
        kv_range = _equal_part(pages, lengths, cta, ctas // sequences, KEYS)
    else:
        kv_range = _balanced_range(pages, lengths, sequences, cta, ctas, offsets, KEYS)
    return kv_range


@triton.jit
def open_listed_range(
    pages: Pages,
    lengths: tl.tensor,
    size: tl.tensor,
    capacity: tl.tensor,
    cta: tl.tensor,
    ctas: tl.tensor,
    metadata_offset: tl.tensor,
    offsets: tl.tensor,
    KEYS: tl.constexpr,
) -> Range:
    """`open_range`, where only the first `size` sequences are in use."""
    # Under batch invariance a sequence has CTAs of its own, whether it is in use or not.
    sequences = tl.where(metadata_offset == INVARIANT_OFFSET, capacity, size)
    first, step, left, steps, before = open_range(pages, lengths, sequences, cta, ctas, metadata_offset, offsets, KEYS)
    return Range(first, step, tl.where(first < size, left, 0), steps, before)


@triton.jit
def whole_range(pages: Pages, lengths: tl.tensor, sequence: tl.tensor, KEYS: tl.constexpr) -> Range:
    return _equal_part(pages, lengths, sequence, 1, KEYS)


@triton.jit
def range_in_turn(sequence: tl.tensor, sequences: tl.tensor) -> Range:
    """For CTAs that take whole sequences in turn: all of that one, or nothing past the last."""
    zero = sequence * 0
    return Range(sequence, zero, tl.where(sequence < sequences, 2**30, 0).to(tl.int64), zero + 1, zero)


@triton.jit
def next_split(pages: Pages, lengths: tl.tensor, kv_range: Range, KEYS: tl.constexpr) -> tuple[Split, Range]:
    """For a range with steps left. Returns the rest of it too."""
    count = _key_count(pages, lengths, kv_range.sequence)
    tiles = _tiles_for(count, KEYS)
    taken = tl.minimum(kv_range.left, tiles - kv_range.step).to(tl.int32)
    start, end = kv_range.step, kv_range.step + taken
    stop = tl.minimum(end * KEYS, count)
    split = Split(kv_range.sequence, count, start * KEYS, stop, kv_range.splits_before, tiles - end, taken == tiles)
    zero, left = start * 0, kv_range.left - taken - _EXTRA_STEPS
    return split, Range(kv_range.sequence + 1, zero, left, kv_range.size, zero)


@triton.jit
def partial_of(split: Split, cta: tl.tensor, metadata_offset: tl.tensor) -> tl.tensor:
    """The number of the partial that a split leaves, if it is not its whole sequence."""
    return tl.where(metadata_offset == INVARIANT_OFFSET, cta, 2 * cta - split.splits_before)


@triton.jit
def clear_metadata(partials: Partials, cta: tl.tensor, metadata_offset: tl.tensor, is_writer: tl.tensor) -> None:
    tl.store(partials.metadata + METADATA_WORDS * cta + SPLIT_COUNT, 0, is_writer)
    tl.store(partials.metadata + METADATA_WORDS * (metadata_offset + cta) + SPLIT_COUNT, 0, is_writer)


@triton.jit
def write_metadata(
    partials: Partials,
    split: Split,
    kv_range: Range,
    cta: tl.tensor,
    metadata_offset: tl.tensor,
    is_writer: tl.tensor,
) -> None:
    """The thread that cleared the metadata must be the one to write it."""
    if is_writer & ~split.is_whole:
        record = partials.metadata + METADATA_WORDS * tl.where(split.start == 0, metadata_offset + cta, cta)
        tl.store(record + SEQUENCE, split.sequence)
        tl.store(record + FIRST_PARTIAL, partial_of(split, cta, metadata_offset) - split.splits_before)
        splits = split.splits_before + 1 + (split.tiles_after + kv_range.size - 1) // kv_range.size
        tl.store(record + SPLIT_COUNT, splits)
        tl.store(record + SPLIT_INDEX, split.splits_before)
