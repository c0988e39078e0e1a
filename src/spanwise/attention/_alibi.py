"""ALiBi (Press et al., 2021) inside the kernels. They read a slope for each row, and every position."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.scores import Scoring, add_bias, scoring_of
from spanwise.attention._problem import Problem, alibi_terms
from spanwise.attention._sizes import Sizes, table_offset
from spanwise.masks._plan_reader import TILE


class Tables(NamedTuple):
    """`alibi_terms`, padded to whole tiles. They are float32, which holds every position exactly."""

    slopes: tl.tensor
    rows: tl.tensor
    keys: tl.tensor


def _in_whole_tiles(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % TILE.value)).contiguous()


def scoring_for(problem: Problem) -> Scoring:
    terms = alibi_terms(problem)
    tables = None if terms is None else Tables(*map(_in_whole_tiles, terms))
    return scoring_of(problem.options, tables)


@triton.jit
def with_alibi(
    scores: tl.tensor, scoring: Scoring, sizes: Sizes, batch_head: tl.tensor, rows: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Takes what `modify` returned, and its indices, which broadcast. A row of -1 gets any bias."""
    if scoring.alibi is not None:
        tables, rows = scoring.alibi, tl.maximum(rows, 0)
        distances = tl.load(tables.rows + rows) - tl.load(tables.keys + keys)
        slopes = tl.load(tables.slopes + table_offset(batch_head, sizes.q_len) + rows)
        scores = add_bias(scores, scoring, slopes, distances)
    return scores
