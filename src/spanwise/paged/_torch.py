"""The `torch` back end. Each product is of one request, so no row's bits depend on its batch."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._core.dtypes import wide_dtype, without_autocast
from spanwise._kernels.torch_fp8 import quantize
from spanwise._kernels.torch_softmax import add_bias, exponentiate, finite_or_zero, modify
from spanwise.paged._fused_decode import can_fuse, fused_decode
from spanwise.paged._problem import Problem, Written
from spanwise.paged._readers import MOST_TOKENS, Reader, reader_of
from spanwise.platform._target import Target

_QUERIES, _KEYS = 128, MOST_TOKENS


class _Request(NamedTuple):
    entry: int
    length: int
    queries: int


class _Part(NamedTuple):
    q: Tensor
    out: Tensor
    lse: Tensor


def _scale(problem: Problem, dtype: torch.dtype) -> Tensor | float:
    scale = problem.options.scale
    return scale if problem.k_scale is None else problem.k_scale.view(-1, 1, 1).to(dtype) * scale


def _key_range(problem: Problem, request: _Request, rows: range, is_causal: bool) -> list[int]:
    """The local positions of the keys that some of these rows may see."""
    options, first_new = problem.options, request.length - request.queries
    start = 0 if options.window is None else max(first_new + rows.start - options.window, 0)
    stop = max(first_new + rows.stop, 0) if is_causal else request.length
    listed = problem.block_table.shape[1] * problem.k_cache.shape[1]
    return options.sharding.local_count(torch.tensor([start, stop], device="cpu")).clamp(max=listed).tolist()


def _distances(problem: Problem, request: _Request, rows: range, local: Tensor) -> tuple[Tensor, Tensor]:
    """(each key's position among the new tokens, how far it is behind each row)."""
    among_new = problem.options.sharding.global_position(local) - (request.length - request.queries)
    return among_new, torch.arange(rows.start, rows.stop, device=local.device)[:, None] - among_new


def _hidden(problem: Problem, request: _Request, rows: range, local: Tensor, drafts: Tensor | None) -> Tensor | None:
    """bool [rows, keys]. None if `_key_range` has said it all."""
    options = problem.options
    if drafts is None and len(rows) == 1:
        return None
    among_new, behind = _distances(problem, request, rows, local)
    if drafts is None:
        hidden = (behind < 0) & options.causal
    else:
        hidden = ~drafts[rows.start : rows.stop, among_new.clamp(min=0)] & (among_new >= 0)
    return hidden if options.window is None else hidden | (behind > options.window)


def _attend(
    problem: Problem, readers: list[Reader], request: _Request, rows: range, q: Tensor
) -> tuple[Tensor, Tensor]:
    """An online softmax for some rows of a request. Returns [tokens, heads, v_dim] and [tokens, heads]."""
    (pages, page_size, kv_heads, v_dim), options, mask = problem.v_cache.shape, problem.options, problem.draft_mask
    drafts = None if mask is None or request.queries > mask.shape[1] else mask[request.entry % len(mask)]
    q = q.unflatten(1, (kv_heads, -1)).transpose(0, 1)
    q = q.to(wide_dtype(q.dtype), memory_format=torch.contiguous_format, copy=True).flatten(1, 2)
    scale = _scale(problem, q.dtype)
    row_max, acc = q.new_full((*q.shape[:2], 1), -torch.inf), q.new_zeros(*q.shape[:2], v_dim)
    row_sum, shift = torch.zeros_like(row_max), torch.zeros_like(row_max)
    start, stop = _key_range(problem, request, rows, options.causal and drafts is None)
    for first in range(start, stop, _KEYS):
        local = torch.arange(first, min(first + _KEYS, stop), device=q.device)
        page = problem.block_table[request.entry].index_select(0, local // page_size).long()
        if not (exists := (page >= 0) & (page < pages)).all():
            local, page = local[exists], page[exists]
        if not len(local):
            continue
        offset = local % page_size
        (keys,), (values,) = (read(page, offset, [len(page)]) for read in readers)
        scores = modify(torch.bmm(q, keys.mT).mul_(scale), options.softcap)
        if problem.slopes is not None:
            slopes = problem.slopes.expand(len(problem.lengths), -1)[request.entry].view(kv_heads, 1, -1, 1)
            add_bias(
                scores.unflatten(1, (len(rows), -1)), slopes, _distances(problem, request, rows, local)[1][:, None]
            )
        if (hidden := _hidden(problem, request, rows, local, drafts)) is not None:
            scores.unflatten(1, (len(rows), -1)).masked_fill_(hidden[:, None], -torch.inf)
        last_max, row_max = row_max, torch.maximum(row_max, scores.amax(2, keepdim=True))
        shift = finite_or_zero(row_max)
        weights, rescale = exponentiate(scores.sub_(shift)), (last_max - shift).exp_()
        row_sum = row_sum * rescale + weights.sum(2, keepdim=True)
        acc.mul_(rescale).baddbmm_(weights, values)
    return _close(problem, *(x.unflatten(1, (len(rows), -1)).transpose(0, 1) for x in (acc, shift, row_sum)))


def _close(problem: Problem, acc: Tensor, shift: Tensor, row_sum: Tensor) -> tuple[Tensor, Tensor]:
    """From [tokens, kv_heads, group, v_dim or 1]."""
    acc *= problem.options.v_factor if problem.v_scale is None else problem.v_scale.view(-1, 1, 1)
    acc, shift, row_sum = (x.flatten(1, 2) for x in (acc, shift, row_sum))
    denominator = row_sum if problem.sinks is None else row_sum + (problem.sinks[:, None] - shift).exp()
    return torch.where(row_sum == 0, 0, acc / denominator), (shift + row_sum.log())[..., 0]


def _decode(problem: Problem, readers: list[Reader], parts: list[_Part]) -> set[int]:
    """Serves those requests that PyTorch's fused kernel can, and returns their entries."""
    entries = [entry for entry, part in enumerate(parts) if len(part.q) == 1]
    if not entries or not can_fuse(problem):
        return set()
    q = torch.cat([parts[entry].q for entry in entries]).unflatten(1, (problem.k_cache.shape[2], -1))
    q = q.to(wide_dtype(q.dtype))
    sums, doubted = fused_decode(problem, readers, torch.tensor(entries, device="cpu"), q * _scale(problem, q.dtype))
    for entry, out, lse in zip(entries, *_close(problem, *sums), strict=True):
        parts[entry].out.copy_(out)
        parts[entry].lse.copy_(lse)
    return set(entries) - doubted


def attend(problem: Problem, out: Tensor, lse: Tensor) -> None:
    q, lse = problem.q, lse.mT
    if problem.cu_seqlens_q is None:
        parts = list(map(_Part, q, out, lse))
    else:
        cuts = problem.cu_seqlens_q.long().clamp(0, len(q)).cummax(0).values.tolist()
        parts = [_Part(q[start:stop], out[start:stop], lse[start:stop]) for start, stop in pairwise(cuts)]
        for padding in (slice(cuts[0]), slice(cuts[-1], None)):
            out[padding], lse[padding] = 0, -torch.inf
    readers = [reader_of(cache, wide_dtype(q.dtype)) for cache in (problem.k_cache, problem.v_cache)]
    with without_autocast(q.device):
        decoded = _decode(problem, readers, parts)
        for entry, (length, (queries, outs, lses)) in enumerate(zip(problem.lengths.tolist(), parts, strict=True)):
            if entry in decoded:
                continue
            request = _Request(entry, max(length, 0), len(queries))
            for first in range(0, len(queries), _QUERIES):
                rows, some = range(first, min(first + _QUERIES, len(queries))), slice(first, first + _QUERIES)
                outs[some], lses[some] = _attend(problem, readers, request, rows, queries[some])


def append(keys: Written, values: Written, slots: Tensor, target: Target | None) -> None:
    (pages, page_size), slots = keys.cache.shape[:2], slots.long()
    is_here = (slots >= 0) & (slots < pages * page_size)
    slots = slots[is_here]
    for written in (keys, values):
        tokens = written.tokens[is_here]
        stored = quantize(tokens, written.scale, written.factor) if written.cache.dtype == torch.uint8 else tokens
        written.cache[slots // page_size, slots % page_size] = stored
