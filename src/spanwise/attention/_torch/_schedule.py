"""How the `torch` back end cuts a problem into blocks of bounded size, leaving out the tiles that no row sees."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise.attention._problem import Problem
from spanwise.masks._plan import TILE, tile_count, unpack_flags

_SHORT = 4 * TILE * TILE
"""Up to this many pairs there is little to skip, and batch entries or heads with different masks share their blocks."""


class Slab(NamedTuple):
    """Batch entries and KV heads that are multiplied together."""

    batch: slice
    kv_heads: slice
    heads: slice
    spans: Tensor
    """[b|1, heads|kv_heads|1, Sk, n, 2]."""
    keep: Tensor
    """bool [b|1, heads|kv_heads|1, Sq]."""
    bounds: Tensor
    """[all its planes, n, key tiles, 4], on the host."""
    kept: Tensor
    """[all its planes, row tiles, 4], on the host."""
    most_tiles: int
    """Key tiles to a block."""


class Block(NamedTuple):
    keys: slice
    masked: list[slice]
    """The stretches of keys, counted from the block's first, in which some pair is hidden."""


def slabs(problem: Problem) -> Iterator[Slab]:
    plan = problem.plan
    batch, q_len, heads, _ = problem.q.shape
    _, k_len, kv_heads, _ = problem.k.shape
    mask_batch, mask_heads, _ = plan.data.shape
    group = heads // kv_heads
    # Scores that fit in a CPU's cache are the fastest; an accelerator wants fewer and larger launches.
    budget = 2**20 if problem.q.device.type == "cpu" else 2**25
    one_head = group * min(q_len, TILE) * min(k_len, 16 * TILE)
    is_short = q_len * k_len <= _SHORT
    head_step = min(kv_heads, max(budget // one_head, 1)) if mask_heads == 1 or is_short else 1
    batch_step = min(batch, max(budget // (one_head * head_step), 1)) if mask_batch == 1 or is_short else 1
    most_tiles = max(budget // (batch_step * head_step * group * min(q_len, TILE) * TILE), 1)

    keep, bounds, kept = unpack_flags(plan.kept, q_len), plan.bounds.cpu(), plan.kept.cpu().unflatten(2, (-1, 4))
    for b in range(0, batch, batch_step):
        for h in range(0, kv_heads, head_step):
            entries, own = slice(b, min(b + batch_step, batch)), slice(h, min(h + head_step, kv_heads))
            queries = slice(own.start * group, own.stop * group)
            planes = (
                entries if mask_batch > 1 else slice(None),
                slice(None) if mask_heads == 1 else own if mask_heads == kv_heads else queries,
            )
            host = (bounds[planes].flatten(0, 1), kept[planes].flatten(0, 1))
            yield Slab(entries, own, queries, plan.spans[planes], keep[planes], *host, most_tiles)


def row_tiles(slab: Slab) -> Iterator[tuple[slice, list[Block]]]:
    """Each tile of rows, with the blocks of keys that some plane of the slab lets it see."""
    q_len, k_len = slab.keep.shape[2], slab.spans.shape[2]
    some_start, some_end, every_start, every_end = slab.bounds.unbind(3)
    has_rows, has_all = (slab.kept != 0).any(2), (slab.kept == -1).all(2)
    for tile in range(tile_count(q_len)):
        first_row, end_row = tile * TILE, min(tile * TILE + TILE, q_len)
        live = (((some_start < end_row) & (some_end > first_row)).any(1) & has_rows[:, tile, None]).any(0)
        full = (((every_start <= first_row) & (every_end >= end_row)).any(1) & has_all[:, tile, None]).all(0)
        tiles = torch.nonzero(live)[:, 0]
        yield slice(first_row, end_row), list(_blocks(tiles.tolist(), full[tiles].tolist(), slab.most_tiles, k_len))


def _blocks(tiles: list[int], is_full: list[bool], most_tiles: int, k_len: int) -> Iterator[Block]:
    for _, adjacent in groupby(range(len(tiles)), lambda i: tiles[i] - i):
        run = list(adjacent)
        for at in range(0, len(run), most_tiles):
            members = run[at : at + most_tiles]
            first = tiles[members[0]] * TILE
            size = min(len(members) * TILE, k_len - first)
            masked, offset = [], 0
            for full, alike in groupby(is_full[i] for i in members):
                end = min(offset + len(list(alike)) * TILE, size)
                if not full:
                    masked.append(slice(offset, end))
                offset = end
            yield Block(slice(first, first + size), masked)
