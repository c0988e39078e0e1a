"""A projection, not a measurement: attention on many GPUs, from one GPU's kernel times, counted bytes and link speeds.

A few of the ranks are replayed on the GPU, with random keys arriving at no cost. Their kernels are timed between
transfers, and each transfer is then given the time that its bytes need on the stated links.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import spanwise as sw
from benchmarks.cases import DIM, GPU, HEADS, Case, Row, backends, inputs
from benchmarks.ranks import NODE, SHARD, named_mask, rank_step
from spanwise._comm.link import Transfer
from spanwise.context_parallel._balance import balance
from spanwise.context_parallel._traffic import between_nodes, traffic_under
from spanwise.testing._replay import ReplayLink

KV_HEADS = 4
NVLINK, NETWORK = 200e9, 40e9
"""Bytes a second, each way, for one GPU: inside a node of 8 on a few SMs, and between nodes."""
LATENCY_MS = 0.02
_LONG_MS = 3000


class Mark(NamedTuple):
    """A transfer's start, with its time on the links, or the wait for it."""

    at_ms: float
    transfer: int
    link_ms: float | None = None


def link_ms(rank: int, *directions: Sequence[int]) -> float:
    """Each direction lists bytes by peer. The two directions, and the two kinds of link, work at once.

    What a rank sends to itself takes NCCL's few SMs as long as what it sends inside the node.
    """
    times = []
    for sizes in directions:
        near = sum(size for peer, size in enumerate(sizes) if peer // NODE == rank // NODE)
        times += [near / NVLINK, (sum(sizes) - near) / NETWORK]
    return LATENCY_MS + 1000 * max(times)


def stalls_ms(marks: Sequence[Mark]) -> float:
    """How long a rank waits in all, if its transfers run one after another and its peers are never late."""
    stalled, links_free, arrivals = 0.0, 0.0, {}
    for mark in marks:
        now = mark.at_ms + stalled
        if mark.link_ms is None:
            stalled += max(arrivals[mark.transfer] - now, 0)
        else:
            arrivals[mark.transfer] = links_free = max(links_free, now) + mark.link_ms
    return stalled


class _MarkingLink(ReplayLink):
    """Hands over random values that were drawn beforehand, and notes when each transfer starts and is waited for."""

    def __init__(self, rank: int, world_size: int) -> None:
        super().__init__(rank, world_size, {}, GPU, NODE)
        self.events: list[tuple[torch.cuda.Event, int, float | None]] = []
        self.noise: dict[torch.dtype, Tensor] = {}

    def mark(self, transfer: int = -1, ms: float | None = None) -> None:
        self.events.append((torch.cuda.Event(enable_timing=True), transfer, ms))
        self.events[-1][0].record()

    def start(self, outgoing: Tensor, incoming: Tensor, sends: list[int], receives: list[int], **_: Any) -> Transfer:
        if not any(sends) and not any(receives):
            return Transfer(outgoing, incoming, ())
        if len(self.noise.get(incoming.dtype, ())) < len(incoming):
            self.noise[incoming.dtype] = torch.randn_like(incoming)
        row, number = incoming.shape[1:].numel() * incoming.itemsize, len(self.events)
        self.mark(number, link_ms(self.rank, *([row * count for count in counts] for counts in (sends, receives))))
        return Transfer(
            outgoing, self.noise.get(incoming.dtype, incoming)[: len(incoming)], [lambda: self.mark(number)]
        )


def _time_rank(mask: sw.Mask, rank: int, world_size: int, tensors: list[Tensor]) -> tuple[float, float]:
    """(kernels, stalls) in ms. Two steps warm up, or one if they are so long that this makes no difference."""
    link = _MarkingLink(rank, world_size)
    step = rank_step(mask, link, "auto", lambda placement: tensors)
    for turn in range(3):
        link.events.clear()
        link.mark()
        step(lambda: None)
        link.mark()
        torch.cuda.synchronize()
        marks = [Mark(link.events[0][0].elapsed_time(event), *rest) for event, *rest in link.events]
        if turn and marks[-1].at_ms > _LONG_MS:
            break
    return marks[-1].at_ms, stalls_ms(marks[1:-1])


def _project(name: str, world_size: int, rounds: int) -> Row:
    length = SHARD * world_size
    mask = named_mask(f"{3 * world_size // 2} documents" if name == "documents" else name, length, GPU)
    layout, (pairs,) = balance([mask], world_size, NODE)
    counts = traffic_under(mask, layout).moved()
    loads = [pairs, *(x.sum(axis) for x in (counts, between_nodes(counts, NODE)) for axis in (0, 1))]
    ranks = {int(x.argmax()) for x in loads if x.any()}
    tensors = inputs((1, SHARD, HEADS, DIM), GPU, KV_HEADS)
    kernels, stalls = max((_time_rank(mask, rank, world_size, tensors) for rank in ranks), key=sum)
    figures = {
        "tokens, M": length / 2**20,
        "measured kernels, ms": kernels,
        "counted MiB sent, mean": counts.sum() / world_size * KV_HEADS * 2 * DIM * (2 + 2 + 4) / 2**20,
        "projected stalls, ms": stalls,
        "projected TFLOP/s a GPU": 3.5 * 4 * DIM * HEADS * pairs.mean() / (kernels + stalls) / 1e9,
    }
    return {"ms": {}, "backend": backends()[0], "figures": figures}


SUITES: dict[str, dict[str, Case]] = {
    "projection": {
        f"{name} on {world_size}": functools.partial(_project, name, world_size)
        for name in ("documents", "causal")
        for world_size in (8, 64, 512)
    }
}
