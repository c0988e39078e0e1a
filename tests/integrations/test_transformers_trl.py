"""TRL's own `SFTTrainer`, against plain gradient descent on each document alone."""

import pytest
import torch

from tests.integrations.tiny_models import VOCAB, assert_same, each_alone, tokens, transformers, twins, warned

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

LENGTHS, RATE, STEPS = [20, 11, 9, 17, 2, 30, 5], 0.1, 2


@pytest.mark.parametrize(
    ("kind", "options", "rows"),
    [
        ("llama", {}, 3),
        ("gemma2", {"pad_to_multiple_of": 24}, 3),
        ("llama", {"padding_free": True}, 1),
    ],
)
def test_packed_sft_takes_the_steps_of_its_documents_alone(tmp_path, monkeypatch, kind, options, rows):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    eager, ours = twins(kind)
    documents, shapes = [tokens(length) for length in LENGTHS], []
    ours.register_forward_pre_hook(lambda _, args, kwargs: shapes.append(kwargs["input_ids"].shape), with_kwargs=True)
    vocab = {"<|endoftext|>": 0} | {f"t{index}": index for index in range(1, VOCAB)}
    settings = trl.SFTConfig(
        tmp_path,
        packing=True,
        max_length=34,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        **options,
    )
    trainer = trl.SFTTrainer(
        ours,
        settings,
        train_dataset=datasets.Dataset.from_dict({"input_ids": [x.tolist() for x in documents]}),
        processing_class=transformers.GPT2Tokenizer(vocab=vocab, merges=[]),
    )
    with warned():
        trainer.train()
    assert [shape[0] for shape in shapes] == [rows] * STEPS

    optimizer = torch.optim.SGD(eager.parameters(), RATE)
    for step in range(STEPS):
        loss = each_alone(eager, documents)[1]
        assert_same(trainer.state.log_history[step]["loss"], loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_same(ours.state_dict(), eager.state_dict())
