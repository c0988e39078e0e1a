"""The scores of a chunk's columns, warp-specialised: a loader streams key tiles to the workers.

While one worker sums its products over the heads, the others' products run. Each has tokens of its own, and all read
every tile. A cache's step has few tokens, so there all have the same ones, and they take the tiles in turn.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from spanwise._kernels.blocks import has_aligned_rows, padded_dim
from spanwise._kernels.hopper.pipeline import LOADER_REGISTERS, Pipeline, open_pipeline
from spanwise._kernels.hopper.tma import allocate_tiles, describe, load_tile, readable
from spanwise._kernels.hopper.wgmma import PART, only_tile
from spanwise._kernels.pdl import pdl_launch_dependents
from spanwise._runtime.launcher import Launcher, Tiled, build_once
from spanwise._runtime.triton_private import (
    barrier,
    fence_async_shared,
    gl,
    gluon,
    tensor_descriptor,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from spanwise.indexer._hopper._head_sums import add_lanes, add_own, places_of
from spanwise.indexer._triton import _scores as portable
from spanwise.indexer._triton._columns import (
    COLUMN_ARGUMENTS,
    HIDDEN,
    Columns,
    clamped,
    ordinals_of,
    pages_of,
    relu,
    size_of,
)
from spanwise.platform._target import Target

DIM = gl.constexpr(128)
_WORKER_REGISTERS = gl.constexpr(112)


class _Blocks(NamedTuple):
    workers: int
    width: int
    """Of a worker's products: a column for each head of each of its tokens."""
    slots: int
    """A multiple of the workers, so that those who take turns share no slot."""
    registers: int
    """Of each thread, at the launch."""
    ctas_per_sm: int
    """The grid's, where the keys can be split that finely."""


_FOR_KEYS = _Blocks(4, 128, 4, 96, 4)
_FOR_A_FEW_TOKENS = _Blocks(4, 128, 16, 96, 4)
_FOR_ONE_TOKEN = _Blocks(1, 64, 5, 64, 16)
"""Four such CTAs share an SM, which hides each one's start."""


class _Job(NamedTuple):
    row: gl.tensor
    """The CTA's first."""
    rows: gl.tensor
    """From there to the end of its batch entry."""
    start: gl.tensor
    steps: gl.tensor
    """Both count PART columns."""
    heads: gl.tensor
    pitch: gl.tensor
    q: gl.tensor
    q_row: gl.tensor
    q_head: gl.tensor
    """In units of 16 bytes."""
    weights: gl.tensor
    counts: gl.tensor
    ordinals: gl.tensor


class _Shared(NamedTuple):
    pipeline: Pipeline
    """Its metadata is whether the keys' page exists."""
    keys: gl.shared_memory_descriptor
    scales: gl.tuple
    """One, or none."""
    queries: gl.shared_memory_descriptor
    """[workers, width, dim]."""


@gluon.jit
def _load(
    shared: _Shared,
    job: _Job,
    k: tensor_descriptor,
    k_scale: tensor_descriptor,
    entry: gl.tensor,
    pages: gl.tensor,
    page_size: gl.tensor,
) -> None:
    BYTES: gl.constexpr = PART * (DIM * shared.keys.dtype.primitive_bitwidth // 8 + 4 * len(shared.scales))
    size = size_of(page_size)
    pages, offset = pages + job.start * PART // size, job.start * PART % size
    page = gl.load(pages)
    for turn in range(job.steps):
        is_last = offset + PART == size
        pages += is_last.to(gl.int32)
        following = gl.load(pages, turn + 1 < job.steps, 0)
        if page_size is None:
            outer, first, exists = entry, page * size + offset, 1
        else:
            outer, first, exists = page, offset, ((page >= 0) & (page < k.shape[0])).to(gl.int32)
        landed, slot = shared.pipeline.send(turn, (exists,), BYTES), shared.pipeline.slot(turn)
        load_tile(k, outer, 0, first, landed, shared.keys.index(slot))
        if k_scale is not None:
            tma_load(k_scale, [outer, first], landed, shared.scales[0].index(slot))
        page, offset = following, gl.where(is_last, 0, offset + PART)


@gluon.jit
def _store_queries(to: gl.shared_memory_descriptor, job: _Job, first: gl.tensor, HEADS: gl.constexpr) -> None:
    UNIT: gl.constexpr = 128 // to.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, UNIT], [4, 8], [4, 1], [1, 0])
    columns = gl.arange(0, to.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    token, head = first + columns // HEADS, columns % HEADS
    at = job.q + ((job.row + token) * job.q_row + head * job.q_head) * UNIT
    exists = (token < job.rows) & (head < job.heads)
    to.store(gl.load(at + gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT))[None, :], exists, 0.0))
    fence_async_shared()
    barrier()


@gluon.jit
def _work(
    shared: _Shared, job: _Job, worker: gl.tensor, HEADS: gl.constexpr, IS_PADDED: gl.constexpr, IS_PAGED: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = shared.queries.shape[1]
    TOKENS: gl.constexpr = WIDTH // HEADS
    BITS: gl.constexpr = shared.keys.dtype.primitive_bitwidth
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 256 // BITS])
    first, columns = 0 if IS_PAGED else worker * TOKENS, gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS))[None, :]
    token, head = first + columns // HEADS, columns % HEADS
    at = job.weights + ((job.row + token).to(gl.int64) * job.heads + head)
    weights = gl.load(at, (token < job.rows) & (head < job.heads), 0.0)
    if BITS == 8:
        weights *= 0.5
    _store_queries(shared.queries.index(worker), job, first, HEADS)

    unused = gl.zeros([PART, WIDTH], gl.float32, SUMS)
    keys, tokens = places_of(add_lanes(add_own(unused, TOKENS)))
    exists, rows = (tokens < TOKENS) & (first + tokens < job.rows), job.row + first + tokens
    ordinals = job.ordinals + (rows.to(gl.int64) * job.pitch + (job.start * PART + keys))
    left = gl.load(job.counts + rows, exists, 0) - (job.start * PART + keys)
    for turn in range(worker if IS_PAGED else 0, job.steps, shared.queries.shape[0] if IS_PAGED else 1):
        slot = shared.pipeline.take(turn)
        right = only_tile(shared.queries, turn, worker).permute((1, 0))
        pending = warpgroup_mma(shared.keys.index(slot), right, unused, use_acc=False, is_async=True)
        products = warpgroup_mma_wait(0, deps=[pending])
        if len(shared.scales):
            BY_KEY: gl.constexpr = gl.SliceLayout(2, keys.type.layout)
            scales = shared.scales[0].index(slot).permute((1, 0)).load(BY_KEY)[:, :, None]
        if IS_PAGED:
            is_seen = (turn * PART < left) & (shared.pipeline.metadata(slot, 0) != 0)
        shared.pipeline.release(slot)
        if IS_PADDED:
            products = gl.where(head < job.heads, products, 0.0)
        # x + |x| is twice the ReLU at twice the rate. It would turn -inf into NaN, but FP8 products are never infinite.
        sums = add_lanes(add_own((products + gl.abs(products) if BITS == 8 else relu(products)) * weights, TOKENS))
        # Adding 0 turns -0 into 0, and this GPU's arithmetic gives every NaN the bits that come first.
        found = ordinals_of(((sums * scales if len(shared.scales) else sums) + 0.0).to(gl.int32, bitcast=True))
        if IS_PAGED:
            found = gl.where(is_seen, found, HIDDEN)
        gl.store(ordinals + turn * PART, found, exists)


@gluon.jit(
    do_not_specialize=[*COLUMN_ARGUMENTS, "q_row", "q_head", "heads", "splits"],
    do_not_specialize_on_alignment=["counts", "table", "weights"],
)
def scores_kernel(
    ordinals: gl.tensor,
    counts: gl.tensor,
    table: gl.tensor,
    pitch: gl.int32,
    tokens: gl.int32,
    band: gl.int32,
    table_width: gl.int32,
    page_size: gl.tensor,
    q: gl.tensor,
    q_row: gl.int64,
    q_head: gl.int64,
    weights: gl.tensor,
    k: tensor_descriptor,
    k_scale: tensor_descriptor,
    heads: gl.int32,
    splits: gl.int32,
    HEADS: gl.constexpr,
    IS_PADDED: gl.constexpr,
    IS_PAGED: gl.constexpr,
    TOKENS: gl.constexpr,
    WORKERS: gl.constexpr,
    WIDTH: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """The CTAs are as in the portable kernel. Past the end of k the keys are zeros, which the mask then hides."""
    cta, groups = gl.num_programs(0) - 1 - gl.program_id(0), gl.cdiv(tokens, TOKENS)
    entry, token = cta // splits // groups, cta // splits % groups * TOKENS
    row, own = entry * tokens + token, gl.arange(0, TOKENS, gl.BlockedLayout([1], [32], [4], [0]))
    count = clamped(gl.max(gl.load(counts + row + own, own < tokens - token, 0), 0), table_width, page_size)
    size = gl.cdiv(count, splits * PART)
    start = cta % splits * size
    steps = gl.minimum(size, gl.cdiv(count, PART) - start)
    pdl_launch_dependents()
    if steps <= 0:
        return
    job = _Job(row, tokens - token, start, steps, heads, pitch, q, q_row, q_head, weights, counts, ordinals)
    keys = allocate_tiles(SLOTS, k)
    scales: gl.tuple = ()
    if k_scale is not None:
        scales = (gl.allocate_shared_memory(gl.float32, [SLOTS, 1, PART], k_scale.layout),)
    queries = gl.allocate_shared_memory(k.dtype, [WORKERS, WIDTH, DIM], keys.layout)
    shared = _Shared(open_pipeline(SLOTS, 1 if IS_PAGED else WORKERS), keys, scales, queries)
    pages = pages_of(table, row, tokens, band, table_width)
    fence_async_shared()
    if WORKERS == 1:
        gl.warp_specialize(
            [
                (_work, (shared, job, gl.to_tensor(0), HEADS, IS_PADDED, IS_PAGED)),
                (_load, (shared, job, k, k_scale, entry, pages, page_size)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_work, (shared, job, gl.to_tensor(0), HEADS, IS_PADDED, IS_PAGED)),
                (_work, (shared, job, gl.to_tensor(1), HEADS, IS_PADDED, IS_PAGED)),
                (_work, (shared, job, gl.to_tensor(2), HEADS, IS_PADDED, IS_PAGED)),
                (_work, (shared, job, gl.to_tensor(3), HEADS, IS_PADDED, IS_PAGED)),
                (_load, (shared, job, k, k_scale, entry, pages, page_size)),
            ],
            [4, 4, 4, 1],
            [_WORKER_REGISTERS, _WORKER_REGISTERS, _WORKER_REGISTERS, LOADER_REGISTERS],
        )


_launch = Launcher(scores_kernel)


def _describe_scales(scales: Tensor) -> Tiled:
    outer, length = scales.shape
    return Tiled(scales, (outer, length), (scales.stride()[0], 1), (1, PART.value), 0)


def score(target: Target, columns: Columns, q: Tensor, weights: Tensor, keys: portable.Keys) -> None:
    """The portable kernel serves keys that must be widened, and a cache that TMA cannot read."""
    (k, k_scale), rows, heads, is_paged = keys, q.shape[0], int(q.shape[1]), columns.page_size is not None
    if k.dtype != q.dtype or (is_paged and (k.shape[1] % PART.value or not has_aligned_rows(k))):
        return portable.score(target, columns, q, weights, keys)
    q, padded = readable(q), padded_dim(heads)
    tensors = (
        *(*columns, q, *(stride * q.itemsize // 16 for stride in q.stride()[:2]), weights),
        describe(readable(k), PART.value, DIM.value),
        None if k_scale is None else _describe_scales(k_scale),
    )

    def start(launch: Callable[..., None], blocks: _Blocks) -> None:
        tokens = (1 if is_paged else blocks.workers) * blocks.width // padded
        ctas = rows // columns.tokens * -(-columns.tokens // tokens)
        splits = portable.count_splits(target, ctas, columns.pitch, blocks.ctas_per_sm)
        form = (padded, heads < padded, is_paged, tokens, *blocks[:3])
        launch((ctas * splits,), *tensors, heads, splits, *form, maxnreg=blocks.registers)

    if not is_paged or padded > _FOR_ONE_TOKEN.width:
        return start(_launch, _FOR_A_FEW_TOKENS if is_paged else _FOR_KEYS)
    is_narrow = columns.tokens * padded <= _FOR_ONE_TOKEN.width
    own, other = (_FOR_ONE_TOKEN, _FOR_A_FEW_TOKENS) if is_narrow else (_FOR_A_FEW_TOKENS, _FOR_ONE_TOKEN)
    build_once((scores_kernel, q.device, heads), lambda: start(_launch.build, other))
    start(_launch, own)
