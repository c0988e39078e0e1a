"""Turns requests into *blocks* on the device: runs of one request's queries, each with the keys that it may see.

The blocks are the sequences of split-KV. Requests with few queries, whose time is that of reading their keys, go on one
list, and the others on a second, for a kernel with larger tiles. Wild boundaries and lengths are clamped here.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import padded_dim
from spanwise._kernels.pages import PAGE_ARGUMENTS, Pages, local_count
from spanwise._kernels.pdl import pdl_launch_dependents, pdl_wait
from spanwise._kernels.softmax import INF
from spanwise._kernels.split_kv.partials import EXTENT_WORDS, FIRST_ROW, ROW_COUNT

FAR = tl.constexpr(2**30)
"""Beyond any length, and the window of a call that has none."""
_REQUESTS, _CLEARED = tl.constexpr(256), tl.constexpr(32)


class Block(NamedTuple):
    """A record of `Schedule.blocks`."""

    request: tl.tensor
    first_key: tl.tensor
    """A local position. Split-KV counts the block's keys from it."""
    first_query: tl.tensor
    """Among those of its request."""
    queries: tl.tensor
    first_new: tl.tensor
    """The count of its request's queries, and the global position of the first."""


_BLOCK_WORDS = tl.constexpr(len(Block._fields))


class Schedule(NamedTuple):
    """One list, in two halves of its capacity each. All are int32.

    Split-KV divides the blocks of the first half. The second holds *waves*: runs of one request's blocks, one for each
    CTA. Those are about as long, and the CTAs read their keys in step, so that all but one find them in L2.
    """

    sizes: tl.tensor
    """[2]: the count of blocks in each half."""
    key_counts: tl.tensor
    extents: tl.tensor
    blocks: tl.tensor


def new_schedule(like: Tensor, capacity: int) -> Schedule:
    shapes = ((2,), (2 * capacity,), (2 * capacity, EXTENT_WORDS.value), (2 * capacity, _BLOCK_WORDS.value))
    return Schedule(*(like.new_empty(shape, dtype=torch.int32) for shape in shapes))


class Rule(NamedTuple):
    """What a query sees."""

    causal: tl.tensor
    window: tl.tensor
    draft_size: tl.tensor
    """The draft mask serves requests of at most this many queries. It is 0 if there is none."""


@triton.jit
def read_block(schedule: Schedule, index: tl.tensor) -> Block:
    at = schedule.blocks + _BLOCK_WORDS * index.to(tl.int64)
    return Block(*[tl.load(at + word) for word in (0, 1, 2, 3, 4)])


@triton.jit
def first_key_of(pages: Pages, rule: Rule, first_new: tl.tensor, query: tl.tensor) -> tl.tensor:
    return local_count(pages, first_new + query - rule.window)


@triton.jit
def end_key_of(pages: Pages, rule: Rule, first_new: tl.tensor, queries: tl.tensor, query: tl.tensor) -> tl.tensor:
    is_causal = (rule.causal != 0) & (queries > rule.draft_size)
    return local_count(pages, first_new + tl.where(is_causal, query + 1, queries))


@triton.jit
def _boundary(boundaries: tl.tensor, index: tl.tensor, exists: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(boundaries + index, exists, 0), 0), tokens).to(tl.int32)


@triton.jit
def _list_blocks(
    schedule: Schedule,
    listed: tl.tuple,
    capacity: tl.tensor,
    each: tl.tensor,
    wave: tl.tensor,
    described: tl.tuple,
    queries: tl.tensor,
    pages: Pages,
    rule: Rule,
) -> tl.tuple:
    """Adds blocks of `each` queries to the `listed` ones, and returns the new counts. The CTAs take them in turn."""
    requests, starts, first_new, heads = described
    counts = (queries + each - 1) // each
    split, dealt = (counts % wave).to(tl.int64), (counts - counts % wave).to(tl.int64)
    split_places, dealt_places = listed[0] + tl.cumsum(split, 0) - split, listed[1] + tl.cumsum(dealt, 0) - counts
    for index in range(tl.program_id(0), tl.max(counts, 0), tl.num_programs(0)):
        first, at = index * each, tl.where(index < split, split_places, dealt_places) + index
        # Only boundaries that overlap can make too many.
        exists, taken = (index < counts) & (at < capacity), tl.minimum(queries - first, each)
        at += tl.where(index < split, 0, capacity)
        first_key = first_key_of(pages, rule, first_new, first)
        end_key = end_key_of(pages, rule, first_new, queries, first + taken - 1)
        tl.store(schedule.key_counts + at, end_key - first_key, exists)
        tl.store(schedule.extents + EXTENT_WORDS * at + FIRST_ROW, (starts + first) * heads, exists)
        tl.store(schedule.extents + EXTENT_WORDS * at + ROW_COUNT, taken * heads, exists)
        block = Block(requests, first_key, first, queries, first_new)
        for word in tl.static_range(_BLOCK_WORDS):
            tl.store(schedule.blocks + _BLOCK_WORDS * at + word, block[word], exists)
    return listed[0] + tl.sum(split, 0), listed[1] + tl.sum(dealt, 0)


@triton.jit
def _clear(
    out: tl.tensor,
    lse: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    """Gives these padding tokens 0 and -inf."""
    dims = tl.arange(0, padded_dim(V_DIM))[None, :]
    for first in range(start * heads + tl.program_id(0) * _CLEARED, stop * heads, tl.num_programs(0) * _CLEARED):
        rows = first + tl.arange(0, _CLEARED)
        exists = rows < stop * heads
        tl.store(out + rows.to(tl.int64)[:, None] * V_DIM + dims, 0.0, exists[:, None] & (dims < V_DIM))
        tl.store(lse + (rows % heads * tokens + rows // heads), -INF, exists)


_COUNTS = ["batch", "tokens", "heads", "few_tokens", "few_capacity", "many_tokens", "many_capacity", "wave"]


@triton.jit(
    do_not_specialize=[*_COUNTS, *Rule._fields, *PAGE_ARGUMENTS],
    do_not_specialize_on_alignment=["lengths", "boundaries", "out"],
)
def schedule_kernel(
    lengths: tl.tensor,
    boundaries: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    few: Schedule,
    many: Schedule,
    batch: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    few_tokens: tl.int32,
    few_capacity: tl.int32,
    many_tokens: tl.int32,
    many_capacity: tl.int32,
    wave: tl.int32,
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
    """`tokens` counts q's if it has `boundaries`, and else each request's."""
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    paging, rule = Pages(pages, page_size, table_width, rank, world_size, interleave), Rule(causal, window, draft_size)
    zero = tl.cast(0, tl.int64)
    few_listed, many_listed = (zero, zero), (zero, zero)
    for first in range(0, batch, _REQUESTS):
        requests = first + tl.arange(0, _REQUESTS)
        exists = requests < batch
        if boundaries is None:
            starts, queries = requests * tokens, tl.where(exists, tokens, 0)
        else:
            starts = _boundary(boundaries, requests, exists, tokens)
            queries = tl.maximum(_boundary(boundaries, requests + 1, exists, tokens) - starts, 0)
        first_new = tl.minimum(tl.maximum(tl.load(lengths + requests, exists, 0), 0), FAR).to(tl.int32) - queries
        described = (requests, starts, first_new, heads)
        few_queries = tl.where(queries <= few_tokens, queries, 0)
        if few_capacity > 0:
            few_listed = _list_blocks(
                few, few_listed, few_capacity, few_tokens, FAR, described, few_queries, paging, rule
            )
        if many_capacity > 0:
            many_listed = _list_blocks(
                many, many_listed, many_capacity, many_tokens, wave, described, queries - few_queries, paging, rule
            )
    for half in tl.static_range(2):
        tl.store(few.sizes + half, tl.minimum(few_listed[half], few_capacity), tl.program_id(0) == 0)
        tl.store(many.sizes + half, tl.minimum(many_listed[half], many_capacity), tl.program_id(0) == 0)
    if boundaries is not None:
        _clear(out, lse, 0, _boundary(boundaries, 0, True, tokens), tokens, heads, V_DIM)
        _clear(out, lse, _boundary(boundaries, batch, True, tokens), tokens, tokens, heads, V_DIM)
