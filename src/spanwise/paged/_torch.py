"""The `torch` back end: one request at a time, so no row's bits depend on its batch."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._core.dtypes import wide_dtype, without_autocast
from spanwise._kernels.torch_fp8 import E4M3, quantize
from spanwise._kernels.torch_softmax import exponentiate, finite_or_zero, modify
from spanwise.paged._problem import Problem, Written
from spanwise.platform._target import Target

_QUERIES, _KEYS = 128, 2048


class _Request(NamedTuple):
    entry: int
    length: int
    queries: int


Reader = Callable[[Tensor, Tensor], Tensor]
"""From tokens' pages and offsets to [kv_heads, tokens, dim], in the dtype of sums. The next read may overwrite it."""


def _labelled(stored: Tensor) -> Tensor:
    return stored.view(E4M3) if stored.dtype == torch.uint8 else stored


def _read_on_device(cache: Tensor, dtype: torch.dtype, pages: Tensor, offsets: Tensor) -> Tensor:
    return _labelled(cache[pages, offsets]).to(dtype).transpose(0, 1)


def _host_reader(cache: Tensor, raw: Tensor, wide: Tensor) -> Reader:
    """It copies rows head by head, so that a thread finds in its own L2 the heads that it then multiplies."""
    (*sizes, dim), (*strides, dim_stride) = cache.shape, cache.stride()
    unit = math.gcd(*strides) or 1
    page_step, token_step, head_step = steps = [stride // unit for stride in strides]
    last = sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
    all_rows = cache.as_strided((last + 1 if cache.numel() else 0, dim), (unit, dim_stride))
    heads = torch.arange(sizes[2], device="cpu")[:, None] * head_step

    def read(pages: Tensor, offsets: Tensor) -> Tensor:
        rows = (heads + (pages * page_step).add_(offsets, alpha=token_step)).flatten()
        tokens = torch.index_select(all_rows, 0, rows, out=raw[: rows.numel() * dim].view(-1, dim))
        if wide is not raw:
            tokens = wide[: tokens.numel()].view(-1, dim).copy_(_labelled(tokens))
        return tokens.view(sizes[2], -1, dim)

    return read


def _readers(problem: Problem) -> list[Reader]:
    """Of K and of V."""
    caches, dtype = (problem.k_cache, problem.v_cache), wide_dtype(problem.q.dtype)
    if problem.q.device.type != "cpu":
        return [partial(_read_on_device, cache, dtype) for cache in caches]
    # A fresh buffer for each read would cost more in page faults than the copy does.
    raw = caches[0].new_empty(_KEYS * max(math.prod(x.shape[2:]) for x in caches))
    wide = raw if raw.dtype == dtype else raw.new_empty(raw.shape, dtype=dtype)
    return [_host_reader(cache, raw, wide) for cache in caches]


def _key_range(problem: Problem, request: _Request, rows: range, is_causal: bool) -> list[int]:
    """The local positions of the keys that some of these rows may see."""
    options, first_new = problem.options, request.length - request.queries
    start = 0 if options.window is None else max(first_new + rows.start - options.window, 0)
    stop = max(first_new + rows.stop, 0) if is_causal else request.length
    listed = problem.block_table.shape[1] * problem.k_cache.shape[1]
    return options.sharding.local_count(torch.tensor([start, stop], device="cpu")).clamp(max=listed).tolist()


def _hidden(problem: Problem, request: _Request, rows: range, local: Tensor, drafts: Tensor | None) -> Tensor | None:
    """bool [rows, keys]. None if `_key_range` has said it all."""
    options = problem.options
    if drafts is None and len(rows) == 1:
        return None
    among_new = options.sharding.global_position(local) - (request.length - request.queries)
    behind = torch.arange(rows.start, rows.stop, device=local.device)[:, None] - among_new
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
    read_keys, read_values = readers
    q = q.unflatten(1, (kv_heads, -1)).transpose(0, 1)
    q = q.to(wide_dtype(q.dtype), memory_format=torch.contiguous_format, copy=True).flatten(1, 2)
    scale = options.scale if problem.k_scale is None else problem.k_scale.view(-1, 1, 1).to(q.dtype) * options.scale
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
        scores = modify(torch.bmm(q, read_keys(page, offset).mT).mul_(scale), options.softcap)
        if (hidden := _hidden(problem, request, rows, local, drafts)) is not None:
            scores.unflatten(1, (len(rows), -1)).masked_fill_(hidden[:, None], -torch.inf)
        last_max, row_max = row_max, torch.maximum(row_max, scores.amax(2, keepdim=True))
        shift = finite_or_zero(row_max)
        weights, rescale = exponentiate(scores.sub_(shift)), (last_max - shift).exp_()
        row_sum = row_sum * rescale + weights.sum(2, keepdim=True)
        acc.mul_(rescale).baddbmm_(weights, read_values(page, offset))
    acc *= options.v_factor if problem.v_scale is None else problem.v_scale.view(-1, 1, 1)
    acc, shift, row_sum = (x.unflatten(1, (len(rows), -1)).transpose(0, 1).flatten(1, 2) for x in (acc, shift, row_sum))
    denominator = row_sum if problem.sinks is None else row_sum + (problem.sinks[:, None] - shift).exp()
    return torch.where(row_sum == 0, 0, acc / denominator), (shift + row_sum.log())[..., 0]


def attend(problem: Problem, out: Tensor, lse: Tensor) -> None:
    q, lse = problem.q, lse.mT
    if problem.cu_seqlens_q is None:
        parts = list(zip(q, out, lse, strict=True))
    else:
        cuts = problem.cu_seqlens_q.long().clamp(0, len(q)).cummax(0).values.tolist()
        parts = [(q[start:stop], out[start:stop], lse[start:stop]) for start, stop in pairwise(cuts)]
        for padding in (slice(cuts[0]), slice(cuts[-1], None)):
            out[padding], lse[padding] = 0, -torch.inf
    readers = _readers(problem)
    with without_autocast(q.device):
        for index, (length, (queries, outs, lses)) in enumerate(zip(problem.lengths.tolist(), parts, strict=True)):
            request = _Request(index, max(length, 0), len(queries))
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
