"""The loader for both FP8 caches: a warpgroup that gathers a tile into its registers, and stores it in 16 bits."""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.hopper.gather import count_tokens, elements
from spanwise._kernels.hopper.wgmma import scale_rows
from spanwise._kernels.pages import locate_keys, look_up
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla import _format
from spanwise.mla._hopper._load_gather import mark_present, send_queries
from spanwise.mla._hopper._shared import FEW_ROWS, KEYS, LATENT, ROPE, Job, Shared, end_of, take_split
from spanwise.mla._sequences import table_row_of

_GROUP, _BYTES = gl.constexpr(_format.GROUP), gl.constexpr(_format.BYTES)
_SCALES_AT, _ROPE_AT = gl.constexpr(_format.SCALES_AT), gl.constexpr(_format.ROPE_AT)
_FROM_E4M3 = gl.constexpr("""{
    .reg .b16 low, high, a, b, c, d; .reg .b32 ab, cd;
    mov.b32 {low, high}, $4; cvt.rn.f16x2.e4m3x2 ab, low; cvt.rn.f16x2.e4m3x2 cd, high;
    mov.b32 {a, b}, ab; mov.b32 {c, d}, cd;
    cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d;
}""")
_PREFETCH = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")


@gluon.jit
def _prefetch(tokens: gl.tensor, exists: gl.tensor, IS_GROUPED: gl.constexpr) -> None:
    """Starts to bring a tile into L2, as the registers hold only one. A token's four lanes take its lines in turn."""
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, is_pure=True, pack=1) & 3
    BYTES: gl.constexpr = _BYTES if IS_GROUPED else LATENT + ROPE
    for first in gl.static_range(0, BYTES, 4 * 128):
        offset = first + 128 * lane
        operands = [tokens + offset, (exists & (offset < BYTES)).to(gl.int32)]
        gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _read_words(starts: gl.tensor, exists: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    at, inside = elements(starts.to(gl.pointer_type(gl.int32)), exists, COUNT)
    return gl.load(at, inside, 0)


@gluon.constexpr_function
def _by_token(count: int) -> gl.DistributedLinearLayout:
    """Of [KEYS, count], with all of a token's in each of its lanes."""
    in_lane = [*([0, 1 << bit] for bit in range(count.bit_length() - 1)), [8, 0]]
    in_warp = [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(in_lane, in_warp, [[16, 0], [32, 0]], [], [64, count])


@gluon.jit
def _read_scales(tokens: gl.tensor, exists: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    """Those of the even groups, and those of the odd."""
    LAYOUT: gl.constexpr = _by_token(COUNT)
    at = gl.convert_layout((tokens + _SCALES_AT).to(gl.pointer_type(gl.float32)), gl.SliceLayout(1, LAYOUT), True)
    inside = gl.convert_layout(exists, gl.SliceLayout(1, LAYOUT), True)[:, None]
    scales = gl.load(at[:, None] + gl.arange(FIRST, FIRST + COUNT, gl.SliceLayout(0, LAYOUT))[None, :], inside, 0.0)
    even, odd = scales.reshape(KEYS, 2, 2).split() if COUNT == 4 else scales.split()
    return (even.split(), odd.split()) if COUNT == 4 else ((even,), (odd,))


@gluon.jit
def _read_groups(
    tokens: gl.tensor, exists: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr, IS_GROUPED: gl.constexpr
) -> gl.tuple:
    """The words of two groups, or of all four, each with its scales if the cache has those."""
    if IS_GROUPED:
        scales = _read_scales(tokens, exists, FIRST, COUNT)
    groups: gl.tuple = ()
    for index in gl.static_range(COUNT):
        words = _read_words(tokens + (FIRST + index) * _GROUP, exists, _GROUP // 4)
        groups += ((words, scales[index % 2][index // 2]) if IS_GROUPED else (words,),)
    return groups


@gluon.jit
def _read_rope(tokens: gl.tensor, exists: gl.tensor, IS_GROUPED: gl.constexpr) -> gl.tensor:
    return _read_words(tokens + (_ROPE_AT if IS_GROUPED else LATENT), exists, ROPE // (2 if IS_GROUPED else 4))


@gluon.jit
def _widen(words: gl.tensor) -> gl.tensor:
    a, b, c, d = gl.inline_asm_elementwise(
        _FROM_E4M3, "=f,=f,=f,=f,r", [words], (gl.float32, gl.float32, gl.float32, gl.float32), is_pure=True, pack=1
    )
    return gl.join(gl.join(a, c), gl.join(b, d)).reshape(KEYS, 4 * words.shape[1])


@gluon.jit
def _store_groups(to: gl.shared_memory_descriptor, groups: gl.tuple, AT: gl.constexpr = 0) -> None:
    """AT counts the groups that `to` has before these."""
    for index in gl.static_range(len(groups)):
        values = _widen(groups[index][0])
        if len(groups[index]) == 2:
            values = scale_rows(values, groups[index][1])
        to.slice((AT + index) * _GROUP, _GROUP, 1).store(values.to(to.dtype))


@gluon.jit
def _store_rope(to: gl.shared_memory_descriptor, words: gl.tensor) -> None:
    if words.shape[1] == ROPE // 4:
        values = _widen(words)
    else:
        values = gl.join(words << 16, words & -65536).reshape(KEYS, ROPE).to(gl.float32, bitcast=True)
    to.store(values.to(to.dtype))


@gluon.jit
def _zero_after(groups: gl.tuple, keys: gl.tensor, job: Job) -> gl.tensor:
    """0 for each key. It seems to depend on some groups, so a read at this offset starts only once they have come.

    A warp waits for all its reads at once. If one started sooner, those groups would wait for it too.
    """
    last = groups[1][1].to(gl.int32, bitcast=True) if len(groups[1]) == 2 else gl.reduce_or(groups[1][0], 1)
    return (gl.convert_layout(last, keys.type.layout, assert_trivial=True) & job.max_partials >> 31) * 16


@gluon.jit
def load_fp8(shared: Shared, job: Job, lengths: gl.tensor, table: gl.tensor, q: Strided, cache: Strided) -> None:
    """With few rows this loader sets the pace, so it reads each half of a tile while it converts the one before.

    With many rows that measures slower, so there it reads a whole tile and then converts it.
    """
    SPARSE: gl.constexpr = lengths is None
    IS_GROUPED: gl.constexpr = len(job.cache_scale) == 0
    BY_HALVES: gl.constexpr = shared.p.shape[0] == FEW_ROWS
    kv_range, keys, turn, step = job.kv_range, count_tokens(KEYS, 32), 0, 0
    while kv_range.left > 0:
        split, kv_range = take_split(job, lengths, kv_range)
        table_row = table_row_of(job.lists, table, job.pages, split.sequence)
        entries = look_up(job.pages, table_row, keys + split.start, split.stop, SPARSE)
        tokens, exists = locate_keys(cache, job.pages, entries, keys + split.start, SPARSE)
        entries = look_up(job.pages, table_row, keys + (split.start + KEYS), split.stop, SPARSE)
        _prefetch(tokens, exists, IS_GROUPED)
        if BY_HALVES:
            rope, groups = _read_rope(tokens, exists, IS_GROUPED), _read_groups(tokens, exists, 0, 2, IS_GROUPED)
        send_queries(shared, step, turn, job, q, split.sequence)
        for first in range(split.start, end_of(split), KEYS):
            if BY_HALVES:
                slot, zero = shared.low.reserve(step), _zero_after(groups, keys, job)
                back = _read_groups(tokens + zero, exists, 2, 2, IS_GROUPED)
            else:
                zero = 0
                rope, groups = _read_rope(tokens, exists, IS_GROUPED), _read_groups(tokens, exists, 0, 4, IS_GROUPED)
            next_tokens, next_exists = locate_keys(cache, job.pages, entries, keys + (first + KEYS), SPARSE)
            entries = look_up(job.pages, table_row, keys + (first + 2 * KEYS) + zero, split.stop, SPARSE)
            _prefetch(next_tokens, next_exists, IS_GROUPED)
            if not BY_HALVES:
                slot = shared.low.reserve(step)
            _store_groups(shared.k.low.index(slot), groups[: shared.k.low.shape[2] // _GROUP])
            _store_rope(shared.k.rope[0].index(slot), rope)
            mark_present(shared, slot, keys, exists)
            shared.low.post(slot)
            slot = shared.high.reserve(step)
            if BY_HALVES:
                _store_groups(shared.k.high[0].index(slot), groups[1:])
                later = next_tokens + _zero_after(back, keys, job)
                rope = _read_rope(later, next_exists, IS_GROUPED)
                groups = _read_groups(later, next_exists, 0, 2, IS_GROUPED)
                _store_groups(shared.k.high[0].index(slot), back[:1], 1)
                _store_groups(shared.k.high[1].index(slot), back[1:])
            else:
                _store_groups(shared.k.high[0].index(slot), groups[2:])
            shared.high.post(slot)
            tokens, exists, step = next_tokens, next_exists, step + 1
        turn += 1
