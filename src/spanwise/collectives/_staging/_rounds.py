"""The header of a staging workspace inside a kernel, and the kernel that starts a round."""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._runtime.cache_keys import keep_keys_steady
from spanwise.collectives import _workspace
from spanwise.collectives._flags import ROUNDS, SLOTS
from spanwise.collectives._staging import _protocol

ROUND_AT, FAILURE_AT, NEXT_TASK_AT = map(
    tl.constexpr, (_protocol.ROUND_AT, _protocol.FAILURE_AT, _protocol.NEXT_TASK_AT)
)
LANDED_AT, _FLAGS_AT, _SLOTS_AT = map(tl.constexpr, (_protocol.LANDED_AT, _protocol.FLAGS_AT, _protocol.SLOTS_AT))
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
def begin_kernel(own: tl.tensor) -> None:
    failure, words = tl.load(own + FAILURE_AT), tl.arange(0, _FLAGS_AT)
    tl.store(own + ROUND_AT, tl.where(failure < 0, failure, (tl.load(own + ROUND_AT) + 1) % ROUNDS))
    tl.store(own + words, 0, words >= NEXT_TASK_AT)


keep_keys_steady(begin_kernel)


def begin_round(own: Tensor) -> None:
    begin_kernel[(1,)](own, num_warps=1)
