"""The arguments of each Hopper kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._kernels.blocks import strided
from spanwise._kernels.hopper.pipeline import LAUNCH_REGISTERS
from spanwise._kernels.hopper.tma import describe, readable
from spanwise._kernels.scores import Scoring
from spanwise._runtime.launcher import Launcher, Tiled
from spanwise._runtime.triton_private import gl
from spanwise.attention._alibi import scoring_for
from spanwise.attention._dropout_kernels import Dropout
from spanwise.attention._hopper._backward import backward_kernel
from spanwise.attention._hopper._dq_pass import dq_kernel
from spanwise.attention._hopper._dq_sum import unpack_kernel
from spanwise.attention._hopper._forward import forward_kernel
from spanwise.attention._hopper._key_gradients import ADD
from spanwise.attention._hopper._row_outputs import Form
from spanwise.attention._hopper._schedules import ONLY_BUILD, Schedule, combine, schedule_keys, schedule_rows
from spanwise.attention._hopper._splits import LSE_COLUMNS
from spanwise.attention._hopper._tiles import MOST_COLUMNS, Tiles, for_dq, for_forward, for_keys
from spanwise.attention._hopper._wide_backward import wide_backward_kernel
from spanwise.attention._problem import Partial, Problem
from spanwise.attention._survey import ALWAYS, take_survey
from spanwise.masks._plan import TILE

_OPTIONS = {"maxnreg": LAUNCH_REGISTERS, "launch_pdl": True}

_forward, _backward, _wide_backward, _dq, _unpack = map(
    Launcher, (forward_kernel, backward_kernel, wide_backward_kernel, dq_kernel, unpack_kernel)
)


class Upstream(NamedTuple):
    """What all the kernels of a backward read, beside the problem."""

    dout: Tensor
    stats: Tensor
    scoring: Scoring
    dropout: Dropout | None


def dims_of(problem: Problem) -> tuple[int, int]:
    return int(problem.q.shape[3]), int(problem.v.shape[3])


def with_readable_inputs(problem: Problem) -> Problem:
    """Every launch needs this done."""
    return problem._replace(q=readable(problem.q), k=readable(problem.k), v=readable(problem.v))


def _describe(problem: Problem, dout: Tensor, tiles: Tiles, by_rows: bool) -> tuple[Tiled, ...]:
    """q, k, v and dout, for a backward. An item's own tiles come in halves if they are wider than a sum."""
    whole, held = (tiles.width, tiles.v_width), _sum_widths(tiles)
    (q_width, dout_width), (k_width, v_width) = (held, whole) if by_rows else (whole, held)
    return (
        describe(problem.q, tiles.rows, q_width, tiles.swizzle),
        describe(problem.k, tiles.keys, k_width, tiles.swizzle),
        describe(problem.v, tiles.keys, v_width, tiles.swizzle),
        describe(dout, tiles.rows, dout_width, tiles.swizzle),
    )


def _describe_packed(x: Tensor, tiles: Tiles, width: int) -> Tiled:
    return describe(x, tiles.rows // 2, width, tiles.swizzle, block_heads=2)


def _forward_columns(
    problem: Problem,
    result: Partial,
    pitch: int,
    sinks: Tensor | None,
    resume: bool,
    only_build: bool,
    dropout: Dropout | None,
) -> None:
    tiles = for_forward(*dims_of(problem))
    columns = tiles.v_width + LSE_COLUMNS.value
    schedule = ONLY_BUILD if only_build else schedule_rows(problem, tiles.rows, columns, resume=resume)
    schedule.launch(
        _forward,
        describe(problem.q, tiles.rows, tiles.width, tiles.swizzle),
        _describe_packed(problem.q, tiles, tiles.width),
        describe(problem.k, tiles.keys, tiles.width, tiles.swizzle),
        describe(problem.v, tiles.keys, tiles.v_width, tiles.swizzle),
        *(*result, result.lse if sinks is None else sinks, *schedule.arguments(problem), problem.lead),
        *(scoring_for(problem), dropout),
        *(Form(*dims_of(problem), pitch, sinks is not None, resume), tiles.slots),
        num_warps=8,
        **_OPTIONS,
    )
    combine(problem, schedule, result.out, range(tiles.v_width), resume, result.lse, sinks)


def forward(
    problem: Problem,
    result: Partial,
    sinks: Tensor | None,
    resume: bool,
    only_build: bool,
    dropout: Dropout | None = None,
) -> None:
    """Values that are wider than a sum go in two launches, each of which finds the scores."""
    if only_build:
        take_survey(problem, is_needed=False)
    if (v_dim := dims_of(problem)[1]) <= MOST_COLUMNS:
        return _forward_columns(problem, result, v_dim, sinks, resume, only_build, dropout)
    half = -(-v_dim // 16) * 8
    # Both merge with the earlier stages' LSE.
    for columns, lse in ((slice(half), result.lse.clone() if resume else result.lse), (slice(half, None), result.lse)):
        part = problem._replace(v=problem.v[..., columns])
        _forward_columns(part, Partial(result.out[..., columns], lse), v_dim, sinks, resume, only_build, dropout)


def _sum_widths(tiles: Tiles) -> tuple[int, int]:
    return min(tiles.width, MOST_COLUMNS), min(tiles.v_width, MOST_COLUMNS)


def schedule_key_pass(problem: Problem, when: gl.constexpr = ALWAYS) -> Schedule:
    tiles = for_keys(*dims_of(problem))
    return schedule_keys(problem, tiles.keys, sum(_sum_widths(tiles)), when)


def key_pass(
    problem: Problem,
    upstream: Upstream,
    schedule: Schedule,
    dq_sum: Tensor | None,
    dk: Tensor,
    dv: Tensor,
    mode: gl.constexpr,
) -> None:
    """Finds dK and dV, and adds to `dq_sum` if there is one.

    Unless `mode` is ADD, dk and dv have a head for each of the schedule's `heads_per_item` query heads.
    """
    (dout, stats, *scoring), dims = upstream, dims_of(problem)
    tiles = for_keys(*dims, dq_sum is not None)
    kernel, for_dq = (_wide_backward, ()) if tiles.keys < TILE else (_backward, (dq_sum,))
    width, v_width = _sum_widths(tiles)
    for column in range(0, tiles.width, MOST_COLUMNS):
        if column and schedule is not ONLY_BUILD:
            schedule = schedule_key_pass(problem)
        schedule.launch(
            kernel,
            *_describe(problem, dout, tiles, by_rows=False),
            Tiled(stats, (stats.numel(),), (1,), (tiles.rows,), swizzle=0),
            *(*for_dq, *(x if x.dtype == dout.dtype else x.view(dout.dtype) for x in (dk, dv)), mode.value),
            *(*schedule.arguments(problem), problem.options.scale, *scoring, (*dims, column), tiles.slots),
            num_warps=4 if kernel is _wide_backward else 8,
            **_OPTIONS,
        )
        for target, columns in ((dk, range(width)), (dv, range(width, width + v_width))):
            if column < target.shape[3]:
                combine(problem, schedule, target[..., column:] if column else target, columns, mode is ADD)


def schedule_dq_pass(problem: Problem, when: gl.constexpr = ALWAYS) -> Schedule:
    tiles = for_dq(*dims_of(problem))
    return schedule_rows(problem, tiles.rows, tiles.width, when)


def dq_pass(problem: Problem, upstream: Upstream, schedule: Schedule, dq: Tensor) -> None:
    (dout, stats, *scoring), tiles = upstream, for_dq(*dims_of(problem))
    schedule.launch(
        _dq,
        *_describe(problem, dout, tiles, by_rows=True),
        *(_describe_packed(problem.q, tiles, tiles.width), _describe_packed(dout, tiles, tiles.v_width)),
        *(stats, dq, *schedule.arguments(problem), problem.options.scale, *scoring, dims_of(problem), tiles.slots),
        num_warps=tiles.rows // 16,
        **_OPTIONS,
    )
    combine(problem, schedule, dq, range(tiles.width), dq.dtype == torch.float32)


def unpack(dq_sum: Tensor, survey: Tensor, dq: Tensor, scale: float) -> None:
    (batch_heads, padded_len, width), (_, q_len, heads, dim) = dq_sum.shape, dq.shape
    blocks = padded_len // 64
    grid = (batch_heads * blocks,)
    _unpack(grid, dq_sum, survey, strided(dq), scale, heads, q_len, blocks, width, dim, launch_pdl=True)
