"""Merging attention results over disjoint sets of keys: the public call, its registered op and its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import check_are_tensors, check_sinks
from spanwise._core.dtypes import FLOATS
from spanwise._runtime.transforms import fold, is_differentiating, transformable, unfold


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], *, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Combines partial results into the (out, lse) that one call over all their keys gives.

    Args:
        outs: each [batch, queries, heads, dim], made without sinks. The result has their dtype.
        lses: each [batch, heads, queries]. Where one is -inf, or +inf as FlashMLA and FlashAttention 2 mark a row
            that saw no key, that output row is ignored, whatever it holds.
        sinks: [heads]. Give them to the last merge only; they scale the output and are left out of the LSE.
    """
    _check(outs, lses)
    check_sinks(sinks, outs[0])
    out, lse = _transformable(sinks, *outs, *lses) if is_differentiating() else merge_op(list(outs), list(lses), sinks)
    return out, lse


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise TypeError(f"{name} must be a list of tensors, not {type(parts).__name__}")
        check_are_tensors(**{f"{name}[{i}]": part for i, part in enumerate(parts)})
    if len(outs) != len(lses) or not outs:
        raise ValueError(f"outs has {len(outs)} tensors and lses {len(lses)}; they need the same number, at least 1")
    first = outs[0]
    if first.ndim != 4:
        raise ValueError(f"outs[0] has shape {list(first.shape)}, and must be [batch, queries, heads, dim]")
    lse_shape = (first.shape[0], first.shape[2], first.shape[1])
    for name, parts, shape, layout in (
        ("outs", outs, tuple(first.shape), "like outs[0]"),
        ("lses", lses, lse_shape, "which is [batch, heads, queries]"),
    ):
        for i, part in enumerate(parts):
            if part.shape != shape:
                raise ValueError(f"{name}[{i}] has shape {list(part.shape)}, and needs {list(shape)}, {layout}")
            if part.dtype not in FLOATS or part.dtype != parts[0].dtype:
                raise TypeError(f"{name}[{i}] is {part.dtype}; all of {name} need one floating-point dtype")
            if part.device != first.device:
                raise ValueError(f"{name}[{i}] is on {part.device}, and must be on {first.device} with outs[0]")


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """(weights, LSE) over axis 0, with weights of 0 where every logit is -inf."""
    row_max = logits.amax(0)
    row_max = torch.where(row_max == -torch.inf, 0, row_max)
    weights = (logits - row_max).exp()
    total = weights.sum(0)
    return weights / torch.where(total == 0, 1, total), row_max + total.log()


def _weigh(outs: Sequence[Tensor], lses: Sequence[Tensor], sinks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """(each part's weight in the output, then the sink's if any; each part's weight in the LSE; the LSE)."""
    dtype = torch.float64 if torch.float64 in (outs[0].dtype, lses[0].dtype) else torch.float32
    logits = torch.stack([lse.to(dtype) for lse in lses])
    logits = logits.masked_fill(logits == torch.inf, -torch.inf)
    in_lse, lse = _softmax(logits)
    if sinks is None:
        return in_lse, in_lse, lse
    # An infinite sink takes all the weight, as in MLA on one device.
    sinks = sinks.to(dtype).clamp(max=torch.finfo(dtype).max)
    return _softmax(torch.cat((logits, sinks[:, None].expand_as(lse)[None])))[0], in_lse, lse


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2)[..., None]


def _unless_empty(out: Tensor, lse: Tensor) -> Tensor:
    return torch.where(_by_token(lse.isinf()), 0, out)


@torch.library.custom_op("spanwise::merge", mutates_args=())
def merge_op(outs: list[Tensor], lses: list[Tensor], sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    weights, _, lse = _weigh(outs, lses, sinks)
    total = weights.new_zeros(outs[0].shape)
    for i, out in enumerate(outs):
        total.addcmul_(_unless_empty(out, lses[i]), _by_token(weights[i]))
    return total.to(outs[0].dtype), lse.float().contiguous()


@merge_op.register_fake
def _(outs: list[Tensor], lses: list[Tensor], sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    outs, lses, sinks = inputs
    ctx.save_for_backward(*outs, *lses, sinks)


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
    *parts, sinks = ctx.saved_tensors
    count = len(parts) // 2
    outs, lses = parts[:count], parts[count:]
    weights, in_lse, _ = _weigh(outs, lses, sinks)
    dout = dout.to(weights.dtype)
    dweights = torch.stack([(dout * _unless_empty(outs[i], lses[i])).sum(3).transpose(1, 2) for i in range(count)])
    mean = (weights[:count] * dweights).sum(0)
    dlogits = weights[:count] * (dweights - mean) + torch.where(in_lse == 0, 0, in_lse * dlse)
    douts = [(dout * _by_token(weights[i])).to(outs[i].dtype) for i in range(count)]
    dsinks = None if sinks is None else -(weights[count] * mean).sum((0, 2)).to(sinks.dtype)
    return douts, [dlogits[i].to(lses[i].dtype) for i in range(count)], dsinks


merge_op.register_autograd(_differentiate, setup_context=_save)


@merge_op.register_vmap
def _(info: Any, mapped: Any, outs: list[Tensor], lses: list[Tensor], sinks: Tensor | None) -> Any:
    size = info.batch_size
    outs = [fold(out, axis, 2, size) for out, axis in zip(outs, mapped[0], strict=True)]
    lses = [fold(lse, axis, 1, size) for lse, axis in zip(lses, mapped[1], strict=True)]
    return unfold(merge_op(outs, lses, fold(sinks, mapped[2], 0, size)), (2, 1), size)


def _listed(sinks: Tensor | None, *parts: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
    return list(parts[: len(parts) // 2]), list(parts[len(parts) // 2 :]), sinks


def _differentiate_unlisted(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    douts, dlses, dsinks = _differentiate(ctx, dout, dlse)
    return dsinks, *douts, *dlses


_transformable = transformable(
    lambda *inputs: merge_op(*_listed(*inputs)),
    lambda ctx, inputs, output: _save(ctx, _listed(*inputs), output),
    _differentiate_unlisted,
)
