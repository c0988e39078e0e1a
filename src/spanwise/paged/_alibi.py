"""ALiBi inside the paged kernels."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.pages import global_position
from spanwise._kernels.scores import Scoring, add_bias
from spanwise.paged._job import Job, Task, queries_of, tile_rows
from spanwise.paged._problem import Problem


class Slopes(NamedTuple):
    data: tl.tensor
    is_by_request: tl.tensor
    """0 or 1. It is a float, since Triton compiles anew for an int's value, and its interpreter takes no bool here."""


class PartialSlopes(NamedTuple):
    """The same, for a float32 output, which may be a rank's. Only that kernel divides to find a key's position."""

    data: tl.tensor
    is_by_request: tl.tensor
    is_sharded: tl.tensor


_PARTIAL_FIELDS = tl.constexpr(len(PartialSlopes._fields))


def slopes_of(problem: Problem, out: Tensor) -> Slopes | PartialSlopes | None:
    if problem.slopes is None:
        return None
    slopes = Slopes(problem.slopes, float(problem.slopes.ndim == 2))
    return PartialSlopes(*slopes, float(problem.options.world_size > 1)) if out.dtype == torch.float32 else slopes


@triton.jit
def with_alibi(
    scores: tl.tensor, scoring: Scoring, job: Job, task: Task, offsets: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Takes what `modify` returned, the offsets of its rows in the task's tile, and its keys' local positions."""
    if scoring.alibi is not None:
        request = tl.where(scoring.alibi.is_by_request != 0, task.block.request, 0)
        slopes = scoring.alibi.data + request.to(tl.int64) * job.shape.heads
        if len(scoring.alibi) == _PARTIAL_FIELDS:  # noqa: SIM102
            if scoring.alibi.is_sharded != 0:
                keys = global_position(job.pages, keys)
        distances = queries_of(job, task, offsets).to(tl.float32) - (keys - task.block.first_new).to(tl.float32)
        scores = add_bias(scores, scoring, tl.load(slopes + tile_rows(job, task, offsets).head), distances)
    return scores
