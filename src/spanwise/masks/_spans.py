"""Arithmetic on spans: tensors [..., Sk, n, 2] of (start, end), in which start >= end is empty."""

from collections.abc import Callable

import torch
from torch import Tensor

from spanwise._runtime.device import check_can_wait
from spanwise.masks._checks import check_span_count

_FEWEST_PAIRS, _MOST_PAIRS = 2**20, 2**26
"""The bounds on a block of a dense mask."""


def pair(start: Tensor, end: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(start, end), -1)


def run_edges(is_new: Tensor) -> Tensor:
    """[B, S] flags, set where a run starts -> [B, S, 2]: the (start, end) of each token's run."""
    run = is_new.cumsum(1)
    return pair(torch.searchsorted(run, run), torch.searchsorted(run, run, right=True))


def merged(spans: Tensor, q_len: int) -> Tensor:
    """The same rows as sorted spans that neither overlap nor touch, followed by empty ones. `n` stays."""
    if spans.shape[-2] == 1:
        return spans
    # Sorting starts and ends apart keeps the union: a gap opens wherever a start exceeds the end before it.
    spans = spans.clamp(0, q_len)
    start, end = torch.where(spans[..., :1] < spans[..., 1:], spans, q_len).sort(-2).values.unbind(-1)
    is_gap = start[..., 1:] > end[..., :-1]
    start = torch.cat((start[..., :1], torch.where(is_gap, start[..., 1:], q_len)), -1)
    end = torch.cat((torch.where(is_gap, end[..., :-1], q_len), end[..., -1:]), -1)
    return pair(start, end).sort(-2).values


def _side_by_side(a: Tensor, b: Tensor) -> Tensor:
    leading = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return torch.cat((a.expand(*leading, -1, -1), b.expand(*leading, -1, -1)), -2)


def union(a: Tensor, b: Tensor, q_len: int) -> Tensor:
    check_span_count("the union of these masks", a.shape[-2] + b.shape[-2])
    return merged(_side_by_side(a, b), q_len)


def intersection(a: Tensor, b: Tensor, q_len: int) -> Tensor:
    """Neither side's spans overlap, and none has its start after its end."""
    check_span_count("the intersection of these masks", a.shape[-2] + b.shape[-2] - 1)
    if a.shape[-2] == 1 or b.shape[-2] == 1:
        return pair(torch.maximum(a[..., 0], b[..., 0]), torch.minimum(a[..., 1], b[..., 1]))
    # A row is covered twice where the next span has started before the earliest open one ends.
    edges = _side_by_side(a, b).sort(-2).values
    return merged(pair(edges[..., 1:, 0], edges[..., :-1, 1]), q_len)


def from_runs(visible: Tensor, name: str) -> Tensor:
    """bool [..., Sk, Sq] -> the int32 spans of its runs of True. Reads back the largest number of runs."""
    pairs_a_key = visible.shape[:-2].numel() * visible.shape[-1]
    return from_blocks(lambda start, stop: visible[..., start:stop, :], visible.shape[-2], pairs_a_key, name)


def from_blocks(visible: Callable[[int, int], Tensor], k_len: int, pairs_a_key: int, name: str) -> Tensor:
    """`from_runs` in bounded memory, of a mask whose keys `start <= j < stop` are `visible(start, stop)`."""
    check_can_wait(f"the mask of {name}")
    # Finding the runs takes five bytes a pair, so an eighth at a time needs less than the dense mask itself.
    pairs = min(max(k_len * pairs_a_key // 8, _FEWEST_PAIRS), _MOST_PAIRS)
    step = max(pairs // max(pairs_a_key, 1), 1)
    blocks = [_runs_of_block(visible(at, min(at + step, k_len)), name) for at in range(0, max(k_len, 1), step)]
    spans = blocks[0].new_zeros(*blocks[0].shape[:-3], k_len, max(block.shape[-2] for block in blocks), 2)
    for target, block in zip(spans.split(step, -3), blocks, strict=True):
        target[..., : block.shape[-2], :] = block
    return spans


def _runs_of_block(visible: Tensor, name: str) -> Tensor:
    changes = torch.nn.functional.pad(visible, (1, 1)).flatten(0, -2)
    changes = changes[:, 1:] != changes[:, :-1]
    counts = changes.sum(1, dtype=torch.int32)
    span_count = max(int(counts.max()) // 2 if counts.numel() else 0, 1)
    check_span_count(name, span_count)
    key, row = changes.nonzero().unbind(1)
    place = torch.arange(len(key), device=visible.device) - (counts.cumsum(0) - counts)[key]
    edges = counts.new_zeros(len(changes), 2 * span_count)
    edges[key, place] = row.int()
    return edges.view(*visible.shape[:-1], span_count, 2)


def rows_inside(spans: Tensor, rows: Tensor) -> Tensor:
    """bool [..., rows, Sk]: whether each row lies in one of each key's spans."""
    start, end = spans[..., None, :, :, 0], spans[..., None, :, :, 1]
    rows = rows[:, None]
    inside = (start[..., 0] <= rows) & (rows < end[..., 0])
    for slot in range(1, spans.shape[-2]):
        inside |= (start[..., slot] <= rows) & (rows < end[..., slot])
    return inside


def later_rows(spans: Tensor, q_len: int) -> tuple[Tensor, Tensor]:
    """int64 (start, end), [..., Sk, n]: a plan's spans, cut to the rows that see a key and come after it."""
    k_len = spans.shape[-3]
    start, end = spans.long().unbind(-1)
    following = torch.arange(k_len, device=spans.device)[:, None] + (q_len - k_len + 1)
    return torch.minimum(torch.maximum(start, following), end), end


def count_covering(start: Tensor, end: Tensor, q_len: int) -> Tensor:
    """[..., q_len]: how many keys' spans hold each row."""
    changes = start.new_zeros(*start.shape[:-2], q_len + 1)
    for edge, change in ((start.flatten(-2), 1), (end.flatten(-2), -1)):
        changes = changes.scatter_add(-1, edge, torch.full_like(edge, change))
    return changes.cumsum(-1)[..., :q_len]


def last_covering(start: Tensor, end: Tensor, q_len: int) -> Tensor:
    """[..., q_len]: the largest key whose spans hold each row, or -1."""
    keys = torch.arange(start.shape[-2], device=start.device)[:, None].expand_as(start).flatten(-2)
    start, end = start.flatten(-2), end.flatten(-2)
    # A span is two overlapping blocks of a power of two rows. Going down through the sizes, best[i] is the largest
    # key among the blocks that start at row i, and every block hands its key on to both of its halves.
    best = start.new_full((*start.shape[:-1], q_len + 1), -1)
    size = 1
    while 2 * size <= q_len:
        size *= 2
    while size:
        best = torch.maximum(best, torch.nn.functional.pad(best[..., :-size], (min(size, q_len + 1), 0), value=-1))
        fitting = torch.where((size <= end - start) & (end - start < 2 * size), keys, -1)
        for first in (start, (end - size).clamp(min=0)):
            best = best.scatter_reduce(-1, first, fitting, "amax")
        size //= 2
    return best[..., :q_len]
