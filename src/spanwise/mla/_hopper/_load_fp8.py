"""The loader for the FP8 caches: a warpgroup that gathers a tile into its registers, and stores it in 16 bits."""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.hopper.gather import count_tokens
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._fp8 import Half, read_half, store_part
from spanwise.mla._hopper._load_gather import mark_present, send_queries
from spanwise.mla._hopper._shared import FEW_ROWS, KEYS, LATENT, ROPE, Job, Shared, end_of, take_split
from spanwise.mla._sequences import table_row_of
from spanwise.mla._sources import Tokens, form_of, locate_tile, look_up_tile, open_sources

_LINE = gl.constexpr(128)
_PREFETCH = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")


@gluon.jit
def _prefetch(shared: Shared, tokens: Tokens, GROUPED: gl.constexpr) -> None:
    """Starts to bring a tile into L2, as the registers hold only one. A token's four lanes take its lines in turn."""
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, is_pure=True, pack=1) & 3
    IS_APART: gl.constexpr = GROUPED > 0 and form_of(GROUPED).has_scales_apart
    BYTES: gl.constexpr = form_of(GROUPED).scales_at if IS_APART else max(GROUPED, LATENT + ROPE * len(shared.k.rope))
    for first in gl.static_range(0, BYTES, 4 * _LINE):
        offset = first + _LINE * lane
        at, is_due = tokens.data + offset, offset < BYTES
        if IS_APART and first > 0:
            at, is_due = gl.where(is_due, at, tokens.scales), offset < BYTES + _LINE
        operands = [at, (tokens.exists & is_due).to(gl.int32)]
        gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _zero_after(half: Half, keys: gl.tensor, job: Job) -> gl.tensor:
    """0 for each key. It seems to depend on a half, so a read at this offset starts only once that has come.

    A warp waits for all its reads at once. If one started sooner, the half would wait for it too.
    """
    last = gl.reduce_or(half.parts[1], 1) if len(half.scales) == 0 else half.scales[1]
    return (gl.convert_layout(last, keys.type.layout, assert_trivial=True) & job.max_partials >> 31) * 16


@gluon.jit
def _moved(tokens: Tokens, zero: gl.tensor) -> Tokens:
    return Tokens(tokens.data + zero, tokens.scales + zero, tokens.exists)


@gluon.jit
def _load_by_halves(
    shared: Shared,
    job: Job,
    sources: gl.tuple,
    split: gl.tuple,
    step: gl.tensor,
    turn: gl.tensor,
    q: Strided,
    SPARSE: gl.constexpr,
    GROUPED: gl.constexpr,
) -> gl.tensor:
    """With few rows the loader sets the pace, so it reads each half of a tile while it converts the one before."""
    keys, k = count_tokens(KEYS, 32), shared.k
    tokens = locate_tile(sources, split.start, keys, look_up_tile(sources, split.start, keys, SPARSE), SPARSE, GROUPED)
    entries = look_up_tile(sources, split.start + KEYS, keys, SPARSE)
    _prefetch(shared, tokens, GROUPED)
    front = read_half(k, tokens, 0, GROUPED)
    send_queries(shared, step, turn, job, q, split.sequence)
    for first in range(split.start, end_of(split), KEYS):
        slot, zero = shared.low.reserve(step), _zero_after(front, keys, job)
        back = read_half(k, _moved(tokens, zero), 1, GROUPED)
        following = locate_tile(sources, first + KEYS, keys, entries, SPARSE, GROUPED)
        entries = look_up_tile(sources, first + 2 * KEYS, keys + zero, SPARSE)
        _prefetch(shared, following, GROUPED)
        store_part(k, slot, front, 0, GROUPED)
        mark_present(shared, slot, keys, tokens.exists)
        shared.low.post(slot)
        slot = shared.high.reserve(step)
        store_part(k, slot, front, 1, GROUPED)
        front = read_half(k, _moved(following, _zero_after(back, keys, job)), 0, GROUPED)
        store_part(k, slot, back, 2, GROUPED)
        store_part(k, slot, back, 3, GROUPED)
        shared.high.post(slot)
        tokens, step = following, step + 1
    return step


@gluon.jit
def _load_whole_tiles(
    shared: Shared,
    job: Job,
    sources: gl.tuple,
    split: gl.tuple,
    step: gl.tensor,
    turn: gl.tensor,
    q: Strided,
    SPARSE: gl.constexpr,
    GROUPED: gl.constexpr,
) -> gl.tensor:
    """It finds the next tile's tokens while it waits for this one's."""
    keys, k = count_tokens(KEYS, 32), shared.k
    tokens = locate_tile(sources, split.start, keys, look_up_tile(sources, split.start, keys, SPARSE), SPARSE, GROUPED)
    entries = gl.maximum(look_up_tile(sources, split.start + KEYS, keys, SPARSE), -1)
    later = look_up_tile(sources, split.start + 2 * KEYS, keys, SPARSE)
    front, back = read_half(k, tokens, 0, GROUPED), read_half(k, tokens, 1, GROUPED)
    send_queries(shared, step, turn, job, q, split.sequence)
    for first in range(split.start, end_of(split), KEYS):
        following = locate_tile(sources, first + KEYS, keys, entries, SPARSE, GROUPED)
        _prefetch(shared, following, GROUPED)
        slot = shared.low.reserve(step)
        store_part(k, slot, front, 0, GROUPED)
        store_part(k, slot, front, 1, GROUPED)
        mark_present(shared, slot, keys, tokens.exists)
        shared.low.post(slot)
        slot = shared.high.reserve(step)
        store_part(k, slot, back, 2, GROUPED)
        store_part(k, slot, back, 3, GROUPED)
        shared.high.post(slot)
        entries, later = gl.maximum(later, -1), look_up_tile(sources, first + 3 * KEYS, keys, SPARSE)
        front, back = read_half(k, following, 0, GROUPED), read_half(k, following, 1, GROUPED)
        tokens, step = following, step + 1
    return step


@gluon.jit
def load_fp8(
    shared: Shared, job: Job, lengths: gl.tensor, table: gl.tensor, q: Strided, cache: Strided, GROUPED: gl.constexpr
) -> None:
    kv_range, turn, step = job.kv_range, 0, 0
    while kv_range.left > 0:
        split, kv_range = take_split(job, lengths, kv_range)
        table_row = table_row_of(job.lists, table, job.pages, split.sequence)
        sources = open_sources(job.extra, cache, job.pages, table_row, split)
        if shared.p.shape[0] == FEW_ROWS:
            step = _load_by_halves(shared, job, sources, split, step, turn, q, lengths is None, GROUPED)
        else:
            step = _load_whole_tiles(shared, job, sources, split, step, turn, q, lengths is None, GROUPED)
        turn += 1
