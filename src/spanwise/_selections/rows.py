"""Blocks whose rows lie anywhere, in Triton: their loads, products and stores."""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, padded_dim, product


@triton.jit
def gather(
    x: Strided, tokens: tl.tensor, heads: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, FIRST: tl.constexpr = 0
) -> tl.tensor:
    """[N, padded DIM] of a [tokens, heads, dim], from channel FIRST on. Tokens or heads may be one for all."""
    dims = tl.arange(0, padded_dim(DIM))[None, :]
    starts = x.data + (tokens.to(tl.int64) * x.token_stride + tl.cast(heads, tl.int64) * x.head_stride)
    at = starts[:, None] + (FIRST + dims).to(tl.int64) * x.dim_stride
    return tl.load(at, exists[:, None] if padded_dim(DIM) == DIM else exists[:, None] & (dims < DIM), 0.0)


@triton.jit
def gather_parts(x: Strided, tokens: tl.tensor, heads: tl.tensor, exists: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """Of q or k. PARTS is two sizes: a latent's value and the rest of it, or else the whole dim and 0."""
    parts: tl.tuple = (gather(x, tokens, heads, exists, PARTS[0]),)
    if PARTS[1] > 0:
        parts += (gather(x, tokens, heads, exists, PARTS[1], PARTS[0]),)
    return parts


@triton.jit
def scores_of(q: tl.tuple, k: tl.tuple) -> tl.tensor:
    scores = tl.zeros([q[0].shape[0], k[0].shape[0]], tl.float32)
    for part in tl.static_range(len(q)):
        scores = product(q[part], k[part].T, scores)
    return scores


@triton.jit
def put(starts: tl.tensor, block: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, ADDS: tl.constexpr = False) -> None:
    """Stores DIM columns of each row of a block, or adds them atomically."""
    dims = tl.arange(0, block.shape[1])[None, :]
    inside = exists[:, None] if block.shape[1] == DIM else exists[:, None] & (dims < DIM)
    block = block.to(starts.dtype.element_ty)
    if ADDS:
        tl.atomic_add(starts[:, None] + dims, block, inside, sem="relaxed")
    else:
        tl.store(starts[:, None] + dims, block, inside)
