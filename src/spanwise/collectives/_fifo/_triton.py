"""The protocol as one kernel, with a CTA for each peer and channel."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._runtime.cache_keys import keep_keys_steady
from spanwise.collectives._fifo import _protocol
from spanwise.collectives._flags import ROUNDS, SLOTS, await_flag, poll_nanoseconds, row_of, set_flag
from spanwise.collectives._workspace import Workspace, digest
from spanwise.platform._target import Target

SLOT_BYTES = tl.constexpr(_protocol.SLOT_BYTES)
ROUND_AT, SLOTS_AT, INBOX_WORDS = map(tl.constexpr, (_protocol.ROUND_AT, _protocol.SLOTS_AT, _protocol.INBOX_WORDS))

_WORDS = {8: tl.int64, 4: tl.int32, 2: tl.int16, 1: tl.int8}
_UNIT = tl.constexpr(16)
"""Triton specialises on whether a tuple's numbers are multiples of 16, so counts are passed as such."""
_MOST_CTAS = 256


@triton.jit
def slot_at(turn: tl.tensor) -> tl.tensor:
    return SLOTS_AT + turn % SLOTS * (SLOT_BYTES // 8)


@triton.jit
def _trade(
    outgoing: tl.tensor,
    is_filled: tl.tensor,
    own: tl.tensor,
    theirs: tl.tensor,
    turn: tl.tensor,
    digest: tl.tensor,
    timeout: tl.tensor,
    failure: tl.tensor,
    POLL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One round. Returns the peer's chunk, in which a failure sets every bit, and the channel's new state."""
    incoming = tl.full(outgoing.shape, -1, outgoing.dtype)
    if turn >= 0:
        turn = (turn + 1) % ROUNDS
        slot, flag = turn % SLOTS, turn << 32 | digest
        at, words = slot_at(turn), tl.arange(0, outgoing.shape[0])
        tl.store((theirs + at).to(tl.pointer_type(outgoing.dtype)) + words, outgoing, is_filled)
        set_flag(theirs + slot, flag)
        turn = await_flag(own + slot, flag, timeout, failure, POLL)
        incoming = tl.load((own + at).to(tl.pointer_type(outgoing.dtype)) + words, is_filled & (turn >= 0), -1)
    return incoming, turn


@triton.jit(
    do_not_specialize=["row_stride", "rank", "digest", "timeout"],
    do_not_specialize_on_alignment=["own_row", "failures"],
)
def exchange_kernel(
    sources: tl.tuple,
    results: tl.tuple,
    counts: tl.tuple,
    widths: tl.tuple,
    row_strides: tl.tuple,
    peer_strides: tl.tuple,
    own_row: tl.tensor,
    offsets: tl.tensor | None,
    failures: tl.tensor,
    row_stride: tl.int64,
    rank: tl.int32,
    digest: tl.int64,
    timeout: tl.int64,
    POLL: tl.constexpr,
) -> None:
    peer, channel, size = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    their_row = own_row + (peer - rank) * row_stride.to(tl.int64) if offsets is None else row_of(own_row, offsets, peer)
    own, theirs = own_row + (channel * size + peer) * INBOX_WORDS, their_row + (channel * size + rank) * INBOX_WORDS
    turn = tl.load(own + ROUND_AT)
    # The index, within the current tensor, of this channel's next chunk.
    chunk = channel.to(tl.int64)
    for index in tl.static_range(len(sources)):
        count, width = counts[index] // _UNIT, widths[index]
        each = _slot_words(sources[index].dtype.element_ty)
        while chunk * each < count:
            first, words = chunk * each, tl.arange(0, _slot_words(sources[index].dtype.element_ty))
            # From the start of the chunk's first row, so that each word's division has 32 bits.
            column = (first % width).to(tl.int32) + words
            row, column, is_filled = first // width + column // width, column % width, first + words < count
            source = sources[index] + row * row_strides[index] + peer.to(tl.int64) * peer_strides[index] + column
            outgoing = tl.load(source, is_filled)
            incoming, turn = _trade(outgoing, is_filled, own, theirs, turn, digest, timeout, failures + peer, POLL)
            tl.store(results[index] + (row * size + peer) * width + column, incoming, is_filled)
            chunk += tl.num_programs(1)
        chunk -= tl.cdiv(count, each)
    tl.store(own + ROUND_AT, turn)
    tl.store(failures + peer, turn.to(tl.int32), turn < 0)


@triton.constexpr_function
def _slot_words(word: tl.dtype) -> int:
    return _protocol.SLOT_BYTES * 8 // word.primitive_bitwidth


keep_keys_steady(exchange_kernel)


def launch(target: Target, workspace: Workspace, tensors: list[Tensor]) -> list[Tensor]:
    """The arguments and results are `exchange`'s."""
    results, columns, chunks = [x.new_empty(x.shape) for x in tensors], [], 0
    for x, result in zip(tensors, results, strict=True):
        if x.numel():
            source = x.reshape(-1, *x.shape[-2:])
            # Ranks with the same shapes get the same kernel. To load another, a rank would wait for its spinning peers.
            if source.stride(2) != 1 or source.data_ptr() % 16:
                source = source.clone(memory_format=torch.contiguous_format)
            steps = [source.itemsize * n for n in (source.shape[2], *source.stride()[:2])]
            size, total = math.gcd(8, *steps), len(source) * steps[0]
            words = (triton.reinterpret(each, _WORDS[size]) for each in (source, result))
            columns.append((*words, total // size * _UNIT.value, *(step // size for step in steps)))
            chunks += triton.cdiv(total, _protocol.SLOT_BYTES)
    if chunks:
        # With fewer chunks than channels, each still goes to the channel that it has on the host.
        channels = min(chunks, _protocol.channels_of(workspace), max(_MOST_CTAS // workspace.size, _protocol.CHANNELS))
        row_stride = workspace.rows.stride(0) if isinstance(workspace.rows, Tensor) else 0
        exchange_kernel[(workspace.size, channels)](
            *zip(*columns, strict=True),
            *(workspace.own, workspace.offsets, workspace.failures, row_stride, workspace.rank),
            *(digest(*tensors), workspace.nanoseconds),
            POLL=poll_nanoseconds(target),
        )
    return results
