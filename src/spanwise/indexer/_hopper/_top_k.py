"""An exact top-k that reads most rows only once.

A sample of the row suggests a bound that somewhat more than `topk` keys meet. One pass puts those *candidates* in
shared memory, in order, and the radix select runs on them alone. If they prove too few or too many, it runs on the
whole row. So the sample changes the time, and never the result.

Most tensors here are [threads, run]: each thread has a run of neighbours.
"""

from torch import Tensor

from spanwise._kernels.hopper.scans import running_totals, scan_stretches, scan_threads
from spanwise._kernels.hopper.scatter import (
    clear_fours,
    increment,
    read_fours,
    read_word,
    reserve_words,
    scatter,
)
from spanwise._kernels.pdl import pdl_launch_dependents, pdl_wait
from spanwise._runtime.launcher import Launcher
from spanwise._runtime.triton_private import barrier, gl, gluon
from spanwise.indexer._triton._columns import COLUMN_ARGUMENTS, LAST_ORDINAL, Columns, keys_at, pages_of
from spanwise.indexer._triton._top_k import (
    Cut,
    first_cut,
    kept_count,
    load_ordinals,
    narrowed,
    padded_count,
    place,
    sides,
    tally,
)

_DIGIT_BITS = gl.constexpr(11)
_BINS = gl.constexpr(1 << _DIGIT_BITS.value)
_ROOM = gl.constexpr(4096)
"""For candidates, and the size of a sample."""
_SECTOR = gl.constexpr(8)
_WARPS, _CACHE_WARPS, _REGISTERS = 8, 16, 64

# Bytes into shared memory. The histogram comes first, with a spare bin for the ordinals outside its range.
_TALLY_AT = gl.constexpr(4 * _BINS.value + 16)
_SCANS_AT = gl.constexpr(4 * _BINS.value + 128)
_ORDINALS_AT = gl.constexpr(_SCANS_AT.value + 256)
_COLUMNS_AT = gl.constexpr(_ORDINALS_AT.value + 4 * _ROOM.value)

# Both take four neighbours at once, with four operands of each kind. As Gluon they would take twice the instructions.
_COUNT_FOUR = gl.constexpr(
    "{ .reg .pred p; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    + "".join(f"setp.le.u32 p, ${4 + i}, $8; @p add.s32 $0, $0, 1;" for i in range(4))
    + "}"
)
_STORE_FOUR = gl.constexpr(
    "{ .reg .pred p; .reg .b32 at, column; mov.b32 at, $12;"
    + "".join(
        f"""setp.le.u32 p, ${4 + i}, $8; add.s32 column, $16, {i}; mov.b32 ${i}, 0;
        @p st.shared.b32 [at + {_ORDINALS_AT.value}], ${4 + i}; @p st.shared.b32 [at + {_COLUMNS_AT.value}], column;
        @p add.s32 at, at, 4;"""
        for i in range(4)
    )
    + "}"
)
_COUNT_OPERANDS, _STORE_OPERANDS = (gl.constexpr("=&r," * 4 + "r," * 4 * kinds + "~{memory}") for kinds in (2, 4))


@gluon.jit
def _runs(COUNT: gl.constexpr) -> gl.tensor:
    """Counts up to COUNT."""
    RUN: gl.constexpr = COUNT // (32 * gl.num_warps())
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, RUN], [32, 1], [gl.num_warps(), 1], [1, 0])
    threads = gl.arange(0, 32 * gl.num_warps(), gl.SliceLayout(1, LAYOUT))
    return threads[:, None] * RUN + gl.arange(0, RUN, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _scan(shared: gl.tensor, x: gl.tensor, turn: gl.tensor = 0) -> tuple[gl.tensor, gl.tensor]:
    """(the running totals, the sum)."""
    before, total = scan_threads(shared + _SCANS_AT, gl.sum(x, 1), turn)
    return before[:, None] + running_totals(x, 1), total


@gluon.jit
def _count(shared: gl.tensor, cut: Cut, ordinals: gl.tensor) -> None:
    digits = (ordinals - cut.low) >> cut.shift.to(gl.uint32)
    increment(shared + 4 * gl.where(ordinals - cut.low <= cut.span, digits.to(gl.int32), _BINS))


@gluon.jit
def _narrowed(shared: gl.tensor, cut: Cut) -> Cut:
    """By what was counted. It clears the histogram."""
    bins = _runs(_BINS)
    barrier()
    sizes = read_fours(shared + 4 * bins)
    clear_fours(shared + 4 * bins)
    totals = _scan(shared, sizes)[0]
    flags, taken = tally(cut, totals, 1)
    before, first_bin = gl.min(totals - sizes, 1), gl.min(bins, 1)
    has_cut = (before < cut.wanted) & (gl.max(totals, 1) >= cut.wanted)
    scatter(shared + _TALLY_AT, flags + first_bin, has_cut)
    scatter(shared + (_TALLY_AT + 4), gl.maximum(taken, before), has_cut)
    barrier()
    return narrowed(cut, read_word(shared + _TALLY_AT), read_word(shared + (_TALLY_AT + 4)), _DIGIT_BITS)


@gluon.jit
def _guess_bound(shared: gl.tensor, row: gl.tensor, count: gl.tensor, topk: gl.tensor) -> gl.tensor:
    """It aims halfway between too few candidates and too many."""
    bound = gl.cast(LAST_ORDINAL, gl.uint32)
    if count > _ROOM:
        offsets = _runs(_ROOM)
        sectors = (offsets // _SECTOR).to(gl.uint32) * (count // _SECTOR).to(gl.uint32) // (_ROOM // _SECTOR)
        ordinals = gl.load(row + (sectors.to(gl.int32) * _SECTOR + offsets % _SECTOR)).to(gl.uint32)
        cut = first_cut(gl.maximum((topk + _ROOM) * (_ROOM // 2) // count, 1), count, _DIGIT_BITS)
        while cut.shift > 0:
            _count(shared, cut, ordinals)
            cut = _narrowed(shared, cut)
        bound = gl.minimum(cut.low + cut.span, bound)
    return bound


@gluon.jit
def _collect(shared: gl.tensor, row: gl.tensor, count: gl.tensor, bound: gl.tensor) -> gl.tensor:
    """Stores the candidates that there is room for. Returns how many there are."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    STEP: gl.constexpr = 16 * THREADS
    # A warp reads four whole stretches of 128 columns. With a run for each thread, its loads would clog L1.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4, 4], [32, 1, 1], [gl.num_warps(), 1, 1], [2, 1, 0])
    threads = gl.arange(0, THREADS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None]
    stretches = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :]
    inside = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    columns, found = ((threads // 32 * 128 + stretches * 32 + threads % 32) * 4)[:, :, None] + inside, 0
    ordinals = load_ordinals(row, columns, count)
    for first in range(0, count, STEP):
        following = load_ordinals(row + (first + STEP), columns, count - (first + STEP))
        sizes = gl.inline_asm_elementwise(
            _COUNT_FOUR, _COUNT_OPERANDS, [ordinals, bound], gl.int32, is_pure=True, pack=4
        )
        before, total = scan_stretches(shared + _SCANS_AT, gl.sum(sizes, 2), first // STEP)
        if found + total <= _ROOM:
            operands = [ordinals, bound, (shared + 4 * (found + before))[:, :, None], first + columns]
            gl.inline_asm_elementwise(_STORE_FOUR, _STORE_OPERANDS, operands, gl.int32, is_pure=False, pack=4)
        ordinals, found = following, found + total
    barrier()
    return found


@gluon.jit
def _select_candidates(shared: gl.tensor, found: gl.tensor, topk: gl.tensor) -> gl.tensor:
    """Leaves the best ones' columns at the start of the candidates'. Returns how many there are."""
    if found > topk:
        offsets = _runs(_ROOM)
        ordinals = gl.where(offsets < found, read_fours(shared + _ORDINALS_AT + 4 * offsets), -1).to(gl.uint32)
        cut = first_cut(topk, found, _DIGIT_BITS)
        while cut.shift >= 0:
            _count(shared, cut, ordinals)
            cut = _narrowed(shared, cut)
        # The scan's barrier comes between every thread's read of the columns and their overwriting.
        side, columns = sides(cut, ordinals), read_fours(shared + _COLUMNS_AT + 4 * offsets)
        is_kept, places = place(side, _scan(shared, side)[0], cut.wanted)
        scatter(shared + _COLUMNS_AT + 4 * places, columns, is_kept)
        barrier()
    return gl.minimum(found, topk)


@gluon.jit
def _select_from_row(
    shared: gl.tensor,
    row: gl.tensor,
    count: gl.tensor,
    topk: gl.tensor,
    pages: gl.tensor,
    page_size: gl.tensor,
    out: gl.tensor,
) -> gl.tensor:
    """Writes the best keys. Returns how many there are."""
    STEP: gl.constexpr = _SECTOR * 32 * gl.num_warps()
    offsets, cut = _runs(STEP), first_cut(topk, count, _DIGIT_BITS)
    while cut.shift >= 0:
        for first in range(0, count, STEP):
            _count(shared, cut, load_ordinals(row, first + offsets, count))
        cut = _narrowed(shared, cut)
    done, wanted = 0, cut.wanted
    for first in range(0, count, STEP):
        side = sides(cut, load_ordinals(row, first + offsets, count))
        totals, total = _scan(shared, side, first // STEP)
        is_kept, places = place(side, totals, wanted)
        gl.store(out + done + places, keys_at(pages, page_size, first + offsets, is_kept), is_kept)
        done, wanted = done + kept_count(total, wanted), gl.maximum(wanted - (total >> 16), 0)
    return done


@gluon.jit(do_not_specialize=[*COLUMN_ARGUMENTS, "topk"], do_not_specialize_on_alignment=["counts", "table", "out"])
def top_k_kernel(
    ordinals: gl.tensor,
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
    index, shared = gl.program_id(0), reserve_words(_COLUMNS_AT // 4 + _ROOM)
    row, pages = ordinals + index.to(gl.int64) * pitch, pages_of(table, index, tokens, band, table_width)
    out += index.to(gl.int64) * topk
    clear_fours(shared + 4 * _runs(_BINS))
    barrier()
    pdl_wait()
    pdl_launch_dependents()
    count, found, bound = padded_count(counts, index, table_width, page_size), _ROOM + 1, gl.cast(0, gl.uint32)
    if (topk < _ROOM) | (count <= _ROOM):
        bound = _guess_bound(shared, row, count, topk)
        found = _collect(shared, row, count, bound)
    STEP: gl.constexpr = 4 * 32 * gl.num_warps()
    offsets = _runs(STEP)
    if (found <= _ROOM) & ((found >= topk) | (bound == LAST_ORDINAL)):
        done = _select_candidates(shared, found, topk)
        for first in range(0, done, STEP):
            at = first + offsets
            columns = read_fours(shared + _COLUMNS_AT + 4 * at)
            gl.store(out + at, keys_at(pages, page_size, columns, at < done), at < done)
    else:
        done = _select_from_row(shared, row, count, topk, pages, page_size, out)
    for first in range(done, topk, STEP):
        gl.store(out + first + offsets, -1, first + offsets < topk)


_launch = Launcher(top_k_kernel)


def top_k(columns: Columns, out: Tensor) -> None:
    """A cache's step has few rows, so each gets more warps."""
    warps = _WARPS if columns.page_size is None else _CACHE_WARPS
    _launch((out.shape[0],), *columns, out, out.shape[1], num_warps=warps, maxnreg=_REGISTERS, launch_pdl=True)
