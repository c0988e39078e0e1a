"""From a `Problem` to the grids and arguments of its split-KV kernels, for both GPU back ends."""

from spanwise._kernels.pages import PAGE_ARGUMENTS, page_arguments
from spanwise._kernels.sharding import Sharding
from spanwise._kernels.softmax import LOG2E
from spanwise._kernels.split_kv.launch import SPLIT_ARGUMENTS, Launch, invariant_splits, split_launches
from spanwise._kernels.split_kv.partials import Outputs, Rows
from spanwise.mla._problem import Paged, Problem, Result


def unspecialized(*others: str) -> dict[str, list[str]]:
    """The options that let a kernel take any arguments from `launches`, and `others`, with no new compilation."""
    return {
        "do_not_specialize": [*SPLIT_ARGUMENTS, "causal", *PAGE_ARGUMENTS, *others],
        "do_not_specialize_on_alignment": ["table", "lengths", "draft_mask"],
    }


def row_count(problem: Problem) -> int:
    """The rows that share their keys."""
    _, tokens, heads, _ = problem.q.shape
    return tokens * heads if isinstance(problem.keys, Paged) else heads


def launches(problem: Problem, result: Result, block_rows: int, resident_ctas: int) -> tuple[Launch, Launch | None]:
    """`split_launches`, with the attention kernel's arguments from `table` to `scale`."""
    assert problem.target is not None
    (batch, tokens, heads, _), keys, rows = problem.q.shape, problem.keys, row_count(problem)
    if isinstance(keys, Paged):
        drafts = None if keys.draft_mask is None else keys.draft_mask.expand(batch, -1, -1).contiguous()
        table, lengths, sharding = keys.block_table, keys.lengths.contiguous(), keys.sharding
        sequences, causal = batch, keys.causal and drafts is None
    else:
        table, lengths, drafts, sharding = keys, None, None, Sharding()
        sequences, causal = batch * tokens, False

    fixed_splits = None
    if problem.batch_invariant:
        # A sparse prefill has a sequence for every token, and partials of them all would dwarf the output.
        fixed_splits = 1 if lengths is None else invariant_splits(rows)
    attend, combine = split_launches(
        problem.target,
        Outputs(*result, problem.sinks),
        Rows(tokens, heads, rows),
        sequences,
        row_blocks=-(-rows // block_rows),
        resident_ctas=resident_ctas,
        fixed_splits=fixed_splits,
    )
    paging, scale = page_arguments(problem.cache, table, sharding), problem.scale * LOG2E.value
    arguments = (table.contiguous(), lengths, drafts, *attend.arguments, int(causal), *paging, scale)
    return Launch(attend.grid, arguments), combine
