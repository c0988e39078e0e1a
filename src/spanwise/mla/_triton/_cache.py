"""Reading the tokens of a cache, and the kernel that writes them."""

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided
from spanwise._kernels.fp8 import factor_of, from_e4m3, quantize
from spanwise._kernels.pages import PAGE_ARGUMENTS, Pages, global_position, local_count
from spanwise.mla._sources import locate_tokens
from spanwise.mla._triton._fp8 import ROPE, store_fp8


@triton.jit
def _channels(
    tokens: tl.tensor, exists: tl.tensor, stride: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to some channels of each token, and which of those exist."""
    dims = tl.arange(FIRST, FIRST + COUNT)[None, :]
    return tokens[:, None] + dims.to(tl.int64) * stride, exists[:, None] & (dims < DIM)


@triton.jit
def load_halves(
    tokens: tl.tensor, exists: tl.tensor, stride: tl.tensor, MAIN: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first MAIN channels and the 64 after them, since blocks are powers of two. What does not exist is 0.

    A plain FP8 cache's values come without their scale.
    """
    at, inside = _channels(tokens, exists, stride, 0, MAIN, DIM)
    main = tl.load(at, inside, 0)
    rest_at, rest_inside = _channels(tokens, exists, stride, MAIN, ROPE, DIM)
    rest = tl.load(rest_at, rest_inside, 0)
    if main.dtype == tl.uint8:
        main, rest = from_e4m3(main), from_e4m3(rest)
    return main, rest


@triton.jit(
    do_not_specialize=[*PAGE_ARGUMENTS, "batch", "tokens"],
    do_not_specialize_on_alignment=["block_table", "positions", "kv_scale"],
)
def append_kernel(
    cache: Strided,
    kv: Strided,
    block_table: tl.tensor,
    positions: tl.tensor,
    kv_scale: tl.tensor,
    kv_factor: tl.float32,
    batch: tl.int32,
    tokens: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    table_width: tl.int32,
    rank: tl.int32,
    world_size: tl.int32,
    interleave: tl.int32,
    TOKENS: tl.constexpr,
    MAIN: tl.constexpr,
    DIM: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    paging = Pages(pages, page_size, table_width, rank, world_size, interleave)
    index = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    entry, token = index // tokens, index % tokens
    position = tl.load(positions + index, entry < batch, -1)
    local = local_count(paging, position)
    is_here = (global_position(paging, local) == position) & (local // page_size < table_width)
    page = tl.load(block_table + entry * table_width + local // page_size, is_here, -1)
    to = locate_tokens(cache, paging, page, local % page_size, GROUPED)
    slots, exists = to.data, to.exists
    source = kv.data + (entry * kv.batch_stride + token * kv.token_stride)
    main, rest = load_halves(source, exists, kv.dim_stride, MAIN, DIM)
    if GROUPED > 0:
        at, inside = _channels(source, exists, kv.dim_stride, DIM - ROPE, ROPE, DIM)
        store_fp8(to, main, tl.load(at, inside, 0), GROUPED)
    else:
        if cache.data.dtype.element_ty == tl.uint8:
            scale = factor_of(kv_scale, 0, 0, kv_factor)
            main, rest = quantize(main, scale), quantize(rest, scale)
        at, inside = _channels(slots, exists, cache.dim_stride, 0, MAIN, DIM)
        tl.store(at, main, inside)
        rest_at, rest_inside = _channels(slots, exists, cache.dim_stride, MAIN, ROPE, DIM)
        tl.store(rest_at, rest, rest_inside)
