"""Deals the keys of a batch to a fixed number of workers. Each works its share out by itself, from the lengths.

A sequence takes one *step* for each tile of keys, and one more for its result. The steps of all the sequences are laid
end to end, and cut into equal shares. For batch invariance each sequence is cut by itself instead.
"""

import triton
import triton.language as tl

from spanwise.mla._triton._cache import Pages, local_count

_SCAN = tl.constexpr(256)
_LEAST_SHARE = tl.constexpr(4)


@triton.jit
def key_count(pages: Pages, lengths: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """`lengths` is None for sparse attention, where every list is whole."""
    return pages.listed if lengths is None else local_count(pages, tl.load(lengths + sequence))


@triton.jit
def steps_for(keys: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(keys, KEYS) + 1


@triton.jit
def _scan_steps(
    pages: Pages, lengths: tl.tensor, first: tl.tensor, sequences: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    each = tl.arange(0, _SCAN) + first
    steps = steps_for(key_count(pages, lengths, tl.minimum(each, sequences - 1)), KEYS)
    return tl.where(each < sequences, steps, 0).to(tl.int64)


@triton.jit
def even_share(
    pages: Pages, lengths: tl.tensor, sequences: tl.tensor, worker: tl.tensor, workers: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """(the worker's first sequence, its first step there, its count of steps, that of a whole share)."""
    total = tl.zeros([], tl.int64)
    for first in range(0, sequences, _SCAN):
        total += tl.sum(_scan_steps(pages, lengths, first, sequences, KEYS))
    share = tl.maximum(tl.cdiv(total, workers), _LEAST_SHARE)
    start = share * worker
    sequence, passed, scanned = tl.zeros([], tl.int32), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for first in range(0, sequences, _SCAN):
        steps = _scan_steps(pages, lengths, first, sequences, KEYS)
        is_before = (tl.cumsum(steps, 0) + scanned <= start) & (steps > 0)
        sequence += tl.sum(is_before.to(tl.int32))
        passed += tl.sum(tl.where(is_before, steps, 0))
        scanned += tl.sum(steps)
    return sequence, start - passed, tl.minimum(share, total - start), share


@triton.jit
def invariant_share(
    pages: Pages, lengths: tl.tensor, sequences: tl.tensor, worker: tl.tensor, workers: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """As `even_share`, with the same number of workers for every sequence."""
    pieces = workers // sequences
    steps = steps_for(key_count(pages, lengths, worker // pieces), KEYS).to(tl.int64)
    share = tl.maximum(tl.cdiv(steps, pieces), _LEAST_SHARE)
    start = share * (worker % pieces)
    return worker // pieces, start, tl.minimum(share, steps - start), share
