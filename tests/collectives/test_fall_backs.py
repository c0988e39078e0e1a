"""A group that cannot have a workspace goes on over `torch.distributed`, together, and says why once.

Only one GPU need be here, so what a rank would find on other machines is pretended.
"""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

import spanwise as sw
from spanwise._comm import group as _group
from spanwise._runtime.warn import warn_once
from spanwise.collectives import _peers, _setup, _topology
from tests.collectives.test_peer_memory import prepare
from tests.helpers import KERNEL_DEVICE as DEVICE

OVERLAPPING = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"


def exchange(group, **options):
    """Checks the values. Returns whether the kernels served, and the warnings."""
    x = torch.full((group.size(), 4), group.rank(), device=DEVICE)
    with (
        warnings.catch_warnings(record=True) as seen,
        mock.patch.object(sw.collectives._exchange, "_all_to_all", wraps=sw.collectives._exchange._all_to_all) as plain,
    ):
        warnings.simplefilter("always")
        assert sw.exchange(x, group=group, **options)[0][:, 0].tolist() == list(range(group.size()))
    return not plain.called, [str(each.message) for each in seen if each.category is RuntimeWarning]


def assert_falls_back(group, cause, *, has_cure=True):
    warn_once.cache_clear()
    assert exchange(group, backend="torch") == (False, [])
    served, said = exchange(group)
    assert not served and [cause in message for message in said] == [True] * has_cure, said
    assert exchange(group) == (False, [])


def assert_refused(group, cause):
    with pytest.raises(ValueError, match=rf"(?s)backend='triton' cannot serve this call.*{cause}"):
        exchange(group, backend="triton")


def as_on_a_gpu():
    """Elsewhere the kernels serve only when named."""
    if DEVICE == "cuda":
        return contextlib.nullcontext()
    return mock.patch.object(_peers, "_has_kernels_by_default", return_value=True)


def lose_writes(map_shared):
    """This rank's writes to its peers go nowhere, as behind an IOMMU."""

    def broken(own, group, seconds):
        return [row if row is own else torch.zeros_like(row) for row in map_shared(own, group, seconds)]

    return broken


def check_faults(rank, folder):
    prepare(folder)
    with as_on_a_gpu():
        assert exchange(dist.group.WORLD) == (True, [])
        _setup.PATIENCE = 0.5
        for cause, has_cure, fault in (
            ("one host", False, mock.patch("socket.gethostname", return_value="elsewhere")),
            ("no memory", True, mock.patch.object(_group, "allocate_shared", side_effect=RuntimeError("no memory"))),
            ("what rank", True, mock.patch.object(_group, "map_shared", lose_writes(_group.map_shared))),
        ):
            group = dist.new_group(backend="gloo")
            with fault if rank else contextlib.nullcontext():
                assert_falls_back(group, cause, has_cure=has_cure)
                assert_refused(group, cause)
        _setup.PATIENCE = 10

        group = dist.new_group(backend="gloo")
        with mock.patch.dict(os.environ, {"NCCL_P2P_DISABLE": str(rank)}):
            with mock.patch.object(_group, "allocate_shared", side_effect=AssertionError):
                assert_falls_back(group, "rank 1 has NCCL_P2P_DISABLE=1. Unset it")
            assert exchange(group, backend="triton") == (True, [])
            assert_falls_back(group, "rank 1 has NCCL_P2P_DISABLE=1")

        # Each rank sees only its own GPU, as cuda:0.
        del os.environ[OVERLAPPING]
        with mock.patch.object(_topology, "visible_gpus", return_value=[f"GPU {rank}"]):
            assert_falls_back(dist.new_group(backend="gloo"), "Give all the host's ranks the same CUDA_VISIBLE_DEVICES")
    return rank


@pytest.mark.slow
def test_one_ranks_fault_takes_all_off_the_kernels(tmp_path):
    assert sw.testing.run_ranks(check_faults, 2, tmp_path, device=DEVICE, timeout=600) == [0, 1]


@pytest.mark.parametrize(
    ("visible", "gpus", "has_atomics", "cause"),
    [
        ("ab", [(0, "a"), (1, "b")], True, None),
        ("a", [(0, "a"), (0, "a")], False, None),
        ("ab", [(0, "a"), (1, "b")], False, "no native atomics, as over PCIe"),
        ("a", [(0, "a"), (0, "b")], True, "under Ray or Slurm"),
        ("ab", [(0, "a"), (0, "b")], True, "under Ray or Slurm"),
        ("ab", [(0, "a"), (1, "c")], True, "under Ray or Slurm"),
    ],
)
def test_links(monkeypatch, visible, gpus, has_atomics, cause):
    monkeypatch.delenv(OVERLAPPING, raising=False)
    monkeypatch.setattr(_topology, "visible_gpus", lambda: list(visible))
    monkeypatch.setattr(_topology, "has_native_atomics", lambda own, peer: has_atomics and (own, peer) == (0, 1))
    with pytest.raises(ValueError, match=cause) if cause else contextlib.nullcontext():
        _topology.check_links(0, gpus)


@pytest.mark.parametrize(
    ("name", "value", "is_off"),
    [("DISABLE", "1", True), ("DISABLE", "0", False), ("LEVEL", "loc", True), ("LEVEL", "NVL", False)],
)
def test_nccls_switches_for_peer_access(monkeypatch, name, value, is_off):
    for each in ("DISABLE", "LEVEL"):
        monkeypatch.setenv(f"NCCL_P2P_{each}", value if each == name else "")
    assert bool(_topology.peer_access_switch()) == is_off


@pytest.mark.gpu
def test_the_driver_knows_no_atomics_to_a_gpu_that_is_not_there():
    assert len(set(_topology.visible_gpus())) == torch.cuda.device_count()
    assert not _topology.has_native_atomics(0, torch.cuda.device_count())


def check_own_symmetric_memory(rank):
    """Ranks 0 and 1 have mapped memory by themselves. Only newer releases of PyTorch can then join all three."""
    os.environ[OVERLAPPING] = "1"
    pair, store = dist.new_group([0, 1], backend="gloo"), dist.group.WORLD.get_group_store()
    if rank < 2:
        theirs = symmetric_memory.empty(16, device="cuda")
        symmetric_memory.rendezvous(theirs, pair)
    usual = store.timeout
    served, said = exchange(dist.group.WORLD)
    assert ["symmetric memory that only some" in message for message in said] == [True] * (not served), said
    assert store.timeout == usual
    return served


@pytest.mark.gpu
def test_symmetric_memory_on_only_some_ranks_ends_in_no_long_wait():
    # The store's own time-out is as long as the run's, so waiting for it would fail.
    assert len(set(sw.testing.run_ranks(check_own_symmetric_memory, 3, device="cuda", timeout=300))) == 1


def check_nvshmem(rank):
    if rank:
        symmetric_memory.set_backend("NVSHMEM")
    assert_falls_back(dist.group.WORLD, "NVSHMEM back end. Leave it on its default")


@pytest.mark.gpu
def test_nvshmem_is_left_alone():
    if not symmetric_memory.is_nvshmem_available():
        pytest.skip("needs a PyTorch with NVSHMEM")
    sw.testing.run_ranks(check_nvshmem, 2, device="cuda", timeout=300)
