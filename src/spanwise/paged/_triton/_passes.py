"""The `triton` back end: chooses the launches for the portable kernels."""

import functools

from torch import Tensor

from spanwise._kernels.blocks import padded_dim, strided, with_batch
from spanwise._kernels.pdl import pdl_options
from spanwise._kernels.split_kv.combine_triton import combine_kernel
from spanwise._runtime.launcher import Launcher
from spanwise.paged._launch import Blocks, Tiling, launches, scale_stride, schedule
from spanwise.paged._problem import Problem, Written
from spanwise.paged._triton import _append, _tiles
from spanwise.paged._triton._attend import attend_kernel
from spanwise.platform._target import Target

_attend, _combine, _write = map(Launcher, (attend_kernel, combine_kernel, _append.append_kernel))


_MANY = [
    Tiling(128, 64, 8, 5, 1),
    Tiling(64, 32, 4, 3, 2),
    Tiling(64, 32, 8, 3, 1),
    Tiling(32, 32, 4, 2, 1),
    Tiling(32, 32, 8, 2, 1),
    Tiling(32, 16, 4, 2, 1),
]
"""Fastest first. Half of the stages go to the look-ups in the block table."""


@functools.cache
def choose_tilings(target: Target, q_bytes: int, is_fp8: bool, dim: int, v_dim: int) -> tuple[Tiling, Tiling]:
    """For requests with few queries, and for the others. The dims are padded ones."""
    if target.kind == "interpreter":
        return Tiling(16, 64, 1, 1, 12), Tiling(64, 64, 4, 1, 6)
    if q_bytes == 4:
        return Tiling(16, 16, 4, 1, 2), Tiling(32, 16, 8, 1, 1)
    token_bytes, budget = (dim + v_dim) * (1 if is_fp8 else 2), target.shared_bytes - 4096
    ctas = min(max(budget // (32 * token_bytes + 4096), 1), 8)
    warps = 1 if dim + v_dim <= 256 else 4 if dim + v_dim <= 512 else 8
    few = Tiling(16, 32 if 2 * 32 * (dim + v_dim) <= budget else 16, warps, 5 if is_fp8 else 3, ctas)
    # Under two swizzles a wgmma can be miscompiled: see `attention/_triton/_blocks.py`. Under 64 rows there is none.
    is_safe = not target.is_hopper or dim == v_dim or min(dim, v_dim) >= (128 if is_fp8 else 64)
    for many in _MANY:
        held = 2 * (many.rows * (dim + many.keys) + (many.stages + 1) // 2 * many.keys * (dim + v_dim))
        if held <= budget and many.rows * v_dim <= 2048 * many.warps and (is_safe or many.rows < 64):
            break
    return few, many


def _form(problem: Problem) -> int:
    assert problem.target is not None
    if problem.k_cache.itemsize > 1:
        return _tiles.PLAIN.value
    for cache in (problem.k_cache, problem.v_cache):
        page_stride, token_stride, head_stride, dim_stride = cache.stride()
        if dim_stride != 1 or (cache.data_ptr() | page_stride | token_stride | head_stride | cache.shape[3]) % 2:
            return _tiles.BYTES.value
    has_cvt = problem.target.kind == "cuda" and int(problem.target.arch) >= 89
    return (_tiles.WORDS_BY_CVT if has_cvt else _tiles.WORDS).value


def tilings_for(problem: Problem) -> tuple[Tiling, Tiling]:
    assert problem.target is not None
    dims = (padded_dim(int(cache.shape[3])) for cache in (problem.k_cache, problem.v_cache))
    return choose_tilings(problem.target, problem.q.itemsize, problem.k_cache.itemsize == 1, *dims)


def attend_blocks(problem: Problem, out: Tensor, lse: Tensor, blocks: Blocks) -> None:
    assert problem.target is not None
    dim, v_dim, pdl = problem.q.shape[-1], out.shape[-1], pdl_options(problem.target)
    (launch, combine), tiling = launches(problem, out, lse, blocks), blocks.tiling
    _attend(
        launch.grid,
        *(with_batch(problem.q), strided(problem.k_cache), strided(problem.v_cache), *launch.arguments),
        *(tiling.rows, tiling.keys, dim, v_dim, _form(problem), blocks.is_queued, bool(pdl)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl,
    )
    if combine:
        _combine(combine.grid, *combine.arguments, blocks.extents, v_dim, bool(pdl), **pdl)


def attend(problem: Problem, out: Tensor, lse: Tensor) -> None:
    for blocks in schedule(problem, out, lse, *tilings_for(problem)):
        if blocks.capacity:
            attend_blocks(problem, out, lse, blocks)


def append(keys: Written, values: Written, slots: Tensor, target: Target | None) -> None:
    assert target is not None
    (batch, tokens), pdl = slots.shape if slots.ndim == 2 else (1, slots.shape[0]), pdl_options(target)
    pages, page_size, kv_heads, dim = keys.cache.shape
    _write(
        (-(-batch * tokens * kv_heads // _append.ROWS.value),),
        *(strided(keys.cache), strided(values.cache), with_batch(keys.tokens), with_batch(values.tokens)),
        *(slots.contiguous(), keys.scale, values.scale, scale_stride(keys.scale), scale_stride(values.scale)),
        *(keys.factor, values.factor, batch, tokens, kv_heads, pages, page_size, dim, values.cache.shape[3], bool(pdl)),
        **pdl,
    )
