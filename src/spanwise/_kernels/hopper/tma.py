"""Tiles of [batch, tokens, heads, dim] tensors, which TMA loads into shared memory."""

import torch
from torch import Tensor

from spanwise._kernels.blocks import has_aligned_rows
from spanwise._runtime.launcher import Tiled
from spanwise._runtime.triton_private import (
    gl,
    gluon,
    tensor_descriptor,
    tma_load,
)


def readable(x: Tensor) -> Tensor:
    """x itself, unless its rows are scattered, repeated or not 16-byte aligned."""
    return x if has_aligned_rows(x) else x.clone(memory_format=torch.contiguous_format)


def describe(x: Tensor, tokens: int, width: int, swizzle: int = 128, block_heads: int = 1) -> Tiled:
    """All four axes are given to TMA, so a tile that passes the last token or dim gets zeros, not what lies there."""
    (batch, length, heads, dim), (batch_step, token_step, head_step, _) = x.shape, x.stride()
    # The stride of an axis of size 1 is arbitrary, but TMA checks it.
    strides = batch_step if batch > 1 else dim, head_step if heads > 1 else dim, token_step if length > 1 else dim, 1
    return Tiled(x, (batch, heads, length, dim), strides, (1, block_heads, tokens, width), swizzle)


@gluon.jit
def allocate_tiles(COUNT: gl.constexpr, source: tensor_descriptor) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [COUNT, source.block_shape[2], source.block_shape[3]]
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(source.layout.swizzle_byte_width, source.dtype.primitive_bitwidth, 2)
    return gl.allocate_shared_memory(source.dtype, SHAPE, LAYOUT)


@gluon.jit
def _as_block(tile: gl.shared_memory_descriptor, of: tensor_descriptor) -> gl.shared_memory_descriptor:
    return tile.reshape(of.block_shape)


@gluon.jit
def load_tile(
    source: tensor_descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    first: gl.tensor,
    landed: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    column: gl.tensor = 0,
) -> None:
    tma_load(source, [batch, head, first, column], landed, _as_block(tile, source))
