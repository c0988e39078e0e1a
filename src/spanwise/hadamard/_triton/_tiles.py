"""How a width is cut into tiles. It depends on no count of rows, so a row's bits do not depend on its batch.

A row is a matrix, [width / size, size]. Butterflies transform its rows. If one CTA holds it, its columns get
butterflies too, and plain additions for a small factor. Otherwise they get a matrix product, by the factor times the
Sylvester matrix of what `size` leaves over.
"""

from typing import NamedTuple

import torch

from spanwise.platform._target import Target

_WARP_WIDTH = 2048
"""The widest row that is transformed inside one warp."""
_CTA_WIDTHS = {2: 8192, 4: 32768}
"""For each item size, the widest row at which butterflies alone beat the product."""
_LONGEST_SIZE, _SPREAD = 256, 64
_HELD_LINES = 32
"""A thread holds this many lines, of four float32 each, if it is to add up a factor."""
_AHEAD_BYTES = {2: 2**23, 4: 2**22}
"""For each item size. Tuned on an H200."""


class Tile(NamedTuple):
    """A CTA's results are [height, rows, size]."""

    height: int
    rows: int
    size: int
    depth: int
    """Of one step of the product, or 0 if there is none."""
    warps: int
    spread: int = 1
    """How many neighbouring lines are in different threads, and meet by way of shared memory."""
    ahead: int = 0
    """A CTA fetches into L2 the row this far after its own. Few fit an SM, so little else hides a load."""

    def can_quantize(self, block: int) -> bool:
        """A block must not straddle CTAs. In a spread tile, one of over 256 can take minutes to compile."""
        return self.height * self.size % block == 0 and (self.spread == 1 or block <= 256)


def choose_tile(target: Target, width: int, order: int, dtype: torch.dtype) -> Tile:
    if order == 1 and width <= _WARP_WIDTH:
        # A thread loads 16 bytes at a time, and holds up to 64 elements. The fewer threads a row has, the fewer
        # butterflies cross between them, but four at least keep the loads in whole sectors.
        each = 16 // dtype.itemsize
        threads = min(max(width // 64, 4), max(width // each, 1))
        size = min(threads * each, width)
        return Tile(width // size, 2 * 32 // threads, size, 0, 2)
    widest = min(_CTA_WIDTHS[dtype.itemsize], target.shared_bytes // 4)
    ahead = _AHEAD_BYTES[dtype.itemsize] // (width * dtype.itemsize) if target.is_hopper else 0
    if order == 1 and width <= widest:
        # A row's sums cross shared memory once. Up to 16,384 a thread holds 64 of them.
        size = min(width // 1024 * (4 // dtype.itemsize), 16)
        return Tile(width // size, 1, size, 0, min(width // 2048, 8), _SPREAD, ahead)
    if dtype == torch.float32 and 1 < order <= _HELD_LINES:
        # Here additions beat float32's three products. The factor is doubled if that fits, and padded.
        rest = width // (_HELD_LINES // order * order)
        if 128 <= rest <= widest // _HELD_LINES:
            return Tile(_HELD_LINES * rest // 8, 1, 8, 0, rest // 128, rest // 8, ahead)
    # float32 has a second set of sums, and so half the columns.
    columns, size = _LONGEST_SIZE // (dtype.itemsize // 2), width // order
    while size > columns or (size > 16 and 2 * width // size <= 64):
        size //= 2
    depth = 64 if dtype.itemsize == 2 or width // size <= 64 else 32
    return Tile(64, max(columns // 2 // size, 1), size, depth, 4)
