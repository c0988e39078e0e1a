"""The registered ops `spanwise::mla_decode`, `mla_sparse`, `mla_append`, `mla_quantize` and `mla_dequantize`."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from spanwise._kernels.cache_calls import given
from spanwise._kernels.page_checks import check_reach, check_rows
from spanwise._kernels.sharding import Sharding
from spanwise._runtime.device import made_current
from spanwise._runtime.warn import warn_once
from spanwise.mla import _format, _hopper
from spanwise.mla._checks import check_alignment, check_pages_are_whole, is_aligned
from spanwise.mla._problem import Backend, CacheScale, Paged, Problem, Result, Selected
from spanwise.platform._choice import BackendName, Needs, choose, portable_refusal, refusal, register, serve, target_for

register(
    "mla",
    {"hopper": _hopper.refusal, "triton": portable_refusal},
    lambda device, dtype, head_dim: Needs("mla", device, dtype, _format.DIM, _format.LATENT),
)


@functools.cache
def _load(backend: BackendName) -> Backend:
    return cast(
        Backend,
        importlib.import_module("spanwise.mla._torch" if backend == "torch" else f"spanwise.mla._{backend}._passes"),
    )


def _needs(x: Tensor, v_dim: int, **caches: Tensor) -> Needs:
    for name, cache in caches.items():
        check_alignment(name, cache, x.shape[-1])
    features = () if all(is_aligned(cache, 16) for cache in caches.values()) else ("unaligned cache",)
    return Needs("mla", x.device, x.dtype, int(x.shape[-1]), v_dim, features)


def _allocate(q: Tensor, v_dim: int, out_dtype: torch.dtype, into: Tensor | None = None) -> Result:
    *batch, tokens, heads, _ = q.shape
    lse = q.new_empty(*batch, heads, tokens, dtype=torch.float32)
    row_max = q.new_empty(lse.shape if batch else (0,), dtype=torch.float32)
    if into is None or not into.is_contiguous():
        into = q.new_empty(*q.shape[:-1], v_dim, dtype=out_dtype)
    return Result(into, lse, row_max)


def _attend(
    q: Tensor,
    cache: Tensor,
    cache_scale: CacheScale,
    keys: Paged | Selected,
    sinks: Tensor | None,
    scale: float,
    batch_invariant: bool,
    result: Result,
    backend: str | None,
) -> None:
    extra = given(extra_cache=keys.extra_cache) if isinstance(keys, Selected) else {}
    needs = _needs(q, int(result.out.shape[-1]), cache=cache, **extra)
    target = target_for(choose(needs, backend), q.device)
    if (
        backend is None
        and needs.features == ("unaligned cache",)
        and not refusal("hopper", needs._replace(features=()))
    ):
        warn_once(
            "spanwise is using its far slower 'triton' back end for MLA, as the cache's tokens are not each in one "
            "piece at a multiple of 16 bytes. Give the cache a tensor of its own, with pages a multiple of 16 bytes "
            "apart, or name backend='triton'"
        )
    if q.numel():
        sinks = None if sinks is None else sinks.float().contiguous()
        problem = Problem(q, cache, cache_scale, keys, scale, sinks, batch_invariant, target)
        with made_current(q.device):
            serve(needs, backend, lambda name: _load(name).attend(problem, result))


def decode_into(
    into: Tensor | None,
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    draft_mask: Tensor | None,
    causal: bool,
    dealing: Sequence[int],
    sinks: Tensor | None,
    scale: float,
    batch_invariant: bool,
    v_dim: int,
    out_dtype: torch.dtype,
    backend: str | None,
    cu_seqlens_q: Tensor | None,
    kv_scale: Tensor | None,
    kv_factor: float,
) -> Result:
    """Over the keys that this rank holds. The output is `into`, if that is contiguous."""
    check_reach("block_table", block_table, cache.shape[1])
    result = _allocate(q, v_dim, out_dtype, into)
    if cu_seqlens_q is not None:
        check_rows(q)
    paged = Paged(block_table, lengths, causal, draft_mask, Sharding(*dealing), cu_seqlens_q)
    filled = result if cu_seqlens_q is None else result._replace(row_max=None)
    _attend(q, cache, CacheScale(kv_scale, kv_factor), paged, sinks, scale, batch_invariant, filled, backend)
    return result


def _decode(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    draft_mask: Tensor | None,
    causal: bool,
    dealing: Sequence[int],
    sinks: Tensor | None,
    scale: float,
    batch_invariant: bool,
    v_dim: int,
    out_dtype: torch.dtype,
    backend: str | None,
    cu_seqlens_q: Tensor | None = None,
    kv_scale: Tensor | None = None,
    kv_factor: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`dealing` is a `Sharding`; the op's schema fixes its name."""
    keys, options = (block_table, lengths, draft_mask, causal, dealing), (scale, batch_invariant, v_dim, out_dtype)
    out, lse, row_max = decode_into(None, q, cache, *keys, sinks, *options, backend, cu_seqlens_q, kv_scale, kv_factor)
    return out, lse, row_max


def sparse(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    scale: float,
    batch_invariant: bool,
    v_dim: int,
    out_dtype: torch.dtype,
    backend: str | None,
    kv_scale: Tensor | None = None,
    kv_factor: float = 1.0,
    topk_length: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    for name, table in given(indices=indices, extra_indices=extra_indices).items():
        check_reach(name, table, 1)
    keys = Selected(indices, topk_length, extra_cache, extra_indices, extra_topk_length)
    out, lse, row_max = result = _allocate(q, v_dim, out_dtype)
    _attend(q, cache, CacheScale(kv_scale, kv_factor), keys, sinks, scale, batch_invariant, result, backend)
    return out, lse, row_max


def attend_lists(
    q: Tensor,
    keys: Tensor,
    slots: Tensor,
    counts: Tensor,
    scale: float,
    sinks: Tensor | None,
    out: Tensor,
    backend: str,
) -> Tensor:
    """`mla_sparse` with no checks, where each token names the first `counts` of its `slots`. Returns the LSE.

    q is [tokens, heads, dim], `keys` is [slots, dim], and `out` is contiguous. The LSE is [tokens, heads].
    """
    paged = Paged(slots, counts, False, None, Sharding(), None, are_lists=True)
    result = Result(out[:, None], q.new_empty(*q.shape[:2], 1, dtype=torch.float32), None)
    _attend(q[:, None], keys[:, None, None], CacheScale(None, 1.0), paged, sinks, scale, False, result, backend)
    return result.lse[..., 0]


def _fake_of(function: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    signature = inspect.signature(function)

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        named = dict(zip(signature.parameters, arguments, strict=False))
        return tuple(_allocate(named["q"], named["v_dim"], named["out_dtype"]))

    return fake


decode_op = torch.library.custom_op("spanwise::mla_decode", _decode, mutates_args=())
sparse_op = torch.library.custom_op("spanwise::mla_sparse", sparse, mutates_args=())
decode_op.register_fake(_fake_of(_decode))
sparse_op.register_fake(_fake_of(sparse))


@torch.library.custom_op("spanwise::mla_append", mutates_args=["cache"])
def append_op(
    cache: Tensor,
    kv: Tensor,
    block_table: Tensor,
    positions: Tensor,
    dealing: list[int],
    backend: str | None,
    kv_scale: Tensor | None = None,
    kv_factor: float = 1.0,
) -> None:
    check_reach("block_table", block_table, cache.shape[1])
    needs = _needs(kv, _format.LATENT, cache=cache)
    choose(needs, backend)
    if kv.numel():
        cache, scale = cache if cache.itemsize > 1 else cache.view(torch.uint8), CacheScale(kv_scale, kv_factor)
        with made_current(kv.device):
            serve(
                needs,
                backend,
                lambda name: _load(name).append(cache, scale, kv, block_table, positions, Sharding(*dealing)),
            )


@torch.library.custom_op("spanwise::mla_quantize", mutates_args=())
def quantize_op(kv: Tensor, token_bytes: int = 656) -> Tensor:
    raw = _format.encode(kv, token_bytes)
    if not _format.has_scales_apart(raw):
        return raw
    cache = _format.new_cache(kv, token_bytes)
    _format.write(cache, (), raw)
    return cache


@quantize_op.register_fake
def _(kv: Tensor, token_bytes: int = 656) -> Tensor:
    return _format.new_cache(kv, token_bytes)


@torch.library.custom_op("spanwise::mla_dequantize", mutates_args=())
def dequantize_op(raw: Tensor, dtype: torch.dtype) -> Tensor:
    check_pages_are_whole("raw", raw)
    return _format.decode(_format.read(raw, ())).to(dtype)


@dequantize_op.register_fake
def _(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return raw.new_empty(*raw.shape[:-1], _format.FORMS[int(raw.shape[-1])].dim, dtype=dtype)
