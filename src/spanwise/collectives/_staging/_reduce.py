"""The all-reduce, with what follows it, as one kernel. Each CTA owns a part of the message on every rank.

- In *one shot*, a round: a rank copies its part into its own slot, and then pulls and sums all the ranks'.
- In *two shots*, two rounds: it sums only its share of the part, into its next slot, and then pulls all the shares.
  That is a reduce-scatter and an all-gather.

Both add the same terms in the same order. A slot has the message's own layout.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from spanwise._runtime.launcher import Launcher
from spanwise.collectives._flags import ROUNDS, THREADS, poll_nanoseconds, row_of
from spanwise.collectives._norm import Norm, Results
from spanwise.collectives._norm_kernel import store_normed
from spanwise.collectives._staging import _protocol
from spanwise.collectives._staging._rounds import end_rounds, join_round, meet, slot_of
from spanwise.collectives._workspace import Workspace, digest
from spanwise.platform._target import Target

_TILE = 8192
"""The elements that a CTA holds at once, unless one token has more."""
_LEAST_PART = 2048
_COPIED, _SHARED = tl.constexpr(16384), tl.constexpr(4096)
_REGISTERS = 128
"""Two CTAs then share an SM, so that even eight ranks fit one GPU."""


@triton.jit
def _slots(rows: tl.tuple, turn: tl.tensor, slot_bytes: tl.tensor, start: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    return [tl.multiple_of(slot_of(row, turn, slot_bytes, dtype), 16) + start for row in rows]


@triton.jit
def _sum(slots: tl.tuple, index: tl.tensor, exists: tl.tensor) -> tl.tensor:
    total = tl.load(slots[0] + index, exists, 0.0, cache_modifier=".cg").to(tl.float32)
    for peer in tl.static_range(1, len(slots)):
        total += tl.load(slots[peer] + index, exists, 0.0, cache_modifier=".cg").to(tl.float32)
    return total.to(slots[0].dtype.element_ty)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, count: tl.tensor) -> None:
    for first in range(0, count, _COPIED):
        index = first + tl.arange(0, _COPIED)
        tl.store(target + index, tl.load(source + index, index < count, eviction_policy="evict_first"), index < count)


@triton.jit
def _sum_share(terms: tl.tuple, target: tl.tensor, first: tl.tensor, stop: tl.tensor) -> None:
    for step in range(tl.cdiv(stop - first, _SHARED)):
        index = first + step * _SHARED + tl.arange(0, _SHARED)
        tl.store(target + index, _sum(terms, index, index < stop), index < stop)


@triton.jit
def _gather(slots: tl.tuple, share: tl.tensor, index: tl.tensor, exists: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    at = slots[0] + index
    for peer in tl.static_range(1, len(slots)):
        at = tl.where(index >= peer * share, slots[peer] + index, at)
    at = tl.multiple_of(at, [1, UNIT * at.dtype.element_ty.primitive_bitwidth // 8])
    return tl.load(at, exists, 0.0, cache_modifier=".cg")


@triton.jit(
    do_not_specialize=["units", "row_units", "part_rows", "rank", "slot_bytes", "shots", "digest", "timeout"],
    do_not_specialize_on_alignment=["scale", "failures"],
)
def all_reduce_kernel(
    x: tl.tensor,
    residual: tl.tensor | None,
    weight: tl.tensor | None,
    scale: tl.tensor | None,
    out: tl.tensor | None,
    residual_out: tl.tensor | None,
    values: tl.tensor | None,
    scales: tl.tensor | None,
    eps: tl.float32,
    weight_bias: tl.float32,
    units: tl.int64,
    row_units: tl.int32,
    part_rows: tl.int32,
    own: tl.tensor | None,
    offsets: tl.tensor | None,
    failures: tl.tensor | None,
    rank: tl.int32,
    slot_bytes: tl.int32,
    shots: tl.int32,
    digest: tl.int64,
    timeout: tl.int64,
    SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HAS_CVT: tl.constexpr,
    POLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Lengths are in units of UNIT elements, which lets the loads be that wide. With no norm, rows are arbitrary."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    if PDL:
        pdl_wait()
    width, first_row = row_units * UNIT, tl.program_id(0).to(tl.int64) * part_rows
    start = first_row * width
    count = tl.minimum(units - first_row * row_units, part_rows * row_units).to(tl.int32) * UNIT
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    if weight is not None:
        weights = tl.load(weight + columns, columns < width, 0.0)

    share = tl.cdiv(count, SIZE * UNIT) * UNIT
    if SIZE == 1:
        terms, shares, is_sound = (x + start,), (x + start,), True
    else:
        peers: tl.tuple = ()
        for peer in tl.static_range(SIZE):
            peers += (row_of(own, offsets, peer),)
        turn, place = join_round(own)
        terms, shares = _slots(peers, turn, slot_bytes, start, DTYPE), _slots(peers, turn + 1, slot_bytes, start, DTYPE)
        if turn >= 0:
            _copy(x + start, _slots((own,), turn, slot_bytes, start, DTYPE)[0], count)
            turn = meet(own, offsets, failures, rank, SIZE, tl.program_id(0), turn, digest, timeout, POLL)
        if (turn >= 0) & (shots == 2):
            (own_share,) = _slots((own,), turn + 1, slot_bytes, start, DTYPE)
            _sum_share(terms, own_share, rank * share, tl.minimum((rank + 1) * share, count))
            turn = meet(
                own, offsets, failures, rank, SIZE, tl.program_id(0), (turn + 1) % ROUNDS, digest, timeout, POLL
            )
        end_rounds(own, turn, place)
        is_sound = turn >= 0
    if PDL:
        pdl_launch_dependents()

    for step in range(tl.cdiv(count, ROWS * width)):
        index = (step * ROWS + rows) * width + columns
        exists = (columns < width) & (index < count)
        if SIZE == 1 or shots == 2:
            total = _gather(shares, share, index, exists & is_sound, UNIT)
        else:
            total = _sum(terms, index, exists & is_sound)
        if SIZE > 1:
            total = tl.where(is_sound, total, float("nan")).to(DTYPE)
        if weight is None:
            tl.store(out + start + index, total, exists)
        else:
            results, is_token = (out, residual_out, values, scales), (step * ROWS + rows) * width < count
            first_token, inside = first_row + step * ROWS, rows * width + columns
            gains = weights.to(tl.float32) + weight_bias
            store_normed(total, gains, residual, scale, results, first_token, inside, is_token, width, eps, HAS_CVT)


_launch = Launcher(all_reduce_kernel)


def _is_flat(x: Tensor) -> bool:
    """Ranks with the same shapes get the same kernel. To load another, a rank would wait for its spinning peers."""
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def _flat(x: Tensor) -> Tensor:
    return x if _is_flat(x) else x.clone(memory_format=torch.contiguous_format)


def _of_ranks(workspace: Workspace | None, x: Tensor, has_norm: bool) -> tuple[Any, ...]:
    """The kernel's arguments from `own` to SIZE."""
    if workspace is None:
        return None, None, None, 0, 0, 1, 0, 0, 1
    memory = workspace.own, workspace.offsets, workspace.failures, workspace.rank, _protocol.slot_bytes_of(workspace)
    shots = _protocol.shots_for(x.nbytes, workspace.size)
    return *memory, shots, digest("reduce", x, has_norm), workspace.nanoseconds, workspace.size


def launch(target: Target, workspace: Workspace | None, x: Tensor, norm: Norm | None, results: Results) -> None:
    """x is not empty, and fits a slot. With no workspace there is one rank."""
    width = x.shape[-1] if x.ndim else 1
    unit, columns = 1 if width % 8 else 8, triton.next_power_of_2(width)
    if norm is None:
        # A short message is spread thinly, since each CTA's reading is most of its time.
        width, columns = min(max(triton.next_power_of_2(x.numel() // _protocol.MOST_PARTS), _LEAST_PART), _TILE), _TILE
    rows, tile_rows = triton.cdiv(x.numel(), width), max(_TILE // columns, 1)
    part_rows = triton.cdiv(rows, _protocol.MOST_PARTS) if workspace else tile_rows

    inputs = (_flat(norm.residual), _flat(norm.weight), norm.scale) if norm else (None, None, None)
    numbers = (norm.eps, norm.weight_bias) if norm else (0.0, 0.0)
    flats = Results(*(each if each is None or _is_flat(each) else each.new_empty(each.shape) for each in results))
    outputs = flats._replace(values=None if flats.values is None else flats.values.view(torch.uint8))
    pdl, is_cuda = pdl_options(target), target.kind == "cuda"
    _launch(
        (triton.cdiv(rows, part_rows),),
        *(_flat(x), *inputs, *outputs, *numbers, x.numel() // unit, width // unit, part_rows),
        *_of_ranks(workspace, x, norm is not None),
        *(unit, tile_rows, columns, is_cuda and int(target.arch) >= 90, poll_nanoseconds(target), bool(pdl)),
        num_warps=THREADS.value // 32,
        **({"maxnreg": _REGISTERS} if is_cuda else {}),
        **pdl,
    )
    for result, flat in zip(results, flats, strict=True):
        if result is not None and flat is not None and flat is not result:
            result.copy_(flat)
