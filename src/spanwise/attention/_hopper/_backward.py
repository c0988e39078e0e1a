"""The Hopper backward: a persistent kernel in which one warp loads and two warpgroups each own 64 of a tile's keys.

Scores are transposed, [keys, rows], so dK and dV stay in registers. dQ needs both workers' keys: they leave the
scores' gradient in shared memory, and each multiplies out one piece a step later, so neither waits for the other.
"""

from typing import NamedTuple

from spanwise.attention._hopper._channel import (
    LOADER_REGISTERS,
    WORKER_REGISTERS,
    WORKERS,
    Channel,
    barriers,
    open_channel,
)
from spanwise.attention._hopper._dq_sum import PIECE, add_piece, reserve_staging, wait_for_pieces
from spanwise.attention._hopper._hiding import visible_rows, zero_hidden_rows
from spanwise.attention._hopper._tiles import (
    PART,
    accumulator,
    allocate_tiles,
    as_operand,
    load_tile,
    locate,
    narrow,
    start_product,
)
from spanwise.attention._hopper._visits import (
    LAST,
    NO_VISIT,
    SCAN,
    claim,
    is_last,
    is_masked,
    scan_row_tiles,
    tile_of,
    tile_range,
    visit_after,
)
from spanwise.attention._kernel_parts import Sizes, deal, plane_of
from spanwise.masks._plan_reader import TILE, Plane, read_line, tile_count
from spanwise.platform._unstable import (
    barrier,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    tensor_descriptor,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)

_TOGETHER = gl.constexpr(2)
"""Heads that run at once: see `deal`."""

# How dK and dV leave: rounded into contiguous tensors, or in float32 into the layout of `allocate_keys`.
ROUND, STORE, ADD = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


class Shared(NamedTuple):
    items: Channel
    """Carries k and v. Notes: key tile (-1 ends the kernel), batch, first query head."""
    rows: Channel
    """Carries q, dout, lse and delta. Notes: the visit, and the row tile's number in the sum of dQ."""
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    q: gl.shared_memory_descriptor
    dout: gl.shared_memory_descriptor
    lse: gl.shared_memory_descriptor
    delta: gl.shared_memory_descriptor
    dscores: gl.shared_memory_descriptor
    """[2, 128 keys, rows], used in turn."""
    dscores_ready: gl.shared_memory_descriptor
    """A worker arrives once it has written this step's half and has finished reading the last step's whole."""


class Sources(NamedTuple):
    q: tensor_descriptor
    k: tensor_descriptor
    v: tensor_descriptor
    dout: tensor_descriptor
    stats: tensor_descriptor


class Results(NamedTuple):
    dq_sum: gl.tensor
    dk: gl.tensor
    dv: gl.tensor
    """dk and dv are passed as 16-bit views, whatever they hold."""
    mode: gl.tensor


@gluon.jit
def _load(
    shared: Shared,
    sources: Sources,
    plan: gl.tensor,
    sizes: Sizes,
    claimed: gl.tensor,
    heads_per_item: gl.tensor,
) -> None:
    ROWS: gl.constexpr = shared.q.shape[1]
    KEY_BYTES: gl.constexpr = 2 * sources.k.block_type.nbytes
    ROW_BYTES: gl.constexpr = 2 * (sources.q.block_type.nbytes + sources.stats.block_type.nbytes)
    lines, streams = tile_count(sizes.k_len), sizes.batch * sizes.heads // heads_per_item
    row_tiles = tile_count(sizes.q_len) * (TILE // ROWS)
    item, turn, step = gl.program_id(0), 0, 0
    while item < lines * streams:
        rank, stream = deal(item, lines, streams, _TOGETHER)
        batch, first_head = stream * heads_per_item // sizes.heads, stream * heads_per_item % sizes.heads
        plane = plane_of(plan, sizes, batch, first_head)
        key_tile, first_row, end_row = read_line(plane.key_lines, rank)
        first, last = tile_range(first_row, end_row, ROWS)
        first_step = step
        for head in range(first_head, first_head + heads_per_item):
            first_tile = (batch * sizes.heads + head) * row_tiles
            flags = gl.where(head == first_head + heads_per_item - 1, -1, ~LAST)
            for base in range(first, last + 1, SCAN):
                visits = scan_row_tiles(plane, key_tile, base, last, ROWS)
                visit = visit_after(visits, -1)
                while visit != NO_VISIT:
                    slot, tile = shared.rows.slot(step), tile_of(visit)
                    landed = shared.rows.send(step, (visit & flags, first_tile + tile), ROW_BYTES)
                    load_tile(sources.q, batch, head, tile * ROWS, landed, shared.q.index(slot))
                    load_tile(sources.dout, batch, head, tile * ROWS, landed, shared.dout.index(slot))
                    stats = (2 * first_tile + tile) * ROWS
                    tma_load(sources.stats, [stats], landed, shared.lse.index(slot))
                    tma_load(sources.stats, [stats + row_tiles * ROWS], landed, shared.delta.index(slot))
                    if step == first_step:
                        kv_head = head // (sizes.heads // sizes.kv_heads)
                        landed = shared.items.send(turn, (key_tile, batch, head), KEY_BYTES)
                        load_tile(sources.k, batch, kv_head, key_tile * TILE, landed, shared.k.index(0))
                        load_tile(sources.v, batch, kv_head, key_tile * TILE, landed, shared.v.index(0))
                    visit = visit_after(visits, visit)
                    step += 1
        turn += 1
        item = claim(claimed)
    shared.items.send(turn, (-1,), 0)


@gluon.jit
def _only_tile(tiles: gl.shared_memory_descriptor, step: gl.tensor) -> gl.shared_memory_descriptor:
    """Tile 0, by an index that seems to vary. Otherwise its wgmma descriptors are hoisted, and spill."""
    return tiles.index(step >> 31)


@gluon.jit
def _exponentiate(scores: gl.tensor, lse: gl.shared_memory_descriptor, scale: gl.tensor) -> gl.tensor:
    row_lse = lse.load(gl.SliceLayout(0, accumulator(lse.shape[0])))
    return gl.exp2(warpgroup_mma_wait(1, deps=[scores]) * scale - row_lse[None, :])


@gluon.jit
def _start_dq(shared: Shared, step: gl.tensor, WORKER: gl.constexpr) -> gl.tensor:
    """A worker's piece of a step's dQ: half of the dims at head dim 128, half of the rows at 64."""
    mbarrier.wait(shared.dscores_ready.index(step & 1), step >> 1 & 1)
    dscores, k = shared.dscores.index(step & 1), _only_tile(shared.k, step)
    if k.shape[1] == PART:
        dq = start_product(dscores.slice(WORKER * PART, PART, dim=1).permute((1, 0)), k)
    else:
        dq = start_product(dscores.permute((1, 0)), k.slice(WORKER * PART, PART, dim=1))
    return dq


@gluon.jit
def _step(
    shared: Shared,
    step: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    owed: gl.tensor,
    staging: gl.tensor,
    plane: Plane,
    first_key: gl.tensor,
    scale: gl.tensor,
    WORKER: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """One tile of rows: (dk, dv, its visit, its number). `owed` is where the last step's dQ goes, if there was one."""
    ROWS: gl.constexpr = shared.q.shape[1]
    slot = shared.rows.take(step)
    q, dout = shared.q.index(slot), shared.dout.index(slot)
    scores = start_product(_only_tile(shared.k, step).slice(WORKER * PART, PART), q.permute((1, 0)))
    dprobs = start_product(_only_tile(shared.v, step).slice(WORKER * PART, PART), dout.permute((1, 0)))
    visit, number = shared.rows.note(slot, 0), shared.rows.note(slot, 1)
    # Each arm holds the exponentials. In straight-line code ptxas lifts the next wait above them.
    if is_masked(visit):
        visible = visible_rows(plane, first_key, tile_of(visit) * ROWS, ROWS)
        probs = zero_hidden_rows(_exponentiate(scores, shared.lse.index(slot), scale), visible)
    else:
        probs = _exponentiate(scores, shared.lse.index(slot), scale)
    delta = shared.delta.index(slot).load(gl.SliceLayout(0, accumulator(ROWS)))
    dprobs = warpgroup_mma_wait(0, deps=[dprobs])
    if is_masked(visit):
        # A huge padding value can overflow the product, and 0 * inf is NaN.
        dprobs = gl.where(probs == 0, 0.0, dprobs)
    dscores = as_operand(narrow(probs * (dprobs - delta[None, :]), q.dtype), q)
    probs = as_operand(narrow(probs, q.dtype), dout)

    if owed is not None:
        dq = _start_dq(shared, step - 1, WORKER)
    pending_dv = warpgroup_mma(probs, dout, dv, is_async=True)
    pending_dk = warpgroup_mma(dscores, q, dk, is_async=True)
    shared.dscores.index(step & 1).slice(WORKER * PART, PART).store(dscores)
    fence_async_shared()
    if owed is not None:
        dq = warpgroup_mma_wait(2, deps=[dq])
    barrier()
    mbarrier.arrive(shared.dscores_ready.index(step & 1))
    if owed is not None:
        add_piece(owed, dq, staging)
    dv, dk, probs, dscores = warpgroup_mma_wait(0, deps=[pending_dv, pending_dk, probs, dscores])
    shared.rows.release(slot)
    return dk, dv, visit, number


@gluon.jit
def _piece(results: Results, number: gl.tensor, WORKER: gl.constexpr) -> gl.tensor:
    return results.dq_sum + (number.to(gl.int64) * WORKERS + WORKER) * PIECE


@gluon.constexpr_function
def _wide_rows(dim: int) -> gl.DistributedLinearLayout:
    """An accumulator after one trade between lanes. With four columns in a row, stores fill whole sectors."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, columns] for columns in (16, 32, 64) if columns < dim]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, dim])


@gluon.jit
def _write(
    x: gl.tensor,
    gradient: gl.tensor,
    mode: gl.tensor,
    sizes: Sizes,
    batch: gl.tensor,
    head: gl.tensor,
    first_key: gl.tensor,
) -> None:
    kv_head = head // (sizes.heads // sizes.kv_heads)
    if mode != ROUND:
        sums, side_by_side = x.to(gl.pointer_type(gl.float32)), 2 * sizes.kv_heads
        at, exists = locate(
            gradient, 0, batch * side_by_side + kv_head, first_key, sizes.k_len, sizes.batch * side_by_side
        )
        if mode == ADD:
            gl.atomic_add(sums + at, gl.where(exists, gradient, 0.0), sem="relaxed")
        else:
            gl.store(sums + at, gradient, exists)
    else:
        wide = gl.convert_layout(gradient.to(x.dtype.element_ty), _wide_rows(gradient.shape[1]))
        wide_at, wide_exists = locate(wide, batch, kv_head, first_key, sizes.k_len, sizes.kv_heads)
        gl.store(x + wide_at, wide, wide_exists)


@gluon.jit
def _work(
    shared: Shared,
    results: Results,
    plan: gl.tensor,
    sizes: Sizes,
    scale: gl.tensor,
    score_scale: gl.tensor,
    WORKER: gl.constexpr,
) -> None:
    DIM: gl.constexpr = shared.q.shape[2]
    staging = reserve_staging()
    turn, step = 0, 0
    key_tile = shared.items.note(shared.items.take(turn), 0)
    while key_tile >= 0:
        plane = plane_of(plan, sizes, shared.items.note(0, 1), shared.items.note(0, 2))
        first_key = key_tile * TILE + WORKER * PART
        dk = gl.zeros([PART, DIM], gl.float32, accumulator(DIM))
        dv = gl.zeros([PART, DIM], gl.float32, accumulator(DIM))
        dk, dv, visit, number = _step(shared, step, dk, dv, None, staging, plane, first_key, score_scale, WORKER)
        while not is_last(visit):
            step += 1
            owed = _piece(results, number, WORKER)
            dk, dv, visit, number = _step(shared, step, dk, dv, owed, staging, plane, first_key, score_scale, WORKER)
        dq = warpgroup_mma_wait(0, deps=[_start_dq(shared, step, WORKER)])
        batch, head = shared.items.note(0, 1), shared.items.note(0, 2)
        shared.items.release(0)
        add_piece(_piece(results, number, WORKER), dq, staging)
        _write(results.dk, dk * scale, results.mode, sizes, batch, head, first_key)
        _write(results.dv, dv, results.mode, sizes, batch, head, first_key)
        turn += 1
        step += 1
        key_tile = shared.items.note(shared.items.take(turn), 0)
    wait_for_pieces()


@gluon.jit(do_not_specialize=[*Sizes._fields, "heads_per_item", "mode"])
def backward_kernel(
    q: tensor_descriptor,
    k: tensor_descriptor,
    v: tensor_descriptor,
    dout: tensor_descriptor,
    stats: tensor_descriptor,
    dq_sum: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    mode: gl.int32,
    plan: gl.tensor,
    claimed: gl.tensor,
    batch: gl.int32,
    heads: gl.int32,
    kv_heads: gl.int32,
    q_len: gl.int32,
    k_len: gl.int32,
    mask_batch: gl.int32,
    mask_heads: gl.int32,
    span_count: gl.int32,
    heads_per_item: gl.int32,
    scale: gl.float32,
    score_scale: gl.float32,
) -> None:
    """An item is one key tile against `heads_per_item` query heads, which share their KV head and their mask."""
    ROWS: gl.constexpr = q.block_shape[2]
    # The workers run half a step apart, which takes a third stage. At head dim 64 there is no room for it.
    STAGES: gl.constexpr = 3 if ROWS == PART else 2
    sizes = Sizes(batch, heads, kv_heads, q_len, k_len, mask_batch, mask_heads, span_count)
    shared = Shared(
        open_channel(1),
        open_channel(STAGES),
        allocate_tiles(1, k),
        allocate_tiles(1, v),
        allocate_tiles(STAGES, q),
        allocate_tiles(STAGES, dout),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], stats.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], stats.layout),
        gl.allocate_shared_memory(q.dtype, [2, TILE, ROWS], gl.NVMMASharedLayout(128, 16, 2)),
        barriers(2, WORKERS),
    )
    results = Results(dq_sum, dk, dv, mode)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_work, (shared, results, plan, sizes, scale, score_scale, 0)),
            (_work, (shared, results, plan, sizes, scale, score_scale, 1)),
            (_load, (shared, Sources(q, k, v, dout, stats), plan, sizes, claimed, heads_per_item)),
        ],
        [4, 1],
        [WORKER_REGISTERS, LOADER_REGISTERS],
    )
