"""The NCCL communicator on which `ring` and `gather` send, so that their transfers run beside the attention kernels.

The caller's own will not do. From sm_90, NCCL launches its CTAs in clusters of four, and a cluster needs four free SMs
in one GPC. The SMs that a persistent kernel spares are scattered, so a transfer that starts just after such a kernel
would wait for its end. Only a new communicator can be given other options.
"""

import secrets
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spanwise._comm.link import Link, Transfer, rows_by_peer, timeout_of
from spanwise._runtime import torch_private
from spanwise._runtime.device import is_capturing

_GRACE_SECONDS = 10
"""For the work that is still queued when a communicator is closed."""


class _Communicator:
    """It is not one of torch's groups. Making those involves ranks outside `group`, and renumbers all later ones."""

    def __init__(self, group: Any, device: torch.device, ctas: int, name: str) -> None:
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        theirs = getattr(torch_private.backend_of(group, device), "options", None)
        if isinstance(theirs, dist.ProcessGroupNCCL.Options):
            options.config = theirs.config
        options.config.cga_cluster_size, options.config.min_ctas, options.config.max_ctas = 1, 1, ctas
        options.group_name, options.global_ranks_in_group = name, dist.get_process_group_ranks(group)
        torch_private.set_first_timeout(options, timeout_of(group, device))
        store = dist.PrefixStore(name, group.get_group_store())  # type: ignore[attr-defined]
        self.nccl: Any = dist.ProcessGroupNCCL(store, group.rank(), group.size(), options)
        # Connecting takes every rank, and a pairwise transfer may not.
        self.nccl.eager_connect_single_device(device)
        self.closer = weakref.finalize(group, self._close, device)

    def _close(self, device: torch.device) -> None:
        """A shutdown would wait for the peers, who may let go of their group much later, or be lost."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while not torch.cuda.current_stream(device).query() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.nccl.abort()


_communicators: weakref.WeakKeyDictionary[Any, dict[tuple[torch.device, int], _Communicator]] = (
    weakref.WeakKeyDictionary()
)
_in_graphs: list[_Communicator] = []
"""These last as long as the process: to close one, NCCL waits for its graphs, which may outlive the group."""


class _OverlapLink(Link):
    """Only starts transfers."""

    def __init__(self, link: Link, communicator: _Communicator) -> None:
        self.group, self.rank, self.world_size, self.device = link.group, link.rank, link.world_size, link.device
        self._link, self._communicator = link, communicator

    def start(
        self, outgoing: Tensor, incoming: Tensor, sends: list[int], receives: list[int], *, pairwise: bool = False
    ) -> Transfer:
        if not outgoing.is_cuda:
            return self._link.start(outgoing, incoming, sends, receives, pairwise=pairwise)
        if pairwise and not any(sends) and not any(receives):
            return Transfer(outgoing, incoming, ())
        if is_capturing() and self._communicator.closer.detach():
            _in_graphs.append(self._communicator)
        nccl = self._communicator.nccl
        # Trainers shorten their group's time-out once the first step has compiled.
        torch_private.set_timeout(nccl, timeout_of(self.group, self.device))
        if not pairwise:
            return Transfer(outgoing, incoming, [nccl.alltoall_base(incoming, outgoing, receives, sends).wait])

        def start_pairs() -> None:
            for operation, buffer, sizes in ((nccl.recv, incoming, receives), (nccl.send, outgoing, sends)):
                for peer, part in rows_by_peer(buffer, sizes):
                    operation([part], peer, 0)

        return Transfer(outgoing, incoming, [torch_private.coalesced(nccl, start_pairs).wait])


def overlapping(link: Link, spare_sms: int) -> Link:
    """Collective: a link whose transfers fit on the fewest SMs that any rank spares. Only NCCL needs a new one."""
    if link.backends.get("cuda") != "nccl" or link.device.type != "cuda":
        return link
    absent = torch_private.lacking(
        torch_private.backend_of,
        torch_private.timeout_in,
        torch_private.set_first_timeout,
        torch_private.set_timeout,
        torch_private.coalesced,
    )
    # A rank that cannot make a communicator offers no SMs, so that none of the others makes one.
    offer = spare_sms if absent is None else 0
    # A random name, since a store may still hold the keys of a job that was restarted.
    offers = link.gather(torch.tensor([offer, secrets.randbits(63)], device=link.device)).tolist()
    ctas, name = min(sms for sms, _ in offers), f"spanwise-{offers[0][1]:x}"
    if ctas == 0:
        if absent is not None and spare_sms:
            absent.warn("the group's own communicator, whose transfers may wait for the attention kernels")
        return link
    known = _communicators.setdefault(link.group, {})
    if (link.device, ctas) not in known:
        known[link.device, ctas] = _Communicator(link.group, link.device, ctas, name)
    return _OverlapLink(link, known[link.device, ctas])
