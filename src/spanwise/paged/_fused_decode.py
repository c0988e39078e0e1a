"""Requests of one query on a CPU: split-KV, with PyTorch's fused kernel for each piece of a request's keys.

All else is done once for the batch, as small operations would cost a third of the time. No bits depend on the batch.
"""

import torch
from torch import Tensor

from spanwise._kernels.torch_softmax import exponentiate, finite_or_zero
from spanwise._runtime.torch_private import cpu_attention
from spanwise.paged._problem import Problem
from spanwise.paged._readers import MOST_TOKENS, Reader

_PIECE_ELEMENTS = 2**19
"""Of K. More would leave the CPU's caches between their copy and their use."""


def can_fuse(problem: Problem) -> bool:
    q, has_rule = problem.q, problem.draft_mask is not None or problem.options.softcap
    if q.device.type != "cpu" or has_rule or q.shape[-1] != problem.v_cache.shape[3]:
        return False
    if not cpu_attention:
        cpu_attention.warn("separate products to decode on a CPU")
    return bool(cpu_attention)


def _locate_keys(problem: Problem, entries: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """(the pages and offsets of the keys that exist, request by request, and each request's count)."""
    (pages, page_size), options, table = problem.k_cache.shape[:2], problem.options, problem.block_table[entries].long()
    lengths = problem.lengths[entries].long().clamp(min=0)
    firsts = lengths * 0 if options.window is None else (lengths - 1 - options.window).clamp(min=0)
    starts, stops = options.sharding.local_count(torch.stack((firsts, lengths)))[:, :, None]
    page_starts = torch.arange(table.shape[1], device="cpu") * page_size
    # Of each page, the offsets from `low` to `high` are seen.
    low, high = ((x - page_starts).clamp_(0, page_size) for x in (starts, stops))
    counts = (high - low) * ((table >= 0) & (table < pages))
    origins = low.flatten() - (counts.flatten().cumsum(0) - counts.flatten())
    places = torch.repeat_interleave(counts.flatten())
    offsets = origins.index_select(0, places) + torch.arange(len(places), device="cpu")
    return table.flatten().index_select(0, places), offsets, counts.sum(1).tolist()


def fused_decode(
    problem: Problem, readers: list[Reader], entries: Tensor, q: Tensor
) -> tuple[tuple[Tensor, Tensor, Tensor], set[int]]:
    """q is scaled, and [requests, kv_heads, group, dim].

    Returns the softmax's (acc, shift, row_sum), and the entries for which these are in doubt.
    """
    pages, offsets, counts = _locate_keys(problem, entries)
    size = min(max(_PIECE_ELEMENTS // (q.shape[1] * q.shape[3]), 1), MOST_TOKENS)
    pieces = [(at, min(size, count - first)) for at, count in enumerate(counts) for first in range(0, count, size)]
    row_max = torch.full_like(q[..., :1], -torch.inf)
    acc, row_sum = torch.zeros_like(q), torch.zeros_like(row_max)
    if not pieces:
        return (acc, finite_or_zero(row_max), row_sum), set()
    (owners, sizes), queries = map(list, zip(*pieces, strict=True)), q.contiguous().split(1)
    reads = zip(owners, *(read(pages, offsets, sizes) for read in readers), strict=True)
    partials = [cpu_attention(queries[owner], k[None], v[None], scale=1.0) for owner, k, v in reads]
    outs, lses = map(torch.cat, zip(*partials, strict=True))
    index, lses = entries.new_tensor(owners), lses[..., None]
    shift = finite_or_zero(row_max.scatter_reduce_(0, index.view(-1, 1, 1, 1).expand_as(lses), lses, "amax"))
    weights = exponentiate(lses - shift[index])
    # The kernel may take a row of NaN for one that sees no key, to which it gives an LSE of 0.
    doubted = set(entries[index[~lses.flatten(1).all(1)]].tolist())
    return (acc.index_add_(0, index, outs * weights), shift, row_sum.index_add_(0, index, weights)), doubted
