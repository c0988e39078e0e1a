"""A torch process group over the ranks of a Paddle group, whose own gloo has no all-to-all."""

import os
import socket
import struct
from typing import Any, cast

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from spanwise._comm.group import ranks_of
from spanwise._runtime import torch_private

_ID = struct.Struct("!16sH110s")
"""The 128 bytes: a random name, and the port and host of rank 0's store."""

_ids: dict[int, bytes] = {}
_groups: dict[int, "dist.ProcessGroup"] = {}
_servers: list[Any] = []


def is_paddle_group(group: Any) -> bool:
    """By its attributes, since Paddle's own code passes stand-ins."""
    # `torch.compile` cannot look for attributes in torch's groups, nor match one against a tuple of classes.
    if dist.is_available() and any(isinstance(group, kind) for kind in (dist.ProcessGroup, DeviceMesh)):
        return False
    return all(hasattr(group, name) for name in ("id", "rank", "nranks"))


def rank_and_size(group: Any) -> tuple[int, int]:
    """Of a group of either framework, with no communication."""
    if not is_paddle_group(group):
        return ranks_of(group)[1:]
    # Paddle gives the rank -1 to the only member of a group.
    if group.nranks == 1:
        return 0, 1
    if not 0 <= group.rank < group.nranks:
        raise ValueError(f"group {group.id} does not hold this process, whose rank in it is {group.rank}")
    return group.rank, group.nranks


def as_torch_group(group: Any) -> Any:
    """Leaves anything but a Paddle group as it is. The first call with one of several ranks is collective."""
    if not is_paddle_group(group):
        return group
    if rank_and_size(group)[1] == 1:
        return None
    if group.id not in _groups:
        _groups[group.id] = _connect(group, rendezvous_id(group)[0])
    # `destroy_process_group` forgets every group, ours included.
    torch_private.register_group(_groups[group.id])
    return _groups[group.id]


def rendezvous_id(group: Any) -> tuple[bytes, bool]:
    """(the id that rank 0 made for this group, whether this call shared it)."""
    if group.id in _ids:
        return _ids[group.id], False
    import paddle

    # An error is sent in the id's place, so that the others do not wait.
    own: bytes | str = b""
    if (absent := torch_private.lacking(torch_private.equip_group, torch_private.register_group)) is not None:
        own = f"on rank {group.rank} of group {group.id}, {absent.refusal('a Paddle group')}"
    elif group.rank == 0:
        host = paddle.distributed.ParallelEnv().current_endpoint.rpartition(":")[0] or "127.0.0.1"
        try:
            own = _serve(host)
        except (OSError, RuntimeError) as error:
            own = f"rank 0 of group {group.id} cannot listen on {host} ({error}); give the launcher its --host"
    shared: list[bytes | str] = []
    paddle.distributed.all_gather_object(shared, own, group=group)
    for said in shared:
        if isinstance(said, str):
            raise RuntimeError(said)
    _ids[group.id] = cast(bytes, shared[0])
    return _ids[group.id], True


def _open_store(host: str, port: int, **options: Any) -> Any:
    return dist.TCPStore(host, port, **options)  # type: ignore[attr-defined]


def _serve(host: str) -> bytes:
    # Left to open its own socket, the store would listen on every interface.
    listener = socket.create_server((host, 0))
    address, port = listener.getsockname()
    _servers.append(_open_store(address, port, is_master=True, master_listen_fd=listener.detach()))
    return _ID.pack(os.urandom(16), port, address.encode())


def _connect(group: Any, rendezvous: bytes) -> "dist.ProcessGroup":
    """`init_process_group` would take the one default group, and `new_group` needs all of that group's ranks."""
    c10d: Any = dist.distributed_c10d
    key, port, host = _ID.unpack(rendezvous)
    store = c10d.PrefixStore(key.hex(), _open_store(host.rstrip(b"\0").decode(), port))
    ours, kinds, ranks = c10d.ProcessGroup(store, group.rank, group.nranks), c10d.ProcessGroup.BackendType, group.nranks

    gloo = c10d.ProcessGroupGloo(c10d.PrefixStore("gloo", store), group.rank, ranks, c10d.default_pg_timeout)
    on_gpu, kind = gloo, kinds.GLOO
    if group.backend.lower() == "nccl" and dist.is_nccl_available():
        options = c10d.ProcessGroupNCCL.Options()
        on_gpu, kind = c10d.ProcessGroupNCCL(c10d.PrefixStore("nccl", store), group.rank, ranks, options), kinds.NCCL
    torch_private.equip_group(ours, f"paddle-{key.hex()}", kind, {"cpu": (kinds.GLOO, gloo), "cuda": (kind, on_gpu)})
    return ours
