import json
from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise.attention._backends import load
from spanwise.cli import _doctor
from spanwise.cli._main import main
from spanwise.indexer._torch import _passes as indexer
from spanwise.platform._choice import OPERATIONS


def examine(capsys):
    status = main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert status == (not report["ok"]) == bool(report["problems"])
    return report


def test_a_sound_machine_passes(capsys):
    report = examine(capsys)
    assert report["ok"] and report["versions"]["torch"] == torch.__version__ and report["versions"]["ptxas"]
    assert [device["platform"] for device in report["devices"]] == ["cpu"] + ["cuda"] * torch.cuda.is_available()
    for device in report["devices"]:
        assert set(device["operations"]) == set(OPERATIONS) == {*device["checks"], "key_transfer"}
        assert all(check["ok"] for check in device["checks"].values())
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert sw.__version__ in text and "attention           torch   ok" in text and "No problem was found." in text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda grads: grads.k[0, 0].add_(0.01), "attention on cpu with 'torch' is wrong by"),
        (lambda grads: grads.v[0, 5, 0, :1].fill_(torch.nan), "is wrong by nan"),
        (lambda grads: 1 / 0, "attention on cpu with 'torch' failed (ZeroDivisionError"),
    ],
)
def test_a_wrong_number_or_an_error_fails(capsys, damage, cause):
    backward = load("torch").backward

    def damaged(*arguments):
        delta = backward(*arguments)
        damage(arguments[-1])
        return delta

    with mock.patch.object(load("torch"), "backward", damaged):
        report = examine(capsys)
    assert [cause in problem and "report this output" in problem for problem in report["problems"]] == [True]
    assert not report["devices"][0]["checks"]["attention"]["ok"]


def test_a_wrong_gradient_of_selected_keys_fails(capsys):
    with mock.patch("spanwise.sparse._torch._add"):
        report = examine(capsys)
    assert ["sparse_attention on cpu with 'torch' is wrong by" in problem for problem in report["problems"]] == [True]


@pytest.mark.parametrize(
    ("function", "damage", "operation"),
    [
        ("select_keys", lambda search, out: out[0, 0, -1].sub_(1), "indexer"),
        ("select_slots", lambda search, out: out[0, 0, -1].sub_(1), "indexer"),
        ("loss_backward", lambda *arguments: arguments[-1].k[7].zero_(), "indexer_loss"),
    ],
)
def test_one_wrong_key_of_the_indexers_fails(capsys, monkeypatch, function, damage, operation):
    sound = getattr(indexer, function)
    monkeypatch.setattr(indexer, function, lambda *arguments: (sound(*arguments), damage(*arguments)))
    monkeypatch.setattr(_doctor, "CHECKS", [operation])
    problems = examine(capsys)["problems"]
    assert [f"{operation} on cpu with 'torch' is wrong by" in problem for problem in problems] == [True]


def test_a_driver_that_pytorch_cannot_use_is_a_problem_unless_the_gpus_are_hidden(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(_doctor, "_NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "install a CUDA build" in examine(capsys)["problems"][0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert examine(capsys)["ok"]


def test_a_listed_device_with_no_plug_in_is_a_problem(capsys, monkeypatch):
    monkeypatch.setenv("PYTORCH_TESTING_DEVICE_ONLY_FOR", "neuron")
    assert "neuron cannot be opened" in examine(capsys)["problems"][0]
