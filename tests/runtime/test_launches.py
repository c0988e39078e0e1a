"""The short ways to a launch hand the driver exactly what Triton's own way does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_known_and_traced_launches_equal_tritons_own():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", "tests.runtime.mock_driver"], Path(__file__).parents[2]
    done = subprocess.run(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, cwd=root, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    report = json.loads(done.stdout)
    kernels = {launch[0] for launch in report["through"] if len(launch) == 4}
    assert {"forward_kernel", "backward_kernel", "few_queries_kernel", "combine_kernel", "attend_kernel"} <= kernels
    assert report["past"] == report["through"]
    assert report["traced"] == report["through"]
