"""A step as lists of *blocks*: runs of one request's queries, each with the keys that it may see.

The blocks are the sequences of split-KV. Requests with few queries, whose time is that of reading their keys, go on one
list, and the others on a second, for a kernel with larger tiles. `scheduler.py` fills the lists, on the device.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.pages import Pages, local_count
from spanwise._kernels.split_kv.partials import EXTENT_WORDS

FAR = tl.constexpr(2**30)
"""Beyond any length, and the window of a call that has none."""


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


BLOCK_WORDS = tl.constexpr(len(Block._fields))


# The words of `Schedule.sizes`.
SPLIT_BLOCKS, WHOLE_BLOCKS, CTAS, CLAIMED, _SIZE_WORDS = map(tl.constexpr, range(5))


class Schedule(NamedTuple):
    """One list, in two halves of its capacity each. All are int32.

    Split-KV divides the blocks of the first half. Those of the second are taken whole, in order. Neighbours there see
    the same keys, and their CTAs read them in step, so that all but one find them in L2.
    """

    sizes: tl.tensor
    """The count of blocks in each half, of the CTAs that divide the first, and of the work items claimed so far."""
    key_counts: tl.tensor
    extents: tl.tensor
    blocks: tl.tensor


def new_schedule(like: Tensor, capacity: int) -> Schedule:
    blocks = 2 * capacity
    shapes = ((_SIZE_WORDS.value,), (blocks,), (blocks, EXTENT_WORDS.value), (blocks, BLOCK_WORDS.value))
    return Schedule(*(like.new_empty(shape, dtype=torch.int32) for shape in shapes))


class Rule(NamedTuple):
    """What a query sees."""

    causal: tl.tensor
    window: tl.tensor
    draft_size: tl.tensor
    """The draft mask serves requests of at most this many queries. It is 0 if there is none."""


@triton.jit
def read_block(schedule: Schedule, index: tl.tensor) -> Block:
    at = schedule.blocks + BLOCK_WORDS * index.to(tl.int64)
    return Block(*[tl.load(at + word) for word in (0, 1, 2, 3, 4)])


@triton.jit
def first_key_of(pages: Pages, rule: Rule, first_new: tl.tensor, query: tl.tensor) -> tl.tensor:
    return local_count(pages, first_new + query - rule.window)


@triton.jit
def end_key_of(pages: Pages, rule: Rule, first_new: tl.tensor, queries: tl.tensor, query: tl.tensor) -> tl.tensor:
    is_causal = (rule.causal != 0) & (queries > rule.draft_size)
    return local_count(pages, first_new + tl.where(is_causal, query + 1, queries))


@triton.jit
def first_new_of(length: tl.tensor, queries: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(length, 0), FAR).to(tl.int32) - queries
