"""The all-gather matmul as one kernel. Its first programs copy shards, and each of the others multiplies a tile.

Programs take their tasks by ticket, so one that waits for a copier waits for a program that has started. A shard
crosses its link once, into the gathered matrix: the tiles would read a peer's memory many times, past the L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise.collectives._flags import THREADS, await_flag, poll_nanoseconds, row_of, set_flags
from spanwise.collectives._product import Weights, is_bare, multiply
from spanwise.collectives._staging import _protocol as wire
from spanwise.collectives._staging import _tiles
from spanwise.collectives._staging._rounds import (
    FAILURE_AT,
    LANDED_AT,
    ROUND_AT,
    TICKET_AT,
    begin_round,
    flags_at,
    slot_of,
)
from spanwise.collectives._staging._tiles import finish_tile, locate_tile, tile_sums
from spanwise.collectives._workspace import Workspace, digest
from spanwise.platform._cache_keys import keep_keys_steady
from spanwise.platform._target import Target

_THREAD_WORDS = 64
"""The 32-bit words that each thread of a copier has in flight."""
_LEAST_PART_BYTES = 2**15
_SHORT_ROWS = 512
"""A shorter shard has few tiles to start on while the others travel. With no scale or bias either, cuBLAS is faster."""
_SPOILT = tl.constexpr(2**16)
"""Added to a shard's count for a part that never came."""


@triton.jit
def _copy_part(
    source: tl.tensor,
    target: tl.tensor,
    spare: tl.tensor | None,
    count: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    is_valid: tl.tensor,
    STRIP: tl.constexpr,
) -> None:
    """Copies one part of `count` words, to `spare` as well. If not `is_valid`, `target` gets every bit set."""
    each = tl.cdiv(count, parts * 32) * 32
    end = tl.minimum(count, (part + 1) * each)
    for first in tl.range(part * each, end, STRIP, num_stages=1):
        words = tl.multiple_of(first, 32) + tl.arange(0, STRIP)
        data = tl.load(source + words, (words < end) & is_valid, -1)
        tl.store(target + words, data, words < end)
        if spare is not None:
            tl.store(spare + words, data, (words < end) & is_valid)


@triton.jit
def _await_shards(
    own: tl.tensor, first: tl.tensor, last: tl.tensor, parts: tl.tensor, HAS_TMA: tl.constexpr
) -> tl.tensor:
    """Returns whether they are whole. It needs no time-out, as the copiers have one."""
    ranks = tl.arange(0, THREADS)
    is_needed, counts = (first <= ranks) & (ranks <= last), tl.zeros([THREADS], tl.int32)
    while tl.min(tl.where(is_needed, counts % _SPOILT, parts)) < parts:
        counts = tl.atomic_add(own + LANDED_AT + ranks, 0, is_needed, sem="acquire", scope="gpu").to(tl.int32)
    tl.debug_barrier()
    if HAS_TMA:
        # TMA reads by another proxy than the one that the copiers wrote by.
        tl.inline_asm_elementwise("fence.proxy.async; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()
    return tl.max(tl.where(is_needed, counts, 0)) < _SPOILT


@triton.jit
def _as_words(x: tl.tensor) -> tl.tensor:
    return x.to(tl.pointer_type(tl.int32))


@triton.jit(
    do_not_specialize=["m", "k", "quads", "rank", "size", "parts", "copiers", "slot_bytes", "digest", "timeout"],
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
) -> None:
    """A shard has `quads` times 16 bytes. One rank by itself has no workspace and no copiers."""
    task = tl.program_id(0)
    if own is not None:
        task = tl.atomic_add(own + TICKET_AT, 1, sem="relaxed", scope="gpu").to(tl.int32)
        if task < copiers:
            turn, part, words = tl.load(own + ROUND_AT), task % parts, quads * 4
            flag, flags = turn << 32 | digest, flags_at(turn, part)
            # A copier keeps to one part. The shards come in the order of the tiles: this rank's, then round the ring.
            for step in range(task // parts, size, copiers // parts):
                peer, outcome = (rank + step) % size, turn
                slot = tl.multiple_of(slot_of(row_of(own, offsets, peer), turn, slot_bytes, tl.int32), 16)
                target = _as_words(gathered_data) + peer.to(tl.int64) * words
                if step == 0:
                    _copy_part(_as_words(x_data), target, slot, words, part, parts, turn >= 0, STRIP)
                    if x_scale is not None:
                        scales = _as_words(gathered_scale) + peer * m
                        _copy_part(_as_words(x_scale), scales, slot + words, m, part, parts, turn >= 0, THREADS)
                    if turn >= 0:
                        set_flags(own, offsets, size, flags + rank, flag)
                else:
                    if turn >= 0:
                        outcome = await_flag(own + flags + peer, flag, timeout, failures + peer, POLL)
                        tl.store(failures + peer, outcome.to(tl.int32), outcome < 0)
                        tl.store(own + FAILURE_AT, outcome, outcome < 0)
                    _copy_part(slot, target, None, words, part, parts, outcome >= 0, STRIP)
                    if x_scale is not None:
                        scales = _as_words(gathered_scale) + peer * m
                        _copy_part(slot + words, scales, None, m, part, parts, outcome >= 0, THREADS)
                tl.debug_barrier()
                tl.atomic_add(own + LANDED_AT + peer, tl.where(outcome < 0, _SPOILT + 1, 1), sem="release", scope="gpu")
                # After one time-out this copier waits for no other peer.
                turn = outcome
            return

    row, column = locate_tile(task - copiers, rank * m, size * m, n, ROWS, COLUMNS)
    rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
    first, last = row // m, (tl.minimum(row + ROWS, size * m) - 1) // m
    # A tile within this rank's shard reads x itself, and waits for nothing.
    source, scales, skipped, is_whole = x, x_scale, rank * m, first >= 0
    if own is not None and (first != rank) | (last != rank):
        source, skipped, is_whole = gathered, skipped * 0, _await_shards(own, first, last, parts, HAS_TMA)
        if x_scale is not None:
            scales = gathered_scale
    sums = tile_sums(source, w, row - skipped, column, k, ROWS, COLUMNS, DEPTH, IS_K_MAJOR)
    row_scales = None if x_scale is None else tl.load(scales + (rows - skipped), rows < size * m)
    result = tl.where(is_whole, finish_tile(sums, row_scales, w_scale, bias, columns, n, BIAS_FIRST), float("nan"))
    at = out + rows[:, None].to(tl.int64) * n + columns[None, :]
    tl.store(at, result, (rows < size * m)[:, None] & (columns < n)[None, :])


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
    if workspace is None or len(x) <= (most := wire.slot_bytes_of(workspace) // row_bytes(x)):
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
    (m, k), n, size = x.shape, weights.w.shape[1], 1 if workspace is None else workspace.size
    tile, out = _tiles.choose_tile(target, size * m, n, x.dtype), x.new_empty(size * m, n, dtype=out_dtype)
    is_fused = workspace is None or m >= _SHORT_ROWS or not is_bare(x, x_scale, weights, out_dtype)
    columns = n if is_fused else 0
    ranks: dict[str, object] = dict.fromkeys(
        ("gathered", "x_data", "gathered_data", "gathered_scale", "own", "offsets", "failures")
    )
    ranks |= dict.fromkeys(("quads", "rank", "parts", "slot_bytes", "digest", "timeout"), 0)
    gathered, copiers = x, 0
    if workspace is not None:
        pitch = _tiles.aligned_pitch(x)
        # The copiers take the shard as one run of words, with whatever lies between its rows.
        x = x if _tiles.is_aligned(x) and x.stride(0) == pitch == k else _tiles.aligned_copy(x)
        # TMA is slow to fill in rows that are not there. These give results that are not stored.
        padded = x.new_empty(max(size * m, tile.rows), pitch)[:, : x.shape[1]]
        gathered = padded[: size * m]
        quads = m * pitch * x.itemsize // 16
        parts = min(triton.cdiv(16 * quads, _LEAST_PART_BYTES), wire.MOST_PARTS)
        # The processors that have no tile of the local shard to start on.
        idle = target.processors - tile.covering(m // tile.rows * tile.rows, columns)
        copiers = parts * min(max(idle // parts, 1), size)
        ranks = {
            "gathered": _tiles.describe_rows(padded, tile),
            "x_data": x,
            "gathered_data": gathered,
            "gathered_scale": None if x_scale is None else x_scale.new_empty(size * m),
            "own": workspace.own,
            "offsets": workspace.offsets,
            "failures": workspace.failures,
            "quads": quads,
            "rank": workspace.rank,
            "parts": parts,
            "slot_bytes": wire.slot_bytes_of(workspace),
            "digest": call,
            "timeout": workspace.nanoseconds,
        }
        begin_round(workspace.own)
    elif x.is_cuda:
        # A descriptor needs a current context, which autograd's thread lacks until its first launch.
        torch.cuda.set_device(x.device)
    gather_matmul_kernel[(copiers + tile.covering(size * m, columns),)](
        x=_tiles.describe_rows(x, tile),
        x_scale=None if x_scale is None else x_scale.contiguous(),
        bias=None if weights.bias is None else weights.bias.contiguous(),
        out=out,
        m=m,
        size=size,
        copiers=copiers,
        BIAS_FIRST=weights.bias_first,
        STRIP=32 * tile.warps * _THREAD_WORDS,
        HAS_TMA=target.kind == "cuda" and int(target.arch) >= 90,
        POLL=poll_nanoseconds(target),
        **ranks,
        **_tiles.product_arguments(weights, tile),
    )
    if not is_fused:
        multiply(gathered[:, :k], None, weights, out)
    return out, gathered if workspace is None else gathered[:, :k].contiguous()
