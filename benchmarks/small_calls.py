"""Calls with few queries, as `generate` makes them, and the host time of small calls, beside SDPA."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import spanwise as sw
from benchmarks import contenders
from benchmarks.cases import DIM, GPU, Case, Row, backends, check_close
from benchmarks.timing import Step, captured, race, uncaptured

HEADS, KV_HEADS, LAYERS = 32, 8, 8
GROWTH = 300


def _inputs(batch: int, queries: int, keys: int) -> list[Tensor]:
    shapes = ((queries, HEADS), (keys, KV_HEADS), (keys, KV_HEADS))
    return [torch.randn(batch, *shape, DIM, dtype=torch.bfloat16, device=GPU) for shape in shapes]


def _time(ours: Callable[[], Tensor], peer: Callable[[], Tensor], as_step: Callable[..., Step], rounds: int) -> Row:
    backend = backends()[0]
    steps = {backend: as_step(ours, LAYERS), "SDPA": as_step(peer, LAYERS)}
    times = {name: 1000 * ms / LAYERS for name, (ms,) in race(steps, GPU, rounds).items()}
    return _row(backend, times[backend], times["SDPA"])


def _row(backend: str, ours: float, peer: float) -> Row:
    return {"ms": {}, "figures": {f"{backend}, µs": ours, "SDPA, µs": peer, f"{backend} / SDPA": peer / ours}}


def _few_queries(batch: int, queries: int, keys: int, rounds: int) -> Row:
    """A forward alone, in which every query sees every key."""
    tensors, calls = _inputs(batch, queries, keys), (contenders.spanwise(backends()[0], None), contenders.sdpa())
    ours, peer = (functools.partial(call, *tensors) for call in calls)
    check_close(backends()[0], ours(), "SDPA", peer())
    return _time(ours, peer, captured, rounds)


def _eager(queries: int, rounds: int, has_mask: bool = False, requires_grad: bool = False) -> Row:
    """So small a forward that its time is all the host's. SDPA's inputs are transposed beforehand."""
    tensors, causal = [x.requires_grad_(requires_grad) for x in _inputs(1, queries, 128)], queries > 1
    mask, transposed = sw.masks.causal(128, device=GPU) if has_mask else None, [x.transpose(1, 2) for x in tensors]
    ours = functools.partial(contenders.spanwise(backends()[0], mask, causal and not has_mask), *tensors)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    peer = functools.partial(sdpa, *transposed, is_causal=causal, enable_gqa=True)
    check_close(backends()[0], ours().detach(), "SDPA", peer().detach().transpose(1, 2))
    return _time(ours, peer, uncaptured, rounds)


def _growing(first: int, rounds: int) -> Row:
    """One query on a cache whose length and strides differ from the last call's, as a `DynamicCache` has them.

    SDPA counts at the faster of FlashAttention on the same lengths, and the kernel that PyTorch chooses on a few that
    it knows: that may be cuDNN's, which takes many milliseconds over each new one.
    """
    q, *memory = _inputs(1, 1, first + GROWTH)
    lengths = range(first, first + GROWTH)
    theirs = [[x.flatten()[: KV_HEADS * n * DIM].view(1, KV_HEADS, n, DIM) for x in memory] for n in lengths]
    ours, backend = [[x.transpose(1, 2) for x in pair] for pair in theirs], backends()[0]
    attend = functools.partial(sw.attention, q, backend=backend)
    sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, q.transpose(1, 2), enable_gqa=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for own, other in zip(ours, theirs, strict=True):
            check_close(backend, attend(*own), "SDPA", sdpa(*other).transpose(1, 2))
    known = theirs[:4] * (GROWTH // 4)

    def on_flash(mark: Callable[[], None]) -> None:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for k, v in theirs:
                sdpa(k, v)

    steps: dict[str, Step] = {
        backend: lambda mark: [attend(k, v) for k, v in ours],
        "default": lambda mark: [sdpa(k, v) for k, v in known],
        "flash": on_flash,
    }
    times = {name: 1000 * ms / GROWTH for name, (ms,) in race(steps, GPU, rounds).items()}
    return _row(backend, times[backend], min(times["default"], times["flash"]))


SUITES: dict[str, dict[str, Case]] = {
    "small-calls": {
        "eager, 1 query on 128 keys": functools.partial(_eager, 1),
        "eager, causal 128": functools.partial(_eager, 128),
        "eager, a mask of 128": functools.partial(_eager, 128, has_mask=True),
        "eager, causal 128, with autograd": functools.partial(_eager, 128, requires_grad=True),
        "eager, 1 query on a cache that grows from 100": functools.partial(_growing, 100),
        "eager, 1 query on a cache that grows from 2,000": functools.partial(_growing, 2000),
        "1 query on 4K keys": functools.partial(_few_queries, 1, 1, 4096),
        "1 query on 32K keys": functools.partial(_few_queries, 1, 1, 32_768),
        "4 queries on 128K keys": functools.partial(_few_queries, 1, 4, 131_072),
        "64 queries on 32K keys": functools.partial(_few_queries, 1, 64, 32_768),
        "16 x 1 query on 8K keys": functools.partial(_few_queries, 16, 1, 8192),
        "16 x 8 queries on 8K keys": functools.partial(_few_queries, 16, 8, 8192),
    }
}
