"""An exact top-k of each row's columns, by radix select: histograms narrow down the ordinal at which to cut."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spanwise._runtime.launcher import Launcher
from spanwise.indexer._triton._columns import (
    COLUMN_ARGUMENTS,
    COLUMN_UNIT,
    HIDDEN,
    LAST_ORDINAL,
    Columns,
    clamped,
    keys_at,
    pages_of,
)

_STEP, _DIGIT_BITS = tl.constexpr(1024), tl.constexpr(5)
_BINS = tl.constexpr(1 << _DIGIT_BITS.value)


class Cut(NamedTuple):
    """The best keys are those with ordinals below `low`, and `wanted` of those from `low` to `low + span`."""

    low: tl.tensor
    span: tl.tensor
    wanted: tl.tensor
    shift: tl.tensor
    """Of the next histogram's digit. It is -1 once the lowest columns of that range will do."""


@triton.jit
def first_cut(wanted: tl.tensor, count: tl.tensor, DIGIT_BITS: tl.constexpr) -> Cut:
    """For the best `wanted` of `count` ordinals."""
    shift = tl.where(count > wanted, 32 - DIGIT_BITS, -1)
    return Cut(tl.cast(0, tl.uint32), tl.cast(0xFFFFFFFF, tl.uint32), wanted, shift)


@triton.jit
def _combine(count: tl.tensor, most: tl.tensor, other_count: tl.tensor, other_most: tl.tensor) -> tl.tuple:
    return count + other_count, tl.maximum(most, other_most)


@triton.jit
def tally(cut: Cut, totals: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of a histogram's running totals: (a count of the bins that fall short, their total).

    Above its low 16 bits, the count has those that are exactly enough.
    """
    is_short = totals < cut.wanted
    flags = tl.where(totals == cut.wanted, 1 << 16, is_short.to(tl.int32))
    return tl.reduce((flags, tl.where(is_short, totals, 0)), AXIS, _combine)


@triton.jit
def narrowed(cut: Cut, bins: tl.tensor, taken: tl.tensor, DIGIT_BITS: tl.constexpr) -> Cut:
    """By the `tally` of a histogram of the cut's range."""
    shift = tl.where((bins >> 16 > 0) | (cut.shift == 0), -1, tl.maximum(cut.shift - DIGIT_BITS, 0))
    low = cut.low + ((bins & 0xFFFF) << cut.shift).to(tl.uint32)
    return Cut(low, ((1 << cut.shift) - 1).to(tl.uint32), cut.wanted - taken, shift)


@triton.jit
def sides(cut: Cut, ordinals: tl.tensor) -> tl.tensor:
    """1 for an ordinal below the cut's range, and 1 << 16 for a seen one inside it. A sum counts both kinds."""
    return tl.where(
        (ordinals - cut.low <= cut.span) & (ordinals <= LAST_ORDINAL), 1 << 16, (ordinals < cut.low).to(tl.int32)
    )


@triton.jit
def place(side: tl.tensor, totals: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(whether each is kept, how many kept ones come before it), from the running totals of `sides`."""
    is_kept = (side == 1) | ((side > 1) & (totals >> 16 <= wanted))
    return is_kept, kept_count(totals, wanted) - 1


@triton.jit
def kept_count(total: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return (total & 0xFFFF) + tl.minimum(total >> 16, wanted)


@triton.jit
def padded_count(counts: tl.tensor, row: tl.tensor, table_width: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    """Whole vectors of columns can then be loaded."""
    return tl.cdiv(clamped(tl.load(counts + row), table_width, page_size), COLUMN_UNIT) * COLUMN_UNIT


@triton.jit
def load_ordinals(row: tl.tensor, columns: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, columns < count, HIDDEN).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=[*COLUMN_ARGUMENTS, "topk"], do_not_specialize_on_alignment=["counts", "table", "out"])
def top_k_kernel(
    ordinals: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    pitch: tl.int32,
    tokens: tl.int32,
    band: tl.int32,
    table_width: tl.int32,
    page_size: tl.tensor,
    out: tl.tensor,
    topk: tl.int32,
) -> None:
    row, offsets = tl.program_id(0), tl.arange(0, _STEP)
    ordinals += row.to(tl.int64) * pitch
    out += row.to(tl.int64) * topk
    count = padded_count(counts, row, table_width, page_size)
    cut = first_cut(topk, count, _DIGIT_BITS)
    while cut.shift >= 0:
        sizes = tl.zeros([_BINS], tl.int32)
        for first in range(0, count, _STEP):
            within = load_ordinals(ordinals, first + offsets, count) - cut.low
            digits = (within >> cut.shift.to(tl.uint32)).to(tl.int32) & (_BINS - 1)
            sizes += tl.histogram(digits, _BINS, within <= cut.span)
        cut = narrowed(cut, *tally(cut, tl.cumsum(sizes, 0), 0), _DIGIT_BITS)
    pages, done, wanted = pages_of(table, row, tokens, band, table_width), 0, cut.wanted
    for first in range(0, count, _STEP):
        side = sides(cut, load_ordinals(ordinals, first + offsets, count))
        is_kept, places = place(side, tl.cumsum(side, 0), wanted)
        tl.store(out + done + places, keys_at(pages, page_size, first + offsets, is_kept), is_kept)
        total = tl.sum(side, 0)
        done, wanted = done + kept_count(total, wanted), tl.maximum(wanted - (total >> 16), 0)
    for first in range(done, topk, _STEP):
        tl.store(out + first + offsets, -1, first + offsets < topk)


_launch = Launcher(top_k_kernel)


def top_k(columns: Columns, out: Tensor) -> None:
    _launch((out.shape[0],), *columns, out, out.shape[1], num_warps=4)
