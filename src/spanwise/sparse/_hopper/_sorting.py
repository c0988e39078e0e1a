"""A counting sort of each list into rising buckets, for the sweep. A full sort would take a tenth of the backward.

One warp sorts a list, with its counters in shared memory.
"""

import torch

from spanwise._kernels.hopper.scans import running_totals
from spanwise._kernels.hopper.scatter import exchange, reserve_words
from spanwise._kernels.hopper.warp_sync import sync_warp
from spanwise._runtime.launcher import Launcher
from spanwise._runtime.triton_private import gl, gluon
from spanwise._selections.lists import Lists

_BUCKETS, _STEP = gl.constexpr(256), gl.constexpr(512)
_LEAST_SHIFT = 10
"""Neighbouring tokens share their recent keys. Finer buckets would have them all add to the same key at once."""
_BY_LANE = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit(do_not_specialize=["width", "k_len", "shift"])
def sort_kernel(
    slots: gl.tensor, counts: gl.tensor, to: gl.tensor, width: gl.int32, k_len: gl.int32, shift: gl.int32
) -> None:
    counters = reserve_words(_BUCKETS)
    start, count = gl.program_id(0).to(gl.int64) * width, gl.load(counts + gl.program_id(0))
    base, buckets = gl.load(slots + start, count > 0, 0) // k_len * k_len, gl.arange(0, _BUCKETS, _BY_LANE)
    exchange("exch.b32", counters + 4 * buckets, buckets * 0)
    for is_placing in gl.static_range(2):
        sync_warp()
        for first in range(0, count, _STEP):
            at = first + gl.arange(0, _STEP, _BY_LANE)
            listed = gl.load(slots + start + at, at < count, base)
            places = exchange("add.u32", counters + 4 * ((listed - base) >> shift), (at < count).to(gl.int32))
            if is_placing:
                gl.store(to + start + places, listed, at < count)
        if not is_placing:
            sync_warp()
            sizes = exchange("add.u32", counters + 4 * buckets, buckets * 0)
            exchange("exch.b32", counters + 4 * buckets, running_totals(sizes) - sizes)


_sort = Launcher(sort_kernel)


def in_buckets(lists: Lists, k_len: int, is_due: bool) -> Lists:
    """Unless it `is_due`, the lists stay as they are. The kernel is still built, for a longer call to come."""
    rows, _, width = lists.slots.shape
    to = torch.empty_like(lists.slots) if is_due else lists.slots
    shift = max(((k_len - 1) // _BUCKETS.value).bit_length(), _LEAST_SHIFT)
    _sort((rows if is_due else 0,), *lists, to, width, k_len, shift, num_warps=1)
    return Lists(to, lists.counts)
