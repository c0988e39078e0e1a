"""The `hopper` back end: chooses the launch for the Gluon kernels."""

from torch import Tensor

from spanwise._kernels.blocks import with_batch
from spanwise._kernels.hopper.pipeline import LAUNCH_REGISTERS
from spanwise._kernels.hopper.tma import readable
from spanwise._kernels.split_kv.combine_hopper import COMBINE_REGISTERS, combine_kernel
from spanwise._kernels.split_kv.launch import Launch
from spanwise._runtime.launcher import Launcher
from spanwise.mla._format import grouped_bytes, token_stride
from spanwise.mla._hopper._attend import attend_kernel
from spanwise.mla._hopper._load_tma import describe
from spanwise.mla._hopper._shared import FEW_ROWS, LATENT, ROWS
from spanwise.mla._launch import launches, row_count, second_cache
from spanwise.mla._problem import Paged, Problem, Result
from spanwise.mla._triton._passes import append

__all__ = ["append", "attend"]

_attend, _combine = Launcher(attend_kernel), Launcher(combine_kernel)

_LEAST_TURNS = 8
"""With fewer sequences to a CTA, splitting them evens out the work better."""
_FEW_FP8_REGISTERS = 200
"""That kernel has only two warpgroups, and with the usual count both would spill."""


def _box_for(problem: Problem) -> int:
    """The tokens that TMA copies at once, or 0 if they must be gathered."""
    cache, (pages, page_size, _, _) = problem.cache, problem.cache.shape
    if not isinstance(problem.keys, Paged) or cache.itemsize == 1 or not pages or 0 in cache.stride()[:2]:
        return 0
    return 64 if page_size % 64 == 0 else 16 if page_size % 16 == 0 else 0


def _strides(q: Tensor, *caches: Tensor) -> list[int]:
    """In units of 16 bytes."""
    strides = [stride // (16 // q.itemsize) for stride in with_batch(q)[1:4]]
    return strides + [stride // (16 // x.itemsize) for x in caches for stride in (x.stride()[0], token_stride(x))]


def _with_even_rows(q: Tensor) -> Tensor:
    """q itself, if one stride leads through all the heads of all its tokens."""
    (tokens, heads, _), (token_stride, head_stride, _) = q.shape[-3:], q.stride()[-3:]
    return q if tokens == 1 or heads == 1 or token_stride == heads * head_stride else q.contiguous()


def _stride_of_turns(q: Tensor, launch: Launch, block: int) -> int:
    """Neighbouring tokens select many of the same keys, which L2 serves if their CTAs run together."""
    ctas = launch.grid[0] // -(-q.shape[2] // block)
    return ctas if len(q) >= _LEAST_TURNS * ctas else 0


def attend(problem: Problem, result: Result) -> None:
    assert problem.target is not None
    q, cache, box = readable(problem.q), problem.cache, _box_for(problem)
    rows = row_count(problem)
    block = FEW_ROWS.value if rows is not None and rows <= FEW_ROWS.value else ROWS.value
    sources = (describe(_with_even_rows(q), block), describe(cache, box)) if box else (q, cache)
    launch, combine = launches(problem, result, block, problem.target.sm_count)
    are_lists = isinstance(problem.keys, Paged) and problem.keys.are_lists
    stride = _stride_of_turns(q, launch, block) if are_lists else 0
    extra = second_cache(problem)
    strides = _strides(q, cache, cache if extra is None else extra)
    arguments = (*sources, extra, *strides, *launch.arguments, stride, block, box)
    form = (cache.itemsize == 1, grouped_bytes(cache, q.shape[-1]), q.shape[-1] > LATENT.value, are_lists)
    registers = _FEW_FP8_REGISTERS if cache.itemsize == 1 and block == FEW_ROWS.value else LAUNCH_REGISTERS
    _attend(launch.grid, *arguments, *form, launch_pdl=True, maxnreg=registers)
    if combine:
        # With turns it has nothing to do, but a shorter call will need it.
        _combine(combine.grid, *combine.arguments, LATENT.value, launch_pdl=True, maxnreg=COMBINE_REGISTERS)
