"""The `triton` back end: chooses the launch for the portable kernels."""

from typing import NamedTuple

from torch import Tensor

from spanwise._kernels.blocks import padded_dim, strided, with_batch
from spanwise._kernels.pages import page_arguments
from spanwise._kernels.sharding import Sharding
from spanwise._kernels.split_kv.combine_triton import combine_kernel
from spanwise._runtime.launcher import Launcher
from spanwise.mla._format import grouped_bytes, has_scales_apart
from spanwise.mla._launch import launches, row_count, second_cache, strided_cache
from spanwise.mla._problem import CacheScale, Problem, Result
from spanwise.mla._triton._attend import attend_kernel
from spanwise.mla._triton._cache import append_kernel
from spanwise.mla._triton._fp8 import ROPE
from spanwise.platform._target import Target

_attend, _combine, _append = map(Launcher, (attend_kernel, combine_kernel, append_kernel))

_APPENDED = 4


class _Blocks(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident_ctas: int
    """How many CTAs run at once."""


def _choose_blocks(target: Target, element_bytes: int, cache: Tensor, rows: int | None) -> _Blocks:
    """It does not see the batch size, so that no row's bits depend on that. They were timed on an H200."""
    if target.kind == "interpreter":
        return _Blocks(64, 32, 4, 1, 6)
    # An Intel GPU's target does not know its count of SMs.
    sms = target.sm_count if target.sm_count > 1 else 64
    # A tile of the 584-byte form passes through shared memory in float32, where its bfloat16 channels join it.
    is_fp8, least_kib = cache.itemsize == 1, 128 if has_scales_apart(cache) else 96
    if element_bytes == 4 or target.shared_bytes < least_kib * 1024:
        return _Blocks(16, 16, 8 if element_bytes == 4 else 4, 1, 2 * sms)
    if rows is not None and rows <= 16:
        return _Blocks(16, 32, 8, 3, sms) if is_fp8 else _Blocks(16, 32, 4, 3, 2 * sms)
    return _Blocks(32, 64 if target.shared_bytes >= 160 * 1024 and not is_fp8 else 32, 8, 3, sms)


def _main_channels(dim: int, v_dim: int) -> int:
    return padded_dim(max(v_dim, dim - ROPE.value))


def attend(problem: Problem, result: Result) -> None:
    assert problem.target is not None
    dim, v_dim = int(problem.q.shape[-1]), result.out.shape[-1]
    blocks = _choose_blocks(problem.target, problem.q.itemsize, problem.cache, row_count(problem))
    launch, combine = launches(problem, result, blocks.rows, blocks.resident_ctas)
    extra = second_cache(problem)
    _attend(
        launch.grid,
        *(
            with_batch(problem.q),
            strided_cache(problem.cache),
            None if extra is None else strided_cache(extra),
            *launch.arguments,
        ),
        *(blocks.rows, blocks.keys, _main_channels(dim, v_dim), dim, v_dim, grouped_bytes(problem.cache, dim)),
        num_warps=blocks.warps,
        num_stages=blocks.stages,
    )
    if combine:
        _combine(combine.grid, *combine.arguments, v_dim, False)


def append(
    cache: Tensor, scale: CacheScale, kv: Tensor, block_table: Tensor, positions: Tensor, sharding: Sharding
) -> None:
    batch, tokens, _, dim = kv.shape
    _append(
        (-(-batch * tokens // _APPENDED),),
        *(strided_cache(cache), strided(kv), block_table.contiguous(), positions.contiguous(), *scale, batch, tokens),
        *page_arguments(cache, block_table, sharding),
        *(_APPENDED, _main_channels(dim, 1), dim, grouped_bytes(cache, dim)),
    )
