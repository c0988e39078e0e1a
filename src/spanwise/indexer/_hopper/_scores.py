"""The scores of a chunk's columns, warp-specialised. A loader streams key tiles, and each worker has its own tokens.

While one worker sums its products over the heads, the other's products run.
"""

from typing import NamedTuple

from torch import Tensor

from spanwise._kernels.blocks import padded_dim
from spanwise._kernels.hopper.pipeline import (
    LAUNCH_REGISTERS,
    LOADER_REGISTERS,
    WORKER_REGISTERS,
    Pipeline,
    open_pipeline,
)
from spanwise._kernels.hopper.tma import allocate_tiles, describe, load_tile, readable
from spanwise._kernels.hopper.wgmma import PART, only_tile
from spanwise._runtime.launcher import Launcher
from spanwise._runtime.triton_private import (
    barrier,
    fence_async_shared,
    gl,
    gluon,
    tensor_descriptor,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from spanwise.indexer._triton import _scores as portable
from spanwise.indexer._triton._columns import Columns, pages_of, relu
from spanwise.masks._plan_reader import TILE
from spanwise.platform._target import Target

DIM = gl.constexpr(128)
_WORKERS, _WIDTH = 2, 256
"""A worker's products have a column for each head of each of its tokens."""
_CTAS_PER_SM = 4


class _Job(NamedTuple):
    row: gl.tensor
    """The CTA's first."""
    rows: gl.tensor
    """From there to the end of its batch entry."""
    start: gl.tensor
    stop: gl.tensor
    """Places in the band's table."""
    heads: gl.tensor
    k_len: gl.tensor
    pitch: gl.tensor


@gluon.jit
def _load(
    pipeline: Pipeline,
    ring: gl.shared_memory_descriptor,
    job: _Job,
    k: tensor_descriptor,
    entry: gl.tensor,
    tiles: gl.tensor,
) -> None:
    tile = gl.load(tiles + job.start)
    for turn in range(0, 2 * (job.stop - job.start), 2):
        place = job.start + turn // 2 + 1
        following = gl.load(tiles + place, place < job.stop, 0)
        for half in gl.static_range(2):
            first = tile * TILE + half * PART
            landed = pipeline.send(turn + half, (first,), PART * DIM * ring.dtype.primitive_bitwidth // 8)
            load_tile(k, entry, 0, first, landed, ring.index(pipeline.slot(turn + half)))
        tile = following


@gluon.jit
def _store_queries(
    to: gl.shared_memory_descriptor, job: _Job, first: gl.tensor, q: gl.tensor, strides: gl.tuple, HEADS: gl.constexpr
) -> None:
    """The strides are in units of 16 bytes."""
    UNIT: gl.constexpr = 128 // to.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, UNIT], [4, 8], [4, 1], [1, 0])
    columns = gl.arange(0, to.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    token, head = first + columns // HEADS, columns % HEADS
    at = q + ((job.row + token) * strides[0] + head * strides[1]) * UNIT
    exists = (token < job.rows) & (head < job.heads)
    to.store(gl.load(at + gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT))[None, :], exists, 0.0))
    fence_async_shared()
    barrier()


@gluon.constexpr_function
def _trading(bit: int) -> str:
    return f"""{{
        .reg .pred is_second; .reg .b32 lane; .reg .f32 kept, sent;
        mov.u32 lane, %laneid; and.b32 lane, lane, {bit}; setp.ne.b32 is_second, lane, 0;
        selp.f32 kept, $2, $1, is_second; selp.f32 sent, $1, $2, is_second;
        shfl.sync.bfly.b32 sent, sent, {bit}, 31, -1; add.f32 $0, kept, sent;
    }}"""


@gluon.jit
def _sum_heads(terms: gl.tensor, TOKENS: gl.constexpr) -> gl.tensor:
    """[keys, tokens / 4, 4 lanes]. Two lanes trade partial sums so that each ends with other tokens' whole ones."""
    PAIRS: gl.constexpr = terms.shape[1] // TOKENS // 8
    sums = gl.sum(
        terms.reshape(PART, TOKENS, PAIRS, 4, 2).permute(0, 1, 3, 2, 4).reshape(PART, TOKENS, 4, 2 * PAIRS), 3
    )
    for bit in gl.static_range(1, 3):
        pair = (
            sums.reshape(PART, sums.shape[1] // 2, 2, 4).permute(0, 1, 3, 2).split() if bit < TOKENS else (sums, sums)
        )
        sums = gl.inline_asm_elementwise(_trading(bit), "=f,f,f", pair, gl.float32, is_pure=False, pack=1)
    return sums


@gluon.jit
def _places(sums: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """(keys, tokens) of what `_sum_heads` returned."""
    LAYOUT: gl.constexpr = sums.type.layout
    keys = gl.arange(0, PART, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    fours = gl.arange(0, sums.shape[1], gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    return keys, 4 * fours + gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@gluon.jit
def _work(
    pipeline: Pipeline,
    ring: gl.shared_memory_descriptor,
    queries: gl.shared_memory_descriptor,
    job: _Job,
    worker: gl.tensor,
    q: gl.tensor,
    strides: gl.tuple,
    weights: gl.tensor,
    k_scale: gl.tensor,
    scores: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = queries.shape[1]
    TOKENS: gl.constexpr = WIDTH // HEADS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 256 // ring.dtype.primitive_bitwidth])
    first, columns = worker * TOKENS, gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS))
    token, head = first + columns // HEADS, columns % HEADS
    at = weights + ((job.row + token).to(gl.int64) * job.heads + head)
    factors = gl.load(at, (token < job.rows) & (head < job.heads), 0.0)[None, :]
    _store_queries(queries.index(worker), job, first, q, strides, HEADS)

    unused = gl.zeros([PART, WIDTH], gl.float32, SUMS)
    keys, offsets = _places(_sum_heads(unused, TOKENS))
    exists = (offsets < TOKENS) & (first + offsets < job.rows)
    scores += (job.row + first + offsets).to(gl.int64) * job.pitch + (job.start * TILE + keys)
    for turn in range(2 * (job.stop - job.start)):
        slot = pipeline.take(turn)
        right = only_tile(queries, turn, worker).permute((1, 0))
        pending = warpgroup_mma(ring.index(slot), right, unused, use_acc=False, is_async=True)
        if k_scale is not None:
            own = pipeline.metadata(slot, 0) + keys
            scales = gl.load(k_scale + own, own < job.k_len, 0.0)
        products = warpgroup_mma_wait(0, deps=[pending])
        pipeline.release(slot)
        sums = _sum_heads(relu(products) * factors, TOKENS)
        # Adding 0 turns -0 into 0, and this GPU's arithmetic gives every NaN the bits that the top-k expects.
        sums = (sums if k_scale is None else sums * scales) + 0.0
        gl.store(scores + turn * PART, sums.to(gl.int32, bitcast=True), exists)


@gluon.jit(
    do_not_specialize=["tokens", "band", "table_width", "q_row", "q_head", "k_len", "heads", "splits"],
    do_not_specialize_on_alignment=["weights", "k_scale"],
)
def scores_kernel(
    scores: gl.tensor,
    counts: gl.tensor,
    table: gl.tensor,
    pitch: gl.int32,
    tokens: gl.int32,
    band: gl.int32,
    table_width: gl.int32,
    q: gl.tensor,
    q_row: gl.int64,
    q_head: gl.int64,
    weights: gl.tensor,
    k: tensor_descriptor,
    k_scale: gl.tensor,
    k_len: gl.int32,
    heads: gl.int32,
    splits: gl.int32,
    HEADS: gl.constexpr,
    WORKERS: gl.constexpr,
    WIDTH: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """The CTAs are as in the portable kernel. Keys past the end score as zeros, and the mask then hides them."""
    TOKENS: gl.constexpr = WORKERS * WIDTH // HEADS
    cta, groups = gl.num_programs(0) - 1 - gl.program_id(0), gl.cdiv(tokens, TOKENS)
    entry, token = cta // splits // groups, cta // splits % groups * TOKENS
    row = entry * tokens + token
    count = gl.load(counts + row) // TILE
    start = cta % splits * gl.cdiv(count, splits)
    job = _Job(row, tokens - token, start, gl.minimum(start + gl.cdiv(count, splits), count), heads, k_len, pitch)
    if start >= count:
        return
    pipeline, ring = open_pipeline(SLOTS, WORKERS), allocate_tiles(SLOTS, k)
    queries = gl.allocate_shared_memory(k.dtype, [WORKERS, WIDTH, DIM], ring.layout)
    fence_async_shared()
    if k_scale is not None:
        k_scale += entry.to(gl.int64) * k_len
    strides, tiles = (q_row, q_head), pages_of(table, row, tokens, band, table_width)
    if WORKERS == 2:
        gl.warp_specialize(
            [
                (_work, (pipeline, ring, queries, job, gl.to_tensor(0), q, strides, weights, k_scale, scores, HEADS)),
                (_work, (pipeline, ring, queries, job, gl.to_tensor(1), q, strides, weights, k_scale, scores, HEADS)),
                (_load, (pipeline, ring, job, k, entry, tiles)),
            ],
            [4, 1],
            [WORKER_REGISTERS, LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_work, (pipeline, ring, queries, job, gl.to_tensor(0), q, strides, weights, k_scale, scores, HEADS)),
                (_work, (pipeline, ring, queries, job, gl.to_tensor(1), q, strides, weights, k_scale, scores, HEADS)),
                (_work, (pipeline, ring, queries, job, gl.to_tensor(2), q, strides, weights, k_scale, scores, HEADS)),
                (_work, (pipeline, ring, queries, job, gl.to_tensor(3), q, strides, weights, k_scale, scores, HEADS)),
                (_load, (pipeline, ring, job, k, entry, tiles)),
            ],
            [4, 4, 4, 1],
            [112, 112, 112, LOADER_REGISTERS],
        )


_launch = Launcher(scores_kernel)


def score(target: Target, columns: Columns, q: Tensor, weights: Tensor, keys: portable.Keys) -> None:
    """The portable kernel serves a cache, which it reads at the memory's speed, and keys that must be widened."""
    (k, k_scale), (rows, heads, _) = keys, q.shape
    if columns.page_size is not None or k.dtype != q.dtype:
        return portable.score(target, columns, q, weights, keys)
    q, tokens = readable(q), _WORKERS * _WIDTH // padded_dim(heads)
    ctas = rows // columns.tokens * -(-columns.tokens // tokens)
    splits = portable.count_splits(target, ctas, columns.pitch, _CTAS_PER_SM)
    _launch(
        (ctas * splits,),
        *(*columns[:-1], q, *(stride * q.itemsize // 16 for stride in q.stride()[:2]), weights),
        *(describe(readable(k[:, :, None]), PART.value, DIM.value), None if k_scale is None else k_scale.contiguous()),
        *(k.shape[1], heads, splits, padded_dim(heads), _WORKERS, _WIDTH, 4),
        maxnreg=LAUNCH_REGISTERS if _WORKERS == 2 else 96,
    )
