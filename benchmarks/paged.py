"""Paged attention beside FlashAttention-3 on an unpaged cache: `pip install --no-deps fa3-fwd==0.0.3`."""

import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

import spanwise as sw
from benchmarks.cases import CPU, GPU, Case, Row, backends, check_close
from benchmarks.timing import captured, race, uncaptured

PEER, LAYERS, E4M3 = "FA3", 4, torch.float8_e4m3fn
Call = Callable[[], Tensor]


class Heads(NamedTuple):
    count: int = 32
    kv: int = 8
    dim: int = 128


class Batch(NamedTuple):
    """q is [batch, queries, heads, dim] if the requests have as many each, and else ragged. K and V are unpaged."""

    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor
    cu_seqlens_q: Tensor | None
    most_queries: int


def draw(
    queries: Sequence[int],
    lengths: Sequence[int],
    heads: Heads = Heads(),  # noqa: B008
    cache_dtype: torch.dtype | None = None,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device = GPU,
) -> Batch:
    torch.manual_seed(0)
    randn = functools.partial(torch.randn, dtype=dtype, device=device)
    as_tensor = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    k, v = (randn(len(lengths), max(lengths), heads.kv, heads.dim).to(cache_dtype or dtype) for _ in "kv")
    # FlashAttention-3 takes q in its cache's dtype, so both sides get values that it holds.
    q = randn(sum(queries), heads.count, heads.dim).to(k.dtype).to(dtype)
    if len(set(queries)) == 1:
        return Batch(q.unflatten(0, (len(queries), -1)), k, v, as_tensor(lengths), None, queries[0])
    return Batch(q, k, v, as_tensor(lengths), as_tensor([0, *accumulate(queries)]), max(queries))


def on_pages(batch: Batch, page_size: int, backend: str, **options: Any) -> Call:
    """The pages are shuffled."""
    pages = batch.k.shape[0] * batch.k.shape[1] // page_size
    order = torch.randperm(pages, device=batch.q.device)
    k, v = (x.view(torch.uint8).view(pages, page_size, x.shape[2], -1)[order].view(x.dtype) for x in (batch.k, batch.v))
    table = order.argsort().int().view(len(batch.k), -1)
    options |= {"cu_seqlens_q": batch.cu_seqlens_q, "backend": backend}
    return lambda: sw.paged_attention(batch.q, k, v, table, batch.lengths, **options)[0]


def flash_attention_3(batch: Batch) -> dict[str, Call]:
    """Empty if it is not installed."""
    if not importlib.util.find_spec("fa3_fwd_interface"):
        return {}
    from fa3_fwd_interface import flash_attn_with_kvcache

    ragged = (
        {} if batch.cu_seqlens_q is None else {"cu_seqlens_q": batch.cu_seqlens_q, "max_seqlen_q": batch.most_queries}
    )
    tensors = (batch.q.to(batch.k.dtype), batch.k, batch.v)
    return {
        PEER: functools.partial(flash_attn_with_kvcache, *tensors, cache_seqlens=batch.lengths, causal=True, **ragged)
    }


def microseconds(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """In CUDA graphs, as servers replay a step."""
    for call in calls.values():
        call()
    times = race({name: captured(call, LAYERS) for name, call in calls.items()}, GPU, rounds)
    return {name: 1000 * ms / LAYERS for name, (ms,) in times.items()}


def _row(times: Mapping[str, float], peer: str) -> Row:
    ours, figures = next(iter(times)), {f"{name}, µs": time for name, time in times.items()}
    return {"ms": {}, "figures": figures | ({f"{ours} / {peer}": times[peer] / times[ours]} if peer in times else {})}


def _check_last(out: Tensor, batch: Batch, **options: Any) -> None:
    """The last request against `sw.attention`. FlashAttention-3 rounds its weights to FP8, too coarsely for a check."""
    start = 0 if batch.cu_seqlens_q is None else int(batch.cu_seqlens_q[-2])
    q, out = (x[-1:] if batch.cu_seqlens_q is None else x[None, start:] for x in (batch.q, out))
    k, v = (x[-1:, : int(batch.lengths[-1])].to(q.dtype) for x in (batch.k, batch.v))
    check_close("paged", out, "unpaged", sw.attention(q, k, v, causal=True, **options))


def _step(queries: Sequence[int], lengths: Sequence[int], cache_dtype: torch.dtype | None, rounds: int) -> Row:
    batch, best = draw(queries, lengths, cache_dtype=cache_dtype), backends()[0]
    ours = {backend: on_pages(batch, 16, backend) for backend in backends()}
    ours[f"{best} on pages of 1"], peer = on_pages(batch, 1, best), flash_attention_3(batch)
    for call in ours.values():
        _check_last(call(), batch)
    if peer and cache_dtype is None:
        check_close(best, ours[best](), PEER, peer[PEER]())
    return _row(microseconds(ours | peer, rounds), PEER)


def _prefill(queries: Sequence[int], lengths: Sequence[int], cache_dtype: torch.dtype | None, rounds: int) -> Row:
    batch = draw(queries, lengths, cache_dtype=cache_dtype)
    calls = {backend: on_pages(batch, 16, backend) for backend in backends()}
    for call in calls.values():
        _check_last(call(), batch)
    unpaged = functools.partial(sw.attention, batch.q, batch.k.bfloat16(), batch.v.bfloat16(), causal=True)
    return _row(microseconds(calls | {"unpaged": unpaged}, rounds), "unpaged")


def _beside_a_copy(heads: Heads, has_sinks: bool, cache_dtype: torch.dtype | None, rounds: int) -> Row:
    """A copy of K alone moves as many bytes as attention reads. In a graph `copy_` is far slower than a kernel."""
    batch, best = draw([1] * 128, [8192] * 128, heads, cache_dtype), backends()[0]
    options = {"sinks": torch.randn(heads.count, device=GPU)} if has_sinks else {}
    calls = {best: on_pages(batch, 16, best, **options)}
    _check_last(calls[best](), batch, **options)
    calls["copy"] = functools.partial(torch.bitwise_not, batch.k.view(torch.int32), out=batch.v.view(torch.int32))
    return _row(microseconds(calls, rounds), "copy")


def _on_a_cpu(dtype: torch.dtype, rounds: int) -> Row:
    """SDPA reads an unpaged cache in its own layout."""
    batch = draw([1] * 16, [2048] * 16, dtype=dtype, device=CPU)
    tensors = (x.transpose(1, 2).contiguous() for x in batch[:3])
    sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, *tensors, enable_gqa=True)
    calls = {"torch": on_pages(batch, 16, "torch"), "SDPA": sdpa}
    check_close("torch", calls["torch"](), "SDPA", sdpa().transpose(1, 2))
    times = race({name: uncaptured(call) for name, call in calls.items()}, CPU, rounds)
    return _row({name: 1000 * ms for name, (ms,) in times.items()}, "SDPA")


_UNEVEN = [max(round(8192 * ((index * 37 % 128 + 1) / 128) ** 2), 1) for index in range(128)]
STEPS = {
    "128 x 8K": ([1] * 128, [8192] * 128),
    "128 x up to 8K": ([1] * 128, _UNEVEN),
    "1 x 128K": ([1], [131_072]),
    "16 x 8K, 4 tokens": ([4] * 16, [8192] * 16),
    "8 x 2K": ([1] * 8, [2048] * 8),
    "mixed": ([1] * 64 + [2048] * 2, [8192] * 65 + [2048]),
    "16 x 8K, 16 tokens": ([16] * 16, [8192] * 16),
}
PREFILLS = {
    "4 x 8K": ([8192] * 4, [8192] * 4),
    "32K": ([32_768], [32_768]),
    "2,048 on 32K": ([2048], [32_768]),
    "16 x 2K": ([2048] * 16, [2048] * 16),
}
MODELS = {"64 heads on 8 x 64, sinks": (Heads(64, 8, 64), True), "16 heads on 2 x 256": (Heads(16, 2, 256), False)}


def _for_both_caches(measure: Callable[..., Row], cases: Mapping[str, tuple[Any, ...]]) -> dict[str, Case]:
    caches = {"": None, ", FP8": E4M3}
    return {
        name + suffix: functools.partial(measure, *case, dtype)
        for suffix, dtype in caches.items()
        for name, case in cases.items()
    }


SUITES: dict[str, dict[str, Case]] = {
    "paged": _for_both_caches(_step, STEPS),
    "paged-prefill": _for_both_caches(_prefill, PREFILLS),
    "paged-models": _for_both_caches(_beside_a_copy, MODELS),
    "paged-cpu": {
        f"16 x 2,048, {str(dtype).removeprefix('torch.')}": functools.partial(_on_a_cpu, dtype)
        for dtype in (torch.float32, torch.bfloat16)
    },
}
