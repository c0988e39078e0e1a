"""Requests of one query on a CPU: split-KV, with PyTorch's fused kernel for each piece of a request's keys.

All else is done once for the batch, as small operations would cost a third of the time. No bits depend on the batch.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from spanwise._kernels.torch_softmax import exponentiate, finite_or_zero
from spanwise._runtime.torch_private import cpu_attention
from spanwise.paged._problem import Problem
from spanwise.paged._readers import MOST_TOKENS, Reader

_STRIP_ELEMENTS = 2**19
"""Of K. More would leave the CPU's caches between their copy and their use."""
_SHORTEST_STRIP = 64


def can_fuse(problem: Problem) -> bool:
    q, has_rule = problem.q, problem.draft_mask is not None or problem.slopes is not None or problem.options.softcap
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


def _cut(count: int, longest_strip: int) -> Iterator[tuple[int, int]]:
    """(its strips, its tokens) for each piece of a request's keys.

    A piece has a strip for each thread, which then reads the tokens that it copied. Two cores may share no cache.
    """
    while count:
        tokens = min(count, MOST_TOKENS)
        strips = max(min(torch.get_num_threads(), tokens // _SHORTEST_STRIP), 1)
        tokens = strips * min(tokens // strips, longest_strip)
        yield strips, tokens
        count -= tokens


def _attend_strips(q: Tensor, k: Tensor, v: Tensor, strips: int) -> tuple[Tensor, Tensor]:
    k, v = (x.unflatten(1, (strips, -1)).transpose(0, 1) for x in (k, v))
    return cpu_attention(q.expand(strips, -1, -1, -1), k, v, scale=1.0)


def fused_decode(
    problem: Problem, readers: list[Reader], entries: Tensor, q: Tensor
) -> tuple[tuple[Tensor, Tensor, Tensor], set[int]]:
    """q is scaled, and [requests, kv_heads, group, dim].

    Returns the softmax's (acc, shift, row_sum), and the entries for which these are in doubt.
    """
    pages, offsets, counts = _locate_keys(problem, entries)
    longest_strip = max(_STRIP_ELEMENTS // (q.shape[1] * q.shape[3]), 1)
    pieces = [(at, *piece) for at, count in enumerate(counts) for piece in _cut(count, longest_strip)]
    row_max = torch.full_like(q[..., :1], -torch.inf)
    acc, row_sum = torch.zeros_like(q), torch.zeros_like(row_max)
    if not pieces:
        return (acc, finite_or_zero(row_max), row_sum), set()
    sizes, queries = [tokens for *_, tokens in pieces], q.contiguous().split(1)
    reads = zip(pieces, *(read(pages, offsets, sizes) for read in readers), strict=True)
    partials = [_attend_strips(queries[at], k, v, strips) for (at, strips, _), k, v in reads]
    outs, lses = map(torch.cat, zip(*partials, strict=True))
    index, lses = entries.new_tensor([at for at, strips, _ in pieces for _ in range(strips)]), lses[..., None]
    shift = finite_or_zero(row_max.scatter_reduce_(0, index.view(-1, 1, 1, 1).expand_as(lses), lses, "amax"))
    weights = exponentiate(lses - shift[index])
    # The kernel may take a row of NaN for one that sees no key, to which it gives an LSE of 0.
    doubted = set(entries[index[~lses.flatten(1).all(1)]].tolist())
    return (acc.index_add_(0, index, outs * weights), shift, row_sum.index_add_(0, index, weights)), doubted
