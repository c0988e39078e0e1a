"""All the ranks in one process, one after another, with their transfers as local copies.

A rank leaves what it sends in a mailbox, and receives what is there already, or zeros. Running every rank again and
again therefore settles on the true result, after as many sweeps as the longest chain of transfers, plus one.
"""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from spanwise._comm.link import Link, Transfer

_Result = TypeVar("_Result")

Mailbox = dict[tuple[int, int, int], Tensor]
"""By sender, receiver, and how many messages went that way before."""


class ReplayLink(Link):
    """Stands in for a `group`."""

    def __init__(
        self, rank: int, world_size: int, mailbox: Mailbox, device: torch.device, node_size: int | None = None
    ) -> None:
        self.rank, self.world_size, self.device = rank, world_size, device
        self._node_size = node_size or world_size
        self.mailbox, self.is_recording = mailbox, True
        self.stream: torch.cuda.Stream | None = None
        """If set, the copies run there, beside the kernels, as NCCL's do."""
        self._messages = Counter[tuple[str, int]]()

    def node_size(self) -> int:
        return self._node_size

    def rewind(self) -> None:
        self._messages.clear()

    def _number(self, way: str, peer: int) -> int:
        self._messages[way, peer] += 1
        return self._messages[way, peer]

    def start(
        self, outgoing: Tensor, incoming: Tensor, sends: list[int], receives: list[int], *, pairwise: bool = False
    ) -> Transfer:
        if self.is_recording:
            for peer, part in enumerate(outgoing.split(sends)):
                if len(part):
                    self.mailbox[self.rank, peer, self._number("to", peer)] = part.clone()
        if pairwise and not any(sends) and not any(receives):
            return Transfer(outgoing, incoming, ())
        if self.stream is None:
            self._deliver(incoming, receives)
            return Transfer(outgoing, incoming, [lambda: None])
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self._deliver(incoming, receives)
        return Transfer(outgoing, incoming, [self.stream.record_event().wait])

    def _deliver(self, incoming: Tensor, receives: list[int]) -> None:
        for peer, part in enumerate(incoming.split(receives)):
            if len(part):
                message = self.mailbox.get((peer, self.rank, self._number("from", peer)))
                assert message is None or message.shape == part.shape, "a message has the wrong size"
                part.zero_() if message is None else part.copy_(message)

    def start_gather(self, x: Tensor) -> Transfer:
        copies, each = torch.cat([x] * self.world_size), [len(x)] * self.world_size
        return self.start(copies, torch.empty_like(copies), each, each)

    def gather(self, x: Tensor) -> Tensor:
        """Serves the comparison of digests only: every rank agrees."""
        return x.expand(self.world_size, -1)


def replay_links(world_size: int, device: torch.device | str, node_size: int | None = None) -> list[ReplayLink]:
    mailbox: Mailbox = {}
    return [ReplayLink(rank, world_size, mailbox, torch.device(device), node_size) for rank in range(world_size)]


def settle(links: list[ReplayLink], step: Callable[[int], _Result], strategy: str) -> list[_Result]:
    """Each rank's result of `step(rank)`, a forward and its backward, once every message is the true one."""
    for _ in range(3 if strategy in ("ring", "gather") and links[0].node_size() == len(links) else 5):
        results = []
        for link in links:
            link.rewind()
            results.append(step(link.rank))
    return results
