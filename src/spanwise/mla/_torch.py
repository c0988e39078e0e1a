"""The `torch` back end: one sequence at a time, so no row's bits depend on its batch."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from spanwise._core.dtypes import wide_dtype, without_autocast
from spanwise._kernels.sharding import Sharding
from spanwise._kernels.torch_fp8 import E4M3, quantize
from spanwise._kernels.torch_softmax import exponentiate, finite_or_zero
from spanwise.mla import _format
from spanwise.mla._problem import CacheScale, Paged, Problem, Result, Selected

_QUERIES, _KEYS = 32, 2048

Block = tuple[Tensor, Tensor, Tensor | None]
"""A cache, some keys' slots in it, and whether each query token sees each of them, or None if all do."""


def _paged_blocks(paged: Paged, entry: int, tokens: int, rows: slice, cache: Tensor) -> Iterator[Block]:
    """For these `rows` of a sequence's `tokens` queries."""
    pages, page_size = cache.shape[:2]
    table, length = paged.block_table[entry].long(), paged.lengths[entry].long().clamp(min=0)
    count = min(int(paged.sharding.local_count(length)), len(table) * page_size)
    for first in range(0, count, _KEYS):
        local = torch.arange(first, min(first + _KEYS, count), device=cache.device)
        page = table[local // page_size]
        exists = (page >= 0) & (page < pages)
        local, page, visible = local[exists], page[exists], None
        among_new = paged.sharding.global_position(local) - (length - tokens)
        if paged.draft_mask is not None and tokens <= paged.draft_mask.shape[1]:
            visible = paged.draft_mask[entry % len(paged.draft_mask), rows][:, among_new.clamp(min=0)] | (among_new < 0)
        elif paged.causal and tokens > 1:
            visible = among_new <= torch.arange(rows.start, rows.stop, device=cache.device)[:, None]
        yield cache, page * page_size + local % page_size, visible


def _sparse_blocks(keys: Selected, entry: int, token: int, main: Tensor) -> Iterator[Block]:
    for cache, indices, counts in ((main, keys.indices, keys.counts), keys[2:]):
        if cache is not None and indices is not None:
            count = None if counts is None else max(int(counts[entry]), 0)
            for slots in indices[entry, token, :count].long().split(_KEYS):
                yield cache, slots[(slots >= 0) & (slots < cache.shape[0] * cache.shape[1])], None


def _attend(problem: Problem, q: Tensor, blocks: Iterable[Block], result: Result) -> None:
    """An online softmax for q, [tokens, H, D]. `result` holds views for those tokens."""
    v_dim = result.out.shape[2]
    q = q.to(wide_dtype(q.dtype), memory_format=torch.contiguous_format, copy=True)
    factor = (
        problem.cache_scale.number if problem.cache_scale.tensor is None else problem.cache_scale.tensor.to(q.dtype)
    )
    row_max = q.new_full((*q.shape[:2], 1), -torch.inf)
    row_sum, shift, acc = torch.zeros_like(row_max), torch.zeros_like(row_max), q.new_zeros(result.out.shape)
    for cache, slots, visible in blocks:
        if not len(slots):
            continue
        keys = _format.read(cache, (slots // cache.shape[1], slots % cache.shape[1]))[:, 0]
        if keys.dtype == torch.uint8:
            keys = _format.decode(keys) if _format.grouped_bytes(keys, q.shape[2]) else keys.view(E4M3)
        keys = keys.to(q.dtype)
        scores = (q @ keys.T).mul_(problem.scale * factor)
        if visible is not None:
            scores.masked_fill_(~visible[:, None], -torch.inf)
        last_max, row_max = row_max, torch.maximum(row_max, scores.amax(2, keepdim=True))
        shift = finite_or_zero(row_max)
        weights, rescale = exponentiate(scores.sub_(shift)), (last_max - shift).exp_()
        row_sum = row_sum * rescale + weights.sum(2, keepdim=True)
        acc = acc * rescale + weights @ keys[:, :v_dim]
    denominator = row_sum if problem.sinks is None else row_sum + (problem.sinks[:, None] - shift).exp()
    result.out.copy_(torch.where(row_sum == 0, 0, acc * factor / denominator))
    result.lse.copy_((shift + row_sum.log())[..., 0].T)
    if result.row_max is not None:
        result.row_max.copy_(row_max[..., 0].T)


def _part(result: Result, tokens: slice) -> Result:
    """Of one batch entry's, or of a ragged one."""
    out, lse, row_max = result
    return Result(out[tokens], lse[:, tokens], None if row_max is None else row_max[:, tokens])


def _sequences(problem: Problem, result: Result) -> Iterator[tuple[Tensor, Result]]:
    """Each one's queries, and its part of the result. It clears the padding."""
    q, keys = problem.q, problem.keys
    if not isinstance(keys, Paged) or keys.cu_seqlens_q is None:
        return zip(q, map(Result, *result), strict=True)
    cuts = keys.cu_seqlens_q.long().clamp(0, len(q)).cummax(0).values.tolist()
    for padding in (slice(cuts[0]), slice(cuts[-1], None)):
        result.out[padding], result.lse[:, padding] = 0, -torch.inf
    return ((q[start:stop], _part(result, slice(start, stop))) for start, stop in pairwise(cuts))


def attend(problem: Problem, result: Result) -> None:
    cache, keys = problem.cache, problem.keys
    at_once = _QUERIES if isinstance(keys, Paged) else 1
    with without_autocast(cache.device):
        for entry, (q, own) in enumerate(_sequences(problem, result)):
            for first in range(0, len(q), at_once):
                rows = slice(first, min(first + at_once, len(q)))
                if isinstance(keys, Paged):
                    blocks = _paged_blocks(keys, entry, len(q), rows, cache)
                else:
                    blocks = _sparse_blocks(keys, entry, first, cache)
                _attend(problem, q[rows], blocks, _part(own, rows))


def append(
    cache: Tensor, scale: CacheScale, kv: Tensor, block_table: Tensor, positions: Tensor, sharding: Sharding
) -> None:
    (pages, page_size), positions = cache.shape[:2], positions.long()
    local = sharding.local_count(positions)
    is_here = (
        (positions >= 0) & (sharding.global_position(local) == positions) & (local < block_table.shape[1] * page_size)
    )
    entry, local, kv = is_here.nonzero()[:, 0], local[is_here], kv[is_here]
    page = block_table[entry, local // page_size]
    exists = (page >= 0) & (page < pages)
    kv = kv[exists]
    if cache.dtype == torch.uint8:
        size = _format.grouped_bytes(cache, kv.shape[2])
        kv = _format.encode(kv, size) if size else quantize(kv, *scale)
    _format.write(cache, (page[exists], local[exists] % page_size), kv)
