"""From the scores' gradients to the indexer's: dQ and the weights' in registers, and a term of dK for each key."""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import Strided, padded_dim, product, with_batch
from spanwise._runtime.launcher import Launcher
from spanwise._selections.lists import Lists
from spanwise._selections.records import add_records, new_records
from spanwise._selections.rows import gather, put
from spanwise.indexer._problem import Gradients
from spanwise.platform._target import Target

_BOOST = tl.constexpr(2.0**14)
"""A score's gradient, and a weight over the row's largest, are at most 1, and can be too small for float16."""


@triton.jit(
    do_not_specialize=["heads", "width"], do_not_specialize_on_alignment=["weights", "dscores", "dlosses", "dweights"]
)
def gradients_kernel(
    q: Strided,
    k: Strided,
    slots: tl.tensor,
    counts: tl.tensor,
    weights: tl.tensor,
    dscores: tl.tensor,
    dlosses: tl.tensor,
    dq: tl.tensor,
    dweights: tl.tensor,
    terms: tl.tensor,
    heads: tl.int32,
    width: tl.int32,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """`terms` is the keys' sums, or else records. Whatever could leave the range of 16 bits is applied in float32."""
    row, own = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)
    count, index, exists = tl.load(counts + row), row * heads + own, own < heads
    queries, by_head = gather(q, row, own, exists, DIM), tl.load(weights + index, exists, 0.0)
    largest, dloss = tl.max(tl.abs(by_head), 0), tl.load(dlosses + row)
    units = (by_head / tl.where(largest == 0, 1.0, largest) * _BOOST).to(queries.dtype)[None, :]
    # For each head, the sum of its active keys times their scores' gradients. Both dQ and the weights' follow from it.
    sums = tl.zeros([padded_dim(DIM), HEADS], tl.float32)
    for first in range(0, count, KEYS):
        at = first + tl.arange(0, KEYS)
        tokens = tl.load(slots + row * width + at, at < count, 0)
        slopes, keys = tl.load(dscores + row * width + at, at < count, 0.0), gather(k, tokens, 0, at < count, DIM)
        is_off = product(keys, queries.T, tl.zeros([KEYS, HEADS], tl.float32)) <= 0
        sums = product(keys.T, tl.where(is_off, 0.0, slopes[:, None] * _BOOST).to(keys.dtype), sums)
        found = product(tl.where(is_off, 0.0, units), queries, tl.zeros(keys.shape, tl.float32))
        starts = terms + (tokens.to(tl.int64) if ADDS else row * width + at) * DIM
        put(starts, found * (slopes * (largest * dloss / _BOOST))[:, None], at < count, DIM, ADDS)
    sums = sums.T * (dloss / _BOOST)
    put(dq + index * DIM, tl.where(count > 0, sums * by_head[:, None], 0.0), exists, DIM)
    tl.store(dweights + index, tl.where(count > 0, tl.sum(sums * queries.to(tl.float32), 1), 0.0), exists)


_launch = Launcher(gradients_kernel)


def _blocks(target: Target, q: Tensor) -> tuple[int, dict[str, int]]:
    """(keys, Triton's options)."""
    heads, dim = padded_dim(q.shape[1]), padded_dim(q.shape[2])
    if target.kind == "interpreter":
        return 128, {}
    if q.itemsize > 2 or dim > 128 or heads > 64:
        return 16, {"num_warps": 8, "num_stages": 1}
    if not (target.is_hopper and dim == 128):
        # ptxas 12.8 can miscompile a wgmma whose buffer serves two swizzles, as it would with narrow heads.
        return 32, {"num_warps": 4, "num_stages": 2}
    # With a third CTA on each SM, L2's atomics set the pace.
    return 64, {"num_warps": 4} | ({"num_stages": 3, "maxnreg": 168} if heads <= 32 else {"num_stages": 5})


def differentiate(
    target: Target, q: Tensor, k: Tensor, lists: Lists, inputs: tuple[Tensor, ...], grads: Gradients, adds: bool
) -> None:
    """`inputs` is a chunk's weights, dscores and dlosses. k is [slots, 1, dim]."""
    (rows, heads, dim), (keys, options) = q.shape, _blocks(target, q)
    terms = grads.k if adds else new_records(lists, 1, 1, dim)
    _launch(
        (rows,),
        *(with_batch(q), with_batch(k), *lists, *(x.contiguous() for x in inputs), grads.q, grads.weights, terms),
        *(heads, lists.slots.shape[2], dim, padded_dim(heads), keys, adds),
        **options,
    )
    if not adds:
        add_records(grads.k, terms, lists, 1)
