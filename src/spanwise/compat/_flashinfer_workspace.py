"""FlashInfer's workspace for the all-reduce. Here it stands for a process group, which owns the peer memory."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spanwise._comm.group import ranks_of
from spanwise._comm.link import open_link
from spanwise._core.dtypes import FLOATS
from spanwise._runtime.device import is_capturing
from spanwise.collectives._all_reduce import all_reduce
from spanwise.compat._paddle_bridge import real_torch
from spanwise.compat._paddle_groups import as_torch_group, is_paddle_group

_MOST_CONSTANTS = 4096


class TorchDistBackend:
    """Names a process group, or by default the world, where FlashInfer takes a `comm_backend`."""

    def __init__(self, group: Any = None) -> None:
        self._group = group

    def allgather(self, data: Any) -> list[Any]:
        """Every rank's `data`."""
        everyones = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(everyones, data, self._group)
        return everyones


class AllReduceFusionWorkspace:
    """What `create_allreduce_fusion_workspace` returns."""

    backend: str
    """The one that was named, or "mnnvl" for "auto"."""
    world_size: int
    rank: int

    def __init__(self, backend: str, group: Any) -> None:
        self.backend = backend
        self._group_name, self.rank, self.world_size = ranks_of(group)
        self._is_on_gloo = open_link(group).backends.get("cuda") == "gloo"
        self._is_destroyed = False
        self._constants: dict[tuple[float, torch.device], Tensor] = {}

    def is_buffer_size_sufficient(
        self, tp_size: int, num_tokens: int, hidden_dim: int, dtype: torch.dtype, use_oneshot: Any = None
    ) -> bool:
        """Whether it serves such a call. Any size fits, so that depends on `tp_size` and `dtype` alone."""
        is_float = str(dtype).replace("paddle.", "torch.") in map(str, FLOATS)
        return not self._is_destroyed and tp_size == self.world_size and is_float

    def destroy(self) -> None:
        """Later calls raise, and CUDA graphs of earlier ones must not be replayed. Peer memory goes with the group."""
        self._is_destroyed = True
        self._constants.clear()

    def checkpoint_prepare(self) -> None:
        """Raises `NotImplementedError`, as FlashInfer's does over PyTorch's symmetric memory."""
        raise NotImplementedError("peer memory stays mapped as long as its process group; destroy that to release it")

    def checkpoint_restore(self, comm_backend: Any) -> None:
        """Raises likewise."""
        self.checkpoint_prepare()


def constant(workspace: AllReduceFusionWorkspace, number: float, like: Tensor) -> Tensor:
    """float32 [1]. It is kept, which saves later calls a kernel, and never evicted, since a CUDA graph may read it."""
    if torch.compiler.is_compiling():
        return like.new_full((1,), number, dtype=torch.float32)
    known, key = workspace._constants, (number, like.device)
    if (found := known.get(key)) is None:
        found = like.new_full((1,), number, dtype=torch.float32)
        # One made under capture has no value until its graph runs.
        if len(known) < _MOST_CONSTANTS and not is_capturing():
            known[key] = found
    return found


def create_allreduce_fusion_workspace(
    backend: str = "auto",
    world_size: int | None = None,
    rank: int | None = None,
    max_token_num: int | None = None,
    hidden_dim: int | None = None,
    dtype: torch.dtype | None = None,
    gpus_per_node: int | None = None,
    comm_backend: Any = None,
    force_oneshot_support: bool = False,
    group: Any = None,
) -> AllReduceFusionWorkspace:
    """Every rank calls this. If all have set their GPU, it sets up peer memory, so a graph can be captured next.

    Args:
        backend: "auto", "trtllm" or "mnnvl". They run the same kernel.
        world_size, rank: if given, they must be the group's.
        max_token_num, hidden_dim, dtype, gpus_per_node, force_oneshot_support: ignored.
        comm_backend: a `TorchDistBackend`, ours or FlashInfer's.
        group: a process group or a Paddle group. By default it is `comm_backend`'s, or else the world.
    """
    if backend not in ("auto", "trtllm", "mnnvl"):
        raise ValueError(f"backend is {backend!r}, and must be 'auto', 'trtllm' or 'mnnvl'")
    if group is None:
        group = getattr(comm_backend, "_group", None)
    if group is None and world_size != 1:
        if not dist.is_initialized():
            raise ValueError(f"world_size is {world_size}, which needs a group, or torch.distributed's default one")
        group = dist.group.WORLD
    with real_torch:
        workspace = AllReduceFusionWorkspace("mnnvl" if backend == "auto" else backend, as_torch_group(group))
    if world_size not in (None, workspace.world_size) or rank not in (None, workspace.rank):
        raise ValueError(
            f"rank is {rank} of {world_size}, but in the group it is {workspace.rank} of {workspace.world_size}; "
            "pass the group of these ranks as group"
        )
    # A call from Paddle is never captured, so there the first one can set up.
    if workspace.world_size > 1 and not is_paddle_group(group) and _all_use_cuda(group):
        all_reduce(torch.zeros(1, device="cuda"), group)
    return workspace


def _all_use_cuda(group: Any) -> bool:
    """Collective. Ranks that work on the CPU of a host with GPUs must not all take its first one."""
    return all(open_link(group).share("cuda" if torch.cuda.is_initialized() else ""))
