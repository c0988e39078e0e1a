"""The communicator of `ring` and `gather`. That its transfers do overlap is measured in benchmarks/overlap.py."""

import datetime
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

import spanwise as sw
from spanwise._comm import overlap
from spanwise._comm.link import _GroupLink
from tests.helpers import TRITON, check
from tests.platform.toolchains import run_python
from tests.sharding import run_on_placement

pytestmark = pytest.mark.gpu


def attend(group, **options):
    mask = sw.masks.documents([300, 100])
    placement = sw.place(mask, group, **options)
    check(TRITON, *TRITON.inputs(400), mask, runner=lambda *x, **y: run_on_placement(placement, *x, **y), judge=0)


def _on_a_group(rank):
    torch.manual_seed(0)
    group = dist.new_group([0, 1, 2])
    attend(group, strategy="heads")
    attend(group, strategy="ring", spare_sms=8 * rank)
    assert group not in overlap._communicators

    with mock.patch.object(_GroupLink, "start", side_effect=AssertionError("it is on the group's own communicator")):
        for strategy in ("ring", "gather"):
            _set_pg_timeout(datetime.timedelta(seconds=200 + len(strategy)), group)
            attend(group, strategy=strategy, spare_sms=4 + rank)
            (communicator,) = overlap._communicators[group].values()
            options = communicator.nccl.options
            assert options._timeout.total_seconds() == 200 + len(strategy)
    assert (options.config.cga_cluster_size, options.config.max_ctas, options.is_high_priority_stream) == (1, 4, True)
    assert group._get_backend(torch.device("cuda")).options.config.max_ctas != 4

    # Ranks may let go at different times, without waiting for each other.
    dist.destroy_process_group(group)
    for turn in range(3):
        if turn == rank:
            del group
            gc.collect()
            assert not communicator.closer.alive
        dist.barrier()
    return rank


def test_it_has_its_own_options_and_follows_its_group():
    assert sw.testing.run_ranks(_on_a_group, 3, device="cuda", timeout=600) == [0, 1, 2]


PROGRAM = """
import torch, torch.distributed as dist
from spanwise._comm.link import _GroupLink
from spanwise._comm.overlap import overlapping
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
link, x, y = overlapping(_GroupLink(dist.group.WORLD), 8), torch.ones(9, device="cuda"), torch.zeros(9, device="cuda")
link.start(x, y, [9], [9], pairwise=True).finish()
if {is_captured}:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        link.start(x, y, [9], [9]).finish()
    graph.replay()
if {is_destroyed}:
    dist.destroy_process_group()
assert y.all()
"""


@pytest.mark.parametrize(("is_captured", "is_destroyed"), [(False, True), (False, False), (True, False), (True, True)])
def test_a_program_ends_as_it_would_without_it(is_captured, is_destroyed):
    program = PROGRAM.format(is_captured=is_captured, is_destroyed=is_destroyed)
    done = run_python("-c", program, NCCL_SOCKET_IFNAME="=lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    assert done.returncode == 0, done.stderr[-3000:]
    if is_destroyed and not is_captured:
        assert "destroy_process_group" not in done.stderr
