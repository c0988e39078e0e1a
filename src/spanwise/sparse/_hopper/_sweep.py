"""The *sweep* keeps the CTAs that run together at the same keys, where the keys and their sums outgrow L2.

Their lists rise. A CTA starts its own at the others' mean position, goes round it once, and waits whenever it gets
ahead of that mean. So a key comes from memory once for all of them, as in a database's shared scan. The hindmost CTA
never waits, and one that has not started is not counted, so this cannot deadlock however few of them fit on the GPU.

Its state is one int64: how many CTAs take part, and in the high word the sum of their positions.
"""

from typing import NamedTuple

from spanwise._runtime.triton_private import gl, gluon

KEYS_IN_L2 = gl.constexpr(8192)
_ROUND = gl.constexpr(1024)
"""What a whole list adds to a position."""
_SLACK_KEYS = gl.constexpr(2048)
"""How far a CTA may get ahead. Where memory is the limit, half of that is better."""
_SPARSE = gl.constexpr(24)
"""Where a list has under one in this many of the keys that it spans, most of its sums are not in L2."""


class Sweep(NamedTuple):
    state: gl.tensor
    first_tile: gl.tensor
    start: gl.tensor
    pace: gl.tensor
    """The CTA's first position, and what a tile adds to it. The pace is 0 if the CTA takes no part."""
    slack: gl.tensor
    """How far its position may be ahead of the mean."""
    prefetches: gl.tensor


@gluon.jit
def _add(state: gl.tensor, members: gl.tensor, positions: gl.tensor) -> gl.tensor:
    return gl.atomic_add(state, (gl.cast(positions, gl.int64) << 32) + members, sem="relaxed")


@gluon.jit
def join(state: gl.tensor, slots: gl.tensor, count: gl.tensor, tiles: gl.tensor, is_sorted: gl.tensor) -> Sweep:
    """A list that spans few keys, as in a short document, takes no part."""
    first_tile, start, pace, span = count * 0, count * 0, count * 0, count * 0
    if (is_sorted != 0) & (tiles > 1) & (tiles <= _ROUND):
        span = gl.load(slots + (count - 1)) - gl.load(slots)
        if span > KEYS_IN_L2:
            # An atomic, unlike a load, gives all the warps one value.
            seen, pace = _add(state, 0, 0), _ROUND // tiles
            steps = ((seen >> 32).to(gl.int32) // gl.maximum(seen.to(gl.int32), 1) + pace // 2) // pace
            first_tile, start = steps % tiles, steps * pace
            _add(state, 1, start)
    is_sparse = span > _SPARSE * count
    slack = _ROUND * gl.where(is_sparse, _SLACK_KEYS // 2, _SLACK_KEYS) // gl.maximum(span, 1)
    return Sweep(state, first_tile, start, pace, slack, is_sparse)


@gluon.jit
def keep_pace(sweep: Sweep, step: gl.tensor) -> None:
    """Before each step but the first."""
    if sweep.pace > 0:
        _add(sweep.state, 0, sweep.pace)
        position, seen = sweep.start + step * sweep.pace - sweep.slack, gl.load(sweep.state, volatile=True)
        while position * seen.to(gl.int32) - (seen >> 32).to(gl.int32) > 0:
            seen = gl.load(sweep.state, volatile=True)


@gluon.jit
def leave(sweep: Sweep, tiles: gl.tensor) -> None:
    if sweep.pace > 0:
        _add(sweep.state, -1, -sweep.start - (tiles - 1) * sweep.pace)
