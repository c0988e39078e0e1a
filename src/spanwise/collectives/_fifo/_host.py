"""The protocol on the CPU, for ranks that are threads, or processes with the workspace in shared memory."""

import threading
import time
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spanwise._comm.link import as_bytes
from spanwise.collectives._fifo import _protocol
from spanwise.collectives._workspace import LATE, MISMATCHED, ROUNDS, SLOTS, Workspace, digest


def _fence() -> None:
    """Python has no memory fence. Releasing a lock and then taking it is one, on x86 and on Arm."""
    lock = threading.Lock()
    for _ in range(2):
        with lock:
            pass


def _await(flags: NDArray[np.int64], expected: int, timeout: float) -> NDArray[Any]:
    """Returns each peer's failure, or 0."""
    start = time.monotonic()
    while ((seen := flags.copy()) >> 32 != expected >> 32).any() and (waited := time.monotonic() - start) < timeout:
        time.sleep(min(waited / 4, 0.01))
    return np.where(seen >> 32 != expected >> 32, LATE, MISMATCHED * (seen != expected))


def exchange(workspace: Workspace, tensors: list[Tensor]) -> list[Tensor]:
    """It stops at the first failure, and so a channel is at one round with all of its peers."""
    rows, size = workspace.rows, workspace.size
    assert isinstance(rows, Tensor)
    inboxes = rows[:, : _protocol.row_words(size)].view(size, _protocol.CHANNELS, size, -1).transpose(1, 2).numpy()
    results, message, chunk = [x.new_empty(x.shape) for x in tensors], digest(*tensors), 0
    sources, targets = ([x.reshape(-1, *x.shape[-2:]) for x in side if x.numel()] for side in (tensors, results))
    for source, result in zip(sources, targets, strict=True):
        outgoing = as_bytes(source.detach().transpose(0, 1).contiguous()).flatten(1).numpy()
        incoming = np.empty_like(outgoing)
        for start in range(0, outgoing.shape[1], _protocol.SLOT_BYTES):
            part, channel = slice(start, start + _protocol.SLOT_BYTES), chunk % _protocol.CHANNELS
            own, theirs = inboxes[workspace.rank, :, channel], inboxes[:, workspace.rank, channel]
            own[:, _protocol.ROUND_AT] = turn = (int(own[0, _protocol.ROUND_AT]) + 1) % ROUNDS
            slot, flag = turn % SLOTS, turn << 32 | message
            at = 8 * _protocol.SLOTS_AT + slot * _protocol.SLOT_BYTES
            data = slice(at, at + outgoing[:, part].shape[1])

            theirs.view(np.uint8)[:, data] = outgoing[:, part]
            _fence()
            theirs[:, slot] = flag
            if (failures := _await(own[:, slot], flag, workspace.timeout)).any():
                workspace.failures.copy_(torch.from_numpy(failures))
                return results
            _fence()
            incoming[:, part] = own.view(np.uint8)[:, data]
            chunk += 1
        target = as_bytes(result).transpose(0, 1)
        target.copy_(torch.from_numpy(incoming).view(target.shape))
    return results
