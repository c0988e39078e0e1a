"""The `triton` back end: chooses the launch for the portable kernels."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from spanwise.attention._kernel_parts import LOG2E, padded_dim, strided
from spanwise.mla._problem import Dealing, Paged, Problem, Result
from spanwise.mla._triton._attend import attend_kernel
from spanwise.mla._triton._cache import append_kernel
from spanwise.mla._triton._fp8 import ROPE
from spanwise.mla._triton._results import Outputs, Pieces, merge_kernel
from spanwise.platform._target import Target

_APPENDED = 4
_INVARIANT_ROWS = 256
"""Under batch invariance a sequence is cut into pieces with about this many rows in all, which bounds their memory."""


class _Blocks(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    programs: int
    """How many run at once."""


def _choose_blocks(target: Target, element_bytes: int, rows: int) -> _Blocks:
    """It does not see the batch size, so that no row's bits depend on that. The sizes are those that spill least."""
    if target.kind == "interpreter":
        return _Blocks(64, 32, 4, 1, 6)
    # An Intel GPU's target does not know its count.
    processors = target.processors if target.processors > 1 else 64
    if element_bytes == 4 or target.shared_bytes < 96 * 1024:
        return _Blocks(16, 16, 8 if element_bytes == 4 else 4, 1, 2 * processors)
    # Looking up the pages takes stages of its own, so five stages keep two tiles of keys.
    stages = 5 if target.shared_bytes >= 160 * 1024 else 3
    return _Blocks(16 if rows <= 16 else 32, 32, 8, stages, processors)


def _main_channels(dim: int, v_dim: int) -> int:
    return padded_dim(max(v_dim, dim - ROPE.value))


def attend(problem: Problem, result: Result) -> None:
    assert problem.target is not None
    q, cache, keys = problem.q, problem.cache, problem.keys
    (batch, tokens, heads, dim), v_dim = q.shape, result.out.shape[3]
    if isinstance(keys, Paged):
        drafts = None if keys.draft_mask is None else keys.draft_mask.expand(batch, -1, -1).contiguous()
        listings, lengths, dealing = keys.block_table, keys.lengths.contiguous(), keys.dealing
        sequences, rows, causal = batch, tokens * heads, keys.causal and drafts is None
    else:
        listings, lengths, drafts, dealing = keys, None, None, Dealing()
        sequences, rows, causal = batch * tokens, heads, False

    blocks = _choose_blocks(problem.target, q.element_size(), rows)
    row_blocks = triton.cdiv(rows, blocks.rows)
    if problem.batch_invariant:
        # A sparse prefill has a sequence for every token, and pieces of them all would dwarf the output.
        each = 1 if lengths is None else min(max(_INVARIANT_ROWS // rows, 1), 16)
        workers, starts_at = sequences * each, 0
        slots = workers if each > 1 else 0
    else:
        workers = starts_at = max(blocks.programs // row_blocks, 1)
        slots = 2 * workers if workers > 1 else 0
    outputs = Outputs(*result, problem.sinks)
    pieces = Pieces(
        result.lse.new_empty(slots, rows, v_dim),
        result.lse.new_empty(slots, rows, 2),
        result.lse.new_empty(workers, 2, dtype=torch.int32),
    )
    shared = (outputs, pieces, tokens, heads, rows, starts_at)
    attend_kernel[(workers * row_blocks,)](
        *(strided(q), strided(cache), listings.contiguous(), lengths, drafts),
        *(*shared, sequences, workers, int(causal)),
        *(*cache.shape[:2], listings.shape[-1], *dealing),
        problem.scale * LOG2E.value,
        INVARIANT=problem.batch_invariant,
        ROWS=blocks.rows,
        KEYS=blocks.keys,
        MAIN=_main_channels(dim, v_dim),
        DIM=dim,
        V_DIM=v_dim,
        num_warps=blocks.warps,
        num_stages=blocks.stages,
    )
    if slots:
        # Few rows have many pieces each, and need more programs.
        channels = min(padded_dim(v_dim), 128 if rows <= 32 else 512)
        grid = (workers * rows, triton.cdiv(v_dim, channels))
        merge_kernel[grid](*shared, PIECES=min(2048 // channels, 16), CHANNELS=channels, V_DIM=v_dim)


def append(cache: Tensor, kv: Tensor, block_table: Tensor, positions: Tensor, dealing: Dealing) -> None:
    batch, tokens, _, dim = kv.shape
    append_kernel[(triton.cdiv(batch * tokens, _APPENDED),)](
        *(strided(cache), strided(kv), block_table.contiguous(), positions.contiguous(), batch, tokens),
        *(*cache.shape[:2], block_table.shape[1], *dealing),
        TOKENS=_APPENDED,
        MAIN=_main_channels(dim, 1),
        DIM=dim,
    )
