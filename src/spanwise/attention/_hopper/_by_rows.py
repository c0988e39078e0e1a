"""The loader of the kernels whose work item is a tile of rows: the forward, and dQ's own pass."""

from typing import NamedTuple

from spanwise.attention._hopper._channel import Channel, open_channel
from spanwise.attention._hopper._tiles import allocate_tiles, load_tile
from spanwise.attention._hopper._visits import NO_VISIT, SCAN, claim, scan_key_tiles, tile_of, tile_range, visit_after
from spanwise.attention._kernel_parts import Sizes, deal, plane_of
from spanwise.masks._plan_reader import TILE, is_empty_line, read_line, tile_count
from spanwise.platform._unstable import gl, gluon, tensor_descriptor

_STAGES = gl.constexpr(2)
_TOGETHER = gl.constexpr(4)
"""Heads that run at once: see `deal`."""


class Sources(NamedTuple):
    q: tensor_descriptor
    k: tensor_descriptor
    v: tensor_descriptor
    dout: tensor_descriptor
    """None in the forward."""


class Shared(NamedTuple):
    items: Channel
    """Carries q and dout. Notes: row tile (-1 ends the kernel), batch, head."""
    keys: Channel
    """Note: the visit."""
    vals: Channel
    """Triton's tuples keep the name `values` for themselves."""
    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    dout: gl.shared_memory_descriptor
    """Empty in the forward: Triton 3.6 cannot return None in a tuple."""


@gluon.jit
def allocate(sources: Sources) -> Shared:
    # The widest dout leaves no room for a second tile of values.
    V_STAGES: gl.constexpr = 1 if sources.dout is not None and sources.v.block_shape[3] == 256 else _STAGES
    return Shared(
        open_channel(1),
        open_channel(_STAGES),
        open_channel(V_STAGES),
        allocate_tiles(1, sources.q),
        allocate_tiles(_STAGES, sources.k),
        allocate_tiles(V_STAGES, sources.v),
        () if sources.dout is None else allocate_tiles(1, sources.dout),
    )


@gluon.jit
def _send_item(
    shared: Shared, sources: Sources, turn: gl.tensor, row_tile: gl.tensor, batch: gl.tensor, head: gl.tensor
) -> None:
    DOUT_BYTES: gl.constexpr = 0 if sources.dout is None else sources.dout.block_type.nbytes
    landed = shared.items.send(turn, (row_tile, batch, head), sources.q.block_type.nbytes + DOUT_BYTES)
    load_tile(sources.q, batch, head, row_tile * TILE, landed, shared.q.index(0))
    if sources.dout is not None:
        load_tile(sources.dout, batch, head, row_tile * TILE, landed, shared.dout.index(0))


@gluon.jit
def load(
    shared: Shared, sources: Sources, plan: gl.tensor, sizes: Sizes, claimed: gl.tensor, RESUME: gl.constexpr
) -> None:
    KEYS: gl.constexpr = shared.k.shape[1]
    lines, streams = tile_count(sizes.q_len), sizes.batch * sizes.heads
    item, turn, step = gl.program_id(0), 0, 0
    while item < lines * streams:
        rank, stream = deal(item, lines, streams, _TOGETHER)
        batch, head = stream // sizes.heads, stream % sizes.heads
        kv_head = head // (sizes.heads // sizes.kv_heads)
        plane = plane_of(plan, sizes, batch, head)
        row_tile, first_key, end_key = read_line(plane.row_lines, rank)
        first, last = tile_range(first_key, end_key, KEYS)
        if RESUME:
            # Most rows see nothing of a later stage, and their result stands.
            last = gl.where(is_empty_line(plane.row_lines, rank), first - 1, last)
        first_step = step
        for base in range(first, last + 1, SCAN):
            visits = scan_key_tiles(plane, row_tile, base, last, KEYS)
            visit = visit_after(visits, -1)
            while visit != NO_VISIT:
                slot, key = shared.keys.slot(step), tile_of(visit) * KEYS
                landed = shared.keys.send(step, (visit,), sources.k.block_type.nbytes)
                load_tile(sources.k, batch, kv_head, key, landed, shared.k.index(slot))
                if step == first_step:
                    _send_item(shared, sources, turn, row_tile, batch, head)
                landed = shared.vals.send(step, (), sources.v.block_type.nbytes)
                load_tile(sources.v, batch, kv_head, key, landed, shared.v.index(shared.vals.slot(step)))
                visit = visit_after(visits, visit)
                step += 1
        turn += gl.where(step == first_step, 0, 1) if RESUME else 1
        item = claim(claimed)
    shared.items.send(turn, (-1,), 0)
