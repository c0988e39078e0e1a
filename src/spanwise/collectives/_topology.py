"""Where a rank is, and whether its GPU can run the kernels over its peers' memory."""

import ctypes
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import torch

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_NATIVE_ATOMICS = 3
"""CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED."""


def host() -> str:
    return f"{socket.gethostname()} {_BOOT_ID.read_text().strip()}"


def visible_gpus() -> list[str]:
    """Their UUIDs, by index. Each process may number them in its own way."""
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def peer_access_switch() -> str:
    """The setting by which the user has told NCCL to keep out of its peers' memory, or nothing."""
    for name, is_off in (("NCCL_P2P_DISABLE", ("1",)), ("NCCL_P2P_LEVEL", ("LOC", "0"))):
        if (value := os.environ.get(name, "").strip().upper()) in is_off:
            return f"{name}={value}"
    return ""


def has_native_atomics(own: int, peer: int) -> bool:
    """The flags are atomics on a peer's memory. NVLink has those; PCIe mostly does not. PyTorch does not tell."""
    answer = ctypes.c_int(0)
    status = ctypes.CDLL("libcuda.so.1").cuDeviceGetP2PAttribute(ctypes.byref(answer), _NATIVE_ATOMICS, own, peer)
    return status == 0 and answer.value == 1


def check_links(rank: int, gpus: Sequence[tuple[int, str]]) -> None:
    """`gpus` has each rank's own index for its GPU, and its UUID."""
    (index, uuid), visible = gpus[rank], visible_gpus()
    for peer, (their_index, their_uuid) in enumerate(gpus):
        if their_uuid == uuid:
            continue
        # PyTorch takes ranks with one index to share a GPU, unless this tells it not to look.
        is_unchecked = os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1"
        if not is_unchecked and (their_index == index or their_uuid not in visible):
            raise ValueError(
                f"its GPU is cuda:{index}, and rank {peer}'s is not its cuda:{their_index}, as happens under Ray or "
                "Slurm. Give all the host's ranks the same CUDA_VISIBLE_DEVICES, and each its own GPU with "
                "torch.cuda.set_device"
            )
        if their_uuid in visible and not has_native_atomics(index, visible.index(their_uuid)):
            raise ValueError(
                f"its link to rank {peer} has no native atomics, as over PCIe. Make groups of GPUs that NVLink joins"
            )
