"""The tile sizes, grid and arguments of each Hopper kernel."""

from typing import Any

import torch
from torch import Tensor

from spanwise.attention._hopper._backward import backward_kernel
from spanwise.attention._hopper._channel import LAUNCH_REGISTERS
from spanwise.attention._hopper._dq_pass import dq_kernel
from spanwise.attention._hopper._dq_sum import unpack_kernel
from spanwise.attention._hopper._forward import forward_kernel
from spanwise.attention._hopper._scoring import scoring_of
from spanwise.attention._hopper._tiles import describe, readable, widths
from spanwise.attention._hopper._wide_backward import wide_backward_kernel
from spanwise.attention._kernel_parts import sizes_of, strided
from spanwise.attention._problem import Partial, Problem
from spanwise.masks._plan import TILE, tile_count
from spanwise.platform._cache_keys import keep_keys_steady
from spanwise.platform._unstable import TensorDescriptor, gl

keep_keys_steady(forward_kernel, backward_kernel, wide_backward_kernel, dq_kernel, unpack_kernel)

_LAUNCH = {"num_warps": 4, "maxnreg": LAUNCH_REGISTERS}


def widths_of(problem: Problem) -> tuple[int, int]:
    return widths(problem.q.shape[3], problem.v.shape[3])


def is_wide(problem: Problem) -> bool:
    return widths_of(problem)[0] == 256


def _keys_per_tile(problem: Problem) -> int:
    return TILE // 2 if is_wide(problem) else TILE


def _describe_inputs(problem: Problem, rows: int, dout: Tensor | None = None) -> list[TensorDescriptor]:
    keys, (width, v_width) = _keys_per_tile(problem), widths_of(problem)
    tiles = ((problem.q, rows, width), (problem.k, keys, width), (problem.v, keys, v_width), (dout, rows, v_width))
    return [describe(x, *shape) for x, *shape in tiles if x is not None]


def _grid(problem: Problem, items: int) -> tuple[int]:
    assert problem.target is not None
    return (min(items, problem.target.processors),)


def _row_items(problem: Problem) -> int:
    batch, q_len, heads, _ = problem.q.shape
    return batch * heads * tile_count(q_len)


def _key_items(problem: Problem) -> int:
    """If each had one query head."""
    batch, _, heads, _ = problem.q.shape
    return batch * heads * tile_count(problem.k.shape[1]) * (TILE // _keys_per_tile(problem))


def _schedule(problem: Problem) -> tuple[Any, ...]:
    """The plan, the counter from which items are claimed, and the sizes."""
    return problem.plan.data, problem.plan.data.new_zeros(1), *sizes_of(problem)


def with_readable_inputs(problem: Problem) -> Problem:
    """The launches of a backward need this done."""
    return problem._replace(q=readable(problem.q), k=readable(problem.k), v=readable(problem.v))


def forward(problem: Problem, result: Partial, sinks: Tensor | None, *, resume: bool = False) -> None:
    is_float32, (_, v_width) = result.out.dtype == torch.float32, widths_of(problem)
    forward_kernel[_grid(problem, _row_items(problem))](
        *_describe_inputs(with_readable_inputs(problem), TILE),
        result.out if is_float32 or v_width == 256 else describe(result.out, TILE // 2, v_width),
        result.lse,
        result.lse if sinks is None else sinks,
        *_schedule(problem),
        scoring_of(problem),
        V_DIM=problem.v.shape[3],
        SINKS=sinks is not None,
        FLOAT32=is_float32,
        RESUME=resume,
        **_LAUNCH,
    )


def heads_per_item(problem: Problem) -> int:
    """A whole group of query heads sums its dK and dV in registers, unless that leaves too few items to balance."""
    assert problem.target is not None
    sizes = sizes_of(problem)
    group = sizes.heads // sizes.kv_heads
    if sizes.mask_heads > sizes.kv_heads:
        return 1
    most = _key_items(problem) // (4 * problem.target.processors)
    return max(count for count in range(1, group + 1) if group % count == 0 and count <= max(most, 1))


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
    kernel, for_dq = (wide_backward_kernel, ()) if is_wide(problem) else (backward_kernel, (dq_sum,))
    kernel[_grid(problem, _key_items(problem) // together)](
        *_describe_inputs(problem, rows, dout),
        TensorDescriptor.from_tensor(stats.view(-1), [rows], gl.NVMMASharedLayout(0, 32, 1)),
        *for_dq,
        dk.view(dout.dtype),
        dv.view(dout.dtype),
        mode.value,
        *_schedule(problem),
        together,
        problem.scale,
        scoring_of(problem),
        DIM=dk.shape[3],
        V_DIM=dv.shape[3],
        **_LAUNCH,
    )


def dq_pass(problem: Problem, dout: Tensor, stats: Tensor, dq: Tensor) -> None:
    dq_kernel[_grid(problem, _row_items(problem))](
        *_describe_inputs(problem, TILE, dout),
        stats,
        dq,
        *_schedule(problem),
        problem.scale,
        scoring_of(problem),
        DIM=dq.shape[3],
        **_LAUNCH,
    )


def unpack(dq_sum: Tensor, dq: Tensor, scale: float) -> None:
    (streams, padded_len, width), (_, q_len, heads, dim) = dq_sum.shape, dq.shape
    blocks = padded_len // 64
    unpack_kernel[(streams * blocks,)](dq_sum, strided(dq), scale, heads, q_len, blocks, WIDTH=width, DIM=dim)
