"""Which tiles a work item visits. The loader finds them 32 at a time, and tells the workers with each tile's data.

A *visit* is one integer: the tile's index, whether it has hidden pairs, and whether it is the last. A line always
visits its last tile, live or not, so workers need no case for an empty item and cannot disagree on a count.
"""

from spanwise._runtime.triton_private import gl, gluon
from spanwise.masks._plan_reader import TILE, Plane, Rule, classify, keys_seen

SCAN = gl.constexpr(32)
NO_VISIT = gl.constexpr(2**31 - 1)
LAST = gl.constexpr(1)
_MASKED = gl.constexpr(2)


@gluon.jit
def tile_of(visit: gl.tensor) -> gl.tensor:
    return visit >> 2


@gluon.jit
def is_masked(visit: gl.tensor) -> gl.tensor:
    return visit & _MASKED != 0


@gluon.jit
def is_last(visit: gl.tensor) -> gl.tensor:
    return visit & LAST != 0


@gluon.jit
def claim(claimed: gl.tensor, items: gl.tensor) -> gl.tensor:
    """The next work item. Each CTA starts on the item with its own number, so few items need no counter."""
    item = gl.num_programs(0)
    if item < items:
        item += gl.atomic_add(claimed, 1, sem="relaxed")
    return item


@gluon.jit
def tile_range(first: gl.tensor, end: gl.tensor, SIZE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first and the last tile of a line, in tiles of SIZE."""
    last = gl.maximum(end - 1, 0) // SIZE
    return gl.minimum(first // SIZE, last), last


@gluon.jit
def _candidates(base: gl.tensor) -> gl.tensor:
    return base + gl.arange(0, SCAN, gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def _as_visits(tiles: gl.tensor, last: gl.tensor, live: gl.tensor, full: gl.tensor) -> gl.tensor:
    visits = (tiles << 2) + gl.where(full, 0, _MASKED) + gl.where(tiles == last, LAST, 0)
    return gl.where((live & (tiles < last)) | (tiles == last), visits, NO_VISIT)


@gluon.jit
def scan_key_tiles(
    plane: Plane, row_tile: gl.tensor, base: gl.tensor, last: gl.tensor, KEYS: gl.constexpr
) -> gl.tensor:
    tiles = _candidates(base)
    live, full = classify(plane, row_tile * TILE, gl.minimum(tiles, last) // (TILE // KEYS), TILE, ALL_SLOTS=True)
    return _as_visits(tiles, last, live, full)


@gluon.jit
def scan_by_rule(rule: Rule, row_tile: gl.tensor, base: gl.tensor, last: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    tiles = _candidates(base)
    return _as_visits(tiles, last, tiles >= 0, (tiles + 1) * KEYS <= keys_seen(rule, row_tile * TILE))


@gluon.jit
def scan_row_tiles(
    plane: Plane, key_tile: gl.tensor, base: gl.tensor, first: gl.tensor, last: gl.tensor, ROWS: gl.constexpr
) -> gl.tensor:
    """A line of rows is walked from its end, so that under a causal mask the CTAs read the same rows at once.

    These visits count steps of that walk: `from_end` gives their tiles.
    """
    steps = _candidates(base)
    tiles = first + last - gl.minimum(steps, last)
    live, full = classify(plane, tiles * ROWS, key_tile, ROWS, ALL_SLOTS=True)
    return _as_visits(steps, last, live, full)


@gluon.jit
def from_end(visit: gl.tensor, first: gl.tensor, last: gl.tensor) -> gl.tensor:
    return (first + last - tile_of(visit) << 2) + (visit & (_MASKED | LAST))


@gluon.jit
def visit_after(visits: gl.tensor, visit: gl.tensor) -> gl.tensor:
    """The next of a scan's visits, or NO_VISIT. Pass -1 for its first."""
    return gl.min(gl.where(visits > visit, visits, NO_VISIT), 0)
