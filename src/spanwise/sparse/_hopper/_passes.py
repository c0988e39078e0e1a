"""The `hopper` back end: launches its kernels, a chunk of queries at a time."""

import torch
from torch import Tensor

from spanwise._kernels.hopper.pipeline import LAUNCH_REGISTERS
from spanwise._kernels.hopper.tma import readable
from spanwise._runtime.launcher import Launcher
from spanwise.mla import attend_lists
from spanwise.sparse._chunks import chunks
from spanwise.sparse._hopper._backward import backward_kernel
from spanwise.sparse._hopper._key_worker import in_order
from spanwise.sparse._hopper._shared import HEADS
from spanwise.sparse._lists import make_lists, rows_with_lists
from spanwise.sparse._problem import Gradients, Problem, Result
from spanwise.sparse._row_stats import row_stats
from spanwise.sparse._sums import add_records, new_records, rows_with_records, zero_sums

_backward = Launcher(backward_kernel)

_KEYS_IN_L2 = 8192
_FORWARD_KEYS_IN_L2 = 16384
_WAVES = 1
_COPY_BYTES = 2**30


def _keys(problem: Problem) -> Tensor:
    return readable(problem.k.flatten(0, 1))[:, 0]


def _most_rows(problem: Problem, most: int, wave: int) -> int:
    """For a chunk: whole waves of CTAs, and not too much to copy, as q is if its strides do not suit."""
    most = min(most, _COPY_BYTES // (2 * problem.q[0, 0].numel()))
    return most if most < wave else most // wave * wave


def _head_blocks(problem: Problem) -> tuple[int, int]:
    """(of a token, the tokens that run at once)."""
    assert problem.target is not None
    blocks = -(-problem.q.shape[2] // HEADS.value)
    return blocks, max(problem.target.sm_count // blocks, 1)


def forward(problem: Problem, result: Result, sinks: Tensor | None) -> None:
    keys, scale = _keys(problem), problem.options.scale
    for chunk in chunks(problem.q, _most_rows(problem, rows_with_lists(problem), _head_blocks(problem)[1])):
        slots, counts = make_lists(problem, chunk, sorts=problem.k.shape[1] > _FORWARD_KEYS_IN_L2)
        q, out = chunk.of(problem.q), chunk.of(result.out)
        lse = attend_lists(q, keys, slots[:, 0], counts[:, 0], scale, sinks, out, "hopper")
        chunk.of(result.lse).copy_(lse if sinks is None else torch.logaddexp(lse, sinks))


def backward(problem: Problem, result: Result, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> Tensor:
    (_, _, heads, dim), adds, sorts = (
        problem.q.shape,
        not problem.options.deterministic,
        problem.k.shape[1] > _KEYS_IN_L2,
    )
    stats, sums, keys, (blocks, wave) = (
        row_stats(result, dout, dlse),
        zero_sums(problem),
        _keys(problem),
        _head_blocks(problem),
    )
    most_rows = rows_with_lists(problem) if adds else rows_with_records(problem, blocks)
    for chunk in chunks(problem.q, _most_rows(problem, most_rows, wave)):
        lists, q, douts = make_lists(problem, chunk, sorts), readable(chunk.of(problem.q)), readable(chunk.of(dout))
        terms = sums if adds else new_records(problem, lists, blocks)
        strides = [stride // 8 for stride in (*q.stride()[:2], keys.stride(0), *douts.stride()[:2])]
        arguments = (q, keys, douts, *strides, *lists, *map(chunk.of, (*stats, grads.q)), terms, heads, problem.width)
        step = wave * _WAVES if sorts and adds else len(q)
        for first in range(0, len(q), step):
            grid = (min(step, len(q) - first) * blocks,)
            _backward(grid, *arguments, problem.options.scale, first, dim, adds, maxnreg=LAUNCH_REGISTERS)
        if not adds:
            add_records(sums, terms, lists, 1)
        del terms, arguments
    ordered = in_order(sums)
    grads.k.view(ordered.shape).copy_(ordered)
    return stats[1]
