"""The Hopper attention kernel. It is warp-specialised: a loader runs ahead of the workers, across their tasks."""

from spanwise._kernels.fp8 import factor_of
from spanwise._kernels.hopper.pipeline import WORKERS
from spanwise._kernels.pdl import pdl_acquire, pdl_launch_dependents, pdl_wait
from spanwise._kernels.scores import Scoring
from spanwise._kernels.split_kv.lists import Schedule
from spanwise._kernels.split_kv.partials import Outputs, Partials
from spanwise._kernels.split_kv.ranges import SCAN
from spanwise._runtime.triton_private import gl, gluon
from spanwise.paged._hopper._few_queries import FEW_ROWS, attend_few
from spanwise.paged._hopper._load_fp8 import load_fp8
from spanwise.paged._hopper._load_gather import load_gather
from spanwise.paged._hopper._many_queries import attend_many
from spanwise.paged._hopper._queries import Queries, allocate_queries
from spanwise.paged._hopper._shared import (
    RUN,
    Shared,
    Work,
    allocate_shared,
    allocate_tiles,
    in_elements,
    tile_words,
)
from spanwise.paged._job import open_cursor, open_job, unspecialized

_STRIDES = [f"{name}_{axis}" for name in "qkv" for axis in ("outer", "token", "head")]


@gluon.jit
def _gather(
    shared: Shared,
    queries: Queries,
    work: Work,
    k_cache: gl.tensor,
    v_cache: gl.tensor,
    strides: gl.tuple,
    raw: gl.tuple,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
) -> None:
    """`raw` has the tiles from which FP8 is converted, or is empty."""
    keys, values = in_elements(k_cache, strides[:3]), in_elements(v_cache, strides[3:])
    if len(raw):
        load_fp8(shared, queries, work, keys, values, raw[0], raw[1], DIM, V_DIM)
    else:
        BYTES: gl.constexpr = k_cache.dtype.element_ty.primitive_bitwidth // 8
        load_gather(shared, queries, work, keys, values, DIM * BYTES // 2, V_DIM * BYTES // 2)


@gluon.jit(**unspecialized(*_STRIDES, "is_beside"))
def attend_kernel(
    q: gl.tensor,
    k_cache: gl.tensor,
    v_cache: gl.tensor,
    q_outer: gl.int64,
    q_token: gl.int64,
    q_head: gl.int64,
    k_outer: gl.int64,
    k_token: gl.int64,
    k_head: gl.int64,
    v_outer: gl.int64,
    v_token: gl.int64,
    v_head: gl.int64,
    table: gl.tensor,
    draft_mask: gl.tensor,
    k_scale: gl.tensor,
    v_scale: gl.tensor,
    k_scale_stride: gl.int64,
    v_scale_stride: gl.int64,
    v_factor: gl.float32,
    scoring: Scoring,
    schedule: Schedule,
    outputs: Outputs,
    partials: Partials,
    tokens: gl.int32,
    heads: gl.int32,
    row_count: gl.int32,
    max_partials: gl.int32,
    metadata_offset: gl.int32,
    sequences: gl.int32,
    ctas: gl.int32,
    is_listed: gl.int32,
    kv_heads: gl.int32,
    draft_stride: gl.int64,
    causal: gl.int32,
    window: gl.int32,
    draft_size: gl.int32,
    pages: gl.int32,
    page_size: gl.int32,
    table_width: gl.int32,
    rank: gl.int32,
    world_size: gl.int32,
    interleave: gl.int32,
    is_beside: gl.int32,
    ROWS: gl.constexpr,
    KEYS: gl.constexpr,
    SLOTS: gl.constexpr,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
) -> None:
    """Strides are in units of 16 bytes. The rest is as in the portable kernel.

    A launch that `is_beside` the one before it does not wait for it, and so runs on the SMs that it leaves idle.
    """
    IS_CONVERTED: gl.constexpr = ROWS != FEW_ROWS and k_cache.dtype.element_ty == gl.uint8
    splitting = (tokens, heads, row_count, max_partials, metadata_offset, sequences, ctas)
    seeing = (causal, window, draft_size, pages, page_size, table_width, rank, world_size, interleave)
    job = open_job(schedule, splitting, is_listed, kv_heads, draft_stride, seeing, ROWS)
    strides, queries = (k_outer, k_token, k_head, v_outer, v_token, v_head), in_elements(q, (q_outer, q_token, q_head))
    if ROWS == FEW_ROWS:
        DTYPE: gl.constexpr = gl.uint16 if k_cache.dtype.element_ty == gl.uint8 else q.dtype.element_ty
        shared = allocate_shared(SLOTS, KEYS, gl.num_warps(), DIM, V_DIM, DTYPE, 1)
    else:
        shared = allocate_shared(
            SLOTS, KEYS, KEYS // RUN, DIM, V_DIM, gl.float16 if IS_CONVERTED else q.dtype.element_ty, WORKERS
        )
        held = allocate_queries(ROWS, DIM, q.dtype.element_ty)
    if IS_CONVERTED:
        raw_k = allocate_tiles(1, KEYS, tile_words(DIM, 1), gl.uint16).index(0)
        raw: gl.tuple = (raw_k, allocate_tiles(1, KEYS, tile_words(V_DIM, 1), gl.uint16).index(0))
    else:
        raw = ()
    if is_beside == 0:
        pdl_wait()
    else:
        pdl_acquire()
    pdl_launch_dependents()
    cursor = open_cursor(job, gl.arange(0, SCAN, gl.BlockedLayout([SCAN // 32], [32], [gl.num_warps()], [0])), KEYS)
    k_factor = factor_of(k_scale, k_scale_stride, job.kv_head, gl.to_tensor(1.0))
    v_factor = factor_of(v_scale, v_scale_stride, job.kv_head, v_factor)
    work = Work(job, cursor, table, queries, k_factor, v_factor, outputs.out, outputs.lse, partials)

    # A tuple that holds None or a constant cannot be named, or nested in these, under Triton 3.6.
    if ROWS == FEW_ROWS:
        gl.warp_specialize(
            [
                (attend_few, (shared, work, draft_mask, outputs.sinks, scoring, DIM, V_DIM)),
                (_gather, (shared, None, work, k_cache, v_cache, strides, raw, DIM, V_DIM)),
            ],
            [4],
            [56],
        )
    else:
        gl.warp_specialize(
            [
                (attend_many, (shared, held, work, draft_mask, outputs.sinks, scoring, V_DIM, IS_CONVERTED, 0)),
                (attend_many, (shared, held, work, draft_mask, outputs.sinks, scoring, V_DIM, IS_CONVERTED, 1)),
                (_gather, (shared, held, work, k_cache, v_cache, strides, raw, DIM, V_DIM)),
            ],
            [4, 4],
            [232, 40],
        )
    # So that whatever waits for this launch has waited for the one beside it too.
    if gl.program_id(0) == gl.num_programs(0) - 1:
        pdl_wait()
