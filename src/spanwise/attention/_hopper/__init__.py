"""The `hopper` back end: chooses the launch for the Gluon kernels."""

import torch
from torch import Tensor

from spanwise.attention._hopper._backward import backward_kernel
from spanwise.attention._hopper._channel import LAUNCH_REGISTERS
from spanwise.attention._hopper._dq_sum import unpack_kernel
from spanwise.attention._hopper._forward import forward_kernel
from spanwise.attention._hopper._tiles import describe, readable
from spanwise.attention._kernel_parts import LOG2E, Sizes, sizes_of, strided
from spanwise.attention._problem import Gradients, Partial, Problem
from spanwise.attention._row_stats import row_stats
from spanwise.masks._plan import TILE, tile_count
from spanwise.platform._unstable import TensorDescriptor, gl

_LAUNCH = {"num_warps": 4, "maxnreg": LAUNCH_REGISTERS}
_SHORT_SUM_ELEMENTS = 2**27


def forward(problem: Problem, result: Partial, sinks: Tensor | None, *, resume: bool = False) -> None:
    assert problem.target is not None
    sizes = sizes_of(problem)
    q, k, v = (readable(x) for x in (problem.q, problem.k, problem.v))
    is_float32 = result.out.dtype == torch.float32
    items = sizes.batch * sizes.heads * tile_count(sizes.q_len)
    forward_kernel[(min(items, problem.target.processors),)](
        *(describe(x, TILE) for x in (q, k, v)),
        result.out if is_float32 else describe(result.out, TILE // 2),
        result.lse,
        result.lse if sinks is None else sinks,
        problem.plan.data,
        problem.plan.data.new_zeros(1),
        *sizes,
        problem.scale * LOG2E.value,
        SINKS=sinks is not None,
        FLOAT32=is_float32,
        RESUME=resume,
        **_LAUNCH,
    )


def _heads_per_item(sizes: Sizes, processors: int) -> int:
    """A whole group of query heads sums its dK and dV in registers, unless that leaves too few items to balance."""
    group = sizes.heads // sizes.kv_heads
    if sizes.mask_heads > sizes.kv_heads:
        return 1
    most = sizes.batch * sizes.heads * tile_count(sizes.k_len) // (4 * processors)
    return max(count for count in range(1, group + 1) if group % count == 0 and count <= max(most, 1))


def backward(
    problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None, grads: Gradients, *, add: bool = False
) -> Tensor:
    # The sum of dQ is padded to whole tiles. It would dwarf a large batch of short rows, so that goes in parts.
    batch, q_len, heads, dim = problem.q.shape
    step = batch if 2 * q_len >= TILE else max(_SHORT_SUM_ELEMENTS // (heads * TILE * dim), 1)
    if step >= batch:
        return _backward(problem, result, dout, dlse, grads, add)
    deltas = []
    for first in range(0, batch, step):
        part = slice(first, first + step)
        q, k, v, out, lse, dq, dk, dv = (x[part] for x in (problem.q, problem.k, problem.v, *result, *grads))
        plan = problem.plan if len(problem.plan.data) == 1 else problem.plan._replace(data=problem.plan.data[part])
        upstream = (dout[part], None if dlse is None else dlse[part])
        entries = problem._replace(q=q, k=k, v=v, plan=plan)
        deltas.append(_backward(entries, Partial(out, lse), *upstream, Gradients(dq, dk, dv), add).clone())
    return torch.cat(deltas)


def _backward(
    problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None, grads: Gradients, add: bool
) -> Tensor:
    assert problem.target is not None
    sizes = sizes_of(problem)
    q, k, v, dout = (readable(x) for x in (problem.q, problem.k, problem.v, dout))
    dim = q.shape[3]
    rows = 64 * 128 // dim
    streams, padded_len = sizes.batch * sizes.heads, tile_count(sizes.q_len) * TILE
    dq_sum = result.lse.new_empty(streams, padded_len, dim)
    stats = row_stats(result, dout, dlse, to_clear=dq_sum)

    heads_per_item = _heads_per_item(sizes, problem.target.processors)
    needs_sums = not add and heads_per_item * sizes.kv_heads < sizes.heads
    dk, dv = result.lse.new_zeros(2, *k.shape) if needs_sums else (grads.k, grads.v)
    items = streams // heads_per_item * tile_count(sizes.k_len)
    backward_kernel[(min(items, problem.target.processors),)](
        describe(q, rows),
        describe(k, TILE),
        describe(v, TILE),
        describe(dout, rows),
        TensorDescriptor.from_tensor(stats.view(-1), [rows], gl.NVMMASharedLayout(0, 32, 1)),
        dq_sum,
        dk.view(q.dtype),
        dv.view(q.dtype),
        int(add or needs_sums),
        problem.plan.data,
        problem.plan.data.new_zeros(1),
        *sizes,
        heads_per_item,
        problem.scale,
        problem.scale * LOG2E.value,
        **_LAUNCH,
    )
    if needs_sums:
        grads.k.copy_(dk)
        grads.v.copy_(dv)
    blocks = padded_len // 64
    unpack_kernel[(streams * blocks,)](
        dq_sum, strided(grads.q), problem.scale, sizes.heads, sizes.q_len, blocks, DIM=dim, ADD=add
    )
    return stats[:, :, 1, : sizes.q_len]
