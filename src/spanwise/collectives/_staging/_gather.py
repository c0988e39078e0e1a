"""The all-gather matmul. Some CTAs copy shards, and meanwhile each of the others multiplies a tile.

On Hopper the copiers are a kernel of their own, which PDL overlaps with this one. Elsewhere they are its first CTAs.
A shard crosses its link once, into the gathered matrix: the tiles would read a peer's memory many times, past the L2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.pdl import pdl_wait
from spanwise._runtime.cache_keys import keep_keys_steady
from spanwise.collectives._flags import poll_nanoseconds
from spanwise.collectives._product import Weights, is_bare, multiply
from spanwise.collectives._staging import _copiers, _protocol, _tiles
from spanwise.collectives._staging._copiers import await_shards, claim_task, copy_shards
from spanwise.collectives._staging._tiles import finish_tile, locate_tile, tile_sums
from spanwise.collectives._workspace import Workspace, digest
from spanwise.platform._target import Target

_SHORT_ROWS = 512
"""A shorter shard has few tiles to start on while the others travel. With no scale or bias either, cuBLAS is faster."""


@triton.jit(
    do_not_specialize=[*_copiers.NUMBERS, "k", "copiers"],
    do_not_specialize_on_alignment=["x_scale", "w_scale", "bias", "failures"],
)
def gather_matmul_kernel(
    x: tl.tensor_descriptor,
    gathered: tl.tensor_descriptor | None,
    w: tl.tensor_descriptor,
    x_data: tl.tensor | None,
    gathered_data: tl.tensor | None,
    x_scale: tl.tensor | None,
    gathered_scale: tl.tensor | None,
    w_scale: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    own: tl.tensor | None,
    offsets: tl.tensor | None,
    failures: tl.tensor | None,
    m: tl.int32,
    k: tl.int32,
    n: tl.tensor,
    quads: tl.int32,
    rank: tl.int32,
    size: tl.int32,
    parts: tl.int32,
    copiers: tl.int32,
    slot_bytes: tl.int32,
    digest: tl.int64,
    timeout: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_K_MAJOR: tl.constexpr,
    BIAS_FIRST: tl.constexpr,
    STRIP: tl.constexpr,
    HAS_TMA: tl.constexpr,
    POLL: tl.constexpr,
    HAS_PDL: tl.constexpr,
) -> None:
    """One rank by itself has no workspace and no copiers. With HAS_PDL, the kernel before this one copies."""
    task = tl.program_id(0)
    if own is not None and not HAS_PDL:
        task = claim_task(own)
        if task < copiers:
            copy_shards(
                task, copiers, x_data, gathered_data, x_scale, gathered_scale, m, own, offsets, failures,
                quads, rank, size, parts, slot_bytes, digest, timeout, STRIP, POLL,
            )  # fmt: skip
            return

    row, column = locate_tile(task - copiers, rank * m, size * m, n, ROWS, COLUMNS)
    rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
    first, last = row // m, (tl.minimum(row + ROWS, size * m) - 1) // m
    # A tile within this rank's shard reads x itself, and waits for nothing.
    source, scales, skipped, is_whole = x, x_scale, rank * m, first >= 0
    if own is not None and (first != rank) | (last != rank):
        source, skipped, is_whole = gathered, skipped * 0, await_shards(own, first, last, parts, HAS_TMA)
        if x_scale is not None:
            scales = gathered_scale
    sums = tile_sums(source, w, row - skipped, column, k, ROWS, COLUMNS, DEPTH, IS_K_MAJOR)
    row_scales = None if x_scale is None else tl.load(scales + (rows - skipped), rows < size * m)
    result = tl.where(is_whole, finish_tile(sums, row_scales, w_scale, bias, columns, n, BIAS_FIRST), float("nan"))
    at = out + rows[:, None].to(tl.int64) * n + columns[None, :]
    tl.store(at, result, (rows < size * m)[:, None] & (columns < n)[None, :])
    # What follows in the stream waits only for this kernel.
    if HAS_PDL and task == tl.num_programs(0) - 1:
        pdl_wait()


keep_keys_steady(gather_matmul_kernel)


def row_bytes(x: Tensor) -> int:
    """In a slot, with a scale."""
    return _tiles.aligned_pitch(x) * x.itemsize + 4


def launch(
    target: Target,
    workspace: Workspace | None,
    x: Tensor,
    x_scale: Tensor | None,
    weights: Weights,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The product, and the gathered x. Without a workspace there is one rank, and the second is x. x has rows."""
    call = digest("gather", x, x_scale is None)
    if workspace is None or len(x) <= (most := _protocol.slot_bytes_of(workspace) // row_bytes(x)):
        return _one_round(target, workspace, x, x_scale, weights, out_dtype, call)
    out = x.new_empty(workspace.size, len(x), weights.w.shape[1], dtype=out_dtype)
    gathered, step = x.new_empty(workspace.size, *x.shape), triton.cdiv(len(x), triton.cdiv(len(x), most))
    for rows in (slice(start, start + step) for start in range(0, len(x), step)):
        results = _one_round(
            target, workspace, x[rows], None if x_scale is None else x_scale[rows], weights, out_dtype, call
        )
        for whole, result in zip((out, gathered), results, strict=True):
            whole[:, rows] = result.view(whole[:, rows].shape)
    return out.flatten(0, 1), gathered.flatten(0, 1)


def _one_round(
    target: Target,
    workspace: Workspace | None,
    x: Tensor,
    x_scale: Tensor | None,
    weights: Weights,
    out_dtype: torch.dtype,
    call: int,
) -> tuple[Tensor, Tensor]:
    n = weights.w.shape[1]
    if workspace is None or (n and len(x) >= _SHORT_ROWS) or not is_bare(x, x_scale, weights, out_dtype):
        return fused_round(target, workspace, x, x_scale, weights, out_dtype, call)
    gathered = _copiers.gather(target, workspace, x, call)
    out = x.new_empty(len(gathered), n)
    multiply(gathered, None, weights, out)
    return out, gathered.contiguous()


def fused_round(
    target: Target,
    workspace: Workspace | None,
    x: Tensor,
    x_scale: Tensor | None,
    weights: Weights,
    out_dtype: torch.dtype,
    call: int,
) -> tuple[Tensor, Tensor]:
    (m, k), n, size = x.shape, weights.w.shape[1], 1 if workspace is None else workspace.size
    tile, out = _tiles.choose_tile(target, size * m, n, x.dtype), x.new_empty(size * m, n, dtype=out_dtype)
    x_scale, bias = (None if each is None else each.contiguous() for each in (x_scale, weights.bias))
    copying: dict[str, Any] = dict.fromkeys(_copiers.TENSORS) | dict.fromkeys(_copiers.NUMBERS, 0)
    copying |= {"x_scale": x_scale, "m": m, "size": size}
    gathered, copiers, has_pdl = None, 0, workspace is not None and target.is_hopper
    if workspace is not None:
        # TMA is slow to fill in rows that are not there. Spare rows give results that are not stored.
        copying = _copiers.begin(workspace, x, x_scale, call, least_rows=tile.rows)
        x, gathered = copying["x_data"], copying["gathered_data"]
        if not has_pdl:
            # The SMs that have no tile of the local shard to start on.
            idle = target.sm_count - tile.covering(m // tile.rows * tile.rows, n)
            copiers = _copiers.count_for(copying, idle)
    elif x.is_cuda:
        # A descriptor needs a current context, which autograd's thread lacks until its first launch.
        torch.cuda.set_device(x.device)
    # These may copy, which must not happen between the two launches.
    rows, options = _tiles.describe_rows(x, tile), _tiles.product_arguments(weights, tile)
    if has_pdl:
        _copiers.start_with_pdl(target, copying)
        options |= {"launch_pdl": True, "maxnreg": _copiers.TILE_REGISTERS}
    gather_matmul_kernel[(copiers + tile.covering(size * m, n),)](
        x=rows,
        gathered=None if gathered is None else _tiles.describe_rows(gathered, tile),
        bias=bias,
        out=out,
        copiers=copiers,
        BIAS_FIRST=weights.bias_first,
        STRIP=tile.warps * _copiers.WARP_WORDS,
        HAS_TMA=target.kind == "cuda" and int(target.arch) >= 90,
        POLL=poll_nanoseconds(target),
        HAS_PDL=has_pdl,
        **copying,
        **options,
    )
    return out, x if gathered is None else gathered[: size * m, :k].contiguous()
