"""The registered ops `spanwise::sharded_attention`, its backward, and `spanwise::unshard`."""

from typing import Any

import torch
from torch import Tensor

from spanwise._comm.link import is_checking, values_of
from spanwise._runtime import handles
from spanwise._runtime.ops import Differentiable, Op
from spanwise.attention import _ops as local
from spanwise.attention._options import Options, shared_by_ranks
from spanwise.attention._problem import Passes, Problem
from spanwise.context_parallel._ring import Ring
from spanwise.context_parallel._shard import padded
from spanwise.context_parallel._state import State
from spanwise.context_parallel._ulysses import Ulysses

# What these ops send changes with their handles, which a graph that Inductor captured would not notice.
TAGS = (torch.Tag.cudagraph_unsafe,)


def compare_calls(placement: Tensor, call: str, mask: Tensor | None = None, **arguments: Any) -> None:
    """Under `SPANWISE_CHECK=1`, raises on every rank unless all are about to make the same call. `mask` is a handle."""
    if is_checking():
        state: State = handles.resolve(placement)
        state.link.compare(call, state.describe_bound(mask), state.description, **arguments)


def compare_compiled_calls(
    placement: Tensor, call: str, mask: Tensor | None, options: Any, has_sinks: bool, **arguments: Any
) -> None:
    """`compare_calls`, from inside an op. With sinks, the op's `out_dtype` follows each rank's own `return_lse`."""
    facts = shared_by_ranks(options) | ({"out_dtype": None} if has_sinks else {})
    compare_calls(placement, call, mask, **arguments, sinks=has_sinks, **facts)


def state_for(placement: Tensor, q: Tensor) -> State:
    state: State = handles.resolve(placement)
    if not state.link.carries(q.device):
        raise ValueError(f"q is on {q.device}, but the placement's group only moves tensors on {state.link.device}")
    return state


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    placement: Tensor,
    mask: Tensor | None,
    causal: bool,
    seed: Tensor | None,
    options: Options,
    slopes: Tensor | None,
    has_sinks: bool = False,
) -> tuple[Passes, Problem]:
    state = state_for(placement, q)
    link, planned = state.link, state.planned(mask, causal, q.device)
    kernels, problem = local.prepare(q, k, v, planned.mask._plan, seed, options, slopes=slopes)
    if planned.schedule is None or (planned.is_lopsided and q.shape[2] % link.world_size == 0):
        return Ulysses(kernels, link, state.shard(q.device), has_sinks), problem
    return Ring(kernels, state.key_link, planned.schedule, state.spare_sms), problem


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    placement: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    is_compiled: bool,
    options: Options,
    sinks_later: bool = False,
    slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`spanwise::attention` on one rank's tokens. `placement` and `mask` are handles.

    With `sinks_later` the caller merges its sinks into a wide output, where other ranks may be passing theirs.
    """
    has_sinks = sinks_later or sinks is not None
    if is_compiled and is_checking():
        facts = {"q": q, "k": k, "v": v, "causal": causal, "alibi_slopes": values_of(slopes)}
        compare_compiled_calls(placement, "attention", mask, options, has_sinks, **facts)
    return local.run_forward(*_prepare(q, k, v, placement, mask, causal, seed, options, slopes, has_sinks), sinks)


def _backward(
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
    options: Options,
    slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    passes, problem = _prepare(q, k, v, placement, mask, causal, seed, options, slopes)
    return local.run_backward(passes, problem, sinks, out, lse, dout, dlse)


attend_sharded = Differentiable(
    Op("sharded_attention", _forward, local.fake_forward, tags=TAGS),
    Op("sharded_attention_backward", _backward, local.fake_backward, without=["out_dtype"], tags=TAGS),
    inputs=("q", "k", "v", "sinks"),
    handles=("placement", "mask"),
)


def take_shard(x: Tensor, positions: Tensor, dim: int, fill: Any) -> Tensor:
    """Has the same shapes on every rank, whatever its count of tokens."""
    if x.dtype.itemsize == 1 and x.is_floating_point():
        # Not every device can index FP8.
        return take_shard(x.float(), positions, dim, fill).to(x.dtype)
    x = x if x.shape[dim] else padded(x, dim, 1)
    is_padding = (positions < 0).view(-1, *(1,) * (x.ndim - dim - 1))
    return torch.where(is_padding, x.new_full((), fill), x.index_select(dim, positions.clamp(min=0)))


@torch.library.custom_op("spanwise::unshard", mutates_args=(), tags=TAGS)
def unshard_op(x: Tensor, placement: Tensor, positions: Tensor, dim: int, length: int) -> Tensor:
    compare_calls(placement, "unshard", x=x, dim=dim)
    state: State = handles.resolve(placement)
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
