import contextlib
import os
import random

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from spanwise._runtime import tracing
from spanwise._runtime.versions import triton_version
from spanwise._runtime.warn import warn_once
from spanwise.platform import _choice
from spanwise.platform._target import Target
from tests import interpreter
from tests.rank_pool import RankPool

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already, so the processes that they start get one thread too.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# Shrinking a failure reruns slow kernels for minutes; ask for it with --hypothesis-profile=default.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# So that tests which repeat a call run its trace.
tracing.MISSES_PER_TRACE = 2


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="run only hopper's tests, on tests/emulator")


def pytest_configure(config):
    if config.option.emulate:
        if torch.cuda.is_available():
            raise pytest.UsageError("--emulate runs on host tensors: hide the GPU with CUDA_VISIBLE_DEVICES=")
        from tests.emulator.launch import emulate_instead_of_launching

        emulate_instead_of_launching()
    elif not torch.cuda.is_available():
        # Triton reads this when a kernel is defined, so it is set before any is imported.
        os.environ["TRITON_INTERPRET"] = "1"
        if triton_version():
            interpreter.speed_up()


def pytest_report_header(config):
    where = "an emulator of sm_90" if config.option.emulate else "Triton's interpreter; hopper needs --emulate"
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else where
    return f"spanwise: torch {torch.__version__}, Triton {triton_version()}; kernels run on {where}"


# First, since `-m` and xdist read the marks that this adds.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.emulate:
        items[:] = [item for item in items if item.get_closest_marker("hopper")]
    for item in items:
        if (quick := item.get_closest_marker("slow_except")) and not any(x in item.callspec.id for x in quick.args):
            item.add_marker("slow")
        # One worker takes them all, so that only one pool is started.
        if "rank_pool" in item.fixturenames and not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group("rank-pool"))


def pytest_runtest_setup(item):
    if item.config.option.emulate and not item.get_closest_marker("hardware"):
        return
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")


@pytest.fixture(scope="session")
def rank_pool():
    with contextlib.closing(RankPool()) as pool:
        yield pool


@pytest.fixture
def untraced(monkeypatch):
    """For a test that watches host code, which a trace left by an earlier test would skip."""
    monkeypatch.setattr(tracing.Traced, "__call__", lambda self, *arguments: self.function(*arguments))


@pytest.fixture
def on_sm_90(monkeypatch, untraced):
    """Back ends are chosen as for an sm_90 GPU, which need not be there."""
    monkeypatch.setattr(_choice, "find_target", lambda device: Target("cuda", 90, shared_bytes=227 * 1024))
    _choice.choose.cache_clear()
    yield
    _choice.choose.cache_clear()


@pytest.fixture(autouse=True)
def seeded_and_tidy():
    torch.manual_seed(0)
    random.seed(0)
    warn_once.cache_clear()
    yield
    # Workers share one GPU, and the float64 references are large.
    torch.cuda.empty_cache()
