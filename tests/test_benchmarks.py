"""The harness's arithmetic and its check. Speed itself is never tested."""

import functools
import json
import sys
from types import SimpleNamespace

import pytest
import torch

import spanwise as sw
from benchmarks import __main__ as runner
from benchmarks import cases, collectives, contenders, peers, projection, report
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
    sends[1], sends[3], receives[9] = 10**8, 3 * 10**8, 4 * 10**7
    # Rank 1 sends 2 ms of bytes inside its node, some to itself, and gets 1 ms of them from outside.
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


def _attend(q, k, v, visible, softcap=0.0):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~visible, -torch.inf).softmax(3), v)


def _flash(q, k, v, *, causal, softcap, deterministic, window_size=None):
    visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
    visible = visible.tril() if causal else visible
    return _attend(q, k, v, visible.triu(-window_size[0]) if window_size else visible, softcap), None


def _flash_varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
    documents = zip(*(x[None].split(cu_seqlens_q.diff().tolist(), 1) for x in (q, k, v)), strict=True)
    return torch.cat([_flash(*qkv, **options)[0] for qkv in documents], 1)[0]


def _interval_plan(bounds, q, k, v):
    assert bounds.dtype == torch.int32 and bounds.is_contiguous() and bounds.shape[1] % 2 == 1
    return (bounds[0].unflatten(1, q.shape[:2])[..., None] <= torch.arange(k.shape[1])).sum(0)[:, None] % 2 == 0


@pytest.fixture
def stand_ins(monkeypatch):
    """Plain PyTorch behind the peers' calls, in place of their GPU kernels."""
    flash = SimpleNamespace(flash_attn_func=_flash, flash_attn_varlen_func=_flash_varlen)
    modules = {
        "FA4": flash,
        "cuDNN intervals": SimpleNamespace(
            create_mask_plan=_interval_plan,
            flex_attn_func=lambda q, k, v, *, mask_plan, deterministic: _attend(q, k, v, mask_plan),
        ),
        "FA3": SimpleNamespace(**vars(flash)),
    }
    monkeypatch.setattr(peers, "PEERS", {name: peers.PEERS[name] for name in modules})
    for module in (cases, peers):
        monkeypatch.setattr(module, "race", functools.partial(module.race, turn_ms=0))
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, peers.PEERS[name].module, module)
    return modules


@pytest.mark.parametrize(
    ("options", "expected", "pairs"),
    [
        ({"causal": False}, ["FA4", "cuDNN intervals", "FA3"], 2 * 400),
        ({"kv_heads": 1, "v_dim": 16}, ["FA4", "cuDNN intervals", "FA3"], 2 * 210),
        ({"window": 4}, ["FA4", "cuDNN intervals"], 2 * 74),
        # The documents have 5, 6 and 9 tokens.
        ({"batch": 1, "documents": 3}, ["FA4", "cuDNN intervals", "FA3"], 15 + 21 + 45),
        # Rows 16 to 19 see the 16 global keys, and a window of one key each way.
        ({"batch": 1, "family": "global_window"}, ["cuDNN intervals"], 16 * 20 + 4 * 16 + 10),
        ({"softcap": 2.0}, ["FA4", "FA3"], 2 * 210),
        ({"dropout": 0.1}, [], 2 * 210),
    ],
)
def test_each_peer_that_serves_a_workload_is_given_our_mask(stand_ins, options, expected, pairs):
    work = peers.Workload(2, 20, heads=2, dim=8)._replace(**options)
    row = peers.measure(work, 1, cases.CPU)
    assert (list(row["forward_alone_ms"]), row["failed"]) == (["torch", *expected], {})
    assert row["forward_flop"] == 2 * (8 + (work.v_dim or 8)) * 2 * pairs
    assert set(row["ms"]) == {"torch", *expected} - {"FA3"}


def test_a_peer_that_raises_or_differs_is_reported_and_the_others_are_timed(stand_ins, monkeypatch, tmp_path, capsys):
    stand_ins["FA4"].flash_attn_func = lambda *qkv, **options: 1 / 0
    stand_ins["FA3"].flash_attn_func = lambda q, k, v, **options: v
    case = functools.partial(peers.measure, peers.Workload(1, 20, heads=2, dim=8), device=cases.CPU)
    monkeypatch.setitem(runner.SUITES, "peers", {"small": case})
    monkeypatch.setattr(runner, "ON_CPU", ["peers"])
    monkeypatch.setattr("sys.argv", ["benchmarks", "peers", "--rounds", "1", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"small \(FA4 only\); peers: small \(FA3 only\)$"):
        runner.main()
    row = json.loads((tmp_path / "results.json").read_text())["suites"]["peers"]["small"]
    assert list(row["ms"]) == ["torch", "cuDNN intervals"]
    printed = capsys.readouterr().out
    assert "| failed | failed |" in printed and "FA4 failed on small: ZeroDivisionError" in printed
    assert "FA3's output and torch differ" in printed


def test_a_peer_is_absent_only_if_its_own_module_is_missing(monkeypatch, tmp_path):
    (tmp_path / "broken_peer.py").write_text("import missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    assert peers.PEERS["FA4"]._replace(module="missing_peer.cute").load() is None
    with pytest.raises(ModuleNotFoundError, match="missing_dependency"):
        peers.PEERS["FA4"]._replace(module="broken_peer").load()


def test_each_ratio_is_to_its_own_best_peer_and_a_lone_forward_stands_apart(tmp_path):
    def row(backend, **times):
        ms = {name: {"forward": each[1], "backward": each[2]} for name, each in times.items() if len(each) > 1}
        alone = {name: each[0] for name, each in times.items()}
        return {"forward_flop": 6e11, "ms": ms, "forward_alone_ms": alone, "backend": backend, "failed": {}}

    rows = {
        "a": row("hopper", hopper=(2, 2, 3), FA4=(3, 1, 14), cuDNN=(4, 4, 6), FA3=(1,)),
        "b": row("triton", triton=(1, 1, 1), FFPA=(6, 6, 10)),
    }
    results = {"machine": "A card", "suites": {"peers": rows}}
    assert report.tables(results).splitlines()[-5:] == [
        "| Case | Back end | Spanwise | FA4 | cuDNN | FA3 | FFPA | Ours / best | Forward / best | Forward / FA3 |",
        "|" + " --- |" * 10,
        "| a | hopper | 300 / 500 (300) | 600 / 107 (200) | 150 / 250 (150) | 600 |  | 2.00x | 1.50x | 0.50x |",
        "| b | triton | 600 / 1,500 (600) |  |  |  | 100 / 150 (100) | 8.00x | 6.00x |  |",
        "| **geometric mean** |  |  |  |  |  |  | **4.00x** | **3.00x** | **0.50x** |",
    ]
    report.chart(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
