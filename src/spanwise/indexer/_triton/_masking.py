"""The mask's two steps. Before the scores, each band lists the tiles that it meets. After, hidden pairs are struck."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spanwise._runtime.launcher import Launcher
from spanwise._selections.lists import MASK_ARGUMENTS, Masking, load_spans, plane_of, position_of
from spanwise.indexer._triton._columns import HIDDEN, Columns
from spanwise.masks import _plan
from spanwise.masks._plan_reader import TILE, is_kept, tile_count

BAND = tl.constexpr(32)
_SCAN = tl.constexpr(256)


class _Band(NamedTuple):
    batch: tl.tensor
    rows: tl.tensor
    """[BAND], of the chunk."""
    exists: tl.tensor
    positions: tl.tensor
    """Of the mask, or -1 for a row that sees nothing."""


@triton.jit
def _find_band(plan: tl.tensor, positions: tl.tensor, masking: Masking) -> _Band:
    bands = tl.cdiv(masking.tokens, BAND)
    entry, own = tl.program_id(0) // bands, tl.program_id(0) % bands * BAND + tl.arange(0, BAND)
    batch, exists = masking.first_batch + entry, own < masking.tokens
    at = tl.where(exists, position_of(positions, masking.first_token, masking.tokens, own), -1)
    if plan is not None:
        at = tl.where(is_kept(plane_of(plan, masking, batch, 0, 1), tl.maximum(at, 0)), at, -1)
    return _Band(batch, entry * masking.tokens + own, exists, at)


@triton.jit
def _append(to: tl.tensor, count: tl.tensor, values: tl.tensor, is_due: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(the new count, where the values went)."""
    places = count - 1 + tl.cumsum(is_due.to(tl.int32), 0)
    tl.store(to + places, values, is_due)
    return count + tl.sum(is_due.to(tl.int32), 0), places


@triton.jit(do_not_specialize=MASK_ARGUMENTS, do_not_specialize_on_alignment=["positions"])
def tiles_kernel(
    counts: tl.tensor,
    table: tl.tensor,
    partial: tl.tensor,
    positions: tl.tensor,
    plan: tl.tensor,
    first_batch: tl.int32,
    first_token: tl.int32,
    tokens: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    mask_batch: tl.int32,
    mask_heads: tl.int32,
    span_count: tl.int32,
) -> None:
    """A band's line of `partial` is a count, and then the places in its table of the tiles with a hidden pair."""
    masking = Masking(first_batch, first_token, tokens, q_len, k_len, mask_batch, mask_heads, span_count)
    band, key_tiles = _find_band(plan, positions, masking), tile_count(k_len)
    highest = tl.max(band.positions, 0)
    lowest = tl.min(tl.where(band.positions < 0, highest, band.positions), 0)
    all_see = tl.min(tl.where(band.exists, band.positions, 0), 0) >= 0
    table += tl.program_id(0).to(tl.int64) * key_tiles
    partial += tl.program_id(0).to(tl.int64) * (key_tiles + 1)
    count, partial_count = 0, 0
    for first in range(0, tl.where(highest < 0, 0, key_tiles), _SCAN):
        tiles = first + tl.arange(0, _SCAN)
        exists = tiles < key_tiles
        is_live, is_full = exists, (tiles + 1) * TILE <= k_len
        if plan is not None:
            plane = plane_of(plan, masking, band.batch, 0, 1)
            is_live, is_full = tiles < 0, tiles < 0
            for span_tile in range(0, plane.span_tiles, plane.key_tiles):
                bounds = plane.bounds + 4 * (span_tile + tiles)
                is_live |= (tl.load(bounds, exists, 0) <= highest) & (tl.load(bounds + 1, exists, 0) > lowest)
                is_full |= (tl.load(bounds + 2, exists, 0) <= lowest) & (tl.load(bounds + 3, exists, 0) > highest)
        count, places = _append(table, count, tiles, is_live)
        partial_count = _append(partial + 1, partial_count, places, is_live & ~(is_full & all_see))[0]
    tl.store(partial, partial_count)
    tl.store(counts + band.rows, count * TILE, band.exists)


@triton.jit(do_not_specialize=MASK_ARGUMENTS, do_not_specialize_on_alignment=["positions"])
def hide_kernel(
    ordinals: tl.tensor,
    table: tl.tensor,
    partial: tl.tensor,
    positions: tl.tensor,
    plan: tl.tensor,
    first_batch: tl.int32,
    first_token: tl.int32,
    tokens: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    mask_batch: tl.int32,
    mask_heads: tl.int32,
    span_count: tl.int32,
) -> None:
    masking = Masking(first_batch, first_token, tokens, q_len, k_len, mask_batch, mask_heads, span_count)
    band, key_tiles, offsets = _find_band(plan, positions, masking), tile_count(k_len), tl.arange(0, TILE)
    table += tl.program_id(0).to(tl.int64) * key_tiles
    partial += tl.program_id(0).to(tl.int64) * (key_tiles + 1)
    ordinals += band.rows.to(tl.int64)[:, None] * (key_tiles * TILE) + offsets[None, :]
    rows = band.positions[:, None]
    for index in range(tl.load(partial)):
        place = tl.load(partial + 1 + index)
        keys = tl.load(table + place) * TILE + offsets
        if plan is None:
            is_seen = (rows >= 0) & (keys < k_len)[None, :]
        else:
            plane, is_seen = plane_of(plan, masking, band.batch, 0, 1), tl.zeros([BAND, TILE], tl.int1)
            for span_tile in range(0, plane.span_tiles, plane.key_tiles):
                start, end = load_spans(plane, span_tile, keys, keys < k_len)
                is_seen |= (start[None, :] <= rows) & (rows < end[None, :])
        tl.store(ordinals + place * TILE, HIDDEN, band.exists[:, None] & ~is_seen)


_tiles, _hide = Launcher(tiles_kernel), Launcher(hide_kernel)


def list_tiles(out: Tensor, positions: Tensor | None, plan: Tensor | None, masking: Masking) -> tuple[Columns, Tensor]:
    """(the columns, whose ordinals are not yet written; what `hide` needs). `out` is the chunk's int32 [rows, topk]."""
    rows, tokens, tiles = out.shape[0], masking.tokens, _plan.tile_count(masking.k_len)
    bands, pitch = rows // tokens * -(-tokens // BAND.value), tiles * _plan.TILE
    ordinals, counts, table, partial = map(out.new_empty, ((rows, pitch), (rows,), (bands, tiles), (bands, tiles + 1)))
    _tiles((bands,), counts, table, partial, positions, plan, *masking)
    return Columns(ordinals, counts, table, pitch, tokens, BAND.value, tiles, None), partial


def hide(columns: Columns, partial: Tensor, positions: Tensor | None, plan: Tensor | None, masking: Masking) -> None:
    _hide((partial.shape[0],), columns.ordinals, columns.table, partial, positions, plan, *masking)
