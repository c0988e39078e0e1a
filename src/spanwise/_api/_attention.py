"""`attention`, on one device or across a placement's ranks."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from spanwise._api._on_mesh import attention_on_mesh
from spanwise._api._seeds import seed_tensor
from spanwise._api._shards import as_given, handle_of, padded_shards
from spanwise._api._sinks import merge_sinks, route_sinks
from spanwise._core.checks import check_slopes, is_dtensor
from spanwise._core.dtypes import autocast, is_under_autocast, wide_dtype
from spanwise._runtime.eager import is_plain
from spanwise._runtime.tracing import Length, Traced
from spanwise.attention import _checks
from spanwise.attention._ops import attend
from spanwise.attention._options import Options, resolved
from spanwise.attention._problem import Alibi
from spanwise.context_parallel._ops import attend_sharded
from spanwise.context_parallel._placement import Placement
from spanwise.masks._mask import Mask, complete, wrap
from spanwise.masks._plan import Plan
from spanwise.platform._choice import BackendName

_NO_PLAN = Plan(None, 0, 0, 0)  # type: ignore[arg-type]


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
    alibi_slopes: Tensor | None = None,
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
    alibi_slopes: Tensor | None = None,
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
    alibi_slopes: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    placement: Placement | None = None,
    backend: BackendName | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q @ k.T) @ v` over the pairs that `mask` leaves visible. A row that sees no key gives 0.

    q, k and v may be DTensors, sharded over the batch or the heads. The results are then DTensors too.

    Args:
        q: [batch, queries, heads, dim], with any strides.
        k: [batch, keys, kv_heads, dim]; `kv_heads` divides `heads`.
        v: [batch, keys, kv_heads, v_dim].
        mask: None lets every query see every key. A mask on the host is copied to q's device in each call.
        causal: also hide the keys after each query, aligned bottom-right.
        scale: `dim ** -0.5` by default.
        softcap: replaces each scaled score s by `softcap * tanh(s / softcap)`.
        sinks: [heads], one more logit for each head. It takes weight but has no value, and is left out of the LSE.
        alibi_slopes: [heads] or [batch, heads]. After any cap, a score falls by its slope times the distance between
            its query and its key, aligned bottom-right. The slopes get no gradient.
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
    options = (causal, return_lse, scale, softcap, dropout, out_dtype, deterministic, backend)
    if placement is None and seed is None and alibi_slopes is None and (mask is None or isinstance(mask, Mask)):
        plan = _NO_PLAN if mask is None else mask._plan
        if is_plain(q, k, v, sinks, plan.data):
            drops_rows = mask is not None and mask._drops_rows
            return _traced(q, k, v, sinks, plan.data, plan.q_len, plan.k_len, plan.span_count, drops_rows, *options)
    if is_dtensor(q):
        return attention_on_mesh(_attention, q, k, v, sinks, alibi_slopes, mask, seed, placement, dropout, options)
    return _attention(q, k, v, sinks, alibi_slopes, mask, seed, placement, *options)


@Traced
def _traced(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    plan: Tensor | None,
    q_len: Length,
    k_len: Length,
    span_count: Length,
    drops_rows: bool,
    *options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`_attention`, with its mask in the parts that a trace can follow."""
    mask = None if plan is None else wrap(Plan(plan, q_len, k_len, span_count), drops_rows)
    return _attention(q, k, v, sinks, None, mask, None, None, *options)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    alibi_slopes: Tensor | Alibi | None,
    mask: Mask | None,
    seed: int | Tensor | None,
    placement: Placement | None,
    causal: bool,
    return_lse: bool,
    *given_options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    options = Options(*given_options)
    if is_under_autocast(q):
        q, k, v = autocast(q), autocast(k), autocast(v)
    given = q
    if placement is not None:
        shared = {"sinks": sinks, "alibi_slopes": alibi_slopes, "causal": causal}
        q, k, v = padded_shards("attention", placement, mask, options, {"q": q, "k": k, "v": v}, **shared)
    _checks.check_inputs(q, k, v)
    if placement is not None:
        _checks.check_shards(q, k, len(placement._positions), placement.length)
    if mask is not None:
        _checks.check_mask(mask, q, k, None if placement is None else placement.length)
    if seed is not None:
        _checks.check_seed(seed)
    q, options = resolved(options, q)
    out_dtype = options.out_dtype
    own_sinks, sinks_later, options = route_sinks(sinks, q, options, return_lse)
    seed, causal = seed_tensor(seed, q.device) if options.dropout else None, bool(causal)
    slopes, positions = (None, None) if alibi_slopes is None else _alibi_of(alibi_slopes, q)

    if placement is not None:
        bound, is_compiled = handle_of(mask), torch.compiler.is_compiling()
        out, lse = attend_sharded(
            q, k, v, placement._handle, bound, own_sinks, seed, causal, is_compiled, options, sinks_later, slopes
        )
    elif mask is None:
        out, lse = attend(q, k, v, None, own_sinks, seed, 0, options, causal, slopes, positions)
    else:
        plan = complete(mask, causal, q.shape[1], k.shape[1], q.device)._plan
        out, lse = attend(q, k, v, plan.data, own_sinks, seed, plan.span_count, options, False, slopes, positions)
    if sinks_later:
        out = merge_sinks(out, lse, sinks, out_dtype)
    if placement is not None:
        out, lse = as_given(placement, out, lse, given)
    return (out, lse.float()) if return_lse else out


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    mask: Mask | None,
    causal: bool,
    seed: Tensor | None,
    scale: Any,
    softcap: float | None,
    dropout: float,
) -> list[Tensor]:
    """dQ, dK and dV of a call on one device with no sinks, for a caller that has kept its results.

    A `mask` is whole, and on q's device. `causal` is for a call with none.
    """
    scaled, options = resolved(Options(scale, softcap, dropout, q.dtype, False, None), q)
    plan = _NO_PLAN if mask is None else mask._plan
    tensors = (scaled, k, v, plan.data, None, seed, out, lse, dout, None)
    dq, dk, dv, _ = attend.backward.run(*tensors, plan.span_count, options, causal, None, None)
    return [dq if scaled is q else dq * (scale / options.scale), dk, dv]


def _alibi_of(slopes: Tensor | Alibi, q: Tensor) -> Alibi:
    """`compat` makes its own, since each of its ragged requests has its slopes and its alignment."""
    if isinstance(slopes, Alibi):
        return slopes
    check_slopes(slopes, q, q.shape[0], q.shape[2])
    return Alibi(torch.atleast_2d(slopes)[..., None].to(wide_dtype(q.dtype)))
