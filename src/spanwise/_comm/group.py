"""What the collectives need of a process group.

A registered op takes no Python object, so a group reaches it by name.
"""

import datetime
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from spanwise._comm.link import Link, as_process_group, checksum, is_checking, open_link
from spanwise._runtime import torch_private


class Ranks(NamedTuple):
    name: str
    """Empty for one rank by itself."""
    rank: int
    size: int


def ranks_of(group: Any) -> Ranks:
    group = as_process_group(group)
    if group is None or group.size() == 1:
        return Ranks("", 0, 1)
    return Ranks(group.group_name, group.rank(), group.size())


def _group_named(name: str) -> "dist.ProcessGroup":
    if (absent := torch_private.lacking(torch_private.resolve_group)) is None:
        return torch_private.resolve_group(name)
    absent.warn("a slower search for process groups")
    return find_group("the group's name", name)


def find_group(label: str, name: str) -> "dist.ProcessGroup":
    """The group with this `group_name`, or whose HCCL communicator has this name."""
    # A rank that a group leaves out lists a placeholder for it.
    groups = [group for group in torch_private.all_groups() if name and isinstance(group, dist.ProcessGroup)]
    for name_of in (lambda group: group.group_name, _hccl_name):
        for group in groups:
            if name_of(group) == name:
                return group
    raise ValueError(f"{label} is {name!r}, and no process group or HCCL communicator of this rank has that name")


def _hccl_name(group: Any) -> str | None:
    for device in torch_private.devices_of(group):
        if get_name := getattr(torch_private.backend_of(group, device), "get_hccl_comm_name", None):
            # Making a communicator is collective, and one that does not exist yet is not the one named.
            return get_name(dist.get_rank(), init_comm=False)
    return None


def link_for(name: str, label: str, x: Tensor) -> Link:
    """To move `x`, which the caller knows as `label`."""
    link = open_link(_group_named(name) if name else None)
    if not link.carries(x.device):
        raise ValueError(f"{label} is on {x.device}, but the group only moves tensors on {link.device}")
    link.adopt(x.device)
    return link


def compare_calls(ranks: Ranks, call: str, label: str, x: Tensor, describe: Callable[[], dict[str, Any]]) -> None:
    """Under `SPANWISE_CHECK=1`, compares what an op cannot see of an eager call. `label` and `x` are `link_for`'s."""
    if ranks.size > 1 and not torch.compiler.is_compiling() and is_checking():
        link_for(ranks.name, label, x).compare(call, **describe())


def digests(batch: int, **tensors: Tensor) -> dict[str, str]:
    """Of the values of tensors that have a row for each sequence, or one for all."""
    return {name: f"digest {checksum(x.expand(batch, *x.shape[1:]).long())}" for name, x in tensors.items()}


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def allocate_shared(words: int, device: torch.device) -> Tensor:
    """int64 memory that peers can map. It is in no pool, which could hand it on while a peer still reads it."""
    get_backend, empty_strided, _ = torch_private.symmetric_memory()
    # There every allocation waits for all the ranks of the job.
    if get_backend(device) == "NVSHMEM":
        raise ValueError("PyTorch's symmetric memory is on its NVSHMEM back end. Leave it on its default, 'CUDA'")
    return empty_strided((words,), (1,), torch.int64, device)


def map_shared(own: Tensor, group: Any, seconds: float) -> list[Tensor]:
    """Collective: every rank's `allocate_shared`. The mappings last as long as `own`."""
    _, _, rendezvous = torch_private.symmetric_memory()
    store = group.get_group_store()
    usual = store.timeout
    store.set_timeout(datetime.timedelta(seconds=seconds))
    try:
        handle = rendezvous(own, group)
    finally:
        store.set_timeout(usual)
    return [own if r == group.rank() else handle.get_buffer(r, own.shape, own.dtype) for r in range(group.size())]


def request_digests(lengths: Tensor, cu_seqlens_q: Tensor | None, draft_mask: Tensor | None) -> dict[str, str]:
    """Of what describes the requests of a call on a paged cache."""
    drafts = {} if draft_mask is None else {"draft_mask": draft_mask}
    boundaries = {} if cu_seqlens_q is None else digests(len(lengths) + 1, cu_seqlens_q=cu_seqlens_q)
    return digests(len(lengths), lengths=lengths, **drafts) | boundaries
