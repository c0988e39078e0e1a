"""The matmul and reduce-scatter. One kernel writes each tile to the rank that owns its rows, and a second sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._runtime.cache_keys import keep_keys_steady
from spanwise.collectives._flags import poll_nanoseconds, row_of
from spanwise.collectives._product import Weights
from spanwise.collectives._staging import _protocol, _tiles
from spanwise.collectives._staging._rounds import ROUND_AT, begin_round, meet, slot_of
from spanwise.collectives._staging._tiles import finish_tile, locate_tile, tile_sums
from spanwise.collectives._workspace import Workspace, digest
from spanwise.platform._target import Target

_STRIP = tl.constexpr(8192)


@triton.jit(
    do_not_specialize=["m", "k", "rank", "size", "slot_bytes"], do_not_specialize_on_alignment=["x_scale", "w_scale"]
)
def scatter_matmul_kernel(
    x: tl.tensor_descriptor,
    w: tl.tensor_descriptor,
    x_scale: tl.tensor | None,
    w_scale: tl.tensor | None,
    addend: tl.tensor | None,
    own: tl.tensor,
    offsets: tl.tensor,
    m: tl.int32,
    k: tl.int32,
    n: tl.tensor,
    rank: tl.int32,
    size: tl.int32,
    slot_bytes: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_K_MAJOR: tl.constexpr,
) -> None:
    """A slot is float32 [senders, m, n]. Each rank starts with its successor's rows, so all the links are busy."""
    row, column = locate_tile(tl.program_id(0), (rank + 1) * m, size * m, n, ROWS, COLUMNS)
    rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
    sums = tile_sums(x, w, row, column, k, ROWS, COLUMNS, DEPTH, IS_K_MAJOR)
    row_scales = None if x_scale is None else tl.load(x_scale + rows, rows < size * m)
    result, turn = finish_tile(sums, row_scales, w_scale, None, columns, n, False), tl.load(own + ROUND_AT)
    if addend is not None:
        is_inside = (rows < size * m)[:, None] & (columns < n)[None, :]
        result += tl.load(addend + (rows[:, None] * n + columns[None, :]), is_inside).to(tl.float32)
    slots = slot_of(row_of(own, offsets, tl.minimum(rows // m, size - 1)[:, None]), turn, slot_bytes, tl.float32)
    at = tl.multiple_of(slots, [16, 16]) + ((rank * m + rows % m)[:, None] * n + columns[None, :])
    tl.store(at, result, (rows < size * m)[:, None] & (columns < n)[None, :] & (turn >= 0))


@triton.jit(
    do_not_specialize=["m", "rank", "size", "slot_bytes", "digest", "timeout"],
    do_not_specialize_on_alignment=["bias", "failures"],
)
def scatter_sum_kernel(
    out: tl.tensor,
    bias: tl.tensor | None,
    own: tl.tensor,
    offsets: tl.tensor,
    failures: tl.tensor,
    m: tl.int32,
    n: tl.tensor,
    rank: tl.int32,
    size: tl.int32,
    slot_bytes: tl.int32,
    digest: tl.int64,
    timeout: tl.int64,
    POLL: tl.constexpr,
) -> None:
    turn = tl.load(own + ROUND_AT)
    if turn >= 0:
        # Every CTA sets the flags, so that none waits for one that has yet to start.
        turn = meet(own, offsets, failures, rank, size, 0, turn, digest, timeout, POLL)
    slot = tl.multiple_of(slot_of(own, turn, slot_bytes, tl.float32), 16)
    for strip in range(tl.program_id(0), tl.cdiv(m * n, _STRIP), tl.num_programs(0)):
        index = strip * _STRIP + tl.arange(0, _STRIP)
        total = tl.zeros([_STRIP], tl.float32)
        for sender in range(size):
            total += tl.load(slot + sender * m * n + index, index < m * n)
        if bias is not None:
            total += tl.load(bias + index % n).to(tl.float32)
        tl.store(out + index, tl.where(turn < 0, float("nan"), total), index < m * n)


keep_keys_steady(scatter_matmul_kernel, scatter_sum_kernel)


def launch(
    target: Target,
    workspace: Workspace,
    x: Tensor,
    x_scale: Tensor | None,
    weights: Weights,
    out_dtype: torch.dtype,
    addend: Tensor | None = None,
) -> Tensor:
    """This rank's rows of the sum, which is not empty."""
    size, (k, n), slot_bytes = workspace.size, weights.w.shape, _protocol.slot_bytes_of(workspace)
    out = x.new_empty(len(x) // size, n, dtype=out_dtype)
    ranks = {"own": workspace.own, "offsets": workspace.offsets, "rank": workspace.rank, "size": size}
    step = triton.cdiv(len(out), triton.cdiv(len(out), slot_bytes // (4 * size * n)))
    for rows in (slice(start, start + step) for start in range(0, len(out), step)):
        m = len(out[rows])
        tile = _tiles.choose_tile(target, size * m, n, x.dtype)
        begin_round(workspace.own)
        scatter_matmul_kernel[(tile.covering(size * m, n),)](
            x=_tiles.describe_rows(x.view(size, len(out), k)[:, rows].flatten(0, 1), tile),
            x_scale=None if x_scale is None else x_scale.view(size, -1)[:, rows].contiguous(),
            addend=None if addend is None else addend.unflatten(0, (size, -1))[:, rows].contiguous(),
            m=m,
            slot_bytes=slot_bytes,
            **ranks,
            **_tiles.product_arguments(weights, tile),
        )
        scatter_sum_kernel[(min(triton.cdiv(m * n, _STRIP.value), 2 * target.sm_count),)](
            out=out[rows],
            bias=None if weights.bias is None else weights.bias.contiguous(),
            failures=workspace.failures,
            m=m,
            n=n,
            slot_bytes=slot_bytes,
            digest=digest("scatter", len(out), n),
            timeout=workspace.nanoseconds,
            POLL=poll_nanoseconds(target),
            num_warps=8,
            **ranks,
        )
    return out
