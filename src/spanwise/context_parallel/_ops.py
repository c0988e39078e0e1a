"""The registered ops `spanwise::sharded_attention`, its backward, and `spanwise::unshard`."""

from typing import Any

import torch
from torch import Tensor

from spanwise.attention import _ops as local
from spanwise.attention._checks import check_no_tangent
from spanwise.attention._problem import Passes, Problem
from spanwise.context_parallel._by_heads import ByHeads
from spanwise.context_parallel._by_keys import ByKeys
from spanwise.context_parallel._link import is_checking
from spanwise.context_parallel._state import State
from spanwise.platform import _tickets

# What these ops send changes with their tickets, which a graph that Inductor captured would not notice.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def compare_calls(placement: Tensor, call: str, mask: Tensor | None = None, **arguments: Any) -> None:
    """Under `SPANWISE_CHECK=1`, raises on every rank unless all are about to make the same call. `mask` is a ticket."""
    if is_checking():
        state: State = _tickets.redeem(placement)
        state.link.compare(call, state.describe_bound(mask), state.description, **arguments)


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    placement: Tensor,
    mask: Tensor | None,
    causal: bool,
    *options: Any,
    has_sinks: bool = False,
) -> tuple[Passes, Problem]:
    state: State = _tickets.redeem(placement)
    link = state.link
    if not link.carries(q.device):
        raise ValueError(f"q is on {q.device}, but the placement's group only moves tensors on {link.device}")
    planned = state.planned(mask, causal, q.device)
    kernels, problem = local.prepare(q, k, v, planned.mask._plan, *options)
    if planned.schedule is None or (planned.is_lopsided and q.shape[2] % link.world_size == 0):
        return ByHeads(kernels, link, state.shard(q.device), has_sinks), problem
    return ByKeys(kernels, state.key_link, planned.schedule, state.spare_sms), problem


@torch.library.custom_op("spanwise::sharded_attention", mutates_args=(), tags=_TAGS)
def sharded_attention_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    placement: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    is_compiled: bool,
    scale: float,
    softcap: float | None,
    dropout: float,
    out_dtype: torch.dtype,
    deterministic: bool,
    backend: str | None,
    sinks_later: bool = False,
) -> tuple[Tensor, Tensor]:
    """`spanwise::attention` on one rank's tokens. `placement` and `mask` are tickets.

    With `sinks_later` the caller merges its sinks into a wide output, where other ranks may be passing theirs.
    """
    has_sinks = sinks_later or sinks is not None
    if is_compiled:
        facts = {"causal": causal, "scale": scale, "softcap": softcap, "dropout": dropout, "sinks": has_sinks}
        compare_calls(placement, "attention", mask, q=q, k=k, v=v, **facts, out_dtype=None if has_sinks else out_dtype)
    options = (seed, scale, softcap, dropout, deterministic, backend)
    passes, problem = _prepare(q, k, v, placement, mask, causal, *options, has_sinks=has_sinks)
    return local.run_forward(passes, problem, sinks, out_dtype)


@torch.library.custom_op("spanwise::sharded_attention_backward", mutates_args=(), tags=_TAGS)
def sharded_attention_backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    placement: Tensor,
    sinks: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None,
    dropout: float,
    deterministic: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    passes, problem = _prepare(q, k, v, placement, mask, causal, seed, scale, softcap, dropout, deterministic, backend)
    return local.run_backward(passes, problem, sinks, out, lse, dout, dlse)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, placement, mask, sinks, seed, causal, _, scale, softcap, dropout, _, deterministic, backend, _ = inputs
    ctx.save_for_backward(q, k, v, sinks, seed, *output)
    # Not among the saved tensors, as a hook may swap those for copies, which keep nothing alive.
    ctx.tickets = (placement, mask)
    ctx.options = (causal, scale, softcap, dropout, deterministic, backend)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    (q, k, v, sinks, seed, out, lse), (placement, mask) = ctx.saved_tensors, ctx.tickets
    check_no_tangent(dout, dlse)
    dout = torch.zeros_like(out) if dout is None else dout
    tensors = (q, k, v, placement, sinks, mask, seed, out, lse, dout, dlse)
    dq, dk, dv, dsinks = sharded_attention_backward_op(*tensors, *ctx.options)
    return dq, dk, dv, None, None, None if sinks is None else dsinks, *(None,) * 10


sharded_attention_op.register_fake(local.fake_forward)
sharded_attention_op.register_autograd(_differentiate, setup_context=_save)
sharded_attention_backward_op.register_fake(local.fake_backward)
sharded_attention_backward_op.register_autograd(local.refuse_second_derivative)


def take_shard(x: Tensor, positions: Tensor, dim: int, fill: Any) -> Tensor:
    """Has the same shapes on every rank, whatever its count of tokens."""
    is_padding = (positions < 0).view(-1, *(1,) * (x.ndim - dim - 1))
    return torch.where(is_padding, x.new_full((), fill), x.index_select(dim, positions.clamp(min=0)))


@torch.library.custom_op("spanwise::unshard", mutates_args=(), tags=_TAGS)
def unshard_op(x: Tensor, placement: Tensor, positions: Tensor, dim: int, length: int) -> Tensor:
    compare_calls(placement, "unshard", x=x, dim=dim)
    state: State = _tickets.redeem(placement)
    whole = _allocate_whole(x, placement, positions, dim, length)
    if whole.numel():
        link = state.link
        # As bytes, since not every group moves every dtype.
        rows = x.movedim(dim, 0).clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        rows = link.gather(rows if link.carries(x.device) else rows.to(link.device)).to(x.device)
        rows = rows.view(link.world_size * x.shape[dim], -1).index_select(0, state.shard(x.device).slots)
        target = whole.movedim(dim, 0)
        target.copy_(rows.flatten().view(x.dtype).view(target.shape))
    return whole


@unshard_op.register_fake
def _allocate_whole(x: Tensor, placement: Tensor, positions: Tensor, dim: int, length: int) -> Tensor:
    return x.new_empty(*x.shape[:dim], length, *x.shape[dim + 1 :])


def _save_positions(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, positions, ctx.dim, _ = inputs
    ctx.save_for_backward(positions)


def _take_own(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return take_shard(grad, ctx.saved_tensors[0], ctx.dim, 0), None, None, None, None


unshard_op.register_autograd(_take_own, setup_context=_save_positions)
