"""The scores of a chunk's columns. Keys are the product's rows, so the sum over heads stays within a few lanes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import Strided, padded_dim, product, strided, with_batch
from spanwise._kernels.fp8 import from_e4m3
from spanwise._kernels.torch_fp8 import E4M3
from spanwise._runtime.launcher import Launcher
from spanwise.indexer._triton._columns import (
    COLUMN_ARGUMENTS,
    HIDDEN,
    Columns,
    clamped,
    head_terms,
    ordinals_of,
    pages_of,
    score_bits,
    size_of,
)
from spanwise.masks._plan import TILE
from spanwise.platform._target import Target

_CTAS_PER_SM, _LEAST_SPLIT = 16, 512
_FIRST_WITH_FP8 = 89


class Keys(NamedTuple):
    """A chunk's, or a cache's."""

    values: Tensor
    """[entries, Sk, 1, dim], or [pages, page_size, 1, dim]."""
    scales: Tensor | None


@triton.jit
def _starts(x: Strided, entry: tl.tensor, page: tl.tensor, offsets: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    """Of a tensor of `Keys`. A cache's first axis is its pages."""
    if page_size is None:
        outer, offsets = entry, page * size_of(page_size) + offsets
    else:
        outer = page
    return x.data + (outer.to(tl.int64) * x.batch_stride + offsets.to(tl.int64) * x.token_stride)


@triton.jit(
    do_not_specialize=[*COLUMN_ARGUMENTS, "limit", "heads", "splits", "scale_outer", "scale_token"],
    do_not_specialize_on_alignment=["counts", "table", "weights", "k_scale"],
)
def scores_kernel(
    ordinals: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    pitch: tl.int32,
    tokens: tl.int32,
    band: tl.int32,
    table_width: tl.int32,
    page_size: tl.tensor,
    q: Strided,
    weights: tl.tensor,
    k: Strided,
    k_scale: tl.tensor,
    scale_outer: tl.int64,
    scale_token: tl.int64,
    limit: tl.int32,
    heads: tl.int32,
    splits: tl.int32,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    IS_IN_ONE_PAGE: tl.constexpr,
    IS_PADDED: tl.constexpr,
) -> None:
    """A CTA takes TOKENS rows of a band, and one of the `splits` of their columns. `limit` counts keys or pages."""
    # Later rows tend to see more keys, so they start first.
    cta, groups = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(tokens, TOKENS)
    entry, token = cta // splits // groups, cta // splits % groups * TOKENS
    row = entry * tokens + token
    own, dims = tl.arange(0, TOKENS), tl.arange(0, max(padded_dim(DIM), 32))
    row_counts = clamped(tl.load(counts + row + own, own < tokens - token, 0), table_width, page_size)
    count = tl.max(row_counts, 0)
    size = tl.cdiv(count, splits * KEYS) * KEYS
    start = cta % splits * size
    if start < count:
        offset, head = tl.arange(0, TOKENS * HEADS) // HEADS, tl.arange(0, TOKENS * HEADS) % HEADS
        rows, is_head = (row + offset).to(tl.int64), (offset < tokens - token) & (head < heads)
        at_q = q.data + (rows * q.token_stride + head.to(tl.int64) * q.head_stride)[None, :]
        queries = tl.load(
            at_q + dims.to(tl.int64)[:, None] * q.dim_stride, is_head[None, :] & (dims < DIM)[:, None], 0.0
        )
        factors = tl.load(weights + rows * heads + head, is_head, 0.0)[None, :]
        pages, page_keys = pages_of(table, row, tokens, band, table_width), size_of(page_size)
        outputs = ordinals + (row + own).to(tl.int64)[None, :] * pitch
        for first in range(start, tl.minimum(start + size, count), KEYS):
            columns = first + tl.arange(0, KEYS)
            if IS_IN_ONE_PAGE:
                at = tl.cast(first, tl.int32)
                page, offsets = tl.load(pages + at // page_keys), at % page_keys + tl.arange(0, KEYS)
            else:
                page, offsets = tl.load(pages + columns // page_keys, columns < count, -1), columns % page_keys
            if page_size is None:
                exists = page * page_keys + offsets < limit
            else:
                exists = (page >= 0) & (page < limit) & (columns < count)
            at_keys = _starts(k, entry, page, offsets, page_size)[:, None] + dims.to(tl.int64)[None, :] * k.dim_stride
            keys = tl.load(at_keys, exists[:, None] & (dims < DIM)[None, :], 0.0)
            if keys.dtype == tl.uint8:
                keys = from_e4m3(keys)
            products = product(keys, queries, tl.zeros([KEYS, TOKENS * HEADS], tl.float32))
            sums = tl.sum(head_terms(products, factors, is_head[None, :], IS_PADDED).reshape(KEYS, TOKENS, HEADS), 2)
            if k_scale is not None:
                at_scales = _starts(Strided(k_scale, scale_outer, scale_token, 0, 0), entry, page, offsets, page_size)
                sums *= tl.load(at_scales, exists, 0.0)[:, None]
            bits = tl.where(
                exists[:, None] & (columns[:, None] < row_counts[None, :]), ordinals_of(score_bits(sums)), HIDDEN
            )
            tl.store(outputs + columns[:, None], bits, (own < tokens - token)[None, :])


_launch = Launcher(scores_kernel)


def count_splits(target: Target, ctas: int, columns: int, per_sm: int) -> int:
    """Of each CTA's columns, so that there are CTAs enough."""
    return max(min(per_sm * target.sm_count // ctas, columns // _LEAST_SPLIT), 1)


def _blocks(target: Target, q: Tensor, is_paged: bool) -> tuple[int, int, int]:
    """(tokens, keys, stages). The tokens of a cache's step are few, and reading its keys sets the pace."""
    key_bytes, heads = q.itemsize * padded_dim(int(q.shape[2])), padded_dim(int(q.shape[1]))
    tokens = 1 if is_paged or key_bytes > 256 else max(128 // heads, 1)
    if target.kind == "interpreter":
        return tokens, TILE, 1
    if key_bytes <= 256:
        return tokens, 64, 5 if key_bytes <= 128 else 3
    return tokens, 32, 2 if key_bytes <= 512 else 1


def score(target: Target, columns: Columns, q: Tensor, weights: Tensor, keys: Keys) -> None:
    """q is [rows, heads, dim], in the dtype of the products."""
    (k, k_scale), rows, (heads, dim), page_size = keys, q.shape[0], map(int, q.shape[1:]), columns.page_size
    if k.dtype == E4M3 and not (target.kind == "cuda" and int(target.arch) >= _FIRST_WITH_FP8):
        q, k = q.half() if q.dtype == E4M3 else q, k.view(torch.uint8)
    tokens, block, stages = _blocks(target, q, page_size is not None)
    ctas = rows // columns.tokens * -(-columns.tokens // tokens)
    splits = count_splits(target, ctas, columns.pitch, _CTAS_PER_SM)
    _launch(
        (ctas * splits,),
        *(*columns, with_batch(q), weights, strided(k)),
        *(k_scale, *((0, 0) if k_scale is None else k_scale.stride()), k.shape[1 if page_size is None else 0]),
        *(
            heads,
            splits,
            dim,
            padded_dim(heads),
            tokens,
            block,
            (page_size or TILE) % block == 0,
            heads < padded_dim(heads),
        ),
        num_warps=4 if q.itemsize < 4 else 8,
        num_stages=stages,
    )
