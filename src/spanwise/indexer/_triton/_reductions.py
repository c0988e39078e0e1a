"""Products of a row's heads with the keys of its list, reduced at once in one of three ways."""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import Strided, padded_dim, with_batch
from spanwise._kernels.softmax import INF, LN2, LOG2E, backward_stats, finite_or_zero
from spanwise._runtime.launcher import Launcher
from spanwise._selections.lists import Lists
from spanwise._selections.rows import gather_parts, scores_of
from spanwise.indexer._triton._columns import relu
from spanwise.platform._target import Target

Reduction = Literal["lse", "target", "score"]
"""Each head's LSE: [rows, heads]. Or, given a factor for each head, [rows, blocks of heads, width]: the sum of the
heads' attention weights, whose factors are LSEs, or the indexer's score, whose factors are its weights."""


@triton.jit
def load_factors(at: tl.tensor, exists: tl.tensor, REDUCTION: tl.constexpr) -> tl.tensor:
    """In the form that `terms_of` takes."""
    return backward_stats(tl.load(at, exists, -INF), 0.0)[0] if REDUCTION == "target" else tl.load(at, exists, 0.0)


@triton.jit
def terms_of(
    products: tl.tensor,
    factors: tl.tensor,
    is_head: tl.tensor,
    scale: tl.tensor,
    REDUCTION: tl.constexpr,
    IS_PADDED: tl.constexpr = True,
) -> tl.tensor:
    """The heads that pad a block add 0."""
    if IS_PADDED:
        products = tl.where(is_head, products, 0.0)
    return tl.exp2(products * (scale * LOG2E) - factors) if REDUCTION == "target" else relu(products) * factors


@triton.jit
def add_to_lse(row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An online softmax with no values, in base 2."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    shift = finite_or_zero(new_max)
    return new_max, row_sum * tl.exp2(row_max - shift) + tl.sum(tl.exp2(scores - shift[:, None]), 1)


@triton.jit
def lse_of(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    return (row_max + tl.log2(row_sum)) * LN2


@triton.jit(do_not_specialize=["heads", "kv_heads", "width"], do_not_specialize_on_alignment=["factors"])
def reduce_kernel(
    q: Strided,
    k: Strided,
    slots: tl.tensor,
    counts: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    scale: tl.float32,
    heads: tl.int32,
    kv_heads: tl.int32,
    width: tl.int32,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    REDUCTION: tl.constexpr,
) -> None:
    cta, group = tl.program_id(0).to(tl.int64), heads // kv_heads
    blocks = tl.cdiv(group, HEADS)
    row, kv_head, inside = (
        cta // blocks // kv_heads,
        cta // blocks % kv_heads,
        cta % blocks * HEADS + tl.arange(0, HEADS),
    )
    own, exists, count = kv_head * group + inside, inside < group, tl.load(counts + row)
    queries = gather_parts(q, row, own, exists, PARTS)
    if REDUCTION == "lse":
        row_max, row_sum = tl.full([HEADS], -INF, tl.float32), tl.zeros([HEADS], tl.float32)
    else:
        by_head = load_factors(factors + row * heads + own, exists, REDUCTION)[:, None]
    for first in range(0, count, KEYS):
        at = first + tl.arange(0, KEYS)
        tokens = tl.load(slots + row * width + at, at < count, 0)
        products = scores_of(queries, gather_parts(k, tokens, kv_head, at < count, PARTS))
        if REDUCTION == "lse":
            scores = tl.where((at < count)[None, :], products * (scale * LOG2E), -INF)
            row_max, row_sum = add_to_lse(row_max, row_sum, scores)
        else:
            terms = terms_of(products, by_head, exists[:, None], scale, REDUCTION)
            tl.store(out + cta * width + at, tl.sum(terms, 0), at < count)
    if REDUCTION == "lse":
        tl.store(out + row * heads + own, lse_of(row_max, row_sum), exists)


_launch = Launcher(reduce_kernel)
_CANDIDATES = [(64, 64, 3), (64, 64, 2), (64, 32, 2), (32, 16, 2), (16, 16, 2)]


def new_result(q: Tensor, lists: Lists, blocks: int, reduction: Reduction) -> Tensor:
    shape = q.shape[:2] if reduction == "lse" else (len(q), blocks, lists.slots.shape[2])
    return q.new_empty(shape, dtype=torch.float32)


def _blocks(target: Target, key_bytes: int, group: int, is_wide: bool) -> tuple[int, int, int]:
    """(heads, keys, stages): the first that fits the shared memory. float32 products in large blocks only spill."""
    if target.kind == "interpreter":
        return min(padded_dim(group), 32), 128, 1
    for most, keys, stages in [] if is_wide else _CANDIDATES:
        heads = min(padded_dim(group), most)
        if (heads + stages * keys) * key_bytes + 2048 <= target.shared_bytes:
            return heads, keys, stages
    return 16, 16, 1


def reduce(
    target: Target, reduction: Reduction, q: Tensor, k: Tensor, lists: Lists, factors: Tensor | None, scale: float
) -> Tensor:
    """q is [rows, heads, dim], k is [slots, kv_heads, dim], and the factors are contiguous."""
    (rows, heads, dim), kv_heads = q.shape, k.shape[1]
    main = min(dim, 512)
    key_bytes = q.itemsize * sum(padded_dim(part) for part in (main, dim - main) if part)
    block, keys, stages = _blocks(target, key_bytes, heads // kv_heads, q.itemsize > 2)
    blocks = kv_heads * -(-heads // kv_heads // block)
    out = new_result(q, lists, blocks, reduction)
    _launch(
        (rows * blocks,),
        *(with_batch(q), with_batch(k), *lists, factors, out, scale, heads, kv_heads, lists.slots.shape[2]),
        *((main, dim - main), block, keys, reduction),
        num_warps=4 if key_bytes <= 512 else 8,
        num_stages=stages,
    )
    return out
