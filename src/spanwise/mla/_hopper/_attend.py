"""The Hopper MLA kernel. The accumulator of 64 rows outgrows one warpgroup's registers, so two divide the channels.

It is warp-specialised. A loader is the producer, and two workers are its consumers: the *score worker* takes a tile's
scores and softmax, and hands the weights to the *value worker*. With at most 16 rows, `_few_rows.py` does both jobs.
"""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.fp8 import factor_of
from spanwise._kernels.pages import Pages, TwoLists
from spanwise._kernels.pdl import pdl_wait
from spanwise._kernels.split_kv.lists import Schedule
from spanwise._kernels.split_kv.partials import Outputs, Partials, Rows
from spanwise._kernels.split_kv.ranges import SCAN, range_in_turn
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._few_rows import attend_few_rows
from spanwise.mla._hopper._load_fp8 import load_fp8
from spanwise.mla._hopper._load_gather import load_gather
from spanwise.mla._hopper._load_tma import load_tma
from spanwise.mla._hopper._score_worker import score_worker
from spanwise.mla._hopper._shared import KEYS, ROWS, Job, Shared, allocate_shared, dequantized
from spanwise.mla._hopper._value_worker import value_worker
from spanwise.mla._launch import unspecialized
from spanwise.mla._sequences import open_sequences
from spanwise.mla._sources import Extra


@gluon.jit
def _in_elements(x: gl.tensor, batch: gl.tensor, token: gl.tensor, head: gl.tensor) -> Strided:
    """Strides come in units of 16 bytes, so that the compiler knows each token to be aligned."""
    UNIT: gl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    return Strided(x, batch * UNIT, token * UNIT, head * UNIT, gl.to_tensor(1))


@gluon.jit
def _load(
    shared: Shared,
    job: Job,
    lengths: gl.tensor,
    table: gl.tensor,
    q: gl.tensor,
    cache: gl.tensor,
    strides: gl.tuple,
    BOX: gl.constexpr,
    GROUPED: gl.constexpr,
) -> None:
    if BOX > 0:
        load_tma(shared, job, lengths, table, q, cache)
    else:
        queries, keys = (
            _in_elements(q, strides[0], strides[1], strides[2]),
            _in_elements(cache, strides[3], strides[4], strides[4]),
        )
        if cache.dtype.element_ty == gl.uint8:
            load_fp8(shared, job, lengths, table, queries, keys, GROUPED)
        else:
            load_gather(shared, job, lengths, table, queries, keys)


@gluon.jit(
    **unspecialized("q_entry", "q_token", "q_head", "cache_page", "cache_token", "extra_page", "extra_token", "stride")
)
def attend_kernel(
    q: gl.tensor,
    cache: gl.tensor,
    extra_cache: gl.tensor,
    q_entry: gl.int64,
    q_token: gl.int64,
    q_head: gl.int64,
    cache_page: gl.int64,
    cache_token: gl.int64,
    extra_page: gl.int64,
    extra_token: gl.int64,
    table: gl.tensor,
    lengths: gl.tensor,
    draft_mask: gl.tensor,
    schedule: Schedule,
    kv_scale: gl.tensor,
    kv_factor: gl.float32,
    outputs: Outputs,
    partials: Partials,
    tokens: gl.int32,
    heads: gl.int32,
    row_count: gl.int32,
    max_partials: gl.int32,
    metadata_offset: gl.int32,
    sequences: gl.int32,
    ctas: gl.int32,
    causal: gl.int32,
    draft_size: gl.int32,
    pages: gl.int32,
    page_size: gl.int32,
    table_width: gl.int32,
    rank: gl.int32,
    world_size: gl.int32,
    interleave: gl.int32,
    extra_table: gl.tensor,
    counts: gl.tensor,
    extra_counts: gl.tensor,
    has_counts: gl.int32,
    has_extra_counts: gl.int32,
    extra_pages: gl.int32,
    extra_page_size: gl.int32,
    extra_width: gl.int32,
    scale: gl.float32,
    stride: gl.int32,
    BLOCK: gl.constexpr,
    BOX: gl.constexpr,
    IS_FP8: gl.constexpr,
    GROUPED: gl.constexpr,
    HAS_ROPE: gl.constexpr,
    ARE_LISTS: gl.constexpr,
) -> None:
    """With a BOX, q and the cache are descriptors. Else their strides are in units of 16 bytes.

    A CTA takes BLOCK rows. `stride` is as in `Job.turns`. The other arguments are as in the portable kernel.
    """
    shared = allocate_shared(BLOCK, q.dtype if BOX > 0 else q.dtype.element_ty, IS_FP8, HAS_ROPE)
    if ARE_LISTS:
        # Known when compiling, they save the loader its divisions.
        page_size, world_size, causal = gl.to_tensor(1), gl.to_tensor(1), gl.to_tensor(0)
    paging, blocks = (
        Pages(pages, page_size, table_width, rank, world_size, interleave),
        (row_count + BLOCK - 1) // BLOCK,
    )
    # Neighbouring CTAs read the same keys, which L2 then serves.
    cta, first_row = gl.program_id(0) // blocks, gl.program_id(0) % blocks * BLOCK
    pdl_wait()
    offsets = gl.arange(0, SCAN, gl.BlockedLayout([SCAN // 32], [32], [4], [0]))
    lists: gl.tuple = () if schedule is None else (schedule, draft_size)
    turns: gl.tuple = (stride, sequences) if ARE_LISTS else ()
    extra: gl.tuple = ()
    if extra_table is not None:
        both = TwoLists(counts, has_counts, extra_counts, has_extra_counts, extra_width, tokens)
        second = _in_elements(extra_cache, extra_page, extra_token, extra_token)
        extra = (Extra(both, second, extra_table, extra_pages, extra_page_size),)
    if stride > 0 if ARE_LISTS else False:
        kv_range = range_in_turn(cta, sequences)
    else:
        kv_range = open_sequences(lists, paging, lengths, extra, sequences, cta, ctas, metadata_offset, offsets, KEYS)
    cache_scale: gl.tuple = (factor_of(kv_scale, 0, 0, kv_factor),) if IS_FP8 and GROUPED == 0 else ()
    shape = Rows(tokens, heads, row_count)
    job = Job(kv_range, paging, shape, cta, max_partials, metadata_offset, first_row, lists, cache_scale, turns, extra)
    scale = dequantized(job, scale)
    strides = (q_entry, q_token, q_head, cache_page, cache_token)
    out, lse, row_max = outputs.out, outputs.lse, outputs.row_max

    # A tuple that holds None or a constant cannot be named, or nested in these, under Triton 3.6.
    LOADER_WARPS: gl.constexpr = 1 if BOX > 0 else 4
    if BLOCK == ROWS:
        # The value worker gets the registers that are left of 504. With any fewer, ptxas serialises the products.
        gl.warp_specialize(
            [
                (value_worker, (shared, job, lengths, out, partials)),
                (
                    score_worker,
                    (shared, job, lengths, draft_mask, causal, scale, out, lse, row_max, outputs.sinks, partials, BOX),
                ),
                (_load, (shared, job, lengths, table, q, cache, strides, BOX, GROUPED)),
            ],
            [4, LOADER_WARPS],
            [208, 136] if IS_FP8 else [240, 32 if BOX > 0 else 40],
        )
    else:
        gl.warp_specialize(
            [
                (
                    attend_few_rows,
                    (shared, job, lengths, draft_mask, causal, scale, out, lse, row_max, outputs.sinks, partials, BOX),
                ),
                (_load, (shared, job, lengths, table, q, cache, strides, BOX, GROUPED)),
            ],
            [LOADER_WARPS],
            [176 if IS_FP8 else 136],
        )
