"""From a `Problem` to the grids and arguments of its split-KV kernels, for both GPU back ends."""

from typing import Any

from torch import Tensor

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pages import PAGE_ARGUMENTS, page_arguments
from spanwise._kernels.sharding import Sharding
from spanwise._kernels.softmax import LOG2E
from spanwise._kernels.split_kv.launch import SPLIT_ARGUMENTS, Launch, invariant_splits, split_launches
from spanwise._kernels.split_kv.lists import FAR, Rule, Schedule, new_schedule
from spanwise._kernels.split_kv.partials import Outputs, Rows
from spanwise._kernels.split_kv.scheduler import Listing, fill_lists
from spanwise.mla._format import token_stride
from spanwise.mla._problem import Paged, Problem, Result
from spanwise.mla._sources import EXTRA_ARGUMENTS


def unspecialized(*others: str) -> dict[str, list[str]]:
    """The options that let a kernel take any arguments from `launches`, and `others`, with no new compilation."""
    tables = ["table", "lengths", "extra_table", "counts", "extra_counts"]
    return {
        "do_not_specialize": [*SPLIT_ARGUMENTS, "causal", "draft_size", *PAGE_ARGUMENTS, *EXTRA_ARGUMENTS, *others],
        "do_not_specialize_on_alignment": [*tables, "draft_mask", "kv_scale"],
    }


def strided_cache(cache: Tensor) -> Strided:
    return Strided(cache, cache.stride()[0], token_stride(cache), *cache.stride()[2:])


def second_cache(problem: Problem) -> Tensor | None:
    """Counts alone take the kernel for two sources, with a second that lists nothing."""
    keys = problem.keys
    if isinstance(keys, Paged) or (keys.counts is None and keys.extra_cache is None):
        return None
    return problem.cache if keys.extra_cache is None else keys.extra_cache


def _extra_arguments(problem: Problem, table: Tensor) -> tuple[Any, ...]:
    """From `extra_table` to `extra_width`. `table` stands for what is missing, so that one kernel serves all."""
    keys, cache = problem.keys, second_cache(problem)
    if isinstance(keys, Paged) or cache is None:
        return (None, None, None, *[0] * len(EXTRA_ARGUMENTS))
    tensors = (table if x is None else x.contiguous() for x in (keys.extra_indices, keys.counts, keys.extra_counts))
    width = 0 if keys.extra_indices is None else keys.extra_indices.shape[2]
    return (*tensors, int(keys.counts is not None), int(keys.extra_counts is not None), *cache.shape[:2], width)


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
        table, lengths, drafts, sharding = keys.indices, None, None, Sharding()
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
    table = table.contiguous()
    arguments = (
        *(table, lengths, drafts, schedule, *problem.cache_scale, *attend.arguments),
        *(int(causal), 0 if drafts is None else drafts.shape[1], *page_arguments(problem.cache, table, sharding)),
        *_extra_arguments(problem, table),
        problem.scale * LOG2E.value,
    )
    extents = None if schedule is None else schedule.extents
    return Launch(attend.grid, arguments), combine and Launch(combine.grid, (*combine.arguments, extents))
