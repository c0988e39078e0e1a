"""The `hopper` back end: launches its kernels, a chunk of queries at a time."""

import torch
from torch import Tensor

from spanwise._kernels.hopper.pipeline import LAUNCH_REGISTERS
from spanwise._kernels.hopper.tma import readable
from spanwise._runtime.launcher import Launcher
from spanwise._selections.chunks import chunks, in_whole_waves
from spanwise._selections.lists import make_lists, rows_with_lists
from spanwise._selections.records import add_records, new_records, rows_with_records
from spanwise.mla import attend_lists
from spanwise.sparse._hopper._backward import backward_kernel
from spanwise.sparse._hopper._key_worker import in_order
from spanwise.sparse._hopper._shared import HEADS
from spanwise.sparse._hopper._sorting import in_buckets
from spanwise.sparse._hopper._sweep import KEYS_IN_L2
from spanwise.sparse._problem import Gradients, Problem, Result

_backward = Launcher(backward_kernel)

_COPY_BYTES = 2**30


def _keys(problem: Problem) -> Tensor:
    return readable(problem.k.flatten(0, 1))[:, 0]


def _most_rows(problem: Problem, most: int, wave: int) -> int:
    """For a chunk: whole waves of CTAs, and not too much to copy, as q is if its strides do not suit."""
    return in_whole_waves(min(most, _COPY_BYTES // (2 * problem.q[0, 0].numel())), wave)


def _head_blocks(problem: Problem) -> tuple[int, int]:
    """(of a token, the tokens that run at once)."""
    assert problem.target is not None
    blocks = -(-problem.q.shape[2] // HEADS.value)
    return blocks, max(problem.target.sm_count // blocks, 1)


def forward(problem: Problem, result: Result, sinks: Tensor | None) -> None:
    keys, scale = _keys(problem), problem.options.scale
    for chunk in chunks(problem.q, _most_rows(problem, rows_with_lists(problem.selection), _head_blocks(problem)[1])):
        slots, counts = make_lists(problem.selection, chunk)
        q, out = chunk.of(problem.q), chunk.of(result.out)
        lse = attend_lists(q, keys, slots[:, 0], counts[:, 0], scale, sinks, out, "hopper")
        chunk.of(result.lse).copy_(lse if sinks is None else torch.logaddexp(lse, sinks))
        del slots, q


def backward(problem: Problem, result: Result, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> Tensor:
    (_, _, heads, dim), k_len, adds = problem.q.shape, problem.k.shape[1], not problem.options.deterministic
    deltas = torch.zeros_like(result.lse) if dlse is None else dlse.clone()
    sums, keys = problem.zero_sums(), _keys(problem)
    (blocks, wave), sweeps = _head_blocks(problem), adds and k_len > KEYS_IN_L2.value
    # Every CTA takes back what it adds, so each launch leaves this at 0.
    sweep_state = sums.new_zeros(1, dtype=torch.int64)
    most_rows = rows_with_lists(problem.selection) if adds else rows_with_records(problem.selection, blocks, dim)
    for chunk in chunks(problem.q, _most_rows(problem, most_rows, wave)):
        lists = in_buckets(make_lists(problem.selection, chunk), k_len, sweeps)
        q, douts = readable(chunk.of(problem.q)), readable(chunk.rounded(dout, result.lse, problem.q.dtype))
        terms = sums if adds else new_records(lists, problem.groups, blocks, problem.pitch)
        strides = [stride // 8 for stride in (*q.stride()[:2], keys.stride(0), *douts.stride()[:2])]
        _backward(
            (len(q) * blocks,),
            *(q, keys, douts, *strides, *lists, *map(chunk.of, (*result, deltas, grads.q)), terms),
            *(heads, problem.selection.width, problem.options.scale, sweep_state, int(sweeps), dim, adds),
            maxnreg=LAUNCH_REGISTERS,
        )
        if not adds:
            add_records(sums, terms, lists, 1)
        # Else they would live on beside the next chunk's.
        del lists, q, douts, terms
    ordered = in_order(sums)
    grads.k.view(ordered.shape).copy_(ordered)
    return deltas
