"""The Hopper attention kernel. It is warp-specialised: one loader feeds the workers for few queries, or for many."""

from spanwise._kernels.blocks import padded_dim
from spanwise._kernels.hopper.pipeline import WORKERS, open_pipeline
from spanwise._kernels.pdl import pdl_wait
from spanwise._kernels.scores import Scoring
from spanwise._kernels.split_kv.partials import Outputs, Partials
from spanwise._kernels.split_kv.ranges import SCAN
from spanwise._runtime.triton_private import gl, gluon
from spanwise.paged._fp8 import factor_of
from spanwise.paged._hopper._few_queries import FEW_ROWS, attend_few
from spanwise.paged._hopper._loader import Queries, Shared, in_elements, load
from spanwise.paged._hopper._many_queries import attend_many
from spanwise.paged._job import open_cursor, open_job, unspecialized
from spanwise.paged._schedule import Schedule

_STRIDES = [f"{name}_{axis}" for name in "qkv" for axis in ("outer", "token", "head")]
_WORKER_REGISTERS, _LOADER_REGISTERS = gl.constexpr(232), gl.constexpr(40)


@gluon.constexpr_function
def tile_words(dim: int, element_bytes: int) -> int:
    """The 16-bit words of a token in shared memory. Those past its own are zeros."""
    return max(padded_dim(dim), 64) * element_bytes // 2


@gluon.constexpr_function
def _swizzled(words: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(2 * words, 128), 16, 2)


@gluon.jit
def _tiles(
    SLOTS: gl.constexpr, KEYS: gl.constexpr, WORDS: gl.constexpr, like: gl.tensor
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(like.dtype.element_ty, [SLOTS, KEYS, WORDS], _swizzled(WORDS))


@gluon.jit(**unspecialized(*_STRIDES))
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
    ROWS: gl.constexpr,
    KEYS: gl.constexpr,
    SLOTS: gl.constexpr,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
) -> None:
    """Strides are in units of 16 bytes. The other arguments are as in the portable kernel."""
    IS_FEW: gl.constexpr = ROWS == FEW_ROWS
    BYTES: gl.constexpr = k_cache.dtype.element_ty.primitive_bitwidth // 8
    WORDS: gl.constexpr = DIM * BYTES // 2
    V_WORDS: gl.constexpr = V_DIM * BYTES // 2
    READERS: gl.constexpr = 1 if IS_FEW else WORKERS
    RUNS: gl.constexpr = gl.num_warps() if IS_FEW else KEYS // 32
    splitting = (tokens, heads, row_count, max_partials, metadata_offset, sequences, ctas, kv_heads, draft_stride)
    seeing = (causal, window, draft_size, pages, page_size, table_width, rank, world_size, interleave)
    job = open_job(schedule, splitting, seeing, ROWS)
    queries, keys = in_elements(q, (q_outer, q_token, q_head)), in_elements(k_cache, (k_outer, k_token, k_head))
    values = in_elements(v_cache, (v_outer, v_token, v_head))
    shared = Shared(
        open_pipeline(SLOTS, READERS),
        open_pipeline(SLOTS, READERS),
        _tiles(SLOTS, KEYS, tile_words(DIM, BYTES), keys.data),
        _tiles(SLOTS, KEYS, tile_words(V_DIM, BYTES), values.data),
        gl.allocate_shared_memory(gl.int32, [SLOTS, RUNS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    if not IS_FEW:
        held = Queries(open_pipeline(1), _tiles(1, ROWS, tile_words(DIM, 2), q).index(0))
    pdl_wait()
    cursor = open_cursor(job, gl.arange(0, SCAN, gl.BlockedLayout([SCAN // 32], [32], [gl.num_warps()], [0])), KEYS)
    out, lse = outputs.out, outputs.lse

    # A tuple that holds None or a constant cannot be named, or nested in these, under Triton 3.6.
    if IS_FEW:
        k_factor = factor_of(k_scale, k_scale_stride, job.kv_head, gl.to_tensor(1.0))
        v_factor = factor_of(v_scale, v_scale_stride, job.kv_head, v_factor)
        gl.warp_specialize(
            [
                (
                    attend_few,
                    (
                        shared,
                        job,
                        cursor,
                        queries,
                        draft_mask,
                        scoring,
                        k_factor,
                        v_factor,
                        out,
                        lse,
                        outputs.sinks,
                        partials,
                        DIM,
                        V_DIM,
                    ),
                ),
                (load, (shared, None, job, cursor, table, queries, keys, values, WORDS, V_WORDS)),
            ],
            [4],
            [56],
        )
    else:
        HOLDS_Q: gl.constexpr = DIM <= 128 and V_DIM <= 128
        gl.warp_specialize(
            [
                (
                    attend_many,
                    (
                        shared,
                        held,
                        job,
                        cursor,
                        draft_mask,
                        scoring,
                        out,
                        lse,
                        outputs.sinks,
                        partials,
                        V_DIM,
                        0,
                        HOLDS_Q,
                    ),
                ),
                (
                    attend_many,
                    (
                        shared,
                        held,
                        job,
                        cursor,
                        draft_mask,
                        scoring,
                        out,
                        lse,
                        outputs.sinks,
                        partials,
                        V_DIM,
                        1,
                        HOLDS_Q,
                    ),
                ),
                (load, (shared, held, job, cursor, table, queries, keys, values, WORDS, V_WORDS)),
            ],
            [4, 4],
            [_WORKER_REGISTERS, _LOADER_REGISTERS],
        )
