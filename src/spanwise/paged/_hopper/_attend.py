"""The Hopper attention kernel. It is warp-specialised: a loader runs ahead of the workers, across their tasks."""

from spanwise._kernels.hopper.pipeline import WORKERS, barriers, open_one_way
from spanwise._kernels.pdl import pdl_acquire, pdl_launch_dependents, pdl_wait
from spanwise._kernels.scores import Scoring
from spanwise._kernels.split_kv.lists import Schedule
from spanwise._kernels.split_kv.partials import Outputs, Partials
from spanwise._runtime.triton_private import fence_async_shared, gl, gluon
from spanwise.paged._hopper._few_queries import FEW_ROWS, attend_few
from spanwise.paged._hopper._load_fp8 import load_fp8
from spanwise.paged._hopper._load_gather import gather_few, gather_many
from spanwise.paged._hopper._load_tma import load_keys, load_values, walk_queue
from spanwise.paged._hopper._many_queries import attend_many
from spanwise.paged._hopper._orders import allocate_orders
from spanwise.paged._hopper._shared import (
    RUN,
    Work,
    allocate_shared,
    in_elements,
    scan_offsets,
)
from spanwise.paged._job import open_job, split_item, unspecialized

_STRIDES = [f"{name}_{axis}" for name in "qkv" for axis in ("outer", "token", "head")]
_WORKER_REGISTERS, _LOADER_REGISTERS = gl.constexpr(232), gl.constexpr(40)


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
    BY_TMA: gl.constexpr,
) -> None:
    """Strides are in units of 16 bytes. The rest is as in the portable kernel.

    BY_TMA, the caches are descriptors, and their outer strides are `atoms_per_page`.

    A launch that `is_beside` the one before it does not wait for it, and so runs on the SMs that it leaves idle.
    """
    IS_FP8: gl.constexpr = not BY_TMA and k_cache.dtype.element_ty == gl.uint8
    DTYPE: gl.constexpr = q.dtype.element_ty
    splitting = (tokens, heads, row_count, max_partials, metadata_offset, sequences, ctas)
    seeing = (causal, window, draft_size, pages, page_size, table_width, rank, world_size, interleave)
    job = open_job(schedule, splitting, is_listed, kv_heads, draft_stride, seeing, ROWS)
    queries, out, lse = in_elements(q, (q_outer, q_token, q_head)), outputs.out, outputs.lse
    work = Work(job, table, queries, k_scale_stride, v_scale_stride, v_factor, out, lse, partials)
    if ROWS == FEW_ROWS:
        shared = allocate_shared(SLOTS, KEYS, gl.num_warps(), DIM, V_DIM, gl.uint16 if IS_FP8 else DTYPE, 1, False)
    else:
        shared = allocate_shared(SLOTS, KEYS, KEYS // RUN, DIM, V_DIM, gl.float16 if IS_FP8 else DTYPE, WORKERS, BY_TMA)
        orders = allocate_orders(ROWS, DIM, DTYPE)
    if BY_TMA:
        due, landed = open_one_way(1), barriers(1, 1).index(0)
        fence_async_shared()
    else:
        keys = in_elements(k_cache, (k_outer, k_token, k_head))
        values = in_elements(v_cache, (v_outer, v_token, v_head))
    if is_beside == 0:
        pdl_wait()
    else:
        pdl_acquire()
    pdl_launch_dependents()

    # A tuple that holds None or a constant cannot be named, or nested in these, under Triton 3.6.
    if ROWS == FEW_ROWS:
        item, kv_range = split_item(job, gl.program_id(0), scan_offsets(), ROWS, KEYS)
        PACKED: gl.constexpr = 2 if IS_FP8 else 1
        gl.warp_specialize(
            [
                (
                    attend_few,
                    (shared, work, item, kv_range, k_scale, v_scale, draft_mask, outputs.sinks, scoring, DIM, V_DIM),
                ),
                (gather_few, (shared, work, item, kv_range, keys, values, DIM // PACKED, V_DIM // PACKED)),
            ],
            [4],
            [56],
        )
    elif BY_TMA:
        gl.warp_specialize(
            [
                (attend_many, (shared, orders, work, None, None, draft_mask, outputs.sinks, scoring, V_DIM, False, 0)),
                (attend_many, (shared, orders, work, None, None, draft_mask, outputs.sinks, scoring, V_DIM, False, 1)),
                (walk_queue, (orders, due, work, KEYS, DIM)),
                (load_keys, (shared, orders, due, work, k_cache, k_outer.to(gl.int32))),
                (load_values, (shared, orders, landed, work, v_cache, v_outer.to(gl.int32))),
            ],
            [4, 2, 1, 1],
            [_WORKER_REGISTERS, _LOADER_REGISTERS, _LOADER_REGISTERS, _LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (
                    attend_many,
                    (shared, orders, work, k_scale, v_scale, draft_mask, outputs.sinks, scoring, V_DIM, IS_FP8, 0),
                ),
                (
                    attend_many,
                    (shared, orders, work, k_scale, v_scale, draft_mask, outputs.sinks, scoring, V_DIM, IS_FP8, 1),
                ),
                (load_fp8 if IS_FP8 else gather_many, (shared, orders, work, keys, values, DIM, V_DIM)),
            ],
            [4, 4],
            [_WORKER_REGISTERS, _LOADER_REGISTERS],
        )
    # So that whatever waits for this launch has waited for the one beside it too.
    if gl.program_id(0) == gl.num_programs(0) - 1:
        pdl_wait()
