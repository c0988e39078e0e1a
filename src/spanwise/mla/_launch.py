"""From a `Problem` to the grids and arguments of its split-KV kernels, for both GPU back ends."""

from spanwise._kernels.pages import PAGE_ARGUMENTS, page_arguments
from spanwise._kernels.sharding import Sharding
from spanwise._kernels.softmax import LOG2E
from spanwise._kernels.split_kv.launch import SPLIT_ARGUMENTS, Launch, invariant_splits, split_launches
from spanwise._kernels.split_kv.lists import FAR, Rule, Schedule, new_schedule
from spanwise._kernels.split_kv.partials import Outputs, Rows
from spanwise._kernels.split_kv.scheduler import Listing, fill_lists
from spanwise.mla._problem import Paged, Problem, Result


def unspecialized(*others: str) -> dict[str, list[str]]:
    """The options that let a kernel take any arguments from `launches`, and `others`, with no new compilation."""
    return {
        "do_not_specialize": [*SPLIT_ARGUMENTS, "causal", "draft_size", *PAGE_ARGUMENTS, *others],
        "do_not_specialize_on_alignment": ["table", "lengths", "draft_mask", "kv_scale"],
    }


def row_count(problem: Problem) -> int | None:
    """The rows that share their keys. It is None with ragged queries, whose blocks are made to fit the kernel."""
    tokens, heads = problem.q.shape[-3:-1]
    if not isinstance(problem.keys, Paged):
        return heads
    return tokens * heads if problem.keys.cu_seqlens_q is None else None


def _list_blocks(problem: Problem, keys: Paged, result: Result, block_tokens: int) -> tuple[Schedule, int]:
    """Launches the kernel that cuts ragged queries into blocks. Returns their list, and the most that it can hold."""
    assert problem.target is not None and keys.cu_seqlens_q is not None
    q, lengths, boundaries = problem.q, keys.lengths.contiguous(), keys.cu_seqlens_q.contiguous()
    capacity = q.shape[0] // block_tokens + max(min(lengths.shape[0], q.shape[0]), 1)
    rule = Rule(int(keys.causal), FAR.value, 0 if keys.draft_mask is None else keys.draft_mask.shape[1])
    seeing = (*rule, *page_arguments(problem.cache, keys.block_table, keys.sharding))
    none, many = (
        (new_schedule(q, 0), Listing(0, 0, 1)),
        (new_schedule(q, capacity), Listing(block_tokens, capacity, 1)),
    )
    fill_lists(problem.target, lengths, boundaries, result.out, result.lse, none, many, seeing)
    return many[0], capacity


def launches(problem: Problem, result: Result, block_rows: int, resident_ctas: int) -> tuple[Launch, Launch | None]:
    """`split_launches`, with the attention kernel's arguments from `table` to `scale`, and the combine's `extents`."""
    assert problem.target is not None
    (tokens, heads), keys, rows, schedule = problem.q.shape[-3:-1], problem.keys, row_count(problem), None
    if isinstance(keys, Paged):
        sequences, table, lengths, sharding = keys.lengths.shape[0], keys.block_table, keys.lengths, keys.sharding
        drafts = None if keys.draft_mask is None else keys.draft_mask.expand(sequences, -1, -1).contiguous()
        if rows is None:
            block_tokens = max(block_rows // heads, 1)
            schedule, sequences = _list_blocks(problem, keys, result, block_tokens)
            rows, lengths = block_tokens * heads, schedule.key_counts
        lengths, causal = lengths.contiguous(), keys.causal
    else:
        table, lengths, drafts, sharding = keys, None, None, Sharding()
        sequences, rows, causal = problem.q.shape[0] * tokens, heads, False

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
    arguments = (
        *(table.contiguous(), lengths, drafts, schedule, *problem.cache_scale, *attend.arguments),
        *(int(causal), 0 if drafts is None else drafts.shape[1], *page_arguments(problem.cache, table, sharding)),
        problem.scale * LOG2E.value,
    )
    extents = None if schedule is None else schedule.extents
    return Launch(attend.grid, arguments), combine and Launch(combine.grid, (*combine.arguments, extents))
