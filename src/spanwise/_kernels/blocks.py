"""Blocks of [batch, tokens, heads, dim] tensors in Triton: their loads, stores and products."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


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
    """Of 8 or 16 bits: whether each head of each token is in whole pieces of 16 bytes, which no other shares."""
    (batch, tokens, heads, dim), (batch_step, token_step, head_step, dim_step) = (1, *x.shape)[-4:], with_batch(x)[1:]
    # The stride of an axis of size 1 is arbitrary.
    a, b, c = batch_step if batch > 1 else 16, token_step if tokens > 1 else 16, head_step if heads > 1 else 16
    unit = 16 if x.itemsize == 1 else 8
    return dim_step == 1 and a * b * c > 0 and (a | b | c | dim) % unit == 0 and x.data_ptr() % 16 == 0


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


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`a @ b + total` in b's dtype, summed in float32. float32 inputs are never rounded to tf32."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


def with_batch(x: Tensor) -> Strided:
    """A ragged tensor is one batch entry."""
    return strided(x) if x.ndim == 4 else Strided(x, 0, *x.stride())
