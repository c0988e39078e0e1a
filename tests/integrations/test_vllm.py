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
from tests.integrations import vllm_recording

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-vllm/bin/python"
CASES = ("smollm2", "gpt_oss+fp8", "bloom", *vllm_recording.RECORDED)


def in_the_engine(test):
    return pytest.mark.slow(pytest.mark.xdist_group("vllm")(test))


def run_beside_vllm(module, *arguments, cache):
    if not PYTHON.exists() and os.environ.get("CI") != "true":
        pytest.skip("needs `make .venv-vllm/.ready`")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "VLLM_CACHE_ROOT": str(cache)}
    command = [PYTHON, "-m", module, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    output = run_beside_vllm("tests.integrations.vllm_engine", *CASES, cache=tmp_path_factory.mktemp("vllm"))
    lines = [json.loads(line) for line in output.splitlines() if line.startswith('{"case"')]
    return {line["case"]: line for line in lines}


@in_the_engine
@pytest.mark.parametrize("case", CASES)
def test_the_engine_generates_transformers_greedy_tokens(reports, case):
    """In FP8 the two may round a key apart, so a near tie may fall either way."""
    report, is_fp8 = reports[case], case.endswith("fp8")
    assert len(report["shortfalls"]) == 32 and max(report["shortfalls"]) <= 0.01 * is_fp8
    assert {group["dtype"] for group in report["groups"].values()} == {"torch.uint8" if is_fp8 else "torch.float32"}


@in_the_engine
@pytest.mark.parametrize("case", ["smollm2", "gpt_oss", "gemma2+ngram"])
def test_prefill_is_chunked_beside_decodes_and_a_prefix_is_reused(reports, case):
    steps = reports[case]["groups"]["full"]["steps"]
    assert any(1 + vllm_recording.DRAFTS < count < length for step in steps for count, length, _ in step)
    assert any(min(counts) == 1 < max(counts) for counts in ([count for count, _, _ in step] for step in steps))
    assert max(reports[case]["cached"]) == 192


@in_the_engine
@pytest.mark.parametrize("case", ["gemma2+ngram", "deepseek_v3+ngram"])
def test_a_step_of_several_requests_is_all_drafts(reports, case):
    counts = [[count for count, _, _ in step] for step in reports[case]["groups"]["full"]["steps"]]
    assert any(len(step) > 1 and set(step) == {1 + vllm_recording.DRAFTS} for step in counts)


@in_the_engine
def test_the_recording_is_what_the_engine_gives(reports):
    given = {case: reports[case]["groups"] for case in vllm_recording.RECORDED}
    assert given == vllm_recording.load(), "run `.venv-vllm/bin/python -m tests.integrations.vllm_engine --record`"


@in_the_engine
def test_the_recording_replays_on_a_cpu(tmp_path):
    output = run_beside_vllm("pytest", "tests/integrations/test_vllm_replay.py", "-m", "not gpu", cache=tmp_path)
    assert " passed" in output and " skipped" not in output


@in_the_engine
def test_the_plugin_imports_no_back_end_until_one_is_named(reports):
    assert reports["plugin"]["loaded"] == ["spanwise.integrations.vllm"]


def test_an_older_vllm_is_left_alone():
    with mock.patch.dict(sys.modules, vllm=SimpleNamespace(__version__="0.32.1")):
        register()
    with mock.patch.dict(sys.modules, vllm=SimpleNamespace(__version__="0.33.0")), pytest.raises(ImportError):
        register()
