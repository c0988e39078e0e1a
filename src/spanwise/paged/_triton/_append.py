"""The kernel that writes keys and values into their caches."""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided, padded_dim
from spanwise._kernels.fp8 import quantize
from spanwise._kernels.pdl import pdl_launch_dependents, pdl_wait

ROWS = tl.constexpr(8)
"""A CTA's. A row is one head of one token."""


@triton.jit
def _channels(x: Strided, first: tl.tensor, second: tl.tensor, head: tl.tensor, dims: tl.tensor) -> tl.tensor:
    starts = first * x.batch_stride + second * x.token_stride + head * x.head_stride
    return x.data + starts[:, None] + dims.to(tl.int64) * x.dim_stride


@triton.jit
def _write(
    cache: Strided, x: Strided, to: tl.tuple, source: tl.tuple, exists: tl.tensor, scale: tl.tensor, DIM: tl.constexpr
) -> None:
    dims = tl.arange(0, padded_dim(DIM))[None, :]
    inside = exists[:, None] & (dims < DIM)
    values = tl.load(_channels(x, *source, dims), inside, 0.0)
    if cache.data.dtype.element_ty == tl.uint8:
        values = quantize(values, scale[:, None])
    tl.store(_channels(cache, *to, dims), values, inside)


@triton.jit
def _scales(scale: tl.tensor, stride: tl.tensor, factor: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.full(head.shape, factor, tl.float32) if scale is None else tl.load(scale + head * stride)


@triton.jit(
    do_not_specialize=["k_scale_stride", "v_scale_stride", "batch", "tokens", "kv_heads", "pages", "page_size"],
    do_not_specialize_on_alignment=["slots", "k_scale", "v_scale"],
)
def append_kernel(
    k_cache: Strided,
    v_cache: Strided,
    k: Strided,
    v: Strided,
    slots: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    k_scale_stride: tl.int64,
    v_scale_stride: tl.int64,
    k_factor: tl.float32,
    v_factor: tl.float32,
    batch: tl.int32,
    tokens: tl.int32,
    kv_heads: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    index, head = rows // kv_heads, rows % kv_heads
    slot = tl.load(slots + index, index // tokens < batch, -1).to(tl.int64)
    exists = (slot >= 0) & (slot // page_size < pages)
    to, source = (slot // page_size, slot % page_size, head), (index // tokens, index % tokens, head)
    _write(k_cache, k, to, source, exists, _scales(k_scale, k_scale_stride, k_factor, head), DIM)
    _write(v_cache, v, to, source, exists, _scales(v_scale, v_scale_stride, v_factor, head), V_DIM)
