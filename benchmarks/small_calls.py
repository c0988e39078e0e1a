"""Calls with few queries, as `generate` makes them, beside SDPA."""

import functools

import torch

from benchmarks import contenders
from benchmarks.cases import DIM, GPU, Case, Row, backends, check_close
from benchmarks.timing import captured, race, uncaptured

HEADS, KV_HEADS, LAYERS = 32, 8, 8


def _few_queries(batch: int, queries: int, keys: int, rounds: int, is_captured: bool = True) -> Row:
    """A forward alone, in which every query sees every key."""
    shapes = ((queries, HEADS), (keys, KV_HEADS), (keys, KV_HEADS))
    tensors = [torch.randn(batch, *shape, DIM, dtype=torch.bfloat16, device=GPU) for shape in shapes]
    backend = backends()[0]
    ours, peer = (functools.partial(call, *tensors) for call in (contenders.spanwise(backend, None), contenders.sdpa()))
    check_close(backend, ours(), "SDPA", peer())
    as_step = captured if is_captured else uncaptured
    steps = {backend: as_step(ours, LAYERS), "SDPA": as_step(peer, LAYERS)}
    times = {name: 1000 * ms / LAYERS for name, (ms,) in race(steps, GPU, rounds).items()}
    figures = {f"{name}, µs": time for name, time in times.items()}
    return {"ms": {}, "figures": figures | {f"{backend} / SDPA": times["SDPA"] / times[backend]}}


SUITES: dict[str, dict[str, Case]] = {
    "small-calls": {
        "eager, 1 query on 128 keys": functools.partial(_few_queries, 1, 1, 128, is_captured=False),
        "1 query on 32K keys": functools.partial(_few_queries, 1, 1, 32_768),
        "4 queries on 128K keys": functools.partial(_few_queries, 1, 4, 131_072),
        "16 x 1 query on 8K keys": functools.partial(_few_queries, 16, 1, 8192),
    }
}
