"""ALiBi inside the paged kernels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.pages import global_position
from spanwise._kernels.scores import Scoring, add_bias
from spanwise.paged._job import Job, Task, queries_of, tile_rows


def alibi_arguments(slopes: Tensor, out: Tensor) -> tuple[Any, ...]:
    """(the slopes, whether each request has its own), and one more if the cache may be a rank's.

    That kernel spills, as it divides for each key. A rank's result is float32, which takes a kernel of its own anyway.
    The flags are floats, since Triton compiles anew for an int's value, and its interpreter takes no bool here.
    """
    return slopes, float(slopes.ndim == 2), *[1.0] * (out.dtype == torch.float32)


@triton.jit
def with_alibi(
    scores: tl.tensor, scoring: Scoring, job: Job, task: Task, offsets: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Takes what `modify` returned, the offsets of its rows in the task's tile, and its keys' local positions."""
    if scoring.alibi is not None:
        slopes, is_by_request = scoring.alibi[1], scoring.alibi[2]
        slopes += tl.where(is_by_request != 0, task.block.request, 0).to(tl.int64) * job.shape.heads
        if len(scoring.alibi) > 3:  # noqa: SIM102
            if job.pages.world_size > 1:
                keys = global_position(job.pages, keys)
        distances = queries_of(job, task, offsets).to(tl.float32) - (keys - task.block.first_new).to(tl.float32)
        scores = add_bias(scores, scoring, tl.load(slopes + tile_rows(job, task, offsets).head), distances)
    return scores
