"""From a `Problem` to its schedule, and to the grids and arguments of its split-KV kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._kernels.pages import page_arguments
from spanwise._kernels.scores import scoring_of
from spanwise._kernels.split_kv.launch import Launch, split_launches
from spanwise._kernels.split_kv.lists import FAR, Schedule, new_schedule
from spanwise._kernels.split_kv.partials import Outputs, Rows
from spanwise._kernels.split_kv.scheduler import Listing, fill_lists
from spanwise.paged._alibi import slopes_of
from spanwise.paged._problem import Problem
from spanwise.platform._target import Target

_INVARIANT_SPLITS = 16


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    ctas: int
    """How many run at once on an SM."""


class Blocks(NamedTuple):
    """A list of blocks, as the host knows it."""

    schedule: Schedule
    capacity: int
    """The most that there can be."""
    tokens: int
    """The most queries in one."""
    tiling: Tiling
    is_queued: bool
    is_listed: bool = True

    @property
    def extents(self) -> Tensor | None:
        return self.schedule.extents if self.is_listed else None


def scale_stride(scale: Tensor | None) -> int:
    return 0 if scale is None or scale.numel() == 1 else scale.stride()[0]


def _rule_and_pages(problem: Problem) -> tuple[int, ...]:
    options, mask = problem.options, problem.draft_mask
    window = FAR.value if options.window is None else min(options.window, FAR.value)
    paging = page_arguments(problem.k_cache, problem.block_table, options.sharding)
    return int(options.causal), window, 0 if mask is None else mask.shape[1], *paging


def _row_tiles(problem: Problem, tokens: int, tiling: Tiling) -> int:
    """Of a block, over all the KV heads."""
    heads, kv_heads = problem.q.shape[-2], problem.k_cache.shape[2]
    return kv_heads * -(-tokens * (heads // kv_heads) // tiling.rows)


def _resident_ctas(target: Target, tiling: Tiling) -> int:
    # An Intel GPU's target does not know its count of SMs.
    return tiling.ctas * (64 if target.kind == "xpu" else target.sm_count)


def _dividing_ctas(problem: Problem, blocks: Blocks) -> int:
    """Those among which split-KV may divide the list's keys, for all the tiles of rows."""
    assert problem.target is not None
    # A prefill has a block for every few tokens, and fixed splits of them all would dwarf the output.
    is_whole = blocks.is_queued and problem.options.batch_invariant
    return 1 if is_whole else _resident_ctas(problem.target, blocks.tiling)


def _listing(problem: Problem, blocks: Blocks) -> tuple[Schedule, Listing]:
    ctas = _dividing_ctas(problem, blocks) // _row_tiles(problem, blocks.tokens, blocks.tiling)
    return blocks.schedule, Listing(blocks.tokens, blocks.capacity, max(ctas, 1))


def schedule(
    problem: Problem, out: Tensor, lse: Tensor, for_few: Tiling, for_many: Tiling, few_cost: float = 0.0
) -> tuple[Blocks, Blocks]:
    """Launches the kernel that lists the blocks, if they need it. Give a `few_cost` if the lists will run at once.

    Which list a request goes on depends on nothing but its own count of queries, so neither do its bits.
    """
    assert problem.target is not None
    q, boundaries, lengths, target = problem.q, problem.cu_seqlens_q, problem.lengths, problem.target
    batch, (tokens, heads) = lengths.shape[0], q.shape[-3:-1]
    group = heads // problem.k_cache.shape[2]
    few_tokens, many_tokens = (min(max(tiling.rows // group, 1), tokens) for tiling in (for_few, for_many))
    if boundaries is None:
        few_capacity, many_capacity = (batch, 0) if tokens == few_tokens else (0, batch * -(-tokens // many_tokens))
    else:
        few_capacity = min(batch, tokens)
        many_capacity = 0 if tokens == few_tokens else tokens // many_tokens + min(batch, tokens // (few_tokens + 1))
    few = Blocks(new_schedule(q, few_capacity), few_capacity, few_tokens, for_few, is_queued=False)
    many = Blocks(new_schedule(q, many_capacity), many_capacity, many_tokens, for_many, is_queued=True)
    is_decode = boundaries is None and not many_capacity
    if is_decode and problem.options.window is None and lengths.dtype == torch.int32 and lengths.data_ptr() % 16 == 0:
        return few._replace(schedule=few.schedule._replace(key_counts=lengths), is_listed=False), many
    if few_capacity and many_capacity:
        # A group that is wider than a tile reads its keys once for each of its tiles.
        few_cost *= int(-(-group // for_few.rows)) / int(-(-group // for_many.rows))
    else:
        few_cost = 0.0
    lists = _listing(problem, few), _listing(problem, many)
    is_queued = bool(many_capacity)
    fill_lists(target, lengths, boundaries, out, lse, *lists, _rule_and_pages(problem), is_queued, few_cost)
    return few, many


def launches(problem: Problem, out: Tensor, lse: Tensor, blocks: Blocks) -> tuple[Launch, Launch | None]:
    """`split_launches`, with the attention kernel's arguments from `table` to `interleave`."""
    assert problem.target is not None
    (tokens, heads), options = problem.q.shape[-3:-1], problem.options
    attend, combine = split_launches(
        problem.target,
        Outputs(out, lse, None, problem.sinks),
        Rows(tokens, heads, blocks.tokens * heads),
        blocks.capacity,
        row_blocks=_row_tiles(problem, blocks.tokens, blocks.tiling),
        resident_ctas=_dividing_ctas(problem, blocks),
        fixed_splits=_INVARIANT_SPLITS if options.batch_invariant and not blocks.is_queued else None,
    )
    mask = problem.draft_mask
    draft_stride = 0 if mask is None or mask.shape[0] == 1 else mask.shape[1] * mask.shape[2]
    scales = (problem.k_scale, problem.v_scale, scale_stride(problem.k_scale), scale_stride(problem.v_scale))
    scoring = scoring_of(options, slopes_of(problem, out))
    arguments = (
        *(problem.block_table, mask, *scales, options.v_factor, scoring, blocks.schedule),
        *(*attend.arguments, int(blocks.is_listed), problem.k_cache.shape[2], draft_stride, *_rule_and_pages(problem)),
    )
    grid = (_resident_ctas(problem.target, blocks.tiling),) if blocks.is_queued else attend.grid
    return Launch(grid, arguments), combine
