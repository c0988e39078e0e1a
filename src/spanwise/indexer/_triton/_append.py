"""The kernel that writes keys into the cache. It computes the same bits as `torch_fp8.scale_blocks`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import Strided, padded_dim, strided
from spanwise._kernels.fp8 import quantize_rows
from spanwise._runtime.launcher import Launcher

_TOKENS = tl.constexpr(8)


@triton.jit(
    do_not_specialize=["page_stride", "rows", "tokens", "pages", "page_size", "table_width"],
    do_not_specialize_on_alignment=["k_scale", "table", "positions"],
)
def append_kernel(
    cache: tl.tensor,
    page_stride: tl.int64,
    k: Strided,
    k_scale: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.int32,
    tokens: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    table_width: tl.int32,
    DIM: tl.constexpr,
) -> None:
    """`page_stride` is in units of 4 bytes."""
    row, dims = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS), tl.arange(0, padded_dim(DIM))[None, :]
    entry, position = row // tokens, tl.load(positions + row, row < rows, -1).to(tl.int64)
    is_listed = (position >= 0) & (position // page_size < table_width)
    page = tl.load(table + entry * table_width + position // page_size, is_listed, -1).to(tl.int64)
    exists, offset = (page >= 0) & (page < pages), position % page_size
    inside, source = exists[:, None] & (dims < DIM), k.data + (entry * k.batch_stride + row % tokens * k.token_stride)
    values = tl.load(source[:, None] + dims.to(tl.int64) * k.dim_stride, inside, 0)
    if k_scale is None:
        values, scales = quantize_rows(values.to(tl.float32))
    else:
        scales = tl.load(k_scale + row, exists, 0.0)
    start = cache + page * page_stride * 4
    tl.store((start + offset * DIM)[:, None] + dims, values, inside)
    tl.store((start + page_size.to(tl.int64) * DIM).to(tl.pointer_type(tl.float32)) + offset, scales, exists)


_launch = Launcher(append_kernel)


def append(cache: Tensor, k: Tensor, k_scale: Tensor | None, table: Tensor, positions: Tensor) -> None:
    rows, given = positions.numel(), k if k_scale is None else k.view(torch.uint8)
    _launch(
        (-(-rows // _TOKENS.value),),
        *(cache, cache.stride(0) // 4, strided(given[:, :, None])),
        *(None if k_scale is None else k_scale.contiguous(), table.contiguous(), positions.contiguous()),
        *(rows, k.shape[1], *cache.shape[:2], table.shape[1], k.shape[2]),
    )
