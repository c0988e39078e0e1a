"""Each row's KL divergence, and its gradient by the scores, from the sums that `_reductions.py` left."""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.softmax import INF, finite_or_zero
from spanwise._runtime.launcher import Launcher

_STEP = tl.constexpr(2048)


@triton.jit
def _sum_blocks(at: tl.tensor, blocks: tl.tensor, width: tl.tensor, exists: tl.tensor) -> tl.tensor:
    total = tl.load(at, exists, 0.0)
    for _ in range(1, blocks):
        at += width
        total += tl.load(at, exists, 0.0)
    return total


@triton.jit(
    do_not_specialize=["target_blocks", "score_blocks", "width"], do_not_specialize_on_alignment=["losses", "dscores"]
)
def divergence_kernel(
    targets: tl.tensor,
    scores: tl.tensor,
    counts: tl.tensor,
    losses: tl.tensor,
    dscores: tl.tensor,
    target_blocks: tl.int32,
    score_blocks: tl.int32,
    width: tl.int32,
) -> None:
    row, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, _STEP)
    targets += row * target_blocks * width
    scores += row * score_blocks * width
    count, mass, row_max, row_sum = tl.load(counts + row), 0.0, tl.full([], -INF, tl.float32), 0.0
    for first in range(0, count, _STEP):
        at = first + offsets
        mass += tl.sum(_sum_blocks(targets + at, target_blocks, width, at < count), 0)
        logits = tl.where(at < count, _sum_blocks(scores + at, score_blocks, width, at < count), -INF)
        new_max = tl.maximum(row_max, tl.max(logits, 0))
        shift = finite_or_zero(new_max)
        row_max, row_sum = new_max, row_sum * tl.exp(row_max - shift) + tl.sum(tl.exp(logits - shift), 0)
    count, loss = tl.where(mass == 0, 0, count), 0.0
    for first in range(0, count if dscores is None else width, _STEP):
        at = first + offsets
        p = tl.div_rn(_sum_blocks(targets + at, target_blocks, width, at < count), mass)
        logs = _sum_blocks(scores + at, score_blocks, width, at < count) - row_max - tl.log(row_sum)
        loss += tl.sum(tl.where(at < count, p * (tl.log(tl.where(p == 0, 1.0, p)) - logs), 0.0), 0)
        if dscores is not None:
            tl.store(dscores + row * width + at, tl.where(at < count, tl.exp(logs) - p, 0.0), at < width)
    tl.store(losses + row, loss)


_launch = Launcher(divergence_kernel)


def diverge(targets: Tensor, scores: Tensor, counts: Tensor, losses: Tensor, dscores: Tensor | None) -> None:
    _launch((len(losses),), targets, scores, counts, losses, dscores, targets.shape[1], *scores.shape[1:], num_warps=8)
