"""The kernel that lists a step's blocks, shares the SMs between the lists, and clears the padding rows.

Wild boundaries and lengths are clamped here. Every CTA scans all the requests, and they write the blocks in turn.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import padded_dim
from spanwise._kernels.pages import PAGE_ARGUMENTS, Pages
from spanwise._kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from spanwise._kernels.softmax import INF
from spanwise._kernels.split_kv.lists import (
    BLOCK_WORDS,
    CLAIMED,
    CTAS,
    FAR,
    SPLIT_BLOCKS,
    WHOLE_BLOCKS,
    Block,
    Rule,
    Schedule,
    end_key_of,
    first_key_of,
    first_new_of,
)
from spanwise._kernels.split_kv.partials import EXTENT_WORDS, FIRST_ROW, ROW_COUNT
from spanwise._runtime.launcher import Launcher
from spanwise.platform._target import Target

_SCHEDULE_CTAS = 64
_REQUESTS, _CLEARED = tl.constexpr(256), tl.constexpr(32)
_BLOCK_KEYS = tl.constexpr(256)
"""What starting and ending a block costs, in keys."""
_FINE = tl.constexpr(4)
"""Blocks need no splitting to end together if a CTA has time for this many of them."""


class Step(NamedTuple):
    batch: tl.tensor
    tokens: tl.tensor
    """q's if it has boundaries, and else each request's."""
    heads: tl.tensor
    rule: Rule
    pages: Pages


class Requests(NamedTuple):
    """Some of a step's."""

    indices: tl.tensor
    starts: tl.tensor
    queries: tl.tensor
    first_new: tl.tensor


class Listing(NamedTuple):
    """How one list is made."""

    tokens: tl.tensor
    """The most queries in a block."""
    capacity: tl.tensor
    ctas: tl.tensor


@triton.jit
def _boundary(boundaries: tl.tensor, index: tl.tensor, exists: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(boundaries + index, exists, 0), 0), tokens).to(tl.int32)


@triton.jit
def _read_requests(step: Step, lengths: tl.tensor, boundaries: tl.tensor, first: tl.tensor) -> Requests:
    indices = first + tl.arange(0, _REQUESTS)
    exists = indices < step.batch
    if boundaries is None:
        starts, queries = indices * step.tokens, tl.where(exists, step.tokens, 0)
    else:
        starts = _boundary(boundaries, indices, exists, step.tokens)
        queries = tl.maximum(_boundary(boundaries, indices + 1, exists, step.tokens) - starts, 0)
    return Requests(indices, starts, queries, first_new_of(tl.load(lengths + indices, exists, 0), queries))


@triton.jit
def _cost_of(step: Step, requests: Requests, query: tl.tensor) -> tl.tensor:
    """In keys, of the block that has that query."""
    end = end_key_of(step.pages, step.rule, requests.first_new, requests.queries, query)
    return (end - first_key_of(step.pages, step.rule, requests.first_new, query) + _BLOCK_KEYS).to(tl.float32)


@triton.jit
def _total_costs(
    step: Step, lengths: tl.tensor, boundaries: tl.tensor, few: Listing, many: Listing
) -> tuple[tl.tensor, tl.tensor]:
    few_total, many_total = 0.0, 0.0
    for first in range(0, step.batch, _REQUESTS):
        requests = _read_requests(step, lengths, boundaries, first)
        queries = requests.queries
        costs = _cost_of(step, requests, queries // 2) * ((queries + many.tokens - 1) // many.tokens)
        few_total += tl.sum(tl.where(queries <= few.tokens, costs, 0.0), 0)
        many_total += tl.sum(tl.where(queries <= few.tokens, 0.0, costs), 0)
    return few_total, many_total


@triton.jit
def _part_of(ctas: tl.tensor, time: tl.tensor, other_time: tl.tensor) -> tl.tensor:
    """One list is bound by memory and one by compute, so they gain by running side by side, and ending together."""
    return tl.maximum((ctas * time / tl.maximum(time + other_time, 1.0) + 0.5).to(tl.int32), 1)


@triton.jit
def _list_blocks(
    schedule: Schedule,
    listed: tl.tuple,
    step: Step,
    listing: Listing,
    wave: tl.tensor,
    requests: Requests,
    is_own: tl.tensor,
) -> tl.tuple:
    """Adds blocks to the `listed` ones of each half, and returns the new counts.

    A request's blocks stay whole in multiples of its `wave`. Those are its last, and go longest first.
    """
    indices, starts, queries, first_new = requests
    counts = tl.where(is_own, (queries + listing.tokens - 1) // listing.tokens, 0)
    split, whole = (counts % wave).to(tl.int64), (counts - counts % wave).to(tl.int64)
    split_starts, whole_starts = listed[0] + tl.cumsum(split, 0) - split, listed[1] + tl.cumsum(whole, 0) - whole
    for index in range(tl.program_id(0), tl.max(counts, 0), tl.num_programs(0)):
        first = index * listing.tokens
        at = tl.where(index < split, split_starts + index, whole_starts + (counts - 1 - index))
        # Only boundaries that overlap can make too many.
        exists, taken = (index < counts) & (at < listing.capacity), tl.minimum(queries - first, listing.tokens)
        at += tl.where(index < split, 0, listing.capacity)
        first_key = first_key_of(step.pages, step.rule, first_new, first)
        end_key = end_key_of(step.pages, step.rule, first_new, queries, first + taken - 1)
        tl.store(schedule.key_counts + at, end_key - first_key, exists)
        tl.store(schedule.extents + EXTENT_WORDS * at + FIRST_ROW, (starts + first) * step.heads, exists)
        tl.store(schedule.extents + EXTENT_WORDS * at + ROW_COUNT, taken * step.heads, exists)
        block = Block(indices, first_key, first, queries, first_new)
        for word in tl.static_range(BLOCK_WORDS):
            tl.store(schedule.blocks + BLOCK_WORDS * at + word, block[word], exists)
    return listed[0] + tl.sum(split, 0), listed[1] + tl.sum(whole, 0)


@triton.jit
def _close_list(schedule: Schedule, listed: tl.tuple, listing: Listing, ctas: tl.tensor) -> None:
    if tl.program_id(0) == 0:
        tl.store(schedule.sizes + SPLIT_BLOCKS, tl.minimum(listed[0], listing.capacity))
        tl.store(schedule.sizes + WHOLE_BLOCKS, tl.minimum(listed[1], listing.capacity))
        tl.store(schedule.sizes + CTAS, ctas)
        tl.store(schedule.sizes + CLAIMED, 0)


@triton.jit
def _clear(out: tl.tensor, lse: tl.tensor, start: tl.tensor, stop: tl.tensor, step: Step, V_DIM: tl.constexpr) -> None:
    """Gives these padding tokens 0 and -inf."""
    dims, heads = tl.arange(0, padded_dim(V_DIM))[None, :], step.heads
    for first in range(start * heads + tl.program_id(0) * _CLEARED, stop * heads, tl.num_programs(0) * _CLEARED):
        rows = first + tl.arange(0, _CLEARED)
        exists = rows < stop * heads
        tl.store(out + rows.to(tl.int64)[:, None] * V_DIM + dims, 0.0, exists[:, None] & (dims < V_DIM))
        tl.store(lse + (rows % heads * step.tokens + rows // heads), -INF, exists)


_LISTINGS = [f"{name}_{field}" for name in ("few", "many") for field in Listing._fields]


@triton.jit(
    do_not_specialize=["batch", "tokens", "heads", *_LISTINGS, "is_queued", *Rule._fields, *PAGE_ARGUMENTS],
    do_not_specialize_on_alignment=["lengths", "boundaries", "out"],
)
def schedule_kernel(
    lengths: tl.tensor,
    boundaries: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    few_schedule: Schedule,
    many_schedule: Schedule,
    batch: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    few_tokens: tl.int32,
    few_capacity: tl.int32,
    few_ctas: tl.int32,
    many_tokens: tl.int32,
    many_capacity: tl.int32,
    many_ctas: tl.int32,
    is_queued: tl.int32,
    few_cost: tl.float32,
    causal: tl.int32,
    window: tl.int32,
    draft_size: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    table_width: tl.int32,
    rank: tl.int32,
    world_size: tl.int32,
    interleave: tl.int32,
    V_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Only a second list that `is_queued` gets whole blocks.

    `few_cost` is an SM's time for a key of the first list, in units of that for a key of the second. If it is 0, they
    do not share the SMs.
    """
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    paging = Pages(pages, page_size, table_width, rank, world_size, interleave)
    step = Step(batch, tokens, heads, Rule(causal, window, draft_size), paging)
    few = Listing(few_tokens, few_capacity, few_ctas)
    many = Listing(many_tokens, many_capacity, many_ctas)
    zero, few_total, many_total = tl.cast(0, tl.int64), 0.0, 0.0
    if is_queued != 0:
        few_total, many_total = _total_costs(step, lengths, boundaries, few, many)
    if few_cost > 0:
        few_ctas = _part_of(few_ctas, few_total * few_cost, many_total)
        many_ctas = _part_of(many_ctas, many_total, few_total * few_cost)
    few_listed, many_listed = (zero, zero), (zero, zero)
    for first in range(0, batch, _REQUESTS):
        requests = _read_requests(step, lengths, boundaries, first)
        is_few = requests.queries <= few_tokens
        if few_capacity > 0:
            few_listed = _list_blocks(few_schedule, few_listed, step, few, FAR, requests, is_few)
        if many_capacity > 0:
            is_fine = _cost_of(step, requests, requests.queries - 1) * _FINE <= many_total / many.ctas
            wave = tl.where(is_queued != 0, tl.where(is_fine, 1, many_ctas), FAR)
            many_listed = _list_blocks(many_schedule, many_listed, step, many, wave, requests, ~is_few)
    _close_list(few_schedule, few_listed, few, few_ctas)
    _close_list(many_schedule, many_listed, many, many_ctas)
    if boundaries is not None:
        _clear(out, lse, 0, _boundary(boundaries, 0, True, tokens), step, V_DIM)
        _clear(out, lse, _boundary(boundaries, batch, True, tokens), tokens, step, V_DIM)


_launch = Launcher(schedule_kernel)


def fill_lists(
    target: Target,
    lengths: Tensor,
    boundaries: Tensor | None,
    out: Tensor,
    lse: Tensor,
    few: tuple[Schedule, Listing],
    many: tuple[Schedule, Listing],
    seeing: tuple[int, ...],
    is_queued: bool = False,
    few_cost: float = 0.0,
) -> None:
    """Launches the kernel. The tensors are contiguous, and `seeing` is the `Rule` with the PAGE_ARGUMENTS."""
    (tokens, heads, v_dim), pdl = out.shape[-3:], pdl_options(target)
    has_one_block_each = boundaries is None and not many[1].capacity
    _launch(
        (1 if has_one_block_each else min(target.sm_count + 1, _SCHEDULE_CTAS),),
        *(lengths, boundaries, out, lse, few[0], many[0], lengths.shape[0], tokens, heads, *few[1], *many[1]),
        *(int(is_queued), few_cost, *seeing, v_dim, bool(pdl)),
        **pdl,
    )
