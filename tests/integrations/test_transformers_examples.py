"""The two examples and the benchmark, on tiny models."""

import os
import re
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spanwise as sw
from benchmarks import model as benchmark
from benchmarks import report
from tests.helpers import DEVICES
from tests.integrations.tiny_models import GROUPED, MAIN, assert_same, gradients, plugin, tokens, transformers, twins

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS = ["The quick brown fox.\nIt jumps over the dog.\n" * 3, "Déjà vu, twice.\n", "A"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", MAIN)
def test_answers_that_share_a_prompt_score_as_they_do_alone(kind, device):
    example, (eager, ours) = runpy.run_path(str(EXAMPLES / "grpo_scores.py")), twins(kind, device)
    prompt, *answers = (tokens(length).tolist() for length in (9, 7, 1, 12))
    shared, alone = example["shared"](ours, prompt, answers), [example["alone"](eager, prompt, x) for x in answers]
    assert_same(shared, alone)
    assert_same(gradients(ours, torch.cat(shared).mean()), gradients(eager, torch.cat(alone).mean()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A saved model with tied weights and a token for each character, beside some text files."""
    folder = tmp_path_factory.mktemp("finetune")
    vocab = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(set("".join(TEXTS) + "ĠĊÃ©ł"))])}
    transformers.GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(folder / "model")
    twins("gemma2", max_position_embeddings=100)[0].save_pretrained(folder / "model")
    for index, text in enumerate(TEXTS):
        (folder / f"{index}.txt").write_text(text, encoding="utf-8")
    return folder


def _finetune(rank, device, *arguments):
    """The whole script, but for making the group: `torchrun`'s store would listen on every interface."""
    with (
        mock.patch.object(sys, "argv", ["finetune.py", *map(str, arguments)]),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.object(torch.cuda, "is_available", return_value=device == "cuda"),
        redirect_stdout(StringIO()) as output,
    ):
        runpy.run_path(str(EXAMPLES / "finetune.py"), run_name="__main__")
    return [float(loss) for loss in re.findall(r"loss (\S+)", output.getvalue())]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_finetune_learns_and_saves_the_same_alone_and_on_two_ranks(rank_pool, folder, tmp_path, device):
    common = (device, folder / "model", *sorted(folder.glob("*.txt")), "--length", 91, "--steps", 8, "--lr", 1e-2)
    one = _finetune(0, *common, "--out", tmp_path / "one")
    options = ("--out", tmp_path / "two", "--checkpointing")
    two, silent = rank_pool.run(_finetune, 2, *common, *options, device=device)
    # On a GPU the model runs in bfloat16.
    tolerance = 1e-5 if device == "cpu" else 2e-2
    assert len(one) == 8 and one[-1] < one[0] - 1 and two == pytest.approx(one, rel=tolerance) and not silent

    saved = [
        _finetune(0, device, tmp_path / name, folder / "0.txt", "--length", 91, "--steps", 1) for name in ("one", "two")
    ]
    assert saved[0][0] < one[0] - 1 and saved[1] == pytest.approx(saved[0], rel=tolerance)


@pytest.mark.parametrize(("encoding", "named"), [("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("cp1252", "cp1252")])
def test_finetune_reads_text_as_windows_saves_it(tmp_path, encoding, named):
    (tmp_path / "a.txt").write_bytes(TEXTS[1].replace("\n", "\r\n").encode(encoding))
    assert runpy.run_path(str(EXAMPLES / "finetune.py"))["read"](tmp_path / "a.txt", named) == TEXTS[1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "cannot read"),
        (b" \n", [], "every file is empty"),
        ("Déjà".encode("cp1252"), [], "is not utf-8 text"),
        ("fox".encode("utf-16-le"), [], "binary or UTF-16"),
        (b"fox", ["--encoding", "utf-9"], "no text encoding"),
        (b"fox" * 50, [], "pass --length 100"),
        (b"fox", ["--length", "1"], "at least 2"),
        *((b"fox", [f"--lr={rate}"], "must be a small number") for rate in ("nan", "inf", "1e38", "-1")),
    ],
)
def test_finetune_names_what_is_wrong(folder, tmp_path, capsys, content, options, message):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        _finetune(0, "cpu", folder / "model", tmp_path / "a.txt", *options)
    assert message in capsys.readouterr().err


def _diverge(rank, folder, out):
    # After one step the weights are still finite, and the only loss was too.
    for steps in (1, 5):
        options = ("--length", 50, "--steps", steps, "--lr", 1e30, "--out", out)
        with pytest.raises(SystemExit, match="2"), redirect_stderr(StringIO()) as errors:
            _finetune(rank, "cpu", folder / "model", folder / "0.txt", *options)
        assert "diverged at step 0, so nothing was saved" in errors.getvalue()


@pytest.mark.slow
def test_finetune_stops_and_saves_nothing_when_it_diverges(rank_pool, folder, tmp_path):
    _diverge(0, folder, tmp_path)
    rank_pool.run(_diverge, 2, folder, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("obstacle", ["a file", "under a file", "read-only", "a folder in the way", "full"])
def test_finetune_finds_out_before_training_that_it_cannot_save(folder, tmp_path, capsys, obstacle):
    out = tmp_path / "out"
    if obstacle in ("a file", "under a file"):
        out.touch()
        out = out if obstacle == "a file" else out / "tuned"
    elif obstacle == "read-only":
        out.mkdir(mode=0o555)
        if os.access(out, os.W_OK):
            pytest.skip("this user may write anywhere")
    elif obstacle == "a folder in the way":
        (out / "config.json").mkdir(parents=True)
    with (
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1000 if obstacle == "full" else 2**40)),
        mock.patch.object(torch.optim, "AdamW", side_effect=AssertionError("training began")),
        pytest.raises(SystemExit, match="2"),
    ):
        _finetune(0, "cpu", folder / "model", folder / "0.txt", "--length", 50, "--out", out)
    assert f"cannot save the model in {out}" in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
def test_the_benchmark_times_only_implementations_that_agree(device):
    # FlexAttention has no backward on a CPU.
    peers = benchmark.PEERS if device == "cuda" else ("sdpa",)
    arguments = (GROUPED | {"head_dim": 64}, 3, 1, 256, torch.device(device), peers)
    row = benchmark.measure(*arguments)
    figures = row["figures"]
    assert figures["spanwise / sdpa"] == pytest.approx(figures["spanwise, tokens/s"] / figures["sdpa, tokens/s"])
    assert "| spanwise, tokens/s |" in report.tables({"machine": "", "suites": {"model": {"tiny": row}}})
    with (
        mock.patch.object(plugin._attention, "_models_mask", return_value=sw.masks.causal(256)),
        pytest.raises(AssertionError, match="spanwise and sdpa differ"),
    ):
        benchmark.measure(*arguments)
