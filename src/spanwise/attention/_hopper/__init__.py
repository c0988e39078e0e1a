"""The `hopper` back end: puts a backward together from the Gluon kernels, in one pass or two."""

from collections.abc import Iterable

import torch
from torch import Tensor

from spanwise.attention._hopper import _launch as launch
from spanwise.attention._hopper._key_gradients import ADD, ROUND, STORE
from spanwise.attention._hopper._launch import forward
from spanwise.attention._hopper._tiles import readable
from spanwise.attention._problem import Gradients, Partial, Problem, Stage, allocate_keys, split_keys
from spanwise.attention._row_stats import row_stats
from spanwise.masks._plan import TILE, tile_count

__all__ = ["backward", "backward_in_stages", "forward"]

_SHORT_SUM_ELEMENTS = 2**27


def _parts_of_a_group(problem: Problem) -> int:
    """How many work items add to each element of dK and dV."""
    return problem.q.shape[2] // problem.k.shape[2] // launch.heads_per_item(problem)


def _takes_two_passes(problem: Problem) -> bool:
    return problem.deterministic or launch.is_wide(problem)


def _one_pass(problem: Problem, dout: Tensor, stats: Tensor, dq_sum: Tensor, sums: Tensor) -> None:
    """Adds to `dq_sum` and fills `sums`. Work items add to the same elements, in no fixed order."""
    mode = STORE if _parts_of_a_group(problem) == 1 else ADD
    dk, dv = split_keys(sums.zero_() if mode is ADD else sums, problem.k, problem.v)
    launch.key_pass(problem, dout, stats, dq_sum, dk, dv, mode)


def _ordered_key_pass(problem: Problem, dout: Tensor, stats: Tensor, dk: Tensor, dv: Tensor) -> None:
    """Fills dk and dv. The parts of a group of heads store their sums apart, to be added in a fixed order."""
    parts = _parts_of_a_group(problem)
    if parts == 1:
        launch.key_pass(problem, dout, stats, None, dk, dv, STORE if dk.dtype == torch.float32 else ROUND)
        return
    shapes = [x[:, :, :1].expand(-1, -1, parts * x.shape[2], -1) for x in (dk, dv)]
    apart = split_keys(allocate_keys(shapes[0], shapes[1], dk.shape[1], torch.float32), *shapes)
    launch.key_pass(problem, dout, stats, None, *apart, STORE)
    for gradient, terms in zip((dk, dv), apart, strict=True):
        gradient.copy_(terms.unflatten(2, (-1, parts)).sum(3))


def _start_sum(problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor, Tensor]:
    """(the rows' statistics, an empty sum of dQ). One pass keeps that sum as `_dq_sum.py` says, and two like q."""
    if _takes_two_passes(problem):
        return row_stats(result, dout, dlse), result.lse.new_zeros(problem.q.shape)
    batch, q_len, heads, _ = problem.q.shape
    dq_sum = result.lse.new_empty(batch * heads, tile_count(q_len) * TILE, launch.widths_of(problem)[0])
    return row_stats(result, dout, dlse, to_clear=dq_sum), dq_sum


def _backward(problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> Tensor:
    problem, dout = launch.with_readable_inputs(problem), readable(dout)
    if _takes_two_passes(problem):
        stats = row_stats(result, dout, dlse)
        _ordered_key_pass(problem, dout, stats, grads.k, grads.v)
        launch.dq_pass(problem, dout, stats, grads.q)
    else:
        stats, dq_sum = _start_sum(problem, result, dout, dlse)
        if _parts_of_a_group(problem) == 1:
            launch.key_pass(problem, dout, stats, dq_sum, grads.k, grads.v, ROUND)
        else:
            sums = allocate_keys(problem.k, problem.v, problem.k.shape[1], torch.float32)
            _one_pass(problem, dout, stats, dq_sum, sums)
            for gradient, total in zip(grads[1:], split_keys(sums, problem.k, problem.v), strict=True):
                gradient.copy_(total)
        launch.unpack(dq_sum, grads.q, problem.scale)
    return stats[:, :, 1, : dout.shape[1]]


def backward(problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> Tensor:
    # The sum of dQ is padded to whole tiles. It would dwarf a large batch of short rows, so that goes in parts.
    (batch, q_len, heads, _), (width, _) = problem.q.shape, launch.widths_of(problem)
    step = batch if 2 * q_len >= TILE else max(_SHORT_SUM_ELEMENTS // (heads * TILE * width), 1)
    if step >= batch or _takes_two_passes(problem):
        return _backward(problem, result, dout, dlse, grads)
    deltas = []
    for first in range(0, batch, step):
        part = slice(first, first + step)
        q, k, v, out, lse, dq, dk, dv = (x[part] for x in (problem.q, problem.k, problem.v, *result, *grads))
        plan = problem.plan if len(problem.plan.data) == 1 else problem.plan.with_data(problem.plan.data[part])
        upstream = (dout[part], None if dlse is None else dlse[part])
        entries = problem._replace(q=q, k=k, v=v, plan=plan)
        deltas.append(_backward(entries, Partial(out, lse), *upstream, Gradients(dq, dk, dv)).clone())
    return torch.cat(deltas)


def backward_in_stages(
    stages: Iterable[Stage], result: Partial, dout: Tensor, dlse: Tensor | None, dq: Tensor
) -> Tensor:
    dout, started = readable(dout), None
    for problem, sums in stages:
        problem = launch.with_readable_inputs(problem)
        stats, dq_sum = started = started or _start_sum(problem, result, dout, dlse)
        if _takes_two_passes(problem):
            _ordered_key_pass(problem, dout, stats, *split_keys(sums, problem.k, problem.v))
            launch.dq_pass(problem, dout, stats, dq_sum)
        else:
            _one_pass(problem, dout, stats, dq_sum, sums)
    if _takes_two_passes(problem):
        dq.copy_(dq_sum)
    else:
        launch.unpack(dq_sum, dq, problem.scale)
    return stats[:, :, 1, : dout.shape[1]]
