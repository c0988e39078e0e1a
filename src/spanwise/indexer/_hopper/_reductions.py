"""The portable `_reductions.py`, warp-specialised. L2 sets the pace, so the aim is to keep many gathers in flight.

q takes most of the shared memory, so the keys come through a ring of small slots, each 64 channels of 64 keys.
"""

from typing import NamedTuple

from torch import Tensor

from spanwise._kernels.blocks import padded_dim
from spanwise._kernels.hopper.gather import copy_tokens, count_tokens
from spanwise._kernels.hopper.pipeline import Pipeline, open_pipeline
from spanwise._kernels.hopper.tma import readable
from spanwise._kernels.hopper.wgmma import PART, accumulator, only_tile, zeros
from spanwise._kernels.softmax import INF, LOG2E
from spanwise._runtime.launcher import Launcher
from spanwise._runtime.triton_private import (
    async_copy,
    barrier,
    copy_async,
    fence_async_shared,
    gl,
    gluon,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from spanwise._selections.lists import Lists
from spanwise.indexer._triton._reductions import Reduction, add_to_lse, load_factors, lse_of, new_result, terms_of
from spanwise.platform._target import Target

_CHANNELS = gl.constexpr(64)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
_LOADER_REGISTERS = gl.constexpr(40)


class _Shared(NamedTuple):
    pipeline: Pipeline
    ring: gl.shared_memory_descriptor
    queries: gl.shared_memory_descriptor
    """[parts of the channels, heads, channels]."""


@gluon.jit
def _load(shared: _Shared, k: gl.tensor, k_stride: gl.tensor, slots: gl.tensor, count: gl.tensor) -> None:
    PARTS: gl.constexpr = shared.queries.shape[0]
    keys, turn = count_tokens(PART, 16), 0
    listed = gl.load(slots + keys, keys < count, -1)
    for first in range(PART, count + PART, PART):
        tokens, exists = k + listed * k_stride * 8, listed >= 0
        listed = gl.load(slots + first + keys, keys < count - first, -1)
        for part in gl.static_range(PARTS):
            slot = shared.pipeline.reserve(turn)
            copy_tokens(shared.ring.index(slot), tokens + part * _CHANNELS, exists)
            shared.pipeline.post(slot, IS_COPYING=True)
            turn += 1


@gluon.jit
def _load_queries(to: gl.shared_memory_descriptor, q: gl.tensor, q_head: gl.tensor, heads: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    own = gl.arange(0, to.shape[1], gl.SliceLayout(1, LAYOUT))[:, None]
    at = q + own * q_head * 8 + gl.arange(0, _CHANNELS, gl.SliceLayout(0, LAYOUT))[None, :]
    PARTS: gl.constexpr = to.shape[0]
    for part in gl.static_range(PARTS):
        copy_async(to.index(part), at + part * _CHANNELS, own < heads)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    barrier()


@gluon.jit
def _multiply(shared: _Shared, step: gl.tensor, BY_HEAD: gl.constexpr) -> gl.tensor:
    """A tile's products: [heads, keys], or [keys, heads]. Either way, the axis to reduce lies within four lanes."""
    PARTS: gl.constexpr = shared.queries.shape[0]
    products, slot = zeros(shared.queries.shape[1]), 0
    for part in gl.static_range(PARTS):
        earlier, slot = slot, shared.pipeline.take(step * PARTS + part)
        fence_async_shared()
        keys, queries = shared.ring.index(slot), only_tile(shared.queries, step, part)
        if BY_HEAD:
            products = warpgroup_mma(queries, keys.permute((1, 0)), products, use_acc=part > 0, is_async=True)
        else:
            products = warpgroup_mma(keys, queries.permute((1, 0)), products, use_acc=part > 0, is_async=True)
        if part > 0:
            products = warpgroup_mma_wait(1, deps=[products])
            shared.pipeline.release(earlier)
    products = warpgroup_mma_wait(0, deps=[products])
    shared.pipeline.release(slot)
    return products


@gluon.jit
def _work(
    shared: _Shared,
    q: gl.tensor,
    q_head: gl.tensor,
    heads: gl.tensor,
    count: gl.tensor,
    factors: gl.tensor,
    out: gl.tensor,
    scale: gl.tensor,
    REDUCTION: gl.constexpr,
    IS_PADDED: gl.constexpr,
) -> None:
    """`heads` counts from the CTA's first."""
    HEADS: gl.constexpr = shared.queries.shape[1]
    rows = gl.arange(0, PART, gl.SliceLayout(1, accumulator(HEADS)))
    columns = gl.arange(0, HEADS, gl.SliceLayout(0, accumulator(HEADS)))
    if REDUCTION == "lse":
        _load_queries(shared.queries, q, q_head, heads)
        row_max, row_sum = gl.full([PART], -INF, gl.float32, rows.type.layout), rows.to(gl.float32) * 0
        for step in range(gl.cdiv(count, PART)):
            scores = _multiply(shared, step, True) * (scale * LOG2E)
            scores = gl.where((columns < count - step * PART)[None, :], scores, -INF)
            row_max, row_sum = add_to_lse(row_max, row_sum, scores)
        gl.store(out + rows, lse_of(row_max, row_sum), rows < heads)
    else:
        by_head = load_factors(factors + columns, columns < heads, REDUCTION)[None, :]
        _load_queries(shared.queries, q, q_head, heads)
        for step in range(gl.cdiv(count, PART)):
            products = _multiply(shared, step, False)
            sums = gl.sum(terms_of(products, by_head, (columns < heads)[None, :], scale, REDUCTION, IS_PADDED), 1)
            gl.store(out + step * PART + rows, sums, rows < count - step * PART)


@gluon.jit(
    do_not_specialize=["q_row", "q_head", "k_stride", "heads", "width"], do_not_specialize_on_alignment=["factors"]
)
def reduce_kernel(
    q: gl.tensor,
    k: gl.tensor,
    q_row: gl.int64,
    q_head: gl.int64,
    k_stride: gl.int64,
    slots: gl.tensor,
    counts: gl.tensor,
    factors: gl.tensor,
    out: gl.tensor,
    scale: gl.float32,
    heads: gl.int32,
    width: gl.int32,
    DIM: gl.constexpr,
    HEADS: gl.constexpr,
    SLOTS: gl.constexpr,
    REDUCTION: gl.constexpr,
    IS_PADDED: gl.constexpr,
) -> None:
    """Strides are in units of 16 bytes."""
    cta, blocks = gl.program_id(0), gl.cdiv(heads, HEADS)
    row, head = (cta // blocks).to(gl.int64), cta % blocks * HEADS
    ring = gl.allocate_shared_memory(q.dtype.element_ty, [SLOTS, PART, _CHANNELS], _SWIZZLED)
    queries = gl.allocate_shared_memory(q.dtype.element_ty, [DIM // _CHANNELS, HEADS, _CHANNELS], _SWIZZLED)
    shared, count = _Shared(open_pipeline(SLOTS, READERS=1), ring, queries), gl.load(counts + row)
    q += (row * q_row + head * q_head) * 8
    if REDUCTION == "lse":
        out += row * heads + head
    else:
        factors += row * heads + head
        out += cta.to(gl.int64) * width
    gl.warp_specialize(
        [
            (_work, (shared, q, q_head, heads - head, count, factors, out, scale, REDUCTION, IS_PADDED)),
            (_load, (shared, k, k_stride, slots + row * width, count)),
        ],
        [4],
        [_LOADER_REGISTERS],
    )


_launch = Launcher(reduce_kernel)


def _blocks(reduction: Reduction, heads: int, dim: int) -> tuple[int, int, int]:
    """(heads, slots, registers). They leave room for two CTAs on an SM, or with the indexer's small q for three."""
    block = PART.value if reduction == "lse" else min(padded_dim(heads), PART.value)
    return (block, 6, 80) if reduction == "score" else (block, 5, 128)


def reduce(
    target: Target, reduction: Reduction, q: Tensor, k: Tensor, lists: Lists, factors: Tensor | None, scale: float
) -> Tensor:
    q, k, (rows, heads, dim) = readable(q), readable(k), q.shape
    block, slots, registers = _blocks(reduction, heads, dim)
    blocks = -(-heads // block)
    out = new_result(q, lists, blocks, reduction)
    _launch(
        (rows * blocks,),
        *(q, k, *(stride // 8 for stride in (*q.stride()[:2], k.stride(0))), *lists, factors, out, scale),
        *(heads, lists.slots.shape[2], dim, block, slots, reduction, reduction != "lse" and heads % block > 0),
        maxnreg=registers,
    )
    return out
