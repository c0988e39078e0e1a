"""The exchange of attention partials and their merge, as one kernel with a CTA for each channel.

A chunk is a block of rows and columns, with those rows' LSEs in the second half of its slot.
"""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import Strided, strided
from spanwise._kernels.softmax import INF, finite_or_zero
from spanwise._runtime.cache_keys import keep_keys_steady
from spanwise.collectives._fifo import _protocol
from spanwise.collectives._fifo._triton import INBOX_WORDS, ROUND_AT, SLOT_BYTES, slot_at
from spanwise.collectives._flags import ROUNDS, SLOTS, await_flags, poll_nanoseconds, row_of, set_flags
from spanwise.collectives._workspace import Workspace, digest
from spanwise.platform._target import Target

_CHUNK, _ALL_CHUNKS = _protocol.SLOT_BYTES // 8, 8192
"""The most elements in one peer's chunk, and in all the peers' together."""


@triton.jit
def _merged(values: tl.tensor, lses: tl.tensor, sinks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From [rows, ranks, columns] and [rows, ranks, 1]. In this order a thread holds all the ranks of a column."""
    lses = tl.where(lses == INF, -INF, lses)
    row_max = finite_or_zero(tl.max(lses, 1))
    weights = tl.exp(lses - row_max[:, None])
    row_sum = tl.sum(weights, 1)
    sums = tl.sum(tl.where(lses == -INF, 0.0, values.to(tl.float32)) * weights, 1)
    return sums * tl.where(row_sum == 0, 0.0, 1 / (row_sum + tl.exp(sinks - row_max))), row_max + tl.log(row_sum)


@triton.jit
def _in_slots(slots: tl.tensor, dtype: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Pointers to a chunk's values and LSEs, from [1, ranks, 1] pointers to the slots."""
    rows, columns = tl.arange(0, ROWS)[:, None, None], tl.arange(0, COLUMNS)[None, None, :]
    values = tl.multiple_of(slots.to(tl.pointer_type(dtype)), [16, 16, 16]) + (rows * COLUMNS + columns)
    return values, (slots + SLOT_BYTES // 16).to(tl.pointer_type(tl.float32)) + rows


@triton.jit(
    do_not_specialize=["count", "tokens", "heads", "rank", "size", "digest", "timeout"],
    do_not_specialize_on_alignment=["lse", "sinks", "failures"],
)
def merge_across_kernel(
    out: Strided,
    lse: tl.tensor,
    sinks: tl.tensor | None,
    merged: tl.tensor,
    merged_lse: tl.tensor,
    own: tl.tensor,
    offsets: tl.tensor,
    failures: tl.tensor,
    count: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    rank: tl.int32,
    size: tl.int32,
    digest: tl.int64,
    timeout: tl.int64,
    DIM: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    POLL: tl.constexpr,
) -> None:
    """`count` is the result's rows, and `heads` this rank's."""
    BLOCKS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    channel, peers = tl.program_id(0), tl.arange(0, RANKS)[None, :, None]
    is_peer, inboxes = peers < size, own + (channel * size + peers) * INBOX_WORDS
    outbox = (channel * size + rank) * INBOX_WORDS
    theirs = row_of(own, offsets, tl.minimum(peers, size - 1)) + outbox
    turn = tl.min(tl.load(inboxes + ROUND_AT, is_peer, ROUNDS - 1))
    for chunk in tl.range(channel, tl.cdiv(count, ROWS) * BLOCKS, tl.num_programs(0), num_stages=1):
        row = chunk // BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
        column = chunk % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        entry, token, head = row // heads // tokens, row // heads % tokens, row % heads
        is_row, is_filled = row < count, (row < count) & (column < DIM)
        values = tl.full([ROWS, RANKS, COLUMNS], float("nan"), tl.float32).to(merged.dtype.element_ty)
        lses = tl.full([ROWS, RANKS, 1], float("nan"), tl.float32)
        if turn >= 0:
            turn = (turn + 1) % ROUNDS
            their_head = peers * heads + head[:, None]
            source = out.data + entry.to(tl.int64) * out.batch_stride + token.to(tl.int64) * out.token_stride
            source += column.to(tl.int64) * out.dim_stride
            source = source[:, None] + their_head.to(tl.int64) * out.head_stride
            source_lse = (lse + entry * size * heads * tokens + token)[:, None] + their_head * tokens
            outgoing = tl.load(source, is_peer & is_filled[:, None], 0.0)
            outgoing_lse = tl.load(source_lse, is_peer & is_row[:, None], 0.0)
            values_at, lses_at = _in_slots(theirs + slot_at(turn), merged.dtype.element_ty, ROWS, COLUMNS)
            tl.store(values_at, outgoing, is_peer)
            tl.store(lses_at, outgoing_lse, is_peer)

            slot, flag = turn % SLOTS, turn << 32 | digest
            values_at, lses_at = _in_slots(inboxes + slot_at(turn), merged.dtype.element_ty, ROWS, COLUMNS)
            set_flags(own, offsets, size, outbox + slot, flag)
            turn = await_flags(
                own + channel * size * INBOX_WORDS + slot, INBOX_WORDS, size, flag, timeout, failures, POLL
            )
            values = tl.load(values_at, is_peer, 0.0)
            lses = tl.where(turn < 0, lses, tl.load(lses_at, is_peer, -INF))
        sink = -INF if sinks is None else tl.load(sinks + head).to(tl.float32)
        result, result_lse = _merged(values, lses, sink)
        tl.store(merged + row.to(tl.int64) * DIM + column, result, is_filled)
        tl.store(merged_lse + (entry * heads + head) * tokens + token, result_lse, is_row & (chunk % BLOCKS == 0))
    tl.store(inboxes + ROUND_AT, turn, is_peer)


keep_keys_steady(merge_across_kernel)


def launch(
    target: Target, workspace: Workspace, out: Tensor, lse: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The arguments and results are `merge_across`'s, and `out` has from 1 to 2**31 - 1 elements."""
    (batch, tokens, heads, dim), ranks = out.shape, triton.next_power_of_2(workspace.size)
    heads, lse = heads // workspace.size, lse.float().contiguous()
    merged, merged_lse = out.new_empty(batch, tokens, heads, dim), lse.new_empty(batch, heads, tokens)
    chunk, count = min(_CHUNK, _ALL_CHUNKS // ranks), batch * tokens * heads
    columns = min(triton.next_power_of_2(dim), chunk)
    chunks = triton.cdiv(count, chunk // columns) * triton.cdiv(dim, columns)
    merge_across_kernel[(min(chunks, _protocol.channels_of(workspace)),)](
        *(strided(out), lse, None if sinks is None else sinks.contiguous(), merged, merged_lse),
        *(workspace.own, workspace.offsets, workspace.failures, count, tokens, heads, workspace.rank, workspace.size),
        *(digest("merge", out), workspace.nanoseconds, dim, ranks, chunk // columns, columns),
        POLL=poll_nanoseconds(target),
    )
    return merged, merged_lse
