"""The all-to-all of small tensors, and the merge of partial attention results that rides on it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spanwise._comm.group import Ranks, compare_calls, link_for, needs_gradient, ranks_of
from spanwise._comm.link import Link, as_bytes
from spanwise._core.checks import check_layout, check_on_one_device
from spanwise._core.dtypes import FLOATS
from spanwise._runtime.transforms import check_no_tangent
from spanwise.attention import merge
from spanwise.collectives._fifo._protocol import WIDEST
from spanwise.collectives._peers import take_path
from spanwise.collectives._workspace import Workspace
from spanwise.platform._choice import BackendName, Needs, check_backend
from spanwise.platform._target import Target


def exchange(*tensors: Tensor, group: Any, backend: BackendName | None = None) -> tuple[Tensor, ...]:
    """An all-to-all along the last axis but one: rank r's `out[..., p, :]` is rank p's `in[..., r, :]`, bit for bit.

    Args:
        tensors: each [..., ranks, n], of any dtype. They travel in one message.
        group: a process group, a 1-D `DeviceMesh`, or None for one rank.
        backend: "triton" for kernels over peer memory, or "torch" for `torch.distributed`. All ranks name the same.
    """
    check_backend(backend, "collectives")
    ranks, named = ranks_of(group), {f"tensors[{index}]": x for index, x in enumerate(tensors)}
    if not tensors:
        raise ValueError("exchange needs at least one tensor")
    check_on_one_device(**named)
    for name, x in named.items():
        if x.ndim < 2 or x.shape[-2] != ranks.size:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, and must be [..., {ranks.size}, n]: a row for each rank"
            )
    compare_calls(ranks, "exchange", "tensors[0]", tensors[0], lambda: {"backward": needs_gradient(*tensors)})
    return tuple(exchange_op(list(tensors), ranks.name, backend))


def merge_across(
    out: Tensor, lse: Tensor, group: Any, *, sinks: Tensor | None = None, backend: BackendName | None = None
) -> tuple[Tensor, Tensor]:
    """Merges the ranks' partial results over their own keys. Rank r gets the r-th block of the heads.

    Args:
        out: [batch, tokens, all heads, dim], made without sinks. The result has its dtype.
        lse: [batch, all heads, tokens]. Where it is -inf or +inf, this rank saw no key.
        sinks: [this rank's heads].
        backend: as in `exchange`.
    """
    check_backend(backend, "collectives")
    ranks = ranks_of(group)
    check_on_one_device(out=out, lse=lse, **({} if sinks is None else {"sinks": sinks}))
    check_layout("out", out, FLOATS, batch=None, tokens=None, heads=None, dim=None)
    batch, tokens, heads, _ = out.shape
    check_layout("lse", lse, FLOATS, batch=batch, heads=heads, tokens=tokens)
    if heads % ranks.size:
        raise ValueError(f"out has {heads} heads, which the group's {ranks.size} ranks do not divide")
    if sinks is not None:
        check_layout("sinks", sinks, FLOATS, own_heads=heads // ranks.size)
    compare_calls(ranks, "merge_across", "out", out, lambda: {"backward": needs_gradient(out, lse)})
    return _merge_heads(out, lse, ranks, sinks, backend)


def _merge_heads(
    out: Tensor, lse: Tensor, ranks: Ranks, sinks: Tensor | None, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    # The fused kernel keeps none of the partial results, which a backward needs.
    if needs_gradient(out, lse, sinks):
        return _exchange_then_merge(out, lse, sinks, ranks.name, ranks.size, backend)
    return merge_across_op(out, lse, sinks, ranks.name, ranks.size, backend)


def _exchange_then_merge(
    out: Tensor, lse: Tensor, sinks: Tensor | None, group: str, size: int, backend: str | None
) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, dim = out.shape
    own = heads // size
    parts = [out.reshape(batch, tokens, size, own * dim), lse.reshape(batch, size, own * tokens)]
    outs, lses = exchange_op(parts, group, backend)
    return merge(outs.unflatten(3, (own, dim)).unbind(2), lses.unflatten(2, (own, tokens)).unbind(1), sinks=sinks)


def _gather_heads(x: Tensor, ranks: Ranks) -> Tensor:
    """[batch, tokens, heads, dim] from every rank, with their heads side by side."""
    batch, tokens, heads, dim = x.shape
    (gathered,) = exchange_op([x.flatten(2)[:, :, None].expand(-1, -1, ranks.size, -1)], ranks.name, None)
    return gathered.view(batch, tokens, ranks.size * heads, dim)


def attend_across(
    q: Tensor, sinks: Tensor | None, ranks: Ranks, attend: Callable[[Tensor], Sequence[Tensor]]
) -> tuple[Tensor, Tensor]:
    """Gathers q, attends with all the heads to this rank's tokens, and merges each head's partials on its own rank.

    `attend` returns a float32 output and its LSE. A ragged q has no batch axis, and then neither have they.
    """
    if q.ndim == 4:
        out, lse = attend(_gather_heads(q, ranks))[:2]
        return _merge_heads(out, lse, ranks, sinks)
    out, lse = attend(_gather_heads(q[None], ranks)[0])[:2]
    out, lse = _merge_heads(out[None], lse[None], ranks, sinks)
    return out[0], lse[0]


@torch.library.custom_op("spanwise::exchange", mutates_args=())
def exchange_op(tensors: list[Tensor], group: str, backend: str | None) -> list[Tensor]:
    link = link_for(group, "tensors[0]", tensors[0])
    link.compare("exchange", backend=backend, **{f"tensors[{index}]": x for index, x in enumerate(tensors)})

    def with_kernels(target: Target, workspace: Workspace | None) -> list[Tensor]:
        from spanwise.collectives._fifo._triton import launch

        return launch(target, workspace, tensors) if workspace else _all_to_all(link, tensors)

    widest = max(x.shape[-1] * x.itemsize for x in tensors)
    objection = f"a last axis has {widest:,} bytes, and it takes {WIDEST:,}" if widest > WIDEST else None
    needs = Needs("collectives", tensors[0].device)
    return take_path(link, "fifo", needs, backend, objection, with_kernels, lambda: _all_to_all(link, tensors))


def _all_to_all(link: Link, tensors: list[Tensor]) -> list[Tensor]:
    results = [x.new_empty(x.shape) for x in tensors]
    filled = [result for result in results if result.numel()]
    if filled:
        by_rank = (x.movedim(-2, 0).contiguous() for x in tensors if x.numel())
        parts = [as_bytes(x).flatten(1) for x in by_rank]
        outgoing, each = torch.cat(parts, 1), [1] * link.world_size
        incoming = link.start(outgoing, torch.empty_like(outgoing), each, each).finish()
        for result, part in zip(filled, incoming.split([part.shape[1] for part in parts], 1), strict=True):
            target = as_bytes(result).movedim(-2, 0)
            target.copy_(part.view(target.shape))
    return results


@exchange_op.register_fake
def _(tensors: list[Tensor], group: str, backend: str | None) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.route = inputs[1:]


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[list[Tensor | None], None, None]:
    """An exchange undoes itself. Which gradients travel depends on the dtypes alone, so all ranks agree."""
    check_no_tangent(*grads)
    travels = [grad is not None and (grad.is_floating_point() or grad.is_complex()) for grad in grads]
    returned = iter(exchange_op([grad for grad, goes in zip(grads, travels, strict=True) if goes], *ctx.route))
    return [next(returned) if goes else None for goes in travels], None, None


exchange_op.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("spanwise::merge_across", mutates_args=())
def merge_across_op(
    out: Tensor, lse: Tensor, sinks: Tensor | None, group: str, size: int, backend: str | None
) -> tuple[Tensor, Tensor]:
    """It has no gradient."""

    def in_two_steps() -> tuple[Tensor, Tensor]:
        return _exchange_then_merge(out, lse, sinks, group, size, backend)

    def with_kernels(target: Target, workspace: Workspace | None) -> tuple[Tensor, Tensor]:
        from spanwise.collectives._fifo._merge import launch

        assert workspace is not None
        return launch(target, workspace, out, lse, sinks)

    if size == 1 or not 0 < out.numel() < 2**31 or torch.float64 in (out.dtype, lse.dtype):
        return in_two_steps()
    link, needs = link_for(group, "out", out), Needs("collectives", out.device, out.dtype)
    link.compare("merge_across", backend=backend, out=out, lse=lse)
    return take_path(link, "fifo", needs, backend, None, with_kernels, in_two_steps)


@merge_across_op.register_fake
def _(out: Tensor, lse: Tensor, sinks: Tensor | None, group: str, size: int, backend: str | None) -> tuple[Tensor, ...]:
    batch, tokens, heads, dim = out.shape
    merged_lse = lse.new_empty(batch, heads // size, tokens, dtype=torch.float32)
    return out.new_empty(batch, tokens, heads // size, dim), merged_lse
