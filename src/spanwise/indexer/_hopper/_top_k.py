"""An exact top-k that reads most rows only once.

A sample of the row suggests a bound that somewhat more than `topk` keys meet. One pass puts those *candidates* in
shared memory, in order, and the radix select runs on them alone. If they prove too few or too many, it runs on the
whole row. So the sample changes the time, and never the result.
"""

from torch import Tensor

from spanwise._kernels.hopper.scatter import clear_fours, increment, read_fours, reserve_words, running_totals, scatter
from spanwise._runtime.launcher import Launcher
from spanwise._runtime.triton_private import barrier, gl, gluon
from spanwise.indexer._triton._columns import (
    COLUMN_ARGUMENTS,
    HIDDEN,
    LAST_RANK,
    Columns,
    keys_at,
    pages_of,
    ranks_of,
)
from spanwise.indexer._triton._top_k import (
    Cut,
    first_cut,
    kept_count,
    load_ranks,
    narrowed,
    padded_count,
    place,
    sides,
)

_DIGIT_BITS = gl.constexpr(11)
_BINS = gl.constexpr(1 << _DIGIT_BITS.value)
_ROOM = gl.constexpr(4096)
"""For candidates, and the size of a sample."""
_RUN = gl.constexpr(8)
"""Neighbouring columns that share a sector of memory."""
_RANKS_AT, _COLUMNS_AT = (gl.constexpr(4 * (_BINS.value + 32 + n * _ROOM.value)) for n in (0, 1))
"""Bytes into shared memory. The histogram comes first, with a spare bin for the ranks outside its range."""
_WARPS, _CACHE_WARPS = 8, 16
# A thread stores the candidates of a run, from its first one's address and column. Operands come eight of a kind.
_APPEND_RUN = gl.constexpr(
    "{ .reg .pred p; .reg .b32 at, column; mov.b32 at, $24;"
    + "".join(
        f"""setp.le.u32 p, ${8 + i}, $16; add.s32 column, $32, {i}; mov.b32 ${i}, 0;
        @p st.shared.b32 [at + {_RANKS_AT.value}], ${8 + i}; @p st.shared.b32 [at + {_COLUMNS_AT.value}], column;
        @p add.s32 at, at, 4;"""
        for i in range(8)
    )
    + "}"
)
_RUN_OPERANDS = gl.constexpr("=&r," * 8 + "r," * 32 + "~{memory}")


@gluon.jit
def _offsets(COUNT: gl.constexpr, RUN: gl.constexpr = 4) -> gl.tensor:
    return gl.arange(0, COUNT, gl.BlockedLayout([RUN], [32], [gl.num_warps()], [0]))


@gluon.jit
def _count(shared: gl.tensor, cut: Cut, ranks: gl.tensor) -> None:
    within = ranks - cut.low
    increment(shared + 4 * gl.where(within <= cut.span, (within >> cut.shift.to(gl.uint32)).to(gl.int32), _BINS))


@gluon.jit
def _narrowed(shared: gl.tensor, cut: Cut) -> Cut:
    """By what was counted. It clears the histogram, and the scan's own barriers order that before the next count."""
    bins = shared + 4 * _offsets(_BINS)
    barrier()
    sizes = read_fours(bins)
    clear_fours(bins)
    return narrowed(cut, running_totals(sizes), _DIGIT_BITS)


@gluon.jit
def _guess_bound(shared: gl.tensor, scores: gl.tensor, count: gl.tensor, topk: gl.tensor) -> gl.tensor:
    """It aims halfway between too few candidates and too many."""
    bound = gl.cast(LAST_RANK, gl.uint32)
    if count > _ROOM:
        offsets = _offsets(_ROOM)
        starts = ((offsets // _RUN).to(gl.uint32) * (count // _RUN).to(gl.uint32) // (_ROOM // _RUN)).to(gl.int32)
        ranks = ranks_of(gl.load(scores + (starts * _RUN + offsets % _RUN)))
        cut = first_cut(gl.maximum((topk + _ROOM) * (_ROOM // 2) // count, 1), count, _DIGIT_BITS)
        while cut.shift > 0:
            _count(shared, cut, ranks)
            cut = _narrowed(shared, cut)
        bound = gl.minimum(cut.low + cut.span, bound)
    return bound


@gluon.jit
def _collect(shared: gl.tensor, scores: gl.tensor, count: gl.tensor, bound: gl.tensor) -> gl.tensor:
    """Stores the candidates that there is room for. Returns how many there are."""
    STEP: gl.constexpr = 16 * 32 * gl.num_warps()
    columns, found = _offsets(STEP, _RUN), 0
    bits = gl.load(scores + columns, columns < count, HIDDEN)
    for first in range(0, count, STEP):
        ranks = ranks_of(bits)
        bits = gl.load(scores + (first + STEP) + columns, columns < count - (first + STEP), HIDDEN)
        sizes = gl.where(ranks <= bound, 4, 0)
        at = shared + 4 * found + (running_totals(sizes) - sizes)
        found += gl.sum(sizes, 0) // 4
        if found <= _ROOM:
            operands = [ranks, bound, at, first + columns]
            gl.inline_asm_elementwise(_APPEND_RUN, _RUN_OPERANDS, operands, gl.int32, is_pure=False, pack=_RUN)
    barrier()
    return found


@gluon.jit
def _select_candidates(shared: gl.tensor, found: gl.tensor, topk: gl.tensor) -> gl.tensor:
    """Leaves the best ones' columns at the start of the candidates'. Returns how many there are."""
    offsets = _offsets(_ROOM)
    ranks = gl.where(offsets < found, read_fours(shared + _RANKS_AT + 4 * offsets), HIDDEN).to(gl.uint32)
    cut = first_cut(topk, found, _DIGIT_BITS)
    while cut.shift >= 0:
        _count(shared, cut, ranks)
        cut = _narrowed(shared, cut)
    # The scan's barriers come between every thread's read of the columns and their overwriting.
    side, columns = sides(cut, ranks), read_fours(shared + _COLUMNS_AT + 4 * offsets)
    is_kept, places = place(side, running_totals(side), cut.wanted)
    scatter(shared + _COLUMNS_AT + 4 * places, columns, is_kept)
    barrier()
    return gl.minimum(found, topk)


@gluon.jit
def _select_from_row(
    shared: gl.tensor,
    scores: gl.tensor,
    count: gl.tensor,
    topk: gl.tensor,
    pages: gl.tensor,
    page_size: gl.tensor,
    out: gl.tensor,
) -> gl.tensor:
    """Writes the best keys. Returns how many there are."""
    STEP: gl.constexpr = 8 * 32 * gl.num_warps()
    offsets, cut = _offsets(STEP, 8), first_cut(topk, count, _DIGIT_BITS)
    while cut.shift >= 0:
        for first in range(0, count, STEP):
            _count(shared, cut, load_ranks(scores, first + offsets, count))
        cut = _narrowed(shared, cut)
    done, wanted = 0, cut.wanted
    for first in range(0, count, STEP):
        side = sides(cut, load_ranks(scores, first + offsets, count))
        is_kept, places = place(side, running_totals(side), wanted)
        gl.store(out + done + places, keys_at(pages, page_size, first + offsets, is_kept), is_kept)
        total = gl.sum(side, 0)
        done, wanted = done + kept_count(total, wanted), gl.maximum(wanted - (total >> 16), 0)
    return done


@gluon.jit(do_not_specialize=[*COLUMN_ARGUMENTS, "topk"], do_not_specialize_on_alignment=["counts", "table", "out"])
def top_k_kernel(
    scores: gl.tensor,
    counts: gl.tensor,
    table: gl.tensor,
    pitch: gl.int32,
    tokens: gl.int32,
    band: gl.int32,
    table_width: gl.int32,
    page_size: gl.tensor,
    out: gl.tensor,
    topk: gl.int32,
) -> None:
    # The first rows' scores were written last, and some are still in L2.
    row, shared = gl.program_id(0), reserve_words(_COLUMNS_AT // 4 + _ROOM)
    scores += row.to(gl.int64) * pitch
    out += row.to(gl.int64) * topk
    count, pages = padded_count(counts, row, table_width, page_size), pages_of(table, row, tokens, band, table_width)
    clear_fours(shared + 4 * _offsets(_BINS))
    barrier()
    found, bound = _ROOM + 1, gl.cast(LAST_RANK, gl.uint32)
    if (topk < _ROOM) | (count <= _ROOM):
        bound = _guess_bound(shared, scores, count, topk)
        found = _collect(shared, scores, count, bound)
    STEP: gl.constexpr = 4 * 32 * gl.num_warps()
    offsets = _offsets(STEP)
    if (found <= _ROOM) & ((found >= topk) | (bound == LAST_RANK)):
        done = _select_candidates(shared, found, topk)
        for first in range(0, done, STEP):
            at = first + offsets
            gl.store(
                out + at, keys_at(pages, page_size, read_fours(shared + _COLUMNS_AT + 4 * at), at < done), at < done
            )
    else:
        done = _select_from_row(shared, scores, count, topk, pages, page_size, out)
    for first in range(done, topk, STEP):
        gl.store(out + first + offsets, -1, first + offsets < topk)


_launch = Launcher(top_k_kernel)


def top_k(columns: Columns, out: Tensor) -> None:
    """A cache's step has few rows, so each gets more warps."""
    warps = _WARPS if columns.page_size is None else _CACHE_WARPS
    _launch((len(out),), *columns, out, out.shape[1], num_warps=warps, maxnreg=_REGISTERS * (warps // _WARPS))


_REGISTERS = 64
