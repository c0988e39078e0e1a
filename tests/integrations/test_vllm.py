"""vLLM's real engine, on a CPU. `make test-slow` builds its environment; without that these skip, unless it is CI."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from spanwise.integrations.vllm import register

PYTHON = Path(__file__).parents[2] / ".venv-vllm/bin/python"
CASES = ("smollm2", "gpt_oss", "gpt_oss+fp8", "deepseek_v3")


def in_the_engine(test):
    return pytest.mark.slow(pytest.mark.xdist_group("vllm")(test))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    if not PYTHON.exists() and os.environ.get("CI") != "true":
        pytest.skip("needs `make .venv-vllm/.ready`")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm"))}
    command = [PYTHON, Path(__file__).with_name("vllm_engine.py"), *CASES]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-5000:]
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"case"')]
    return {line["case"]: line for line in lines}


@in_the_engine
@pytest.mark.parametrize("case", CASES)
def test_the_engine_generates_transformers_greedy_tokens(reports, case):
    """In FP8 the two may round a key apart, so a near tie may fall either way."""
    report, is_fp8 = reports[case], case.endswith("fp8")
    assert len(report["shortfalls"]) == 24 and max(report["shortfalls"]) <= 0.01 * is_fp8
    assert report["dtypes"] == ["torch.uint8" if is_fp8 else "torch.float32"]


@in_the_engine
def test_prefill_is_chunked_beside_decodes_and_a_prefix_is_reused(reports):
    steps = reports["smollm2"]["steps"]
    assert any(1 < count < length for step in steps for count, length in step)
    assert any(min(counts) == 1 < max(counts) for counts in ([count for count, _ in step] for step in steps))
    assert max(reports["smollm2"]["cached"]) == 32


@in_the_engine
def test_the_plugin_imports_no_back_end_until_one_is_named(reports):
    assert reports["plugin"]["loaded"] == ["spanwise.integrations.vllm"]


def test_an_older_vllm_is_left_alone():
    with mock.patch.dict(sys.modules, vllm=SimpleNamespace(__version__="0.32.1")):
        register()
    with mock.patch.dict(sys.modules, vllm=SimpleNamespace(__version__="0.33.0")), pytest.raises(ImportError):
        register()
