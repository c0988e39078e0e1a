"""The tile sizes, grid and arguments of each Hopper kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

from spanwise._kernels.blocks import padded_dim, strided
from spanwise._kernels.hopper.pipeline import LAUNCH_REGISTERS
from spanwise._kernels.hopper.tma import describe, readable
from spanwise._runtime.launcher import Launcher, Tiled
from spanwise._runtime.triton_private import gl
from spanwise.attention._alibi import scoring_for
from spanwise.attention._dropout_kernels import dropout_for
from spanwise.attention._hopper._backward import backward_kernel
from spanwise.attention._hopper._dq_pass import dq_kernel
from spanwise.attention._hopper._dq_sum import unpack_kernel
from spanwise.attention._hopper._forward import forward_kernel
from spanwise.attention._hopper._wide_backward import wide_backward_kernel
from spanwise.attention._problem import NO_PLAN, Partial, Problem
from spanwise.attention._sizes import sizes_of
from spanwise.masks._plan import TILE, tile_count

_MOST_IN_A_PART = 4
_OPTIONS = {"maxnreg": LAUNCH_REGISTERS, "launch_pdl": True}

_forward, _backward, _wide_backward, _dq, _unpack = map(
    Launcher, (forward_kernel, backward_kernel, wide_backward_kernel, dq_kernel, unpack_kernel)
)


@functools.cache
def widths(dim: int, v_dim: int) -> tuple[int, int]:
    """The columns of a tile of q or k, and of a tile of v. Those past a head's own are zeros."""
    width = max(padded_dim(max(dim, v_dim)), 64)
    return width, 128 if width == 256 and v_dim <= 128 else width


def widths_of(problem: Problem) -> tuple[int, int]:
    return widths(int(problem.q.shape[3]), int(problem.v.shape[3]))


def is_wide(problem: Problem) -> bool:
    return widths_of(problem)[0] == 256


def _keys_per_tile(width: int) -> int:
    return TILE // 2 if width == 256 else TILE


def _describe_inputs(problem: Problem, rows: int, dout: Tensor | None = None) -> tuple[Tiled, ...]:
    width, v_width = widths_of(problem)
    keys = _keys_per_tile(width)
    inputs = describe(problem.q, rows, width), describe(problem.k, keys, width), describe(problem.v, keys, v_width)
    return inputs if dout is None else (*inputs, describe(dout, rows, v_width))


def _row_items(problem: Problem) -> int:
    batch, q_len, heads, _ = problem.q.shape
    return batch * heads * tile_count(q_len)


def _key_items(problem: Problem) -> int:
    """If each had one query head."""
    batch, _, heads, _ = problem.q.shape
    return batch * heads * tile_count(problem.k.shape[1]) * (TILE // _keys_per_tile(widths_of(problem)[0]))


def _schedule(problem: Problem, items: int) -> tuple[tuple[int], tuple[Any, ...]]:
    """The grid; then the plan, the counter from which items are claimed if there are many, and the sizes."""
    assert problem.target is not None
    ctas = min(items, problem.target.sm_count)
    claimed = problem.q.new_zeros(1, dtype=torch.int32) if items > ctas else NO_PLAN
    return (ctas,), (problem.plan.data, claimed, *sizes_of(problem))


def with_readable_inputs(problem: Problem) -> Problem:
    """Every launch needs this done."""
    return problem._replace(q=readable(problem.q), k=readable(problem.k), v=readable(problem.v))


def forward(problem: Problem, result: Partial, sinks: Tensor | None, resume: bool, only_build: bool) -> None:
    is_float32, (_, v_width) = result.out.dtype == torch.float32, widths_of(problem)
    grid, schedule = _schedule(problem, _row_items(problem))
    (_forward.build if only_build else _forward)(
        grid,
        *_describe_inputs(problem, TILE),
        result.out if is_float32 or v_width == 256 else describe(result.out, TILE // 2, v_width),
        *(result.lse, result.lse if sinks is None else sinks, *schedule, problem.lead),
        *(scoring_for(problem), dropout_for(problem)),
        *(problem.v.shape[3], sinks is not None, is_float32, resume),
        **_OPTIONS,
    )


def heads_per_item(problem: Problem) -> int:
    """A whole group of query heads sums its dK and dV in registers, unless that leaves too few items to balance.

    Its parts are then kept small, so that their rows stay in L2.
    """
    assert problem.target is not None
    sizes = sizes_of(problem)
    group = sizes.heads // sizes.kv_heads
    if sizes.mask_heads > sizes.kv_heads:
        return 1
    most = _key_items(problem) // (4 * problem.target.sm_count)
    if group <= most:
        return group
    return max(count for count in range(1, _MOST_IN_A_PART + 1) if group % count == 0 and count <= max(most, 1))


def key_pass(
    problem: Problem,
    dout: Tensor,
    stats: Tensor,
    dq_sum: Tensor | None,
    dk: Tensor,
    dv: Tensor,
    mode: gl.constexpr,
    together: int,
) -> None:
    """Finds dK and dV, and adds to `dq_sum` if there is one.

    Unless `mode` is ADD, dk and dv have a head for each `together` query heads.
    """
    rows = 128 if widths_of(problem)[0] == 64 else 64
    launch, for_dq = (_wide_backward, ()) if is_wide(problem) else (_backward, (dq_sum,))
    grid, schedule = _schedule(problem, _key_items(problem) // together)
    outlets = (x if x.dtype == dout.dtype else x.view(dout.dtype) for x in (dk, dv))
    launch(
        grid,
        *_describe_inputs(problem, rows, dout),
        Tiled(stats, (stats.numel(),), (1,), (rows,), swizzle=0),
        *(*for_dq, *outlets, mode.value, *schedule, together),
        *(problem.options.scale, scoring_for(problem), dropout_for(problem), dk.shape[3], dv.shape[3]),
        **_OPTIONS,
    )


def dq_pass(problem: Problem, dout: Tensor, stats: Tensor, dq: Tensor) -> None:
    grid, schedule = _schedule(problem, _row_items(problem))
    inputs, scoring = _describe_inputs(problem, TILE, dout), (scoring_for(problem), dropout_for(problem))
    _dq(grid, *inputs, stats, dq, *schedule, problem.options.scale, *scoring, dq.shape[3], **_OPTIONS)


def unpack(dq_sum: Tensor, dq: Tensor, scale: float) -> None:
    (batch_heads, padded_len, width), (_, q_len, heads, dim) = dq_sum.shape, dq.shape
    blocks = padded_len // 64
    _unpack((batch_heads * blocks,), dq_sum, strided(dq), scale, heads, q_len, blocks, width, dim, launch_pdl=True)
