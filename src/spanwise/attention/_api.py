"""The public call: it checks its arguments, and hands tensors and numbers to the registered op."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from spanwise.attention import _checks
from spanwise.attention._merge import merge
from spanwise.attention._ops import attend, wide_dtype
from spanwise.context_parallel._ops import compare_calls, sharded_attention_op
from spanwise.context_parallel._placement import Placement
from spanwise.context_parallel._state import unbound
from spanwise.masks._mask import Mask, complete
from spanwise.platform._choice import BackendName
from spanwise.platform._direct import is_plain
from spanwise.platform._recording import Replayed

_LEAST_FLOAT32, _WIDEST_CAP = 2.0**-126, 2.0**60


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: Literal[False] = False,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    placement: Placement | None = None,
    backend: BackendName | None = None,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: Literal[True],
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    placement: Placement | None = None,
    backend: BackendName | None = None,
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    placement: Placement | None = None,
    backend: BackendName | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q @ k.T) @ v` over the pairs that `mask` leaves visible. A row that sees no key gives 0.

    Args:
        q: [batch, queries, heads, dim], with any strides.
        k: [batch, keys, kv_heads, dim]; `kv_heads` divides `heads`.
        v: [batch, keys, kv_heads, v_dim].
        mask: None lets every query see every key. A mask on the host is copied to q's device in each call.
        causal: also hide the keys after each query, aligned bottom-right.
        scale: `dim ** -0.5` by default.
        softcap: replaces each scaled score s by `softcap * tanh(s / softcap)`.
        sinks: [heads], one more logit for each head. It takes weight but has no value, and is left out of the LSE.
        dropout: the probability of dropping a weight.
        seed: decides which weights drop, alike on every back end. By default it is drawn from torch's generator.
        return_lse: also return the log of each row's sum of exponentials: float32 [batch, heads, queries].
        out_dtype: q's dtype by default; float32 for a partial result that `merge` will combine.
        deterministic: make the gradients bitwise repeatable, as `torch.use_deterministic_algorithms` also does.
        placement: attend across its ranks, which all make this call. q, k, v and the results are this rank's shards,
            and `mask` is the global one, bound to the placement.
        backend: "hopper", "triton" or "torch"; by default the fastest that can serve the call.

    Returns:
        The output, [batch, queries, heads, v_dim], or (output, lse).
    """
    options = (causal, scale, softcap, dropout, return_lse, out_dtype, deterministic, backend)
    if placement is None and seed is None and (mask is None or isinstance(mask, Mask)):
        plan = None if mask is None else mask._plan
        tensors = (q, k, v, sinks, None if plan is None else plan.data)
        if is_plain(*tensors):
            return _replayed(tensors, (plan and (plan.q_len, plan.k_len, plan.span_count), *options), mask)
    return _attention(q, k, v, sinks, *options, mask, seed, placement)


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, sinks: Any, plan: Any, plan_sizes: Any, *rest: Any) -> Any:
    """The mask brings its own plan. That is passed apart only so that a replay knows of it."""
    return _attention(q, k, v, sinks, *rest)


_replayed = Replayed[Tensor | tuple[Tensor, Tensor]](_plain_attention)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    return_lse: bool,
    out_dtype: torch.dtype | None,
    deterministic: bool,
    backend: BackendName | None,
    mask: Mask | None,
    seed: int | Tensor | None = None,
    placement: Placement | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    if _checks.is_under_autocast(q):
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    given = q
    if placement is not None:
        if not isinstance(placement, Placement):
            raise TypeError(f"placement must be a Placement, as sw.place returns, not {type(placement).__name__}")
        q, k, v = (placement._padded(x, 1) for x in (q, k, v))
        if not torch.compiler.is_compiling():
            # Before the other checks, so that a rank which fails one does not leave the rest waiting.
            facts = {"causal": causal, "scale": scale, "softcap": softcap, "dropout": dropout, "out_dtype": out_dtype}
            _compare_calls(placement, mask, q=q, k=k, v=v, sinks=sinks, **facts)
    _checks.check_are_tensors(q=q, k=k, v=v)
    _checks.check_inputs(q, k, v)
    if placement is not None:
        _checks.check_shards(q, k, len(placement._positions), placement.length)
    _checks.check_mask(mask, q, k, None if placement is None else placement.length)
    _checks.check_sinks(sinks, q)
    _checks.check_options(q, scale, softcap, dropout, seed, out_dtype, backend)

    q, scale = with_positive_scale(q, scale)
    out_dtype = out_dtype or q.dtype
    # The op's LSE includes its sinks. A merge adds them instead where the plain LSE is needed: by the caller, or by
    # the backward of a wider output, which finds the empty rows by it.
    sinks_later = sinks is not None and (return_lse or out_dtype != q.dtype)
    tensors = (
        None if sinks is None or sinks_later else sinks.to(wide_dtype(q.dtype)),
        _seed_tensor(seed, q.device) if dropout else None,
    )
    options = (
        scale,
        _cap_in_range(softcap, q.dtype),
        float(dropout),
        wide_dtype(q.dtype) if sinks_later else out_dtype,
        bool(deterministic) or torch.are_deterministic_algorithms_enabled(),
        backend,
    )
    if placement is None and mask is None:
        out, lse = attend(q, k, v, None, *tensors, 0, *options, bool(causal))
    elif placement is None:
        plan = complete(mask, bool(causal), q.shape[1], k.shape[1], q.device)._plan
        out, lse = attend(q, k, v, plan.data, *tensors, plan.span_count, *options, False)
    else:
        if mask is not None and mask._ticket is None:
            raise unbound()
        tickets = (placement._ticket, None if mask is None else mask._ticket)
        out, lse = sharded_attention_op(
            q, k, v, *tickets, *tensors, bool(causal), torch.compiler.is_compiling(), *options, sinks_later
        )
    if sinks_later:
        out = merge([out], [lse], sinks=sinks)[0].to(out_dtype)
    if placement is not None and out.shape[1] != given.shape[1]:
        out, lse = out[:, : given.shape[1]], lse[:, :, : given.shape[1]]
    return (out, lse.float()) if return_lse else out


def with_positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The kernels scale a row's largest score, and a hidden -inf, which holds for a positive scale only."""
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else float(scale)
    if abs(scale) < _LEAST_FLOAT32:
        return q * scale, 1.0
    return (q, scale) if scale > 0 else (-q, -scale)


def _cap_in_range(softcap: float | None, dtype: torch.dtype) -> float | None:
    """One that float32 can divide by. In float32 no larger cap changes a score, and no smaller one a weight."""
    if softcap is None or dtype == torch.float64:
        return softcap and float(softcap)
    return None if softcap > _WIDEST_CAP else max(float(softcap), 1 / _WIDEST_CAP)


def _compare_calls(placement: Placement, mask: Any, **arguments: Any) -> None:
    backward = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments.values())
    ticket = getattr(mask, "_ticket", None)
    compare_calls(placement._ticket, "attention", ticket, masked=mask is not None, backward=backward, **arguments)


def _autocast(x: Tensor) -> Tensor:
    dtype = _checks.autocast_dtype(x)
    return x if dtype is None else x.to(dtype)


def _seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    """On the device, so that a captured graph draws a new seed in each replay, and checkpointing the same one."""
    if seed is None:
        return torch.randint(2**62, (), device=device)
    if isinstance(seed, Tensor):
        return seed.to(device, torch.int64).reshape(())
    return torch.full((), int(seed) - 2**64 if seed >= 2**63 else seed, dtype=torch.int64, device=device)
