"""Process groups whose ranks are all in this process, so that one GPU can time the public calls."""

import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401

from spanwise.collectives import _peers
from spanwise.collectives._setup import Kind
from spanwise.collectives._workspace import Workspace


@contextlib.contextmanager
def local_groups(size: int, kind: Kind) -> Iterator[Callable[[Workspace], dist.ProcessGroup]]:
    """Gives the group of a workspace's rank, with that workspace mapped. Only kernels can move its data."""
    # This process is in the middle of a longer row of ranks, so each window of the row gives it another place.
    dist.init_process_group("fake", store=dist.HashStore(), rank=size - 1, world_size=2 * size - 1)
    groups = [dist.new_group(list(range(size - 1 - rank, 2 * size - 1 - rank))) for rank in range(size)]

    def group_of(workspace: Workspace) -> dist.ProcessGroup:
        group = groups[workspace.rank]
        _peers._opened[group] = {(kind, workspace.own.device): _peers._Opened(workspace)}
        return group

    try:
        # Each workspace keeps its own time-out, which is short where a rank is meant to give up.
        with mock.patch.object(_peers, "_follow_timeout", lambda *_: None):
            yield group_of
    finally:
        dist.destroy_process_group()
