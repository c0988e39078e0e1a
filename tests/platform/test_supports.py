import asyncio
import json
import unittest
from unittest import mock

import pytest
import torch

import spanwise as sw
from tests.platform.toolchains import run_python

ONLY_FOR = "PYTORCH_TESTING_DEVICE_ONLY_FOR"
FEATURES = ("flash_attention", "mem_efficient_attention", "fused_attention")


def answers(device=None):
    return [sw.platform.supports(feature, device) for feature in FEATURES]


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("neuron", [True, False, True]),
        ("cpu, neuron", [True, False, True]),
        ("cpu", [False] * 3),
        ("npu", [False] * 3),
        ("neuronx", [False] * 3),
    ],
)
def test_pytorchs_variable_picks_the_platform(monkeypatch, listed, expected):
    monkeypatch.setenv(ONLY_FOR, listed)
    assert answers() == answers("neuron:0") == expected
    assert answers("cpu") == [False] * 3


@pytest.mark.parametrize(("kind", "expected"), [("xpu", True), ("mps", False)])
def test_other_accelerators(monkeypatch, kind, expected):
    monkeypatch.setenv(ONLY_FOR, kind)
    for is_there in (True, False):
        with mock.patch.object(getattr(torch, kind), "is_available", return_value=is_there):
            assert answers() == answers(kind) == [expected and is_there] * 3


SCRIPT = """
import json, multiprocessing, sys
import torch

def answers():
    import spanwise as sw
    return [sw.platform.supports(feature) for feature in ("flash_attention", "mem_efficient_attention")]

if __name__ == "__main__":
    torch.cuda._lazy_init = torch.cuda.is_available = lambda: sys.exit("importing spanwise asked for CUDA")
    import spanwise as sw
    sw.testing.requires("flash_attention")(answers)
    assert "triton" not in sys.modules
    torch.cuda.is_available = lambda: False
    if sys.argv[1]:
        torch.utils.rename_privateuse1_backend(sys.argv[1])
    parent = answers()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(json.dumps([parent, pool.apply(answers)]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("registered", "listed", "has_flash"),
    [("", "neuron", True), ("neuron", "", True), ("neuron", "privateuse1", True), ("npu", "", False)],
)
def test_a_spawned_child_gets_its_parents_answer(tmp_path, registered, listed, has_flash):
    (tmp_path / "main.py").write_text(SCRIPT)
    done = run_python(tmp_path / "main.py", registered, CUDA_VISIBLE_DEVICES="", **{ONLY_FOR: listed})
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout) == [[has_flash, False]] * 2


def test_requires_decides_as_the_test_starts(monkeypatch):
    async def waits(x):
        return x

    plain, awaited = (sw.testing.requires("flash_attention")(test) for test in (lambda x: x, waits))
    monkeypatch.setenv(ONLY_FOR, "neuron")
    assert plain(3) == asyncio.run(awaited(3)) == 3
    monkeypatch.setenv(ONLY_FOR, "cpu")
    for call in (lambda: plain(3), lambda: asyncio.run(awaited(3))):
        with pytest.raises(unittest.SkipTest, match="flash_attention is not supported on cpu: PyTorch has no such"):
            call()


@pytest.mark.parametrize(("feature", "ran"), [("flash_attention", ["set up", "test"]), ("mem_efficient_attention", [])])
def test_requires_skips_a_class_before_its_set_up(monkeypatch, feature, ran):
    seen, result = [], unittest.TestResult()

    @sw.testing.requires(feature)
    class Case(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            seen.append("set up")

        def test_it(self):
            seen.append("test")

    monkeypatch.setenv(ONLY_FOR, "neuron")
    unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(result)
    assert seen == ran and result.wasSuccessful() and len(result.skipped) == (not ran)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: sw.platform.supports("flash"), ValueError, "feature is 'flash'"),
        (lambda: sw.testing.requires("flash"), ValueError, "feature is 'flash'"),
        (lambda: sw.platform.supports("flash_attention", "gpu"), ValueError, "device is 'gpu'"),
        (lambda: sw.platform.supports("flash_attention", "cpu:x"), ValueError, "device is 'cpu:x'"),
        (lambda: sw.platform.supports("flash_attention", 0), TypeError, "device must be"),
        (lambda: sw.platform.describe("hpu"), ValueError, "no such device"),
        (lambda: sw.platform.describe(dtype="float16"), TypeError, "dtype must be"),
        (lambda: sw.platform.describe(head_dim=513), ValueError, "head_dim is 513"),
    ],
)
def test_bad_arguments_are_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
