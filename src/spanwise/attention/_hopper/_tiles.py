"""Tiles of [batch, tokens, heads, dim] tensors: their layouts, and their ways in and out of a kernel."""

import functools

import torch
from torch import Tensor

from spanwise.attention._kernel_parts import has_aligned_rows, padded_dim
from spanwise.platform._launcher import Tiled
from spanwise.platform._unstable import (
    barrier,
    fence_async_shared,
    gl,
    gluon,
    tensor_descriptor,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)

PART = gl.constexpr(64)
"""The rows or keys of a tile that one worker owns."""
BY_LANE = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)
"""Of [64, 4]: one value for each of the four lanes that hold a row of an accumulator."""


def readable(x: Tensor) -> Tensor:
    """x itself, unless its rows are scattered, repeated or not 16-byte aligned."""
    return x if has_aligned_rows(x) else x.clone(memory_format=torch.contiguous_format)


@functools.cache
def widths(dim: int, v_dim: int) -> tuple[int, int]:
    """The columns of a tile of q or k, and of a tile of v. Those past a head's own are zeros."""
    width = max(padded_dim(max(dim, v_dim)), 64)
    return width, 128 if width == 256 and v_dim <= 128 else width


def describe(x: Tensor, tokens: int, width: int) -> Tiled:
    """All four axes are given to TMA, so a tile that passes the last token or dim gets zeros, not what lies there."""
    (batch, length, heads, dim), (batch_step, token_step, head_step, _) = x.shape, x.stride()
    # The stride of an axis of size 1 is arbitrary, but TMA checks it.
    strides = batch_step if batch > 1 else dim, head_step if heads > 1 else dim, token_step if length > 1 else dim, 1
    return Tiled(x, (batch, heads, length, dim), strides, (1, 1, tokens, width))


@gluon.constexpr_function
def accumulator(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """One value for each row, in the lanes that hold that row of `like`. No data moves."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def scale_rows(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return x * by_row(factors, x)[:, None]


@gluon.constexpr_function
def _rescaling(count: int) -> str:
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + (i & 2)}; " for i in range(count))
    return f"""{{
        .reg .pred p, q;
        setp.eq.f32 p, ${2 * count}, 0f3F800000;
        setp.eq.f32 q, ${2 * count + 2}, 0f3F800000;
        and.pred p, p, q;
        vote.sync.all.pred p, p, -1;
        @p bra.uni done;
        {products}
        done:
    }}"""


@gluon.constexpr_function
def _in_place(count: int) -> str:
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def rescale_rows(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """`scale_rows` for an accumulator. A warp whose factors are all 1 skips the work; Gluon has no such branch."""
    COUNT: gl.constexpr = x.shape[1] // 2
    operands = [x, by_row(factors, x)[:, None]]
    return gl.inline_asm_elementwise(_rescaling(COUNT), _in_place(COUNT), operands, gl.float32, False, COUNT)


@gluon.jit
def narrow(x: gl.tensor, DTYPE: gl.constexpr, IS_PINNED: gl.constexpr = False) -> gl.tensor:
    """Rounds an accumulator to 16 bits, two columns to a word; the odd columns' words are unused.

    A loop can carry this as it is. It would split a 16-bit tensor into halves of registers, and join them each turn.
    With IS_PINNED the compiler may not move the work into a later branch.
    """
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32"
    return gl.inline_asm_elementwise(
        CONVERT + " $0, $3, $2; mov.b32 $1, 0;", "=r,=r,f,f", [x], gl.int32, is_pure=not IS_PINNED, pack=2
    )


@gluon.jit
def as_operand(words: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """What `narrow` returned, as the left operand of a product with `right`. No data moves."""
    x = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], right.dtype, is_pure=True, pack=2)
    return gl.convert_layout(x, gl.DotOperandLayout(0, accumulator(right.shape[1]), 2), assert_trivial=True)


@gluon.jit
def start_product(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """Starts `left @ right`, for a worker's 64 rows. `left` may be in shared memory too."""
    COLUMNS: gl.constexpr = right.shape[1]
    unused = gl.zeros([PART, COLUMNS], gl.float32, accumulator(COLUMNS))
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def add_product(total: gl.tensor, left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """`total + left @ right`, waited for. `left` is an accumulator, and is rounded first."""
    left = as_operand(narrow(left, right.dtype), right)
    total, _ = warpgroup_mma_wait(0, deps=[warpgroup_mma(left, right, total, is_async=True), left])
    return total


@gluon.jit
def allocate_tiles(COUNT: gl.constexpr, source: tensor_descriptor) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [COUNT, source.block_shape[2], source.block_shape[3]]
    return gl.allocate_shared_memory(source.dtype, SHAPE, gl.NVMMASharedLayout(128, 16, 2))


@gluon.jit
def only_tile(tiles: gl.shared_memory_descriptor, step: gl.tensor) -> gl.shared_memory_descriptor:
    """Tile 0, by an index that seems to vary. Otherwise its wgmma descriptors are hoisted, and spill."""
    return tiles.index(step >> 31)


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
) -> None:
    tma_load(source, [batch, head, first, 0], landed, _as_block(tile, source))


@gluon.jit
def store_tile(
    target: tensor_descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    first: gl.tensor,
    x: gl.tensor,
    staging: gl.shared_memory_descriptor,
) -> None:
    """Starts a store through `staging`, once the last one has read it. A kernel waits for its final one."""
    tma_store_wait(0)
    barrier()
    staging.store(x.to(target.dtype))
    fence_async_shared()
    barrier()
    tma_store(target, [batch, head, first, 0], _as_block(staging, target))


@gluon.jit
def locate(
    like: gl.tensor,
    batch: gl.tensor,
    head: gl.tensor,
    first: gl.tensor,
    length: gl.tensor,
    heads: gl.tensor,
    DIM: gl.constexpr,
    UNIT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """(offsets, whether they exist) of a worker's [64, DIM] part of a contiguous [batch, length, heads, UNIT].

    A token that does not exist gets the last one's offsets.
    """
    tokens = first + gl.arange(0, PART, gl.SliceLayout(1, like.type.layout))
    dims = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    starts = ((gl.cast(batch, gl.int64) * length + gl.minimum(tokens, length - 1)) * heads + head) * UNIT
    at, exists = starts[:, None] + dims[None, :], (tokens < length)[:, None]
    if like.shape[1] != DIM:
        exists = exists & (dims < DIM)[None, :]
    return at, exists


@gluon.constexpr_function
def _wide_rows(width: int) -> gl.DistributedLinearLayout:
    """An accumulator after one trade between lanes. With four columns in a row, stores fill whole sectors."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, columns] for columns in (16, 32, 64, 128) if columns < width]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def store_rounded(
    target: gl.tensor,
    x: gl.tensor,
    batch: gl.tensor,
    head: gl.tensor,
    first: gl.tensor,
    length: gl.tensor,
    heads: gl.tensor,
    DIM: gl.constexpr,
) -> None:
    """Stores an accumulator in a contiguous 16-bit tensor, with no shared memory."""
    wide = gl.convert_layout(x.to(target.dtype.element_ty), _wide_rows(x.shape[1]))
    at, exists = locate(wide, batch, head, first, length, heads, DIM, DIM)
    gl.store(target + at, wide, exists)
