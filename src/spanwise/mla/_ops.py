"""The registered ops `spanwise::mla_decode`, `mla_sparse`, `mla_append`, `mla_quantize` and `mla_dequantize`."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from spanwise._kernels.page_checks import check_reach
from spanwise._kernels.sharding import Sharding
from spanwise._runtime.device import made_current
from spanwise._runtime.warn import warn_once
from spanwise.mla import _format, _hopper
from spanwise.mla._checks import check_alignment, is_aligned
from spanwise.mla._problem import Backend, Paged, Problem, Result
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


def _needs(x: Tensor, cache: Tensor, v_dim: int) -> Needs:
    return Needs(
        "mla", x.device, x.dtype, int(x.shape[3]), v_dim, () if is_aligned(cache, 16) else ("unaligned cache",)
    )


def _allocate(q: Tensor, v_dim: int, out_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    lse, row_max = (q.new_empty(batch, heads, tokens, dtype=torch.float32) for _ in range(2))
    return q.new_empty(batch, tokens, heads, v_dim, dtype=out_dtype), lse, row_max


def _attend(
    q: Tensor,
    cache: Tensor,
    keys: Paged | Tensor,
    sinks: Tensor | None,
    scale: float,
    batch_invariant: bool,
    v_dim: int,
    out_dtype: torch.dtype,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    check_alignment(cache)
    needs = _needs(q, cache, v_dim)
    target = target_for(choose(needs, backend), q.device)
    if backend is None and needs.features and refusal("hopper", needs._replace(features=())) is None:
        warn_once(
            "spanwise is using its far slower 'triton' back end for MLA, as the cache's tokens are not each in one "
            "piece at a multiple of 16 bytes. Give the cache a tensor of its own, or name backend='triton'"
        )
    result = _allocate(q, v_dim, out_dtype)
    if q.numel():
        sinks = None if sinks is None else sinks.float().contiguous()
        problem = Problem(q, cache, keys, scale, sinks, batch_invariant, target)
        with made_current(q.device):
            serve(needs, backend, lambda name: _load(name).attend(problem, Result(*result)))
    return result


def decode(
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
) -> tuple[Tensor, Tensor, Tensor]:
    """A `Result` over the keys that this rank holds. `dealing` is a `Sharding`; the op's schema fixes its name."""
    check_reach("block_table", block_table, cache.shape[1])
    paged = Paged(block_table, lengths, causal, draft_mask, Sharding(*dealing))
    return _attend(q, cache, paged, sinks, scale, batch_invariant, v_dim, out_dtype, backend)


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
) -> tuple[Tensor, Tensor, Tensor]:
    check_reach("indices", indices, 1)
    return _attend(q, cache, indices, sinks, scale, batch_invariant, v_dim, out_dtype, backend)


def _fake_attend(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, v_dim, out_dtype, _ = arguments
    return _allocate(q, v_dim, out_dtype)


decode_op = torch.library.custom_op("spanwise::mla_decode", decode, mutates_args=())
sparse_op = torch.library.custom_op("spanwise::mla_sparse", sparse, mutates_args=())
decode_op.register_fake(_fake_attend)
sparse_op.register_fake(_fake_attend)


@torch.library.custom_op("spanwise::mla_append", mutates_args=["cache"])
def append_op(
    cache: Tensor, kv: Tensor, block_table: Tensor, positions: Tensor, dealing: list[int], backend: str | None
) -> None:
    check_alignment(cache)
    check_reach("block_table", block_table, cache.shape[1])
    needs = _needs(kv, cache, _format.LATENT)
    choose(needs, backend)
    if kv.numel():
        cache = cache if cache.itemsize > 1 else cache.view(torch.uint8)
        with made_current(kv.device):
            serve(
                needs, backend, lambda name: _load(name).append(cache, kv, block_table, positions, Sharding(*dealing))
            )


@torch.library.custom_op("spanwise::mla_quantize", mutates_args=())
def quantize_op(kv: Tensor) -> Tensor:
    return _format.encode(kv)


@quantize_op.register_fake
def _(kv: Tensor) -> Tensor:
    return kv.new_empty(*kv.shape[:-1], _format.BYTES, dtype=torch.uint8)


@torch.library.custom_op("spanwise::mla_dequantize", mutates_args=())
def dequantize_op(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return _format.decode(raw).to(dtype)


@dequantize_op.register_fake
def _(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return raw.new_empty(*raw.shape[:-1], _format.DIM, dtype=dtype)
