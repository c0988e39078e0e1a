"""The header of a staging workspace inside a kernel, and the two ways to start a round."""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._runtime.cache_keys import keep_keys_steady
from spanwise.collectives import _workspace
from spanwise.collectives._flags import ROUNDS, SLOTS, THREADS, await_flags, set_flags
from spanwise.collectives._staging import _protocol

ROUND_AT, FAILURE_AT, NEXT_TASK_AT = map(
    tl.constexpr, (_protocol.ROUND_AT, _protocol.FAILURE_AT, _protocol.NEXT_TASK_AT)
)
LANDED_AT, _FLAGS_AT, _SLOTS_AT = map(tl.constexpr, (_protocol.LANDED_AT, _protocol.FLAGS_AT, _protocol.SLOTS_AT))
_JOINED_AT = tl.constexpr(_protocol.JOINED_AT)
_MOST_PARTS, _MOST_RANKS = tl.constexpr(_protocol.MOST_PARTS), tl.constexpr(_workspace.MOST_RANKS)


@triton.jit
def flags_at(turn: tl.tensor, part: tl.tensor) -> tl.tensor:
    """The word of rank 0's flag. The other senders' follow it."""
    return _FLAGS_AT + ((turn & 1) * _MOST_PARTS + part) * _MOST_RANKS


@triton.jit
def slot_of(row: tl.tensor, turn: tl.tensor, slot_bytes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    tl.static_assert(SLOTS == 2)
    return (row + _SLOTS_AT + (turn & 1) * (slot_bytes // 16 * 2)).to(tl.pointer_type(dtype))


@triton.jit
def meet(
    own: tl.tensor,
    offsets: tl.tensor,
    failures: tl.tensor,
    rank: tl.tensor,
    size: tl.tensor,
    part: tl.tensor,
    turn: tl.tensor,
    digest: tl.tensor,
    timeout: tl.tensor,
    POLL: tl.constexpr,
) -> tl.tensor:
    """Trades a part's flags with every rank. Returns the round, or the failure."""
    set_flags(own, offsets, size, flags_at(turn, part) + rank, turn << 32 | digest)
    turn = await_flags(own + flags_at(turn, part), 1, size, turn << 32 | digest, timeout, failures, POLL)
    tl.store(own + FAILURE_AT, turn, turn < 0)
    return turn


@triton.jit
def _next_round(own: tl.tensor) -> tl.tensor:
    failure, last = tl.load(own + FAILURE_AT), tl.load(own + ROUND_AT)
    return tl.where(failure < 0, failure, (last + 1) % ROUNDS)


@triton.jit
def join_round(own: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In place of `begin_round`: (the launch's first round, this CTA's place among those that have read it)."""
    threads = tl.arange(0, THREADS)
    # Another CTA may fail meanwhile, and all the threads must agree. The count below follows their reading.
    turn = tl.min(tl.broadcast_to(_next_round(own).to(tl.int32), [THREADS])).to(tl.int64)
    return turn, tl.atomic_add(own + _JOINED_AT + 0 * threads, 1, threads == 0, sem="relaxed", scope="gpu")


@triton.jit
def end_rounds(own: tl.tensor, turn: tl.tensor, place: tl.tensor) -> None:
    """The last CTA to have joined records the last round, since no other has yet to read the one before."""
    threads = tl.arange(0, THREADS)
    is_last = (threads == 0) & (place == tl.num_programs(0) - 1)
    tl.store(own + ROUND_AT + 0 * threads, turn, is_last)
    tl.store(own + _JOINED_AT + 0 * threads, 0, is_last)


@triton.jit
def begin_kernel(own: tl.tensor) -> None:
    words = tl.arange(0, _FLAGS_AT)
    tl.store(own + ROUND_AT, _next_round(own))
    tl.store(own + words, 0, words >= NEXT_TASK_AT)


keep_keys_steady(begin_kernel)


def begin_round(own: Tensor) -> None:
    begin_kernel[(1,)](own, num_warps=1)
