"""The harness's arithmetic and its check. Speed itself is never tested."""

import json

import pytest
import torch

import spanwise as sw
from benchmarks import __main__ as runner
from benchmarks import cases, collectives, contenders, projection, report
from tests.helpers import KERNEL_DEVICE


def test_rates_and_ratios(tmp_path):
    def row(flex_backward):
        ms = {"hopper": {"forward": 1, "backward": 5}, "FlexAttention": {"forward": 2, "backward": flex_backward}}
        return {"forward_flop": 6e11, "ms": ms}

    results = {"machine": "A card", "suites": {"families": {"a": row(10), "b": row(46)}}}
    lines = report.tables(results).splitlines()
    assert "| a | 600 / 300 | 300 / 150 | 2.00x |" in lines
    assert lines[-1] == "| **geometric mean** |  |  | **4.00x** |"
    report.chart(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_contenders_are_timed_only_if_they_agree():
    mask, tensors = sw.masks.documents([20, 30]), cases.inputs((1, 50, 2, 8), torch.device("cpu"))
    calls = {"torch": contenders.spanwise("torch", mask), "dense SDPA": contenders.dense_sdpa(mask)}
    row = cases._compare(calls, tensors, pairs=10, rounds=1)
    assert row["forward_flop"] == 320 and list(row["ms"]["dense SDPA"]) == ["forward", "backward"]
    with pytest.raises(AssertionError, match="torch and dense SDPA differ"):
        cases._compare(calls | {"torch": contenders.spanwise("torch", None)}, tensors, pairs=10, rounds=1)


def test_the_varlen_call_and_the_prebuilt_mask_are_of_the_same_documents():
    assert list(cases.varlen(3, 1, 50, torch.device("cpu"))["ms"]) == ["torch", "varlen"]


def test_a_projection_charges_each_link_and_only_the_time_that_kernels_do_not_hide():
    sends, receives = [0] * 16, [0] * 16
    sends[1], sends[3], receives[9] = 10**9, 4 * 10**8, 4 * 10**7
    # Rank 1 sends itself nothing, 2 ms of bytes inside its node, and gets 1 ms of them from outside.
    assert projection.link_ms(1, sends, receives) == pytest.approx(2.02)
    assert projection.link_ms(1, receives) == pytest.approx(1.02)
    mark = projection.Mark
    assert projection.stalls_ms([mark(0, 0, 3), mark(0, 1, 3), mark(1, 0), mark(2, 1), mark(2, 2, 1), mark(9, 2)]) == 4


def test_a_case_that_fails_costs_no_other_its_figures(monkeypatch, tmp_path):
    suite = {"first": lambda rounds: 1 / 0, "second": lambda rounds: {"ms": {}, "figures": {"rounds": rounds}}}
    monkeypatch.setitem(runner.SUITES, "balance", suite)
    monkeypatch.setattr("sys.argv", ["benchmarks", "balance", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"not in the results: balance: first$"):
        runner.main()
    assert list(json.loads((tmp_path / "results.json").read_text())["suites"]["balance"]) == ["second"]
    assert "| second |" in (tmp_path / "results.md").read_text()


def test_one_ranks_public_gather_can_be_played_again_and_again():
    shards, scales, weights = collectives.matmul_inputs(
        torch.int8, 3, 8, k=32, n=16, device=torch.device(KERNEL_DEVICE)
    )
    expected = (shards.flatten(0, 1).double() @ weights.w.double()) * scales.flatten(0, 1) * weights.scale
    with collectives.gather_contenders(shards, scales, weights) as calls:
        for _ in range(3):
            torch.testing.assert_close(calls["fused"](), expected.bfloat16())
