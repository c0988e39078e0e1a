"""The `triton` back end: launches its kernels, a chunk of queries at a time."""

from typing import Any

import torch
from torch import Tensor

from spanwise._kernels.blocks import Strided, padded_dim, with_batch
from spanwise._runtime.launcher import Launcher
from spanwise.sparse._chunks import chunks
from spanwise.sparse._lists import make_lists, mask_arguments, rows_with_lists
from spanwise.sparse._problem import Gradients, Problem, Result
from spanwise.sparse._sums import add_records, new_records, rows_with_records, zero_sums
from spanwise.sparse._triton._blocks import Blocks, Pass, Shape, choose_blocks
from spanwise.sparse._triton._by_blocks import by_blocks_kernel
from spanwise.sparse._triton._by_rows import by_rows_kernel
from spanwise.sparse._triton._choosers import bytes_to_sort, find_choosers
from spanwise.sparse._triton._forward import forward_kernel
from spanwise.sparse._triton._row_stats import row_stats

_forward, _by_rows, _by_blocks = map(Launcher, (forward_kernel, by_rows_kernel, by_blocks_kernel))

_LARGE_BLOCK = 32
_CHUNK_BYTES = 2**30
"""Of a chunk's q in float32, with what sorting its entries takes."""
_RANGE_ROWS, _BAND_ELEMENTS = 2048, 2**22


def _parts(problem: Problem) -> tuple[int, int]:
    dim, v_dim = problem.q.shape[3], problem.options.v_dim
    return (v_dim, dim - v_dim) if problem.v is None else (dim, 0)


def _blocks(problem: Problem, step: Pass) -> Blocks:
    assert problem.target is not None
    dim, v_dim = sum(padded_dim(part) for part in _parts(problem) if part), padded_dim(problem.options.v_dim)
    most = problem.options.block if step == "blocks" else problem.q.shape[2] // problem.groups
    loaded = dim if problem.v is None else dim + v_dim
    return choose_blocks(problem.target, step, Shape(problem.q.itemsize, dim, v_dim, loaded, most))


def _head_blocks(problem: Problem, blocks: Blocks) -> int:
    return -(-problem.q.shape[2] // problem.groups // blocks.rows)


def _keys(problem: Problem) -> tuple[Strided, Strided | None]:
    return with_batch(problem.k.flatten(0, 1)), None if problem.v is None else with_batch(problem.v.flatten(0, 1))


def _most_rows(problem: Problem, more_bytes: int = 0) -> int:
    """For a chunk. Its q is copied if no one stride leads through its rows."""
    return min(rows_with_lists(problem), _CHUNK_BYTES // (4 * problem.q[0, 0].numel() + more_bytes))


def _walk(launch: Launcher, problem: Problem, blocks: Blocks, q: Tensor, *tensors: Any) -> None:
    """Launches a kernel that walks the rows' lists."""
    sizes = (q.shape[1], problem.k.shape[2], problem.groups, problem.planes, problem.width)
    constants = (_parts(problem), problem.options.v_dim, blocks.rows, blocks.keys)
    grid = (len(q) * problem.groups * _head_blocks(problem, blocks),)
    launch(grid, with_batch(q), *tensors, problem.options.scale, *sizes, *constants, **blocks.options)


def forward(problem: Problem, result: Result, sinks: Tensor | None) -> None:
    keys, blocks = _keys(problem), _blocks(problem, "forward")
    for chunk in chunks(problem.q, _most_rows(problem)):
        tensors = (*keys, *make_lists(problem, chunk), chunk.of(result.out), chunk.of(result.lse), sinks)
        _walk(_forward, problem, blocks, chunk.of(problem.q), *tensors)


def _backward_by_rows(
    problem: Problem, dout: Tensor, stats: tuple[Tensor, Tensor], dq: Tensor, sums: Tensor | None
) -> None:
    """With no `sums` it finds dQ alone."""
    keys, blocks = _keys(problem), _blocks(problem, "dq" if sums is None else "rows")
    head_blocks, has_records = _head_blocks(problem, blocks), sums is not None and problem.options.deterministic
    most_rows = (
        min(_most_rows(problem), rows_with_records(problem, head_blocks)) if has_records else _most_rows(problem)
    )
    for chunk in chunks(problem.q, most_rows):
        lists = make_lists(problem, chunk)
        records = new_records(problem, lists, head_blocks) if has_records else None
        tensors = (*keys, *lists, with_batch(chunk.of(dout)), *map(chunk.of, stats), chunk.of(dq))
        _walk(_by_rows, problem, blocks, chunk.of(problem.q), *tensors, None if has_records else sums, records)
        if sums is not None and records is not None:
            add_records(sums, records, lists, problem.k.shape[2])
        del records


def _backward_by_blocks(
    problem: Problem, dout: Tensor, stats: tuple[Tensor, Tensor], dq: Tensor | None, sums: Tensor
) -> None:
    """With no `dq` it is deterministic."""
    (_, _, heads, dim), (_, k_len, kv_heads, _), options = problem.q.shape, problem.k.shape, problem.options
    keys, blocks, block, group = (
        _keys(problem),
        _blocks(problem, "blocks"),
        min(options.block, k_len),
        heads // kv_heads,
    )
    most_rows, range_size = _most_rows(problem, bytes_to_sort(problem)), max(_RANGE_ROWS // group, 1)
    band = max(most_rows if dq is None else _BAND_ELEMENTS // (group * dim), 1)
    for chunk in chunks(problem.q, most_rows):
        q, choosers = chunk.of(problem.q).contiguous(), find_choosers(problem, chunk, stats, block, band)
        dq_sums, total = None if dq is None else q.new_zeros(q.shape, dtype=torch.float32), len(choosers.ends)
        _by_blocks(
            (-(-total // range_size) * -(-block // blocks.keys),),
            *(q, *keys, chunk.of(dout).contiguous(), choosers, dq_sums, sums, *mask_arguments(problem, chunk)),
            *(heads, kv_heads, block, total, range_size, options.scale),
            *((dim, options.v_dim), group, blocks.rows, blocks.keys),
            **blocks.options,
        )
        if dq is not None and dq_sums is not None:
            chunk.of(dq).copy_(dq_sums)
        del dq_sums, choosers


def backward(problem: Problem, result: Result, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> Tensor:
    stats, sums, options = row_stats(result, dout, dlse), zero_sums(problem), problem.options
    if problem.v is None or options.block < _LARGE_BLOCK or problem.groups > problem.k.shape[2]:
        _backward_by_rows(problem, dout, stats, grads.q, sums)
    elif options.deterministic:
        _backward_by_rows(problem, dout, stats, grads.q, None)
        _backward_by_blocks(problem, dout, stats, None, sums)
    else:
        _backward_by_blocks(problem, dout, stats, grads.q, sums)
    dim = problem.k.shape[3]
    grads.k.view(-1, dim).copy_(sums[:, :dim])
    if grads.v is not None:
        grads.v.view(len(sums), -1).copy_(sums[:, dim:])
    return stats[1]
