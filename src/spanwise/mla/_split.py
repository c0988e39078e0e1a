"""The host's part in splitting the keys over a GPU, for both back ends: grids, and scratch for the pieces."""

from typing import Any, NamedTuple

import torch

from spanwise._kernels.softmax import LOG2E
from spanwise.mla._merge import ROWS_MERGED
from spanwise.mla._pages import PAGE_ARGUMENTS
from spanwise.mla._problem import Dealing, Paged, Problem, Result
from spanwise.mla._results import Outputs, Pieces

_HELPERS = 3
"""The programs that merge, for each piece and block of rows."""
_INVARIANT_ROWS = 256
"""Under batch invariance a sequence is cut into pieces with about this many rows in all, which bounds their memory."""


class Launch(NamedTuple):
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


def unspecialized(*others: str) -> dict[str, list[str]]:
    """The options that let a kernel take any of the arguments from `split`, and `others`, with no new compilation."""
    counts = ["tokens", "heads", "row_count", "slots", "starts_at", "sequences", "workers", "causal"]
    return {
        "do_not_specialize": [*counts, *PAGE_ARGUMENTS, *others],
        "do_not_specialize_on_alignment": ["listings", "lengths", "draft_mask"],
    }


def row_count(problem: Problem) -> int:
    """The rows that share their keys."""
    _, tokens, heads, _ = problem.q.shape
    return tokens * heads if isinstance(problem.keys, Paged) else heads


def split(problem: Problem, result: Result, block_rows: int, programs: int) -> tuple[Launch, Launch | None]:
    """For the kernel that attends, of which `programs` can run at once, and for the merge, if one may be needed."""
    (batch, tokens, heads, _), v_dim, keys = problem.q.shape, result.out.shape[3], problem.keys
    if isinstance(keys, Paged):
        drafts = None if keys.draft_mask is None else keys.draft_mask.expand(batch, -1, -1).contiguous()
        listings, lengths, dealing = keys.block_table, keys.lengths.contiguous(), keys.dealing
        sequences, causal = batch, keys.causal and drafts is None
    else:
        listings, lengths, drafts, dealing = keys, None, None, Dealing()
        sequences, causal = batch * tokens, False

    rows = row_count(problem)
    row_blocks = -(-rows // block_rows)
    if problem.batch_invariant:
        # A sparse prefill has a sequence for every token, and pieces of them all would dwarf the output.
        each = 1 if lengths is None else min(max(_INVARIANT_ROWS // rows, 1), 16)
        workers, starts_at = sequences * each, 0
        slots = workers if each > 1 else 0
    else:
        workers = starts_at = max(programs // row_blocks, 1)
        slots = 2 * workers if workers > 1 else 0
    pieces = Pieces(
        problem.q.new_empty(rows, slots, v_dim, dtype=torch.float32),
        problem.q.new_empty(rows, slots, 3, dtype=torch.float32),
        problem.q.new_empty(starts_at + workers, 4, dtype=torch.int32),
    )
    shared = (Outputs(*result, problem.sinks), pieces, tokens, heads, rows, slots)
    paging = (*problem.cache.shape[:2], listings.shape[-1], *dealing)
    work = (starts_at, sequences, workers, int(causal), *paging, problem.scale * LOG2E.value)
    helpers = 1 if problem.target and problem.target.kind == "interpreter" else _HELPERS
    attend = Launch((workers * row_blocks,), (listings.contiguous(), lengths, drafts, *shared, *work))
    return attend, Launch((slots, -(-rows // ROWS_MERGED.value), helpers), shared) if slots else None
