"""Paddle's tensors, groups and `enable_compat`.

Paddle's groups and its proxy for torch last as long as their process, so each test has processes of its own.
"""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import spanwise as sw
from tests.compat.paddle_problems import CASES, Problem

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# Paddle's launcher and store listen on every interface, and by default it names this host by its outside address.
LOOPBACK_ONLY = ["unshare", "-rnu", "sh", "-c", 'ip link set lo up && hostname localhost && exec "$@"', "sh"]

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs paddlepaddle")


def run(*command):
    path = os.pathsep.join(map(str, (Path(sw.__file__).parents[1], ROOT)))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    # torch's store looks up its peers' names, and must not ask a name server.
    environment["RES_OPTIONS"] = "attempts:0"
    # With this set, even the CPU build's launcher deals out GPUs.
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, env=environment, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(600)
        if process.poll() is None:
            # The launcher ends its ranks on this signal.
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(60)
            log.write("timed out")
        log.seek(0)
        assert process.returncode == 0, log.read()


@pytest.mark.slow
def test_paddles_tensors():
    run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "paddle_tensors.py")


@pytest.mark.slow
@pytest.mark.parametrize("order", ["blocked", "scoped", "imported_first"])
def test_beside_enable_compat(order):
    run(sys.executable, HERE / "paddle_proxy.py", order)


@pytest.mark.slow
def test_two_ranks_under_paddles_launcher(tmp_path):
    try:
        subprocess.run([*LOOPBACK_ONLY, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs `unshare -rnu` and `ip`, to keep Paddle's launcher off the network")
    options = ["--host", "127.0.0.1", "--nproc_per_node", "2", "--max_restart", "0", "--log_dir", tmp_path]
    run(*LOOPBACK_ONLY, sys.executable, "-m", "paddle.distributed.launch", *options, HERE / "paddle_ranks.py", tmp_path)
    by_name, mixed = zip(*(torch.load(tmp_path / f"rank{rank}") for rank in range(2)), strict=True)
    for name, case in CASES.items():
        Problem(case, 2).check(*(results[name] for results in by_name))
    for shares in zip(*mixed, strict=True):
        Problem(CASES["causal-2"], 2).check(*shares)
