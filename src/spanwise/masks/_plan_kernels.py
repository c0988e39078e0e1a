"""Builds a plan on a GPU in three launches. The result equals `fill_with_torch`'s, bit for bit."""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._runtime.launcher import Launcher
from spanwise.masks import _plan
from spanwise.masks._plan_reader import TILE, open_plane, spans_at, tile_count

_LINES = tl.constexpr(16)
"""Lines to a CTA."""
_SCAN = tl.constexpr(256)
"""Lines that they are compared with at once."""
_FEW_LINES, _COARSENESS = tl.constexpr(_plan.FEW_LINES), tl.constexpr(_plan.COARSENESS)

_SIZES = ["q_len", "k_len", "span_count"]
_STRIDES = ["batch_stride", "head_stride", "key_stride", "slot_stride", "edge_stride"]


@triton.jit
def _write_line(line: tl.tensor, fields: tl.tuple, valid: tl.tensor) -> None:
    for i in tl.static_range(4):
        tl.store(line + i, fields[i], valid)


@triton.jit
def _load_hole(at: tl.tensor, stride: tl.tensor, exists: tl.tensor, q_len: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start, end = tl.load(at, exists, 0), tl.load(at + stride, exists, 0)
    return tl.where(start < end, start, q_len), tl.where(start < end, end, q_len)


@triton.jit
def _load_flashmask(
    at: tl.tensor,
    stride: tl.tensor,
    exists: tl.tensor,
    columns: tl.tensor,
    slot: tl.tensor,
    span_count: tl.tensor,
    q_len: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """One slot of what `flashmask_spans` returns."""
    if span_count == 1:
        start, end = tl.load(at + stride, exists & (columns == 2), 0), tl.load(at, exists, 0)
    else:
        a, b = _load_hole(at, stride, exists, q_len)
        c, d = _load_hole(at + 2 * stride, stride, exists & (columns == 4), q_len)
        start = tl.where(slot == 0, 0, tl.where(slot == 1, tl.minimum(b, d), tl.maximum(b, d)))
        end = tl.where(slot == 0, tl.minimum(a, c), tl.where(slot == 1, tl.maximum(a, c), q_len))
    return start, end


@triton.jit(
    do_not_specialize=[*_SIZES, *_STRIDES, "columns", "heads", "lead"], do_not_specialize_on_alignment=["source"]
)
def _plan_keys(
    plan: tl.tensor,
    unsorted: tl.tensor,
    q_len: tl.int32,
    k_len: tl.int32,
    span_count: tl.int32,
    source: tl.tensor,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    key_stride: tl.int64,
    slot_stride: tl.int64,
    edge_stride: tl.int64,
    columns: tl.int32,
    heads: tl.int32,
    lead: tl.int32,
) -> None:
    """Clamps one key tile's spans, and writes them with their bounds and their line.

    If `columns` is not 0, the source holds that many of FlashMask's values for each key, `slot_stride` apart.
    """
    index, tile = tl.program_id(0) // tile_count(k_len), tl.program_id(0) % tile_count(k_len)
    plane = open_plane(plan, index, q_len, k_len, span_count)
    keys = tile * TILE + tl.arange(0, TILE)
    first_row, end_row, weight = q_len, 0, 0
    for slot in range(span_count):
        start = tl.maximum(keys - lead, 0)
        end = tl.where(keys < k_len, q_len, 0)
        if source is not None:
            at = source + index // heads * batch_stride + index % heads * head_stride + keys * key_stride
            if columns == 0:
                given_start = tl.load(at + slot * slot_stride, keys < k_len, 0)
                given_end = tl.load(at + slot * slot_stride + edge_stride, keys < k_len, 0)
            else:
                given_start, given_end = _load_flashmask(
                    at, slot_stride, keys < k_len, columns, slot, span_count, q_len
                )
            start, end = tl.maximum(start, given_start), tl.minimum(end, given_end)
        some, span_tile = start < end, slot * plane.key_tiles + tile
        start, end = tl.where(some, start, 0), tl.where(some, end, 0)
        tl.store(spans_at(plane, span_tile) + tl.arange(0, 2 * TILE), tl.interleave(start, end))
        some_start, some_end = tl.min(tl.where(some, start, q_len)), tl.max(end)
        _write_line(plane.bounds + 4 * span_tile, (some_start, some_end, tl.max(start), tl.min(end)), None)
        first_row, end_row = tl.minimum(first_row, some_start), tl.maximum(end_row, some_end)
        weight += tl.maximum(tile_count(some_end) - some_start // TILE, 0)
    line = index.to(tl.int64) * (tile_count(q_len) + plane.key_tiles) + tile_count(q_len) + tile
    _write_line(unsorted + 4 * line, (tile, first_row, end_row, weight), None)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["kept"])
def _plan_rows(
    plan: tl.tensor, unsorted: tl.tensor, q_len: tl.int32, k_len: tl.int32, span_count: tl.int32, kept: tl.tensor
) -> None:
    """Writes a few row tiles' flags and lines, from the bounds of every key tile."""
    row_tiles = tile_count(q_len)
    ctas = tl.cdiv(row_tiles, _LINES)
    index = (tl.program_id(0) // ctas).to(tl.int64)
    plane = open_plane(plan, index, q_len, k_len, span_count)
    tiles = tl.program_id(0) % ctas * _LINES + tl.arange(0, _LINES)
    valid = tiles < row_tiles

    words = 4 * tiles[:, None] + tl.arange(0, 4)[None, :]
    if kept is None:
        tl.store(plane.kept + words, -1, valid[:, None])
    else:
        tl.store(plane.kept + words, tl.load(kept + index * 4 * row_tiles + words, valid[:, None]), valid[:, None])

    first_row = tiles[:, None] * TILE
    first = tl.zeros_like(tiles) + plane.key_tiles
    end, weight = tl.zeros_like(tiles), tl.zeros_like(tiles)
    for slot in range(span_count):
        for base in range(0, plane.key_tiles, _SCAN):
            others = base + tl.arange(0, _SCAN)[None, :]
            bounds = plane.bounds + 4 * (slot * plane.key_tiles + others)
            has_begun = tl.load(bounds, others < plane.key_tiles, q_len) < tl.minimum(first_row + TILE, q_len)
            goes_on = tl.load(bounds + 1, others < plane.key_tiles, 0) > first_row
            first = tl.minimum(first, tl.min(tl.where(goes_on, others, plane.key_tiles), 1))
            end = tl.maximum(end, tl.max(tl.where(has_begun, others + 1, 0), 1))
            weight += tl.sum((has_begun & goes_on).to(tl.int32), 1)
    lines = unsorted + 4 * (index * (row_tiles + plane.key_tiles) + tiles)
    _write_line(lines, (tiles, first * TILE, end * TILE, weight), valid)


@triton.jit(do_not_specialize=_SIZES)
def _sort_lines(plan: tl.tensor, unsorted: tl.tensor, q_len: tl.int32, k_len: tl.int32, span_count: tl.int32) -> None:
    """Moves a few lines to their sorted positions. Grid axis 1 is 0 for row lines and 1 for key lines."""
    row_tiles, key_tiles = tile_count(q_len), tile_count(k_len)
    ctas = tl.cdiv(tl.maximum(row_tiles, key_tiles), _LINES)
    index = (tl.program_id(0) // ctas).to(tl.int64)
    skipped = tl.program_id(1) * row_tiles
    count = tl.where(tl.program_id(1) == 0, row_tiles, key_tiles)
    lines = unsorted + 4 * (index * (row_tiles + key_tiles) + skipped)
    tiles = tl.program_id(0) % ctas * _LINES + tl.arange(0, _LINES)[:, None]
    shift = tl.where(count > _FEW_LINES, _COARSENESS, 0)
    weight = tl.load(lines + 4 * tiles + 3, tiles < count, 0) >> shift
    position = tl.zeros_like(tiles)
    for base in range(0, count, _SCAN):
        others = base + tl.arange(0, _SCAN)[None, :]
        other_weight = tl.load(lines + 4 * others + 3, others < count, -1) >> shift
        is_ahead = (other_weight > weight) | ((other_weight == weight) & (others < tiles))
        position += tl.sum(is_ahead.to(tl.int32), 1, keep_dims=True)
    fields = tl.arange(0, 4)[None, :]
    sorted_lines = open_plane(plan, index, q_len, k_len, span_count).row_lines + 4 * (skipped + position)
    tl.store(sorted_lines + fields, tl.load(lines + 4 * tiles + fields, tiles < count), tiles < count)


_keys, _rows, _sort = map(Launcher, (_plan_keys, _plan_rows, _sort_lines))


def fill_with_kernels(plan: _plan.Plan, source: Tensor | None, kept: Tensor | None, lead: int) -> None:
    batch, heads, _ = plan.data.shape
    planes = batch * heads
    row_tiles, key_tiles = _plan.tile_count(plan.q_len), _plan.tile_count(plan.k_len)
    unsorted = plan.data.new_empty(planes, row_tiles + key_tiles, 4)
    common = (plan.data, unsorted, plan.q_len, plan.k_len, plan.span_count)
    strides, columns = (0,) * 5 if source is None else source.stride(), 0
    if source is not None and source.ndim == 4:
        strides, columns = (*strides, 0), source.shape[3]
    row_ctas, key_ctas = (-(-tiles // _LINES.value) for tiles in (row_tiles, key_tiles))
    _keys((planes * key_tiles,), *common, source, *strides, columns, heads, lead, num_warps=1)
    _rows((planes * row_ctas,), *common, None if kept is None else kept.contiguous())
    _sort((planes * max(row_ctas, key_ctas), 2), *common)
