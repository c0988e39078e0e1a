"""From a `Problem` to its schedule, and to the grids and arguments of its split-KV kernels."""

from typing import NamedTuple

from torch import Tensor

from spanwise._kernels.blocks import Strided, strided
from spanwise._kernels.pages import page_arguments
from spanwise._kernels.scores import scoring_of
from spanwise._kernels.split_kv.launch import Launch, split_launches
from spanwise._kernels.split_kv.partials import Outputs, Rows
from spanwise._runtime.launcher import Launcher
from spanwise.paged._problem import Problem
from spanwise.paged._schedule import FAR, Schedule, new_schedule, schedule_kernel
from spanwise.platform._target import Target

_schedule = Launcher(schedule_kernel)

_SCHEDULE_CTAS, _INVARIANT_SPLITS = 64, 16
_LEAST_FLOAT32 = 2.0**-126


class Blocks(NamedTuple):
    """A list of blocks, as the host knows it."""

    schedule: Schedule
    capacity: int
    """The most that there can be."""
    tokens: int
    """The most queries in one."""
    invariant_splits: int


def pdl_options(target: Target) -> dict[str, bool]:
    return {"launch_pdl": True} if target.is_hopper else {}


def with_batch(x: Tensor) -> Strided:
    """A ragged tensor is one batch entry."""
    return strided(x) if x.ndim == 4 else Strided(x, 0, *x.stride())


def scale_stride(scale: Tensor | None) -> int:
    return 0 if scale is None or scale.numel() == 1 else scale.stride()[0]


def _rule_and_pages(problem: Problem) -> tuple[int, ...]:
    options, mask = problem.options, problem.draft_mask
    window = FAR.value if options.window is None else min(options.window, FAR.value)
    paging = page_arguments(problem.k_cache, problem.block_table, options.sharding)
    return int(options.causal), window, 0 if mask is None else mask.shape[1], *paging


def schedule(problem: Problem, out: Tensor, lse: Tensor, few_rows: int, many_rows: int) -> tuple[Blocks, Blocks]:
    """Launches the kernel that lists the blocks, for tiles of these many rows, and clears the padding.

    Which list a request goes on depends on nothing but its own count of queries, so neither do its bits.
    """
    assert problem.target is not None
    q, boundaries, batch = problem.q, problem.cu_seqlens_q, problem.lengths.shape[0]
    tokens, heads = q.shape[-3:-1]
    group = heads // problem.k_cache.shape[2]
    few_tokens, many_tokens = (min(max(rows // group, 1), tokens) for rows in (few_rows, many_rows))
    if boundaries is None:
        few_capacity, many_capacity = (batch, 0) if tokens == few_tokens else (0, batch * -(-tokens // many_tokens))
    else:
        few_capacity = min(batch, tokens)
        many_capacity = 0 if tokens == few_tokens else tokens // many_tokens + min(batch, tokens // (few_tokens + 1))
    few = Blocks(new_schedule(q, few_capacity), few_capacity, few_tokens, _INVARIANT_SPLITS)
    # A prefill has a block for every few tokens, and partials of them all would dwarf the output.
    many = Blocks(new_schedule(q, many_capacity), many_capacity, many_tokens, 1)
    ctas = 1 if boundaries is None and few_capacity else 2 if problem.target.kind == "interpreter" else _SCHEDULE_CTAS
    pdl = pdl_options(problem.target)
    _schedule(
        (ctas,),
        *(problem.lengths.contiguous(), None if boundaries is None else boundaries.contiguous(), out, lse),
        *(few.schedule, many.schedule, batch, tokens, heads, few_tokens, few_capacity, many_tokens, many_capacity),
        *(*_rule_and_pages(problem), out.shape[-1], bool(pdl)),
        **pdl,
    )
    return few, many


def launches(
    problem: Problem, out: Tensor, lse: Tensor, blocks: Blocks, tile_rows: int, resident_ctas: int
) -> tuple[Launch, Launch | None]:
    """`split_launches`, with the attention kernel's arguments from `table` to `v_factor`."""
    assert problem.target is not None
    (tokens, heads), kv_heads, options = problem.q.shape[-3:-1], problem.k_cache.shape[2], problem.options
    attend, combine = split_launches(
        problem.target,
        Outputs(out, lse, None, problem.sinks),
        Rows(tokens, heads, blocks.tokens * heads),
        blocks.capacity,
        row_blocks=kv_heads * -(-blocks.tokens * (heads // kv_heads) // tile_rows),
        resident_ctas=resident_ctas,
        fixed_splits=blocks.invariant_splits if options.batch_invariant else None,
    )
    mask = None if problem.draft_mask is None else problem.draft_mask.contiguous()
    draft_stride = 0 if mask is None or mask.shape[0] == 1 else mask.shape[1] * mask.shape[2]
    # The softmax scales a row's largest score, and a hidden -inf, which holds for a positive scale only.
    scale = abs(options.scale) if abs(options.scale) >= _LEAST_FLOAT32 else 1.0
    arguments = (
        *(problem.block_table.contiguous(), mask, problem.k_scale, problem.v_scale, blocks.schedule, *attend.arguments),
        *(kv_heads, draft_stride, scale_stride(problem.k_scale), scale_stride(problem.v_scale)),
        *(
            *_rule_and_pages(problem),
            scoring_of(options._replace(scale=scale)),
            options.scale / scale,
            options.v_factor,
        ),
    )
    return Launch(attend.grid, arguments), combine
