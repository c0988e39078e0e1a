"""Whether NCCL's transfers run beside the attention kernels that are meant to hide them, on one GPU.

One rank of several makes the public call and its backward. Each of its transfers goes to itself, through a real NCCL
group of one, so NCCL's own kernel has to find SMs. The host runs ahead of the device, as it does in training.
"""

import contextlib
import functools
import os
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import spanwise as sw
from benchmarks.cases import DIM, GPU, HEADS, TOKENS, Case, Row, inputs, training_step
from benchmarks.projection import KV_HEADS
from spanwise._comm.link import Link, Transfer, _GroupLink
from spanwise._runtime import handles
from spanwise.attention._backends import load
from spanwise.testing._replay import ReplayLink

TRIES, SHARE = 20, 0.2
"""A transfer counts as hidden if it ends within this share of the kernel that was queued after it."""


def _now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class _Timed(NamedTuple):
    queued: torch.cuda.Event
    ended: torch.cuda.Event
    kernel_ended: torch.cuda.Event

    def ms(self) -> tuple[float, float]:
        return self.queued.elapsed_time(self.ended), self.queued.elapsed_time(self.kernel_ended)


class _Loopback(Link):
    """Sends this rank as many bytes as its peers would, and notes when each transfer and the next kernel end."""

    def __init__(self, link: Link) -> None:
        self._link, self._watcher = link, torch.cuda.Stream(priority=-1)
        self._noise: dict[torch.dtype, Tensor] = {}
        self._waiting: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self.timed: list[_Timed] = []

    def start(self, outgoing: Tensor, incoming: Tensor, sends: list[int], receives: list[int], **how: Any) -> Transfer:
        if len(self._noise.get(incoming.dtype, ())) < len(incoming):
            self._noise[incoming.dtype] = torch.randn_like(incoming)
        queued, rows = _now(), [len(incoming)]
        transfer = self._link.start(self._noise[incoming.dtype][: len(incoming)], incoming, rows, rows, **how)
        with torch.cuda.stream(self._watcher):
            transfer.finish()
            self._waiting.append((queued, _now()))
        return transfer

    def after(self, launch: Callable[..., None]) -> Callable[..., None]:
        def launch_and_note(*args: Any, **kwargs: Any) -> None:
            launch(*args, **kwargs)
            self.timed += [_Timed(*events, _now()) for events in self._waiting]
            self._waiting.clear()

        return launch_and_note


@contextlib.contextmanager
def _group_of_one() -> Iterator[Link]:
    if variables := [name for name in os.environ if name.startswith("NCCL_") and name != "NCCL_VERSION"]:
        raise RuntimeError(f"this measures NCCL's defaults; unset {', '.join(variables)}")
    # These choose only where NCCL listens.
    with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="=lo", NCCL_RAS_ENABLE="0"):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield _GroupLink(dist.group.WORLD)
        finally:
            dist.destroy_process_group()


def _tries(placement: sw.Placement, link: Link) -> dict[str, list[list[tuple[float, float]]]]:
    """For each pass and each try, the ms from when each transfer was queued to its end, and to its kernel's."""
    handles.resolve(placement._handle).key_link = loopback = _Loopback(link)
    attend = functools.partial(sw.attention, causal=True, placement=placement, backend="hopper")
    step, launch = training_step(attend, inputs((1, TOKENS, HEADS, DIM), GPU, KV_HEADS)), load("hopper").launch
    passes: list[list[_Timed]] = []

    def end_pass() -> None:
        passes.append(loopback.timed)
        loopback.timed = []

    with mock.patch.multiple(launch, forward=loopback.after(launch.forward), key_pass=loopback.after(launch.key_pass)):
        # Three steps warm up, and give the host its lead.
        for turn in range(3 + TRIES):
            earlier = _now()
            step(end_pass)
            end_pass()
            if turn >= 3 and earlier.query():
                raise RuntimeError("the host was not a whole step ahead of the device")
    torch.cuda.synchronize()
    times = [[each.ms() for each in timed] for timed in passes[-2 * TRIES :]]
    return {"forward": times[::2], "backward": times[1::2]}


def _overlap(strategy: str, world_size: int, is_ours: bool, rounds: int) -> Row:
    with _group_of_one() as real:
        # `place` then makes its communicator just as it would for the real group.
        rank = ReplayLink(0, world_size, {}, real.device)
        rank.group, rank.backends = real.group, real.backends if is_ours else {}
        placement = sw.Placement.zigzag(world_size * TOKENS, rank, strategy=strategy)
        tries = _tries(placement, handles.resolve(placement._handle).key_link if is_ours else real)
    figures = {}
    for name, times in tries.items():
        shares = [max(transfer / kernel for transfer, kernel in each) for each in times]
        figures |= {
            f"{name}: hidden, of {TRIES}": sum(share <= SHARE for share in shares),
            f"{name}: worst share": max(shares),
            f"{name}: kernel, ms": statistics.median(each[0][1] for each in times),
        }
    return {"ms": {}, "backend": "hopper", "figures": figures}


SUITES: dict[str, dict[str, Case]] = {
    "overlap": {
        f"{strategy} of {size}{label}": functools.partial(_overlap, strategy, size, is_ours)
        for label, is_ours in (("", True), (", on the group's own communicator", False))
        for strategy, size in (("ring", 2), ("gather", 2), ("ring", 4), ("gather", 4))
    }
}
