"""The `hopper` back end: chooses the launches for the Gluon kernels."""

import functools

import torch
from torch import Tensor

from spanwise._kernels.blocks import padded_dim
from spanwise._kernels.hopper.pipeline import LAUNCH_REGISTERS
from spanwise._kernels.split_kv.combine_hopper import COMBINE_REGISTERS, combine_kernel
from spanwise._runtime.launcher import Launcher
from spanwise.paged._checks import is_aligned
from spanwise.paged._hopper._attend import attend_kernel
from spanwise.paged._launch import Blocks, Tiling, launches, schedule, with_batch
from spanwise.paged._problem import Problem
from spanwise.paged._triton import _passes as portable
from spanwise.paged._triton._passes import append

__all__ = ["append", "attend"]

_attend, _combine = Launcher(attend_kernel), Launcher(combine_kernel)


@functools.cache
def choose_tilings(cache_bytes: int, dim: int, v_dim: int) -> tuple[Tiling, Tiling]:
    """For requests with few queries, and for the others."""
    widths = [max(padded_dim(each), 64) for each in (dim, v_dim)]
    keys = min(2**15 // (max(widths) * cache_bytes), 256)
    few = Tiling(16, keys, 8 if keys == 256 else 4, 3, 1)
    return few, Tiling(128, 128 if max(widths) <= 128 else 64, 4, 2, 1)


def _strides(x: Tensor) -> list[int]:
    return [stride // (16 // x.itemsize) for stride in with_batch(x)[1:4]]


def _attend_blocks(problem: Problem, out: Tensor, lse: Tensor, blocks: Blocks) -> None:
    q, k_cache, v_cache, tiling = problem.q, problem.k_cache, problem.v_cache, blocks.tiling
    launch, combine = launches(problem, out, lse, blocks)
    _attend(
        launch.grid,
        *(q, k_cache, v_cache, *_strides(q), *_strides(k_cache), *_strides(v_cache), *launch.arguments),
        *(tiling.rows, tiling.keys, tiling.stages, q.shape[-1], out.shape[-1]),
        num_warps=tiling.warps,
        maxnreg=LAUNCH_REGISTERS if tiling.ctas == 1 else 128,
        launch_pdl=True,
    )
    if combine:
        arguments = (*combine.arguments, blocks.schedule.extents, out.shape[-1])
        _combine(combine.grid, *arguments, launch_pdl=True, maxnreg=COMBINE_REGISTERS)


def attend(problem: Problem, out: Tensor, lse: Tensor) -> None:
    if not is_aligned(problem.q):
        problem = problem._replace(q=problem.q.clone(memory_format=torch.contiguous_format))
    is_fp8 = problem.k_cache.itemsize == 1
    few, many = choose_tilings(problem.k_cache.itemsize, int(problem.q.shape[-1]), int(out.shape[-1]))
    # wgmma reads K and V from shared memory, so an FP8 tile would have to pass through it twice.
    lists = schedule(problem, out, lse, few, portable.tilings_for(problem)[1] if is_fp8 else many)
    for blocks, run in zip(lists, (_attend_blocks, portable.attend_blocks if is_fp8 else _attend_blocks), strict=True):
        if blocks.capacity:
            run(problem, out, lse, blocks)
