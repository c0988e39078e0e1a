"""The matmuls across ranks on `torch.distributed`. A rank multiplies its own rows while the rest travel."""

import torch
from torch import Tensor

from spanwise._comm.link import Link
from spanwise._core.dtypes import wide_dtype
from spanwise.collectives._product import Weights, multiply


def gather(
    link: Link, x: Tensor, x_scale: Tensor | None, weights: Weights, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    rows = link.start_gather(x)
    scales = None if x_scale is None else link.start_gather(x_scale)
    out = x.new_empty(link.world_size * len(x), weights.w.shape[1], dtype=out_dtype)
    start, stop = link.rank * len(x), (link.rank + 1) * len(x)
    multiply(x, x_scale, weights, out[start:stop])
    gathered, gathered_scales = rows.finish(), None if scales is None else scales.finish()
    for others in (slice(start), slice(stop, None)):
        multiply(gathered[others], None if gathered_scales is None else gathered_scales[others], weights, out[others])
    return out, gathered


def scatter(
    link: Link, x: Tensor, x_scale: Tensor | None, weights: Weights, out_dtype: torch.dtype, addend: Tensor | None
) -> Tensor:
    rows, bias, weights = len(x) // link.world_size, weights.bias, weights._replace(bias=None)
    partials = x.new_empty(len(x), weights.w.shape[1], dtype=wide_dtype(x.dtype))
    start, stop = link.rank * rows, (link.rank + 1) * rows
    outgoing, own = partials.split([len(x) - rows, rows])

    def fill(block: slice, out: Tensor) -> None:
        multiply(x[block], None if x_scale is None else x_scale[block], weights, out)
        if addend is not None:
            out.add_(addend[block])

    fill(slice(start), outgoing[:start])
    fill(slice(stop, None), outgoing[start:])
    counts = [rows * (peer != link.rank) for peer in range(link.world_size)]
    transfer = link.start(outgoing, torch.empty_like(outgoing), counts, counts)
    fill(slice(start, stop), own)
    total = transfer.finish().view(link.world_size - 1, *own.shape).sum(0).add_(own)
    return (total if bias is None else total.add_(bias)).to(out_dtype)
