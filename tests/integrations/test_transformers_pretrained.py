"""A real model on real text. It is downloaded, so a machine with no network skips these, unless it is CI."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.helpers import DEVICES
from tests.integrations.tiny_models import plugin, transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("smollm2")]


@pytest.fixture(scope="module")
def pretrained():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
        return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"cannot download {NAME}: {error}")


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_packed_text_has_the_logits_of_each_document_alone(pretrained, device):
    tokenizer, model = pretrained
    text = " ".join((ROOT / "LICENSE").read_text(encoding="utf-8").split())
    documents = tokenizer([text[:700], text[3000:3015], text[5000:5300]]).input_ids
    model.to(device).set_attn_implementation("eager")
    expected = torch.cat([model(torch.tensor([x], device=device)).logits for x in documents], 1)
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in documents])
    model.set_attn_implementation("spanwise")
    logits = model(**{name: x.to(device) for name, x in batch.items()}).logits
    # Logits reach 40, and have passed through 30 layers in float32.
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_greedy_generation_matches(pretrained, device):
    tokenizer, model = pretrained
    prompts = tokenizer(
        ["The capital of France is", "def fibonacci(n):\n    if n < 2:"], padding=True, return_tensors="pt"
    )
    texts = []
    for name in ("eager", "spanwise"):
        model.to(device).set_attn_implementation(name)
        texts.append(tokenizer.batch_decode(model.generate(**prompts.to(device), max_new_tokens=12, do_sample=False)))
    assert texts[0] == texts[1] and "Paris" in texts[1][0]


def test_continuous_batching_gives_the_tokens_of_generate(pretrained):
    tokenizer, model = pretrained
    model.cpu().set_attn_implementation("eager")
    prompts = tokenizer(["The capital of France is", "def fibonacci(n):\n    if n < 2:"]).input_ids
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=8)
    results = plugin.generate_batch(model, prompts, continuous_batching_config=batching, max_new_tokens=8)
    for prompt, result in zip(prompts, results.values(), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        assert prompt + result.generated_tokens == expected[0].tolist()


def test_the_grpo_example_prints_equal_scores(pretrained, capsys):
    with mock.patch.object(sys, "argv", ["grpo_scores.py"]):
        runpy.run_path(str(ROOT / "examples/grpo_scores.py"), run_name="__main__")
    shared, alone = zip(
        *(map(float, line.split()[:2]) for line in capsys.readouterr().out.splitlines()[1:-1]), strict=True
    )
    assert len(set(shared)) == 4 and shared == pytest.approx(alone, abs=1e-3)


def test_the_paged_example_decodes_transformers_tokens(pretrained, capsys):
    with mock.patch.object(sys, "argv", ["paged_decode.py"]):
        runpy.run_path(str(ROOT / "examples/paged_decode.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Paris" in printed and "Every token equals" in printed
