"""The loader for the FP8 caches: a warpgroup that gathers a tile into its registers, and stores it in 16 bits."""

from spanwise._kernels.blocks import Strided
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._fp8 import BY_PAIR, read_tile, store_high, store_low
from spanwise.mla._hopper._load_gather import mark_present, send_queries
from spanwise.mla._hopper._shared import KEYS, LATENT, ROPE, Job, Shared, end_of, take_split
from spanwise.mla._sequences import table_row_of
from spanwise.mla._sources import Tokens, form_of, locate_tile, look_up_tile, open_sources

_LINE = gl.constexpr(128)
_PREFETCH = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")


@gluon.jit
def _prefetch(shared: Shared, tokens: Tokens, GROUPED: gl.constexpr) -> None:
    """Starts to bring a tile into L2, as the registers hold only one. A token's two lanes take its lines in turn."""
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, is_pure=True, pack=1) & 1
    IS_APART: gl.constexpr = GROUPED > 0 and form_of(GROUPED).has_scales_apart
    BYTES: gl.constexpr = form_of(GROUPED).scales_at if IS_APART else max(GROUPED, LATENT + ROPE * len(shared.k.rope))
    for first in gl.static_range(0, BYTES, 2 * _LINE):
        at, is_due = tokens.data + (first + _LINE * lane), tokens.exists
        if first + _LINE >= BYTES:
            # Only one line is left.
            if IS_APART:
                at = gl.where(lane == 0, at, tokens.scales)
            else:
                is_due &= lane == 0
        gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [at, is_due.to(gl.int32)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def load_fp8(
    shared: Shared, job: Job, lengths: gl.tensor, table: gl.tensor, q: Strided, cache: Strided, GROUPED: gl.constexpr
) -> None:
    """It finds the next tile's tokens while it waits for this one's.

    A warp waits for all its reads at once. So their entries are read a tile early, and `maximum` moves them to other
    registers before any more reads start.
    """
    SPARSE: gl.constexpr = lengths is None
    kv_range, keys, turn, step = job.kv_range, gl.arange(0, KEYS, BY_PAIR), 0, 0
    while kv_range.left > 0:
        split, kv_range = take_split(job, lengths, kv_range)
        table_row = table_row_of(job.lists, table, job.pages, split.sequence)
        sources = open_sources(job.extra, cache, job.pages, table_row, split)
        entries = look_up_tile(sources, split.start, keys, SPARSE)
        later = look_up_tile(sources, split.start + KEYS, keys, SPARSE)
        tokens = locate_tile(sources, split.start, keys, entries, SPARSE, GROUPED)
        entries, later = gl.maximum(later, -1), look_up_tile(sources, split.start + 2 * KEYS, keys, SPARSE)
        tile, exists = read_tile(shared.k, tokens, GROUPED), tokens.exists
        send_queries(shared, step, turn, job, q, split.sequence)
        for first in range(split.start, end_of(split), KEYS):
            following = locate_tile(sources, first + KEYS, keys, entries, SPARSE, GROUPED)
            _prefetch(shared, following, GROUPED)
            slot = shared.low.reserve(step)
            store_low(shared.k, slot, tile, GROUPED)
            mark_present(shared, slot, keys, exists)
            shared.low.post(slot, IS_COPYING=len(tile.to_copy) > 0)
            slot = shared.high.reserve(step)
            store_high(shared.k, slot, tile, GROUPED)
            shared.high.post(slot)
            entries, later = gl.maximum(later, -1), look_up_tile(sources, first + 3 * KEYS, keys, SPARSE)
            tile, exists, step = read_tile(shared.k, following, GROUPED), following.exists, step + 1
        turn += 1
