"""The host's side of the scheduler: a launch's grid and survey, and the combining of its splits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise._runtime.launcher import Launcher
from spanwise._runtime.triton_private import gl
from spanwise.attention._hopper._splits import combine_splits_kernel
from spanwise.attention._problem import NO_PLAN, Problem
from spanwise.attention._sizes import sizes_of
from spanwise.attention._survey import ALWAYS, is_long, take_survey
from spanwise.masks._plan import TILE, tile_count

_NO_PARTIALS = torch.empty(0, dtype=torch.float32, device="cpu")
_LEAST_SPLITS = 4
_MOST_IN_A_PART = 4

_combine = Launcher(combine_splits_kernel)


class Schedule(NamedTuple):
    """Of one launch. With no grid, its kernels are only compiled."""

    grid: tuple[int] | None = None
    survey: Tensor = NO_PLAN
    splits: int = 0
    partials: Tensor = _NO_PARTIALS
    by_rows: bool = True
    heads_per_item: int = 1

    def launch(self, kernel: Launcher, *arguments: Any, **options: Any) -> None:
        call: Callable[..., None] = kernel.build if self.grid is None else kernel
        call(self.grid or (1,), *arguments, **options)

    def arguments(self, problem: Problem) -> tuple[Any, ...]:
        return self.partials, problem.plan.data, self.survey, self.splits, *sizes_of(problem), self.heads_per_item


ONLY_BUILD = Schedule()


def count_items(problem: Problem, by_rows: bool, held: int) -> int:
    """If each had one query head, and `held` rows or keys."""
    batch, q_len, heads, _ = problem.q.shape
    return batch * heads * tile_count(q_len if by_rows else problem.k.shape[1]) * (TILE // held)


def _splits(problem: Problem, heads_per_item: int, evens_waves: bool = False) -> int:
    """For each head. With many heads no line holds up the launch, as the heaviest start first."""
    assert problem.target is not None
    total, batch_heads = 2 * problem.target.sm_count, problem.q.shape[0] * problem.q.shape[2] // heads_per_item
    return total // batch_heads if (evens_waves or is_long(problem)) and _LEAST_SPLITS * batch_heads <= total else 0


def _schedule(
    problem: Problem,
    by_rows: bool,
    held: int,
    heads_per_item: int,
    splits: int,
    pitch: int,
    when: gl.constexpr,
    evens_waves: bool = False,
) -> Schedule:
    assert problem.target is not None
    sm_count, all_splits = problem.target.sm_count, problem.q.shape[0] * problem.q.shape[2] // heads_per_item * splits
    partials = problem.q.new_empty(all_splits, TILE, pitch, dtype=torch.float32) if splits else _NO_PARTIALS
    items = count_items(problem, by_rows, held) // heads_per_item + all_splits * (TILE // held)
    is_needed = evens_waves or items > sm_count or is_long(problem) or when is not ALWAYS
    survey = take_survey(problem, is_needed, by_rows, when, splits, evens_waves)
    return Schedule((min(items, sm_count),), survey, splits, partials, by_rows, heads_per_item)


def schedule_rows(
    problem: Problem, rows: int, pitch: int, when: gl.constexpr = ALWAYS, resume: bool = False
) -> Schedule:
    """`pitch` is the count of a partial's columns.

    Two heads of a GQA group share a tile's rows where they can. Its fewer tokens then see fewer tiles of keys.
    In a resumed stage a few rows often see all the keys, and their last wave of items would leave most SMs idle.
    """
    evens_waves = resume and problem.plan.span_count > 0
    sizes, splits = sizes_of(problem), _splits(problem, 1, evens_waves)
    can_pack = sizes.heads // sizes.kv_heads % 2 == 0 and sizes.mask_heads <= sizes.kv_heads
    heads_per_item = 2 if can_pack and rows == TILE and not splits else 1
    return _schedule(problem, True, rows // heads_per_item, heads_per_item, splits, pitch, when, evens_waves)


def schedule_keys(problem: Problem, keys: int, pitch: int, when: gl.constexpr = ALWAYS) -> Schedule:
    heads_per_item = _heads_for_keys(problem, keys)
    return _schedule(problem, False, keys, heads_per_item, _splits(problem, heads_per_item), pitch, when)


def _heads_for_keys(problem: Problem, keys: int) -> int:
    """A whole group of query heads sums its dK and dV in registers, unless that leaves too few items to balance.

    Its parts are then kept small, so that their rows stay in L2.
    """
    assert problem.target is not None
    sizes = sizes_of(problem)
    group = sizes.heads // sizes.kv_heads
    if sizes.mask_heads > sizes.kv_heads:
        return 1
    most = count_items(problem, False, keys) // (4 * problem.target.sm_count)
    if group <= most:
        return group
    return max(count for count in range(1, _MOST_IN_A_PART + 1) if group % count == 0 and count <= max(most, 1))


def combine(
    problem: Problem,
    ran: Schedule,
    target: Tensor,
    columns: range,
    add: bool,
    lse: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Writes the split lines of `target`, from those columns of their partials."""
    if ran.splits or ran.grid is None:
        (batch, _, heads, _), (_, _, target_heads, dim) = problem.q.shape, target.shape
        ran._replace(grid=ran.grid and (batch * heads // ran.heads_per_item * TILE,)).launch(
            _combine,
            *(*ran.arguments(problem), int(ran.by_rows), columns.start, ran.partials.shape[-1]),
            *(target, *target.stride()[:3], target_heads, dim, int(add), lse, sinks, len(columns)),
            launch_pdl=True,
        )
