"""`_wire.py` on a GPU: one pass over a tensor, however many ranks get its rows."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import Strided, padded_dim, strided
from spanwise._runtime.cache_keys import keep_keys_steady

_BLOCK_ELEMENTS = 4096
_SIZES = ["peers", "length", "heads"]


@triton.jit
def _find_block(length: tl.tensor, heads: tl.tensor, TOKENS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(batch, tokens, head). Neighbouring CTAs take neighbouring heads, which lie side by side in memory."""
    block, blocks = tl.program_id(0) // heads, tl.cdiv(length, TOKENS)
    return block // blocks, block % blocks * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(0) % heads


@triton.jit
def _at(x: Strided, batch: tl.tensor, tokens: tl.tensor, head: tl.tensor, dims: tl.tensor) -> tl.tensor:
    corner = x.data + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride
    return corner + (tokens.to(tl.int64) * x.token_stride + dims.to(tl.int64) * x.dim_stride)


@triton.jit
def _load_slots(slots: tl.tensor, peer: tl.tensor, tokens: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.load(slots + peer * length + tokens, tokens < length, -1)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["slots"])
def _spread_kernel(
    x: Strided,
    wire: Strided,
    slots: tl.tensor,
    peers: tl.int32,
    length: tl.int32,
    heads: tl.int32,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    batch, tokens, head = _find_block(length, heads, TOKENS)
    dims = tl.arange(0, padded_dim(DIM))[None, :]
    for peer in range(peers):
        slot = _load_slots(slots, peer, tokens, length)
        is_sent = (slot >= 0) & (dims < DIM)
        tl.store(_at(wire, batch, slot, head, dims), tl.load(_at(x, batch, tokens, head, dims), is_sent), is_sent)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["slots"])
def _collect_kernel(
    sums: Strided,
    wire: Strided,
    out: Strided,
    slots: tl.tensor,
    peers: tl.int32,
    length: tl.int32,
    heads: tl.int32,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    IN_PLACE: tl.constexpr,
) -> None:
    batch, tokens, head = _find_block(length, heads, TOKENS)
    dims = tl.arange(0, padded_dim(DIM))[None, :]
    total = tl.zeros([TOKENS, padded_dim(DIM)], tl.float32)
    last_slot = tl.full([TOKENS, 1], -1, tl.int32)
    for peer in range(peers):
        slot = _load_slots(slots, peer, tokens, length)
        total += tl.load(_at(wire, batch, slot, head, dims), (slot >= 0) & (dims < DIM), 0.0)
        last_slot = tl.maximum(last_slot, slot)
    is_written = (last_slot >= 0 if IN_PLACE else tokens < length) & (dims < DIM)
    total += tl.load(_at(sums, batch, tokens, head, dims), is_written, 0.0)
    tl.store(_at(out, batch, tokens, head, dims), total.to(out.data.dtype.element_ty), is_written)


keep_keys_steady(_spread_kernel, _collect_kernel)


def _launch(kernel: Any, tensors: tuple[Tensor, ...], slots: Tensor, **options: bool) -> None:
    batch, length, heads, dim = tensors[0].shape
    tokens = _BLOCK_ELEMENTS // max(triton.next_power_of_2(dim), 32)
    kernel[(batch * triton.cdiv(length, tokens) * heads,)](
        *map(strided, tensors), slots, len(slots), length, heads, tokens, dim, **options
    )


def spread(x: Tensor, slots: Tensor, wire: Tensor) -> None:
    _launch(_spread_kernel, (x, wire), slots)


def collect(sums: Tensor, wire: Tensor, slots: Tensor, out: Tensor | None) -> None:
    _launch(_collect_kernel, (sums, wire, sums if out is None else out), slots, IN_PLACE=out is None)
