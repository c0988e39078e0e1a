"""Setting and awaiting flags inside a kernel.

One thread releases or acquires each flag, at system scope, and CTA barriers extend that order to the CTA's
others. A barrier counts threads, so all of them must leave a polling loop together.
"""

import triton
import triton.language as tl

from spanwise.collectives import _workspace
from spanwise.platform._target import Target

SLOTS, ROUNDS, LATE, MISMATCHED = map(
    tl.constexpr, (_workspace.SLOTS, _workspace.ROUNDS, _workspace.LATE, _workspace.MISMATCHED)
)
THREADS = tl.constexpr(256)
"""The most that a CTA has. In a tensor of this length no element belongs to two threads."""
_PATIENCE = tl.constexpr(1_000_000)
"""Nanoseconds before a wait reads the failures. Those reads cross PCIe, and make their CTAs late, and so the peers'."""


def poll_nanoseconds(target: Target) -> int:
    """Where there is no clock, a wait counts its polls."""
    return {"hip": 1_000, "xpu": 1_000, "interpreter": 1_000_000}.get(target.kind, 0)


@triton.jit
def _now(polls: tl.tensor, POLL: tl.constexpr) -> tl.tensor:
    CLOCK: tl.constexpr = "mov.u64 $0, %globaltimer;"
    return polls * POLL if POLL else tl.inline_asm_elementwise(CLOCK, "=l", [], tl.int64, is_pure=False, pack=1)


@triton.jit
def _verdict(
    start: tl.tensor, polls: tl.tensor, timeout: tl.tensor, failures: tl.tensor, POLL: tl.constexpr
) -> tl.tensor:
    """0 to wait on, or the failure. Another CTA may have found it, as a mismatched peer uses other channels."""
    verdict = (polls * 0).to(tl.int32)
    if polls % 64 == 0:
        waited = _now(polls, POLL) - start
        found = tl.minimum(tl.load(failures, waited > _PATIENCE, 0, volatile=True), tl.where(waited > timeout, LATE, 0))
        # Each thread reads the clock and the failures for itself, and they must agree.
        verdict = tl.min(tl.broadcast_to(found, [THREADS]))
    return verdict


@triton.jit
def _outcome(seen: tl.tensor, flag: tl.tensor) -> tl.tensor:
    """A flag that has never been set is 0, which is no peer's flag of round 0."""
    return tl.where(seen == flag, flag >> 32, tl.where((seen >> 32 == flag >> 32) & (seen != 0), MISMATCHED, LATE))


@triton.jit
def row_of(own: tl.tensor, offsets: tl.tensor, peer: tl.tensor) -> tl.tensor:
    """The first word of a peer's row, or of several peers'."""
    return own + (tl.load(offsets + peer) >> 1 << 1)


@triton.jit
def set_flag(at: tl.tensor, flag: tl.tensor) -> None:
    """Whoever sees it sees what this CTA has written."""
    tl.debug_barrier()
    tl.atomic_xchg(at, flag, sem="release", scope="sys")


@triton.jit
def set_flags(own: tl.tensor, offsets: tl.tensor, size: tl.tensor, word: tl.tensor, flag: tl.tensor) -> None:
    """`set_flag` at one word of every rank's row."""
    peers = tl.arange(0, THREADS)
    at = row_of(own, offsets, tl.minimum(peers, size - 1)) + word
    tl.debug_barrier()
    tl.atomic_xchg(at, flag, peers < size, sem="release", scope="sys")


@triton.jit
def await_flag(at: tl.tensor, flag: tl.tensor, timeout: tl.tensor, failure: tl.tensor, POLL: tl.constexpr) -> tl.tensor:
    """Returns the flag's round, or the failure. `failure` points to the peer's entry on the host."""
    polls = tl.zeros_like(flag)
    seen = tl.atomic_add(at, 0, sem="acquire", scope="sys")
    start, verdict = _now(polls, POLL), polls.to(tl.int32)
    while (_outcome(seen, flag) == LATE) & (verdict == 0):
        polls += 1
        seen = tl.atomic_add(at, 0, sem="acquire", scope="sys")
        verdict = _verdict(start, polls, timeout, failure, POLL)
    tl.debug_barrier()
    return tl.where(verdict == MISMATCHED, MISMATCHED, _outcome(seen, flag))


@triton.jit
def _poll_each(first: tl.tensor, STRIDE: tl.constexpr, size: tl.tensor, flag: tl.tensor) -> tl.tensor:
    peers = tl.arange(0, THREADS)
    seen = tl.atomic_add(first + peers * STRIDE, 0, peers < size, sem="acquire", scope="sys")
    return _outcome(tl.where(peers < size, seen, flag), flag).to(tl.int32)


@triton.jit
def await_flags(
    first: tl.tensor,
    STRIDE: tl.constexpr,
    size: tl.tensor,
    flag: tl.tensor,
    timeout: tl.tensor,
    failures: tl.tensor,
    POLL: tl.constexpr,
) -> tl.tensor:
    """`await_flag` for a flag from every rank at once. It also records each failure."""
    polls, entries = tl.zeros_like(flag), failures + tl.minimum(tl.arange(0, THREADS), size - 1)
    outcomes = _poll_each(first, STRIDE, size, flag)
    worst, start, verdict = tl.min(outcomes), _now(polls, POLL), polls.to(tl.int32)
    while (worst == LATE) & (verdict == 0):
        polls += 1
        outcomes = _poll_each(first, STRIDE, size, flag)
        worst, verdict = tl.min(outcomes), _verdict(start, polls, timeout, entries, POLL)
    tl.debug_barrier()
    worst = tl.where(verdict == MISMATCHED, MISMATCHED, worst)
    # A mismatch ends the wait early, when a peer that has yet to arrive is not late.
    tl.store(entries, outcomes, (outcomes < 0) & (outcomes == worst))
    return worst.to(tl.int64)
