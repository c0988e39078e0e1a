"""All that Spanwise's calls ask of `torch.distributed`."""

import datetime
import itertools
import math
import os
import socket
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from spanwise._runtime import torch_private
from spanwise._runtime.device import is_capturing

_TEXT_BYTES = 608


class Transfer(NamedTuple):
    """An exchange under way. It keeps both of its buffers alive."""

    outgoing: Tensor
    incoming: Tensor
    waits: Sequence[Callable[[], Any]]

    def finish(self) -> Tensor:
        """On a GPU this makes the current stream wait, not the host."""
        for wait in self.waits:
            wait()
        return self.incoming


def is_checking() -> bool:
    return os.environ.get("SPANWISE_CHECK", "0") not in ("", "0") and not is_capturing()


class Link:
    """One rank by itself. A subclass connects it to others."""

    group: Any = None
    rank = 0
    world_size = 1
    device = torch.device("cpu")
    """Where the group would rather have its tensors."""
    backends: Mapping[str, str] = {}
    """The group's, by type of device."""

    def carries(self, device: torch.device) -> bool:
        return True

    def adopt(self, device: torch.device) -> None:
        """A process that never set its current GPU has named its own by where it put its tensors."""
        if device.type == self.device.type:
            self.device = device

    def node_size(self) -> int:
        """How many neighbouring ranks share a host. A group's first call is collective."""
        return self.world_size

    def start(
        self, outgoing: Tensor, incoming: Tensor, sends: list[int], receives: list[int], *, pairwise: bool = False
    ) -> Transfer:
        """Sends `sends[r]` rows of `outgoing` to each rank r, in order, and likewise receives. Both are contiguous.

        A `pairwise` exchange costs nothing for the ranks that it leaves out.
        """
        return Transfer(outgoing, incoming.copy_(outgoing), ())

    def gather(self, x: Tensor) -> Tensor:
        """[W, n]: every rank's bytes, [n]."""
        return x[None]

    def start_gather(self, x: Tensor) -> Transfer:
        """Joins every rank's x along axis 0."""
        return Transfer(x, x.clone(memory_format=torch.contiguous_format), ())

    def compare(self, call: str, *claims: str, **arguments: Any) -> None:
        """Under `SPANWISE_CHECK=1`, raises on every rank unless all are about to make the same call."""
        if is_checking():
            facts = [
                f"{name} {list(x.shape)} {x.dtype} on {x.device.type}" if isinstance(x, Tensor) else f"{name}={x!r:.40}"
                for name, x in arguments.items()
            ]
            self.agree(call, ", ".join([*facts, *claims]))

    def share(self, text: str) -> list[str]:
        """Every rank's text, cut to a few lines."""
        own = torch.frombuffer(bytearray(text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES)), dtype=torch.uint8)
        return [
            row.tobytes().decode(errors="replace").rstrip() for row in self.gather(own.to(self.device)).cpu().numpy()
        ]

    def agree(self, what: str, claim: str) -> None:
        """Raises on every rank unless all make the same claim."""
        if self.world_size == 1:
            return
        ranks: dict[str, list[int]] = {}
        for rank, said in enumerate(self.share(f"{zlib.crc32(claim.encode()):08x}{claim}")):
            ranks.setdefault(said, []).append(rank)
        if len(ranks) > 1:
            sides = (f"\n  rank(s) {who}: {said[8:]}" for said, who in ranks.items())
            raise ValueError(f"the ranks disagree in {what}; all of them must pass the same:{''.join(sides)}")


_node_sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class _GroupLink(Link):
    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group, self.rank, self.world_size = group, group.rank(), group.size()
        self.backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        for kind, backend in self.backends.items():
            # A back end may list devices whose plug-ins this process has not loaded.
            module = getattr(torch, kind, None)
            if kind != "cpu" and backend != "gloo" and module and module.is_available():
                self.device = group.bound_device_id or torch.device(kind, module.current_device())

    def carries(self, device: torch.device) -> bool:
        return device.type in self.backends

    def node_size(self) -> int:
        if self.group not in _node_sizes:
            runs = [len(list(ranks)) for _, ranks in itertools.groupby(self.share(socket.gethostname()))]
            # The last host may have any count, and a host whose ranks lie apart counts as several.
            _node_sizes[self.group] = math.gcd(*runs[:-1]) or self.world_size
        return _node_sizes[self.group]

    def start(
        self, outgoing: Tensor, incoming: Tensor, sends: list[int], receives: list[int], *, pairwise: bool = False
    ) -> Transfer:
        kind = outgoing.device.type
        # gloo's sends take host memory only.
        if pairwise and (kind == "cpu" or self.backends[kind] != "gloo"):
            arriving, leaving = dict(rows_by_peer(incoming, receives)), dict(rows_by_peer(outgoing, sends))
            # gloo refuses a send to self.
            if self.rank in leaving and self.backends[kind] == "gloo":
                arriving.pop(self.rank).copy_(leaving.pop(self.rank))
            operations = [
                dist.P2POp(operation, part, group=self.group, group_peer=peer)
                for operation, parts in ((dist.irecv, arriving), (dist.isend, leaving))
                for peer, part in parts.items()
            ]
            works = dist.batch_isend_irecv(operations) if operations else []
        else:
            works = [dist.all_to_all_single(incoming, outgoing, receives, sends, self.group, async_op=True)]
        return Transfer(outgoing, incoming, [work.wait for work in works])

    def gather(self, x: Tensor) -> Tensor:
        whole = x.new_empty(self.world_size, len(x))
        dist.all_gather(list(whole), x, self.group)
        return whole

    def start_gather(self, x: Tensor) -> Transfer:
        own, whole = x.contiguous(), x.new_empty(self.world_size * len(x), *x.shape[1:])
        if not x.numel():
            return Transfer(own, whole, ())
        # As bytes, since not every back end knows every dtype.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        work = gather(as_bytes(whole).view(-1), as_bytes(own).view(-1), self.group, async_op=True)
        return Transfer(own, whole, [work.wait])


def checksum(x: Tensor) -> str:
    """Of its values, for ranks to compare. Waits for the device."""
    return f"{zlib.crc32(x.cpu().numpy().tobytes()):08x}"


def values_of(x: Any) -> Any:
    """For `compare`, which reads only the shape of a tensor. This is for one of floats, or for a bad argument."""
    return f"digest {checksum(x.detach().double())}" if isinstance(x, Tensor) and not x.is_meta else x


def as_bytes(x: Tensor) -> Tensor:
    """[..., n] as [..., n * itemsize]. x is contiguous, and not empty."""
    return x.as_strided([x.numel()], [1]).view(torch.uint8).view(*x.shape[:-1], -1)


def rows_by_peer(buffer: Tensor, sizes: list[int]) -> list[tuple[int, Tensor]]:
    """(rank, its rows), for the ranks that have any."""
    peers = [peer for peer, size in enumerate(sizes) if size]
    return list(zip(peers, buffer.split_with_sizes([sizes[peer] for peer in peers]), strict=True))


def timeout_of(group: Any, device: torch.device) -> datetime.timedelta:
    """As it stands now."""
    if (absent := torch_private.lacking(torch_private.backend_of, torch_private.timeout_in)) is not None:
        absent.warn("PyTorch's default time-out in place of the group's")
        return dist.default_pg_timeout
    timeout = torch_private.timeout_in(getattr(torch_private.backend_of(group, device), "options", None))
    return dist.default_pg_timeout if timeout is None else timeout


def as_process_group(group: Any) -> "dist.ProcessGroup | None":
    if group is None:
        return None
    if dist.is_available():
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"group is a mesh with {group.ndim} axes; pick one, as in mesh['cp']")
            group = group.get_group()
        if isinstance(group, dist.ProcessGroup):
            return group
    raise TypeError(f"group must be a process group that holds this rank, a 1-D DeviceMesh or None, not {group!r}")


def open_link(group: Any) -> Link:
    if isinstance(group, Link):
        return group
    group = as_process_group(group)
    return Link() if group is None or group.size() == 1 else _GroupLink(group)
