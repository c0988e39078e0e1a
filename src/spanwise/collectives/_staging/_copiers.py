"""The CTAs that publish this rank's shard and pull the others into the gathered matrix, part by part.

CTAs claim tasks from an atomic counter, and the first tasks publish. So no CTA waits for one that has yet to start.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.pdl import leave_shared_memory, pdl_launch_dependents
from spanwise._runtime.cache_keys import keep_keys_steady
from spanwise.collectives._flags import THREADS, await_flag, poll_nanoseconds, row_of, set_flags
from spanwise.collectives._staging import _protocol, _tiles
from spanwise.collectives._staging._rounds import (
    FAILURE_AT,
    LANDED_AT,
    NEXT_TASK_AT,
    ROUND_AT,
    begin_round,
    flags_at,
    slot_of,
)
from spanwise.collectives._workspace import Workspace
from spanwise.platform._target import Target

WARP_WORDS = 32 * 64
"""The 32-bit words that each warp of a copier has in flight."""
NUMBERS = ("m", "quads", "rank", "size", "parts", "slot_bytes", "digest", "timeout")
TENSORS = ("x_data", "gathered_data", "x_scale", "gathered_scale", "own", "offsets", "failures")
_PDL_WARPS, _PDL_REGISTERS, TILE_REGISTERS = 4, 96, 208
"""These warps and a tile's eight fill an SM's 65,536 registers."""
_LEAST_PART_BYTES, _WARPS = 2**15, 8
_SPOILT = tl.constexpr(2**16)
"""Added to a shard's count for a part that never came."""


@triton.jit
def _as_words(x: tl.tensor) -> tl.tensor:
    return x.to(tl.pointer_type(tl.int32))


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
def claim_task(own: tl.tensor) -> tl.tensor:
    return tl.atomic_add(own + NEXT_TASK_AT, 1, sem="relaxed", scope="gpu").to(tl.int32)


@triton.jit
def copy_shards(
    task: tl.tensor,
    copiers: tl.tensor,
    x_data: tl.tensor,
    gathered_data: tl.tensor,
    x_scale: tl.tensor | None,
    gathered_scale: tl.tensor | None,
    m: tl.tensor,
    own: tl.tensor,
    offsets: tl.tensor,
    failures: tl.tensor,
    quads: tl.tensor,
    rank: tl.tensor,
    size: tl.tensor,
    parts: tl.tensor,
    slot_bytes: tl.tensor,
    digest: tl.tensor,
    timeout: tl.tensor,
    STRIP: tl.constexpr,
    POLL: tl.constexpr,
) -> None:
    """A shard has `quads` times 16 bytes, and `m` scales. `copiers` is a multiple of `parts`."""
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


@triton.jit
def await_shards(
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


@triton.jit(do_not_specialize=NUMBERS, do_not_specialize_on_alignment=["x_scale", "failures"])
def gather_kernel(
    x_data: tl.tensor,
    gathered_data: tl.tensor,
    x_scale: tl.tensor | None,
    gathered_scale: tl.tensor | None,
    own: tl.tensor,
    offsets: tl.tensor,
    failures: tl.tensor,
    m: tl.int32,
    quads: tl.int32,
    rank: tl.int32,
    size: tl.int32,
    parts: tl.int32,
    slot_bytes: tl.int32,
    digest: tl.int64,
    timeout: tl.int64,
    STRIP: tl.constexpr,
    POLL: tl.constexpr,
    HAS_PDL: tl.constexpr,
) -> None:
    if HAS_PDL:
        pdl_launch_dependents()
    copy_shards(
        claim_task(own), tl.num_programs(0), x_data, gathered_data, x_scale, gathered_scale, m, own, offsets, failures,
        quads, rank, size, parts, slot_bytes, digest, timeout, STRIP, POLL,
    )  # fmt: skip


keep_keys_steady(gather_kernel)


def begin(workspace: Workspace, x: Tensor, x_scale: Tensor | None, call: int, least_rows: int = 0) -> dict[str, Any]:
    """Starts a round, and gives its NUMBERS and TENSORS. The gathered matrix has yet to be filled."""
    (m, k), pitch = x.shape, _tiles.aligned_pitch(x)
    # The copiers take the shard as one run of words, with whatever lies between its rows.
    x = x if _tiles.is_aligned(x) and x.stride(0) == pitch == k else _tiles.aligned_copy(x)
    quads = m * pitch * x.itemsize // 16
    begin_round(workspace.own)
    return {
        "x_data": x,
        "gathered_data": x.new_empty(max(workspace.size * m, least_rows), pitch)[:, : x.shape[1]],
        "x_scale": x_scale,
        "gathered_scale": None if x_scale is None else x_scale.new_empty(workspace.size * m),
        "own": workspace.own,
        "offsets": workspace.offsets,
        "failures": workspace.failures,
        "m": m,
        "quads": quads,
        "rank": workspace.rank,
        "size": workspace.size,
        "parts": min(triton.cdiv(16 * quads, _LEAST_PART_BYTES), _protocol.MOST_PARTS),
        "slot_bytes": _protocol.slot_bytes_of(workspace),
        "digest": call,
        "timeout": workspace.nanoseconds,
    }


def gather(target: Target, workspace: Workspace, x: Tensor, call: int) -> Tensor:
    """One round with no product. It has no tiles to make room for, so every part of every shard gets a CTA."""
    copying = begin(workspace, x, None, call)
    gather_kernel[(workspace.size * copying["parts"],)](
        **copying, STRIP=_WARPS * WARP_WORDS, POLL=poll_nanoseconds(target), HAS_PDL=False, num_warps=_WARPS
    )
    return copying["gathered_data"][:, : x.shape[1]]


def count_for(copying: dict[str, Any], sm_count: int) -> int:
    """How many copiers a round gets on this many SMs: one for each part of as many shards as fit, or of one."""
    parts: int = copying["parts"]
    size: int = copying["size"]
    return parts * min(max(sm_count // parts, 1), size)


def start_with_pdl(target: Target, copying: dict[str, Any]) -> None:
    """On Hopper: starts copiers so small that each shares its SM with a tile of the next kernel.

    That kernel is launched with PDL and at most TILE_REGISTERS, and starts once every copier has. No other may come
    between the two. One of its CTAs must end with `pdl_wait`.
    """
    kernel = gather_kernel[(count_for(copying, target.sm_count),)](
        **copying,
        STRIP=_PDL_WARPS * WARP_WORDS // 2,
        POLL=poll_nanoseconds(target),
        HAS_PDL=True,
        num_warps=_PDL_WARPS,
        maxnreg=_PDL_REGISTERS,
    )
    leave_shared_memory(kernel)
