"""The `torch` back end: one request at a time, so no row's bits depend on its batch."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._core.dtypes import wide_dtype, without_autocast
from spanwise._kernels.torch_softmax import exponentiate, finite_or_zero, modify
from spanwise.paged._problem import E4M3, E4M3_MAX, Problem, Written
from spanwise.platform._target import Target

_QUERIES, _KEYS = 128, 2048
_GATHERED = 2**18
"""The elements of a cache that a CPU gathers at once, so that their product finds them in its L2."""


class _Request(NamedTuple):
    index: int
    length: int
    queries: int


class _Reader:
    """Gathers one cache's tokens, in the dtype of sums."""

    def __init__(self, cache: Tensor, dtype: torch.dtype) -> None:
        pages, page_size, *token = cache.shape
        is_host = cache.device.type == "cpu"
        self.step = min(max(_GATHERED // (token[0] * token[1]), 16), _KEYS) if is_host else _KEYS
        self._cache, self._wide = cache, cache.new_empty(self.step, *token, dtype=dtype)
        self._stored = self._wide if cache.dtype == dtype else cache.new_empty(self.step, *token)
        is_flat = pages == 1 or page_size == 1 or cache.stride(0) == page_size * cache.stride(1)
        self._slots = cache.flatten(0, 1) if is_flat else None

    def __call__(self, slots: Tensor) -> Tensor:
        """[kv_heads, slots, dim]. The next call overwrites it."""
        stored, wide, page_size = self._stored[: len(slots)], self._wide[: len(slots)], self._cache.shape[1]
        if self._slots is None:
            stored = self._cache[slots // page_size, slots % page_size]
        else:
            torch.index_select(self._slots, 0, slots, out=stored)
        if stored.dtype != wide.dtype:
            stored = wide.copy_(stored.view(E4M3) if stored.dtype == torch.uint8 else stored)
        return stored.transpose(0, 1)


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
    problem: Problem, readers: list[_Reader], request: _Request, rows: range, q: Tensor
) -> tuple[Tensor, Tensor]:
    """An online softmax for some rows of a request. Returns [tokens, heads, v_dim] and [tokens, heads]."""
    (pages, page_size, kv_heads, v_dim), options, mask = problem.v_cache.shape, problem.options, problem.draft_mask
    drafts = None if mask is None or request.queries > mask.shape[1] else mask[request.index % len(mask)]
    read_keys, read_values = readers
    q = q.unflatten(1, (kv_heads, -1)).transpose(0, 1)
    q = q.to(wide_dtype(q.dtype), memory_format=torch.contiguous_format, copy=True).flatten(1, 2)
    scale = options.scale if problem.k_scale is None else problem.k_scale.view(-1, 1, 1).to(q.dtype) * options.scale
    row_max, acc = q.new_full((*q.shape[:2], 1), -torch.inf), q.new_zeros(*q.shape[:2], v_dim)
    row_sum, shift = torch.zeros_like(row_max), torch.zeros_like(row_max)
    start, stop = _key_range(problem, request, rows, options.causal and drafts is None)
    for first in range(start, stop, _KEYS):
        local = torch.arange(first, min(first + _KEYS, stop), device=q.device)
        page = problem.block_table[request.index, local // page_size].long()
        exists = (page >= 0) & (page < pages)
        local, slots = local[exists], (page * page_size + local % page_size)[exists]
        if not len(slots):
            continue
        scores = torch.cat([torch.bmm(q, read_keys(some).mT) for some in slots.split(read_keys.step)], 2)
        scores = modify(scores.mul_(scale), options.softcap)
        if (hidden := _hidden(problem, request, rows, local, drafts)) is not None:
            scores.unflatten(1, (len(rows), -1)).masked_fill_(hidden[:, None], -torch.inf)
        last_max, row_max = row_max, torch.maximum(row_max, scores.amax(2, keepdim=True))
        shift = finite_or_zero(row_max)
        weights, rescale = exponentiate(scores.sub_(shift)), (last_max - shift).exp_()
        row_sum = row_sum * rescale + weights.sum(2, keepdim=True)
        acc *= rescale
        for some, their_weights in zip(slots.split(read_values.step), weights.split(read_values.step, 2), strict=True):
            acc.baddbmm_(their_weights, read_values(some))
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
    readers = [_Reader(cache, wide_dtype(q.dtype)) for cache in (problem.k_cache, problem.v_cache)]
    with without_autocast(q.device):
        for index, (length, (queries, outs, lses)) in enumerate(zip(problem.lengths.tolist(), parts, strict=True)):
            request = _Request(index, max(length, 0), len(queries))
            for first in range(0, len(queries), _QUERIES):
                rows, some = range(first, min(first + _QUERIES, len(queries))), slice(first, first + _QUERIES)
                outs[some], lses[some] = _attend(problem, readers, request, rows, queries[some])


def _quantized(written: Written, tokens: Tensor) -> Tensor:
    # PyTorch would multiply by a number's reciprocal, which rounds twice.
    scale = tokens.new_full((), written.factor, dtype=torch.float32) if written.scale is None else written.scale
    scaled = (tokens.float() / scale.view(-1, 1)).clamp(-E4M3_MAX, E4M3_MAX)
    return scaled.to(E4M3).view(torch.uint8).masked_fill(~tokens.isfinite(), 0x7F)


def append(keys: Written, values: Written, slots: Tensor, target: Target | None) -> None:
    (pages, page_size), slots = keys.cache.shape[:2], slots.long()
    is_here = (slots >= 0) & (slots < pages * page_size)
    slots = slots[is_here]
    for written in (keys, values):
        tokens = written.tokens[is_here]
        stored = _quantized(written, tokens) if written.cache.dtype == torch.uint8 else tokens
        written.cache[slots // page_size, slots % page_size] = stored
