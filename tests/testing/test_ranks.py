import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from spanwise.testing import run_ranks
from spanwise.testing._rank_main import _make_current
from tests.helpers import DEVICES


def have_ended(pids):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_running, pids))


def noted_pids(folder):
    return [int(path.name) for path in folder.iterdir()]


@pytest.mark.parametrize("device", DEVICES)
def test_results_come_back_in_order_from_processes_on_loopback(device):
    def total(rank, start):
        x = torch.tensor(start + rank, device=device)
        dist.all_reduce(x)
        return rank, x, os.getpid(), [socket.laddr.ip for socket in psutil.Process().net_connections()]

    ranks, totals, pids, addresses = zip(*run_ranks(total, 3, 10, device=device, timeout=300), strict=True)
    assert ranks == (0, 1, 2) and [(x.item(), x.device.type) for x in totals] == [(33, device)] * 3
    assert len({os.getpid(), *pids}) == 4 and have_ended(pids)
    assert all(used and set(used) <= {"127.0.0.1", "::1"} for used in addresses)


@pytest.mark.slow
def test_a_function_from_a_module_off_the_path(tmp_path, monkeypatch):
    """As a test's own functions are, under pytest's importlib mode."""
    (tmp_path / "elsewhere.py").write_text("def double(x): return 2 * x\ndef work(rank): return double(21)")
    spec = importlib.util.spec_from_file_location("elsewhere", tmp_path / "elsewhere.py")
    monkeypatch.setitem(sys.modules, "elsewhere", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["elsewhere"])
    assert run_ranks(functools.partial(sys.modules["elsewhere"].work), 1) == [42]


@pytest.mark.slow
def test_odd_folders_do_not_matter(tmp_path, monkeypatch):
    (folder := tmp_path / "né 100%").mkdir()
    (folder / "tokenize.py").write_text("raise SystemExit('the current folder was imported')")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(sys, "path", [os.path.abspath(entry) for entry in sys.path])
    monkeypatch.chdir(folder)
    assert run_ranks(lambda rank: rank, 2) == [0, 1]


def _with_a_child(folder):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    for pid in (os.getpid(), child.pid):
        (folder / str(pid)).touch()
    dist.barrier()


@pytest.mark.slow
def test_a_failure_brings_its_traceback_and_ends_every_process(tmp_path):
    def fail(rank):
        _with_a_child(tmp_path)
        return time.sleep(600) if rank == 0 else {}["absent"]

    with pytest.raises(RuntimeError, match=r"(?s)rank 1 raised.*in fail.*KeyError: 'absent'.*\[0\] were still running"):
        run_ranks(fail, 2)
    assert len(noted_pids(tmp_path)) == 4 and have_ended(noted_pids(tmp_path))


@pytest.mark.slow
def test_a_time_out_shows_where_the_rank_stood(tmp_path):
    def stall(rank):
        _with_a_child(tmp_path)
        time.sleep(600)

    with pytest.raises(TimeoutError, match=r"(?s)\[0\] timed out.*in stall"):
        run_ranks(stall, 1, timeout=30)
    assert len(noted_pids(tmp_path)) == 2 and have_ended(noted_pids(tmp_path))


@pytest.mark.slow
def test_ranks_end_with_a_parent_that_is_killed(tmp_path):
    (folder := tmp_path / "pids").mkdir()
    rank = f"lambda rank: (open(f'{folder}/{{os.getpid()}}', 'w'), time.sleep(600))"
    script = f"import os, time, spanwise; spanwise.testing.run_ranks({rank}, 1)"
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}) as parent:
        while not noted_pids(folder) and parent.poll() is None:
            time.sleep(0.1)
        parent.kill()
    assert len(noted_pids(folder)) == 1 and have_ended(noted_pids(folder))


@pytest.mark.slow
def test_a_setup_that_does_not_register_the_device_is_reported():
    with pytest.raises(RuntimeError, match=r"(?s)rank 0 raised.*device is 'neuron', which PyTorch does not know"):
        run_ranks(print, 1, device="neuron", setup=lambda: None)


def test_an_accelerator_needs_a_distributed_back_end():
    with (
        mock.patch.object(torch.mps, "is_available", return_value=True),
        pytest.raises(ValueError, match="device is 'mps', but no back end"),
    ):
        run_ranks(print, 2, device="mps")


@pytest.mark.parametrize(("device", "indices"), [("xpu", [0, 1, 0]), ("xpu:1", [1, 1, 1])])
def test_ranks_take_an_accelerators_devices_in_turn(device, indices):
    with mock.patch.multiple(torch.xpu, device_count=lambda: 2, set_device=mock.Mock()), mock.patch.dict(os.environ):
        for rank, index in enumerate(indices):
            _make_current(torch.device(device), rank)
            assert torch.xpu.set_device.call_args.args == (index,) and os.environ["LOCAL_RANK"] == str(index)
        with pytest.raises(ValueError, match="device is 'xpu:2', but this machine has only 2"):
            _make_current(torch.device("xpu:2"), 0)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "cause"),
    [
        ((Path(), 2), {}, TypeError, "fn must be a function"),
        ((print, 0), {}, ValueError, "world_size is 0"),
        ((print, 2), {"device": "meta"}, ValueError, "device is 'meta'"),
        ((print, 2), {"device": "neuron"}, ValueError, "device is 'neuron', which PyTorch does not know.*setup="),
        ((print, 2), {"setup": "neuron"}, TypeError, "setup must be a function"),
        ((print, 2), {"timeout": 0}, ValueError, "timeout is 0"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, cause):
    with pytest.raises(error, match=cause):
        run_ranks(*arguments, **options)
