"""The registered ops `spanwise::paged_attention` and `spanwise::paged_append`."""

import functools
import importlib
from typing import Any, cast

import torch
from torch import Tensor

from spanwise._core.checks import with_positive_scale
from spanwise._kernels.page_checks import check_reach, check_rows
from spanwise._runtime.device import made_current
from spanwise._runtime.ops import Op
from spanwise._runtime.warn import warn_once
from spanwise.paged import _hopper
from spanwise.paged._checks import is_aligned
from spanwise.paged._problem import FP8_LABELS, Backend, Options, Problem, Written
from spanwise.platform._choice import (
    BackendName,
    Needs,
    choose,
    portable_heads_refusal,
    refusal,
    register,
    serve,
    target_for,
)

register(
    "paged",
    {"hopper": _hopper.refusal, "triton": portable_heads_refusal},
    lambda device, dtype, dim: Needs("paged", device, dtype, dim, dim),
)


@functools.cache
def _load(backend: BackendName) -> Backend:
    name = "_torch" if backend == "torch" else f"_{backend}._passes"
    return cast(Backend, importlib.import_module(f"spanwise.paged.{name}"))


def as_bytes(k_cache: Any, v_cache: Any) -> tuple[Any, Any]:
    """The back ends take FP8 caches as uint8, since not every GPU's Triton has e4m3. A bad pair is left as it is."""
    if not all(isinstance(x, Tensor) and x.dtype in FP8_LABELS for x in (k_cache, v_cache)):
        return k_cache, v_cache
    k_cache, v_cache = (x if x.dtype == torch.uint8 else x.view(torch.uint8) for x in (k_cache, v_cache))
    return k_cache, v_cache


def _needs(dtype: torch.dtype, k_cache: Tensor, v_cache: Tensor) -> Needs:
    features = ("fp8",) * (k_cache.itemsize == 1)
    features += () if is_aligned(k_cache) and is_aligned(v_cache) else ("unaligned cache",)
    return Needs("paged", k_cache.device, dtype, int(k_cache.shape[3]), int(v_cache.shape[3]), features)


def _warn_if_slower(needs: Needs) -> None:
    if refusal("hopper", needs._replace(features=needs.features[:-1])) is None:
        warn_once(
            "spanwise is using its slower 'triton' back end for paged attention, as the heads of the caches' tokens "
            "are not each in one piece at a multiple of 16 bytes. Lay the caches out so, or name backend='triton'"
        )


def _new_out(q: Tensor, v_cache: Tensor, options: Options) -> Tensor:
    return q.new_empty(*q.shape[:-1], v_cache.shape[3], dtype=options.out_dtype)


def _new_lse(q: Tensor) -> Tensor:
    *batch, tokens, heads, _ = q.shape
    return q.new_empty(*batch, heads, tokens, dtype=torch.float32)


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None,
    draft_mask: Tensor | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    options: Options,
    slopes: Tensor | None,
    into: Tensor | None = None,
) -> tuple[Any, Tensor]:
    """(out, lse) over the keys that this rank holds. The output is None if it could go straight `into` a tensor."""
    check_reach("block_table", block_table, k_cache.shape[1])
    check_rows(q)
    needs = _needs(q.dtype, k_cache, v_cache)
    target = target_for(choose(needs, options.backend), q.device)
    if options.backend is None and "unaligned cache" in needs.features:
        _warn_if_slower(needs)
    out = into if into is not None and into.is_contiguous() else _new_out(q, v_cache, options)
    lse = _new_lse(q)
    if q.numel():
        sinks = None if sinks is None else sinks.float().contiguous()
        slopes = None if slopes is None else slopes.float().contiguous()
        # A copy between two launches that run side by side would order neither, so all are made here.
        cu_seqlens_q, draft_mask = (None if x is None else x.contiguous() for x in (cu_seqlens_q, draft_mask))
        keys = (*as_bytes(k_cache, v_cache), block_table.contiguous(), lengths.contiguous(), cu_seqlens_q, draft_mask)
        q, scale = with_positive_scale(q, options.scale)
        problem = Problem(q, *keys, sinks, k_scale, v_scale, options._replace(scale=scale), target, slopes)
        with made_current(q.device):
            serve(needs, options.backend, lambda name: _load(name).attend(problem, out, lse))
    return None if out is into else out, lse


def _attend_anew(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None,
    draft_mask: Tensor | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    options: Options,
    slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    keys = (k_cache, v_cache, block_table, lengths, cu_seqlens_q, draft_mask)
    return attend(q, *keys, sinks, k_scale, v_scale, options, slopes)


attend_op = Op(
    "paged_attention", _attend_anew, lambda q, v_cache, options, **others: (_new_out(q, v_cache, options), _new_lse(q))
)


def append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_factor: float,
    v_factor: float,
    backend: str | None,
) -> None:
    needs = _needs(torch.float64 if v.dtype == torch.float64 else k.dtype, k_cache, v_cache)
    target = target_for(choose(needs, backend), k.device)
    if k.numel():
        k_cache, v_cache = as_bytes(k_cache, v_cache)
        keys, values = Written(k_cache, k, k_scale, k_factor), Written(v_cache, v, v_scale, v_factor)
        with made_current(k.device):
            serve(needs, backend, lambda name: _load(name).append(keys, values, slots, target))


append_op = torch.library.custom_op("spanwise::paged_append", append, mutates_args=["k_cache", "v_cache"])
