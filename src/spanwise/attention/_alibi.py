"""ALiBi (Press et al., 2021) inside the kernels. They read a slope for each row, and every position."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.scores import Scoring, add_bias, scoring_of
from spanwise.attention._problem import Problem, alibi_terms
from spanwise.attention._sizes import Sizes
from spanwise.masks._plan_reader import TILE, tile_count


def _in_whole_tiles(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % TILE.value)).contiguous()


def scoring_for(problem: Problem) -> Scoring:
    """With ALiBi, its tables are `alibi_terms` in float32, which holds every position exactly."""
    tables = None if problem.alibi is None else tuple(map(_in_whole_tiles, alibi_terms(problem)))
    return scoring_of(problem.options, tables)


@triton.jit
def first_slope(sizes: Sizes, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (batch.to(tl.int64) * sizes.heads + head) * (tile_count(sizes.q_len) * TILE)


@triton.jit
def with_alibi(scores: tl.tensor, scoring: Scoring, first: tl.tensor, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Takes what `modify` returned, the `first_slope` of its head, and its indices. A row of -1 gets any bias."""
    if scoring.alibi is not None:
        _, slopes, row_positions, key_positions = scoring.alibi
        rows = tl.maximum(rows, 0)
        distances = tl.load(row_positions + rows) - tl.load(key_positions + keys)
        scores = add_bias(scores, scoring, tl.load(slopes + first + rows), distances)
    return scores
