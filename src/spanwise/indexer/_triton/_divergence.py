"""Each row's KL divergence, and its gradient by the scores, from the sums that `_reductions.py` left."""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.softmax import INF, finite_or_zero
from spanwise._runtime.launcher import Launcher

_STEP = tl.constexpr(1024)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["losses", "dscores"])
def divergence_kernel(
    targets: tl.tensor, scores: tl.tensor, counts: tl.tensor, losses: tl.tensor, dscores: tl.tensor, width: tl.int32
) -> None:
    row, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, _STEP)
    targets, scores = targets + row * width + offsets, scores + row * width + offsets
    count, mass, row_max, row_sum = tl.load(counts + row), 0.0, tl.full([], -INF, tl.float32), 0.0
    for first in range(0, count, _STEP):
        exists = offsets < count - first
        weights, logits = tl.load(targets + first, exists, 0.0), tl.load(scores + first, exists, -INF)
        mass, new_max = mass + tl.sum(weights, 0), tl.maximum(row_max, tl.max(logits, 0))
        shift = finite_or_zero(new_max)
        row_max, row_sum = new_max, row_sum * tl.exp(row_max - shift) + tl.sum(tl.exp(logits - shift), 0)
    count, log_sum, terms = tl.where(mass == 0, 0, count), tl.log(row_sum), tl.zeros([_STEP], tl.float32)
    for first in range(0, count if dscores is None else width, _STEP):
        exists = offsets < count - first
        p, logs = tl.load(targets + first, exists, 0.0) / mass, tl.load(scores + first, exists, 0.0) - row_max - log_sum
        terms += tl.where(exists, p * (tl.log(tl.where(p == 0, 1.0, p)) - logs), 0.0)
        if dscores is not None:
            slopes = tl.where(exists, tl.exp(logs) - p, 0.0)
            tl.store(dscores + (row * width + first) + offsets, slopes, offsets < width - first)
    tl.store(losses + row, tl.sum(terms, 0))


_launch = Launcher(divergence_kernel)


def diverge(targets: Tensor, scores: Tensor, counts: Tensor, losses: Tensor, dscores: Tensor | None) -> None:
    sums = (x if x.shape[1] == 1 else x.sum(1) for x in (targets, scores))
    _launch((len(losses),), *sums, counts, losses, dscores, scores.shape[2], num_warps=4)
