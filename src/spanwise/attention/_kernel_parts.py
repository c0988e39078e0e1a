"""Pieces that the Triton and the Gluon kernels share. Scores and LSEs are in base 2 inside a kernel."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spanwise.attention._problem import Problem
from spanwise.masks._plan_reader import Plane, open_plane

LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))
INF = tl.constexpr(math.inf)
_LEADING_ITEMS = tl.constexpr(64)
_TRAILING_ITEMS = tl.constexpr(256)


class Sizes(NamedTuple):
    """A kernel takes these one by one, since Triton compiles anew for the values inside a tuple."""

    batch: tl.tensor
    heads: tl.tensor
    kv_heads: tl.tensor
    q_len: tl.tensor
    k_len: tl.tensor
    mask_batch: tl.tensor
    mask_heads: tl.tensor
    span_count: tl.tensor


def sizes_of(problem: Problem) -> Sizes:
    batch, q_len, heads, _ = problem.q.shape
    _, k_len, kv_heads, _ = problem.k.shape
    mask_batch, mask_heads, _ = problem.plan.data.shape
    return Sizes(batch, heads, kv_heads, q_len, k_len, mask_batch, mask_heads, problem.plan.span_count)


class Strided(NamedTuple):
    """A [batch, tokens, heads, dim] tensor."""

    data: tl.tensor
    batch_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    dim_stride: tl.tensor


def strided(x: Tensor) -> Strided:
    return Strided(x, *x.stride())


def has_aligned_rows(x: Tensor) -> bool:
    """Of a 16-bit tensor: whether each head of each token is in whole pieces of 16 bytes, which no other shares."""
    (batch, tokens, heads, dim), (batch_step, token_step, head_step, dim_step) = x.shape, x.stride()
    # The stride of an axis of size 1 is arbitrary.
    a, b, c = batch_step if batch > 1 else 8, token_step if tokens > 1 else 8, head_step if heads > 1 else 8
    return dim_step == 1 and a * b * c > 0 and (a | b | c | dim) % 8 == 0 and x.data_ptr() % 16 == 0


@triton.jit
def plane_of(plan: tl.tensor, sizes: Sizes, batch: tl.tensor, head: tl.tensor) -> Plane:
    """The plane that masks a query head."""
    index = tl.minimum(batch, sizes.mask_batch - 1) * sizes.mask_heads + head // (sizes.heads // sizes.mask_heads)
    return open_plane(plan, index, sizes.q_len, sizes.k_len, sizes.span_count)


@triton.jit
def deal(
    item: tl.tensor, lines: tl.tensor, streams: tl.tensor, TOGETHER: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    """Turns a work item's number into (rank of its line, stream), where a stream is one head of one batch entry.

    The heaviest lines of all streams go first, so that an outlier, such as the row of a global token, cannot start
    late. After them TOGETHER streams run at a time, heaviest line first, so that what they read stays in L2. The last
    to run are as many as give every processor a light item to end on.
    """
    leading = tl.minimum((streams + (_LEADING_ITEMS - 1)) // streams, lines)
    is_leading = item < leading * streams
    rest = tl.maximum(item - leading * streams, 0)
    last_first = tl.maximum(streams - (lines + (_TRAILING_ITEMS - 1)) // lines, 0) // TOGETHER * TOGETHER
    first = tl.minimum(rest // (tl.maximum(lines - leading, 1) * TOGETHER) * TOGETHER, last_first)
    within = tl.where(is_leading, item, rest - first * (lines - leading))
    count = tl.where(is_leading, streams, tl.where(first == last_first, streams - first, TOGETHER))
    return tl.where(is_leading, 0, leading) + within // count, first + within % count


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return 1 / x


@triton.jit
def tanh(x: tl.tensor, INVERT: tl.constexpr = reciprocal) -> tl.tensor:
    # The closed form cancels near 0. There, a minimax polynomial is within 1.2e-7 of the value.
    y = x * x
    near = x * (1 + y * (-0.33331882 + y * (0.13277624 + y * -0.04779395)))
    return tl.where(y < 0.16, near, 1 - 2 * INVERT(tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def finite_or_zero(top: tl.tensor) -> tl.tensor:
    """A maximum that is safe to subtract in a row that has seen no key yet."""
    return tl.where(top == -INF, 0.0, top)


@triton.jit
def close_rows(
    top: tl.tensor, total: tl.tensor, is_seeing: tl.tensor, sink: tl.tensor, earlier_lse: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Ends an online softmax: (weight of its sum of values, weight of the earlier stages' output, natural LSE).

    `sink` and `earlier_lse` are natural logs, -inf if absent. Rows that are not `is_seeing` add nothing of their own.
    """
    top = tl.where(is_seeing, top, -INF)
    sink, earlier_lse = tl.cast(sink, tl.float32) * LOG2E, tl.cast(earlier_lse, tl.float32) * LOG2E
    peak = finite_or_zero(tl.maximum(top, tl.maximum(sink, earlier_lse)))
    own, earlier = tl.exp2(top - peak), tl.exp2(earlier_lse - peak)
    whole = tl.where(is_seeing, total * own, 0.0) + earlier + tl.exp2(sink - peak)
    inverse = tl.where(whole == 0, 0.0, 1 / whole)
    return own * inverse, earlier * inverse, (peak + tl.log2(whole)) * LN2


@triton.jit
def load_tokens(
    x: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """[TOKENS, padded DIM] of one head, with zeros past either end. `length` is None if all the tokens exist."""
    tokens, dims = tl.arange(0, TOKENS)[:, None], tl.arange(0, padded_dim(DIM))[None, :]
    corner = x.data + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride
    corner += tl.cast(first, tl.int64) * x.token_stride
    at = corner + (tokens.to(tl.int64) * x.token_stride + dims.to(tl.int64) * x.dim_stride)
    if length is not None:
        block = tl.load(at, (tokens < length - first) & (dims < DIM), 0.0)
    elif padded_dim(DIM) != DIM:
        block = tl.load(at, dims < DIM, 0.0)
    else:
        block = tl.load(at)
    return block


@triton.jit
def store_tokens(
    x: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    block: tl.tensor,
    DIM: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Writes a block that `load_tokens` could have read, or adds it to what is there."""
    tokens, dims = first + tl.arange(0, block.shape[0])[:, None], tl.arange(0, block.shape[1])[None, :]
    at = x.data + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride
    at += tokens.to(tl.int64) * x.token_stride + dims * x.dim_stride
    inside = (tokens < length) & (dims < DIM)
    if ADD:
        block += tl.load(at, inside)
    tl.store(at, block.to(x.data.dtype.element_ty), inside)


@triton.constexpr_function
def padded_dim(dim: int) -> int:
    """Blocks are powers of two, and a matrix product needs 16 columns."""
    return max(16, 1 << (dim - 1).bit_length())
