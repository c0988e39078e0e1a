"""Puts a backward together from the Gluon kernels, in one pass or two."""

from collections.abc import Iterable

import torch
from torch import Tensor

from spanwise._kernels.blocks import has_aligned_rows
from spanwise._kernels.hopper.tma import readable
from spanwise.attention import _few_queries
from spanwise.attention._hopper import _launch as launch
from spanwise.attention._hopper._key_gradients import ADD, ROUND, STORE
from spanwise.attention._problem import Gradients, Partial, Problem, Stage, allocate_keys, split_keys
from spanwise.attention._row_stats import row_stats
from spanwise.masks._plan import TILE, tile_count

_SHORT_SUM_ELEMENTS = 2**27


def forward(problem: Problem, result: Partial, sinks: Tensor | None, *, resume: bool = False) -> None:
    if not (has_aligned_rows(problem.q) and has_aligned_rows(problem.k) and has_aligned_rows(problem.v)):
        problem = launch.with_readable_inputs(problem)
    if resume or problem.options.dropout:
        launch.forward(problem, result, sinks, resume, only_build=False)
    else:
        _few_queries.forward_by(launch.forward, problem, result, sinks)


def _takes_two_passes(problem: Problem) -> bool:
    return problem.options.deterministic or launch.is_wide(problem)


def _sum_key_gradients(
    problem: Problem, dout: Tensor, stats: Tensor, dq_sum: Tensor | None, sums: Tensor, together: int
) -> None:
    """Fills `sums` with dK and dV. An item has `together` query heads, so several may share a KV head."""
    heads = problem.q.shape[2] // together
    parts, totals = heads // problem.k.shape[2], split_keys(sums, problem.k, problem.v)
    if parts == 1:
        launch.key_pass(problem, dout, stats, dq_sum, *totals, STORE, together)
    elif problem.options.deterministic:
        k, v = (x[:, :, :1].expand(-1, -1, heads, -1) for x in totals)
        apart = split_keys(allocate_keys(k, v, len(sums), torch.float32), k, v)
        launch.key_pass(problem, dout, stats, dq_sum, *apart, STORE, together)
        for total, terms in zip(totals, apart, strict=True):
            total.copy_(terms.unflatten(2, (-1, parts)).sum(3))
    else:
        sums.zero_()
        launch.key_pass(problem, dout, stats, dq_sum, *totals, ADD, together)


def _start(problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """(the rows' statistics, an empty sum of dQ for the pass over keys to add to, unless dQ has its own pass)."""
    if _takes_two_passes(problem):
        return row_stats(result, dout, dlse), None
    batch, q_len, heads, _ = problem.q.shape
    dq_sum = dout.new_empty(batch * heads, tile_count(q_len) * TILE, launch.widths_of(problem)[0], dtype=torch.float32)
    return row_stats(result, dout, dlse, to_clear=dq_sum), dq_sum


def _backward(problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> Tensor:
    problem, dout = launch.with_readable_inputs(problem), readable(dout)
    (stats, dq_sum), together = _start(problem, result, dout, dlse), launch.heads_per_item(problem)
    if together * problem.k.shape[2] == problem.q.shape[2]:
        launch.key_pass(problem, dout, stats, dq_sum, grads.k, grads.v, ROUND, together)
    else:
        sums = allocate_keys(problem.k, problem.v, problem.k.shape[1], torch.float32)
        _sum_key_gradients(problem, dout, stats, dq_sum, sums, together)
        for gradient, total in zip(grads[1:], split_keys(sums, problem.k, problem.v), strict=True):
            gradient.copy_(total)
    if dq_sum is None:
        launch.dq_pass(problem, dout, stats, grads.q)
    else:
        launch.unpack(dq_sum, grads.q, problem.options.scale)
    return stats[:, :, 1, : dout.shape[1]]


def backward(problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> Tensor:
    # The statistics and the sum of dQ are padded to whole tiles, so a large batch of short rows goes in parts.
    (batch, q_len, heads, _), (width, _) = problem.q.shape, launch.widths_of(problem)
    step = batch if 2 * q_len >= TILE else max(_SHORT_SUM_ELEMENTS // (heads * TILE * width), 1)
    if step >= batch:
        return _backward(problem, result, dout, dlse, grads)
    deltas = []
    for first in range(0, batch, step):
        part = slice(first, first + step)
        q, k, v, out, lse, dq, dk, dv = (x[part] for x in (problem.q, problem.k, problem.v, *result, *grads))
        plan = problem.plan if len(problem.plan.data) == 1 else problem.plan.with_data(problem.plan.data[part])
        upstream = (dout[part], None if dlse is None else dlse[part])
        alibi = problem.alibi and problem.alibi._replace(slopes=problem.alibi.slopes.expand(batch, -1, -1)[part])
        entries = problem._replace(q=q, k=k, v=v, plan=plan, alibi=alibi, first_entry=first)
        deltas.append(_backward(entries, Partial(out, lse), *upstream, Gradients(dq, dk, dv)).clone())
    return torch.cat(deltas)


def backward_in_stages(
    stages: Iterable[Stage], result: Partial, dout: Tensor, dlse: Tensor | None, dq: Tensor
) -> Tensor:
    dout, stats = readable(dout), None
    for problem, sums in stages:
        problem = launch.with_readable_inputs(problem)
        if stats is None:
            stats, dq_sum = _start(problem, result, dout, dlse)
            dq_total = result.lse.new_zeros(dq.shape) if dq_sum is None else dq_sum
        _sum_key_gradients(problem, dout, stats, dq_sum, sums, launch.heads_per_item(problem))
        if dq_sum is None:
            launch.dq_pass(problem, dout, stats, dq_total)
    assert stats is not None
    if dq_sum is None:
        dq.copy_(dq_total)
    else:
        launch.unpack(dq_total, dq, problem.options.scale)
    return stats[:, :, 1, : dout.shape[1]]
