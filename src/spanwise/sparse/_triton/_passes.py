"""The `triton` back end: launches its kernels, a chunk of queries at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise._kernels.blocks import Strided, padded_dim, with_batch
from spanwise._runtime.launcher import Launcher
from spanwise._selections.chunks import Chunk, chunks
from spanwise._selections.lists import make_lists, mask_arguments, rows_with_lists
from spanwise._selections.records import add_records, new_records, rows_with_records
from spanwise.sparse._problem import Gradients, Problem, Result
from spanwise.sparse._triton._blocks import Blocks, Pass, Shape, choose_blocks
from spanwise.sparse._triton._by_blocks import by_blocks_kernel
from spanwise.sparse._triton._by_rows import by_rows_kernel
from spanwise.sparse._triton._choosers import bytes_to_sort, find_choosers
from spanwise.sparse._triton._forward import forward_kernel
from spanwise.sparse._triton._row_stats import row_stats

_forward, _by_rows, _by_blocks = map(Launcher, (forward_kernel, by_rows_kernel, by_blocks_kernel))

_Keys = tuple[Strided, Strided | None]

_SMALL_BLOCK, _LARGE_BLOCK = 4, 32
"""From the first size on, a backward may go by blocks. From the second, that finds dQ too."""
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


def _keys(problem: Problem) -> _Keys:
    return with_batch(problem.k.flatten(0, 1)), None if problem.v is None else with_batch(problem.v.flatten(0, 1))


def _most_rows(problem: Problem, more_bytes: int = 0) -> int:
    """For a chunk. Its q is copied if no one stride leads through its rows."""
    return min(
        rows_with_lists(problem.selection),
        _CHUNK_BYTES // (4 * problem.q.shape[2] * max(problem.q.shape[3], problem.options.v_dim) + more_bytes),
    )


def _walk(launch: Launcher, problem: Problem, blocks: Blocks, q: Tensor, *tensors: Any) -> None:
    """Launches a kernel that walks the rows' lists."""
    sizes = (q.shape[1], problem.k.shape[2], problem.groups, problem.selection.planes, problem.selection.width)
    constants = (_parts(problem), problem.options.v_dim, blocks.rows, blocks.keys)
    grid = (len(q) * problem.groups * _head_blocks(problem, blocks),)
    launch(grid, with_batch(q), *tensors, problem.options.scale, *sizes, *constants, **blocks.options)


def forward(problem: Problem, result: Result, sinks: Tensor | None) -> None:
    keys, blocks = _keys(problem), _blocks(problem, "forward")
    for chunk in chunks(problem.q, _most_rows(problem)):
        tensors = (*keys, *make_lists(problem.selection, chunk), chunk.of(result.out), chunk.of(result.lse), sinks)
        _walk(_forward, problem, blocks, chunk.of(problem.q), *tensors)


class _Rows(NamedTuple):
    """A chunk's part of the backward."""

    chunk: Chunk
    q: Tensor
    dout: Tensor
    stats: tuple[Tensor, Tensor]
    dq: Tensor


def _add_by_rows(problem: Problem, keys: _Keys, rows: _Rows, sums: Tensor | None) -> None:
    """With no `sums` it finds dQ alone."""
    blocks, lists = _blocks(problem, "dq" if sums is None else "rows"), make_lists(problem.selection, rows.chunk)
    tensors = (rows.q, *keys, *lists, with_batch(rows.dout), *rows.stats, rows.dq)
    if sums is None or not problem.options.deterministic:
        _walk(_by_rows, problem, blocks, *tensors, sums, None)
    else:
        records = new_records(lists, problem.groups, _head_blocks(problem, blocks), problem.pitch)
        _walk(_by_rows, problem, blocks, *tensors, None, records)
        add_records(sums, records, lists, problem.k.shape[2])


def _add_by_blocks(problem: Problem, keys: _Keys, rows: _Rows, sums: Tensor) -> None:
    (length, heads, dim), (_, k_len, kv_heads, _), options = rows.q.shape, problem.k.shape, problem.options
    blocks, block, group = _blocks(problem, "blocks"), min(options.block, k_len), heads // kv_heads
    if options.deterministic or options.block < _LARGE_BLOCK:
        _add_by_rows(problem, keys, rows, None)
        dq_sums = None
    else:
        dq_sums = rows.q.new_zeros(rows.q.shape, dtype=torch.float32)
    band = length if options.deterministic else max(_BAND_ELEMENTS // (group * dim), 1)
    choosers = find_choosers(problem, rows.chunk, rows.stats, block, band)
    total, range_size = len(choosers.ends), max(_RANGE_ROWS // group, 1)
    _by_blocks(
        (-(-total // range_size) * -(-block // blocks.keys),),
        *(rows.q.contiguous(), *keys, rows.dout.contiguous(), choosers, dq_sums, sums),
        *(*mask_arguments(problem.plan, k_len, rows.chunk), heads, kv_heads, block, total, range_size, options.scale),
        *((dim, options.v_dim), group, blocks.rows, blocks.keys),
        **blocks.options,
    )
    if dq_sums is not None:
        rows.dq.copy_(dq_sums)


def _goes_by_blocks(problem: Problem) -> bool:
    """An entry then costs a read of its group's rows, in place of atomics on its block's keys."""
    block, (heads, kv_heads) = problem.options.block, (problem.q.shape[2], problem.k.shape[2])
    pays = block >= _LARGE_BLOCK or (block >= _SMALL_BLOCK and heads // kv_heads <= 2 * block)
    return pays and problem.v is not None and problem.groups == kv_heads


def backward(problem: Problem, result: Result, dout: Tensor, dlse: Tensor | None, grads: Gradients) -> Tensor:
    keys, sums, deltas = _keys(problem), problem.zero_sums(), torch.empty_like(result.lse)
    if _goes_by_blocks(problem):
        add, most_rows = _add_by_blocks, _most_rows(problem, bytes_to_sort(problem))
    else:
        add, most_rows = _add_by_rows, _most_rows(problem)
        if problem.options.deterministic:
            copies = problem.groups * _head_blocks(problem, _blocks(problem, "rows"))
            most_rows = min(most_rows, rows_with_records(problem.selection, copies, problem.pitch))
    for chunk in chunks(problem.q, most_rows):
        douts, dlses = chunk.rounded(dout, result.lse, problem.q.dtype), None if dlse is None else chunk.of(dlse)
        stats = row_stats(chunk.of(result.out), chunk.of(result.lse), douts, dlses, chunk.of(deltas))
        add(problem, keys, _Rows(chunk, chunk.of(problem.q), douts, stats, chunk.of(grads.q)), sums)
    dim = problem.k.shape[3]
    grads.k.view(-1, dim).copy_(sums[:, :dim])
    if grads.v is not None:
        grads.v.view(len(sums), -1).copy_(sums[:, dim:])
    return deltas
