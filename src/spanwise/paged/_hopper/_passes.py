"""The `hopper` back end: chooses the launches for the Gluon kernels."""

import functools

import torch
from torch import Tensor

from spanwise._kernels.blocks import padded_dim, with_batch
from spanwise._kernels.hopper.pipeline import LAUNCH_REGISTERS
from spanwise._kernels.split_kv.combine_hopper import COMBINE_REGISTERS, combine_kernel
from spanwise._kernels.split_kv.launch import Launch
from spanwise._runtime.launcher import Launcher
from spanwise.paged._checks import is_aligned
from spanwise.paged._hopper._attend import attend_kernel
from spanwise.paged._hopper._few_queries import FEW_ROWS
from spanwise.paged._hopper._load_tma import atoms_per_page, describe, has_boxes
from spanwise.paged._launch import Tiling, launches, schedule
from spanwise.paged._problem import Problem
from spanwise.paged._triton._passes import append

__all__ = ["append", "attend"]

_attend, _combine = Launcher(attend_kernel), Launcher(combine_kernel)


_FEW_COST = 0.9
"""See `schedule_kernel`. It is 0.6 alone, and the queue loses less by an SM too few than the other list does.

That is for a 16-bit cache: converting FP8 takes every SM to keep the memory busy.
"""
_TILE_BYTES = 2**15


@functools.cache
def choose_tilings(cache_bytes: int, dim: int, v_dim: int) -> tuple[Tiling, Tiling]:
    """For requests with few queries, and for the others. They were timed on an H200."""
    width = max(padded_dim(max(dim, v_dim)), 64)
    keys = 64 if width == 256 else min(_TILE_BYTES // (width * cache_bytes), 256)
    few = Tiling(FEW_ROWS.value, keys, 8 if keys == 256 else 4, 6 // cache_bytes if width == 256 else 3, 1)
    return few, Tiling(128, 128 if width <= 128 else 64, 4, 2, 1)


def _strides(x: Tensor) -> list[int]:
    return [stride // (16 // x.itemsize) for stride in with_batch(x)[1:4]]


def _attend_blocks(problem: Problem, launch: Launch, tiling: Tiling, is_beside: bool) -> None:
    q, k, v = problem.q, problem.k_cache, problem.v_cache
    by_tma = tiling.rows != FEW_ROWS.value and has_boxes(k) and has_boxes(v)
    if by_tma:
        caches = (describe(k), describe(v), *_strides(q), atoms_per_page(k), 0, 0, atoms_per_page(v), 0, 0)
    else:
        caches = (k, v, *_strides(q), *_strides(k), *_strides(v))
    _attend(
        launch.grid,
        *(q, *caches, *launch.arguments, int(is_beside)),
        *(tiling.rows, tiling.keys, tiling.stages, q.shape[-1], v.shape[-1], bool(by_tma)),
        num_warps=tiling.warps,
        maxnreg=LAUNCH_REGISTERS,
        launch_pdl=True,
    )


def attend(problem: Problem, out: Tensor, lse: Tensor) -> None:
    if not is_aligned(problem.q):
        problem = problem._replace(q=problem.q.clone(memory_format=torch.contiguous_format))
    cache_bytes, v_dim = problem.k_cache.itemsize, int(out.shape[-1])
    tilings = choose_tilings(cache_bytes, int(problem.q.shape[-1]), v_dim)
    few, many = schedule(problem, out, lse, *tilings, _FEW_COST if cache_bytes == 2 else 0.0)
    # The two lists run at once, so both get their scratch before either starts, and keep it to the end.
    lists = [(blocks, *launches(problem, out, lse, blocks)) for blocks in (few, many) if blocks.capacity]
    # A CTA of either fills an SM, so those of the first that have no work leave whole ones to the second.
    for index, (blocks, launch, _) in enumerate(lists):
        _attend_blocks(problem, launch, blocks.tiling, is_beside=index > 0)
    for blocks, _, combine in lists:
        if combine:
            arguments = (*combine.arguments, blocks.extents, v_dim)
            _combine(combine.grid, *arguments, launch_pdl=True, maxnreg=COMBINE_REGISTERS)
