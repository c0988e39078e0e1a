"""`ContextParallelMixin` on real ranks, against the plain trainer in one process, with eager attention."""

import os
from unittest import mock

import pytest
import torch

from tests.integrations import trainer_scenarios as runs
from tests.integrations.tiny_models import assert_same, plugin, transformers, twins
from tests.integrations.trainer_scenarios import EVAL, TRAIN, Job, documents, peft, tokenizer, trained, trl


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    _go_offline(monkeypatch)


def _go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def _on_a_rank(rank, scenarios, folder, *layout):
    # As torchrun sets them.
    os.environ |= {"LOCAL_WORLD_SIZE": os.environ["WORLD_SIZE"], "OMP_NUM_THREADS": "1"}
    with pytest.MonkeyPatch.context() as monkeypatch:
        _go_offline(monkeypatch)
        return {x.__name__: x(Job(folder / x.__name__, *layout)) for x in scenarios}


def assert_equal_to_one_process(rank_pool, folder, groups, size, *scenarios, device="cpu"):
    results = rank_pool.run(_on_a_rank, groups * size, scenarios, folder, groups, size, device, device=device)
    expected = {x.__name__: x(Job(folder / "reference" / x.__name__, groups, device=device)) for x in scenarios}
    for result in results:
        assert_same(result, expected)


def test_trainer_on_two_ranks_equals_one_process(rank_pool, tmp_path):
    assert_equal_to_one_process(rank_pool, tmp_path, 1, 2, runs.packed_rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        runs.packed_rows,
        runs.sft_with_lora_resumed,
        runs.padded_rows_with_metrics,
        runs.last_step_dropped,
        runs.stream_resumed,
        runs.sampler_that_differs_by_rank,
        runs.sft_of_a_multimodal_model,
        runs.model_that_takes_no_count,
        runs.indexer_loss,
        runs.fsdp2_from_loading,
    ],
)
def test_two_groups_of_two_equal_one_process(rank_pool, tmp_path, scenario):
    assert_equal_to_one_process(rank_pool, tmp_path, 2, 2, scenario)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [runs.collator_that_differs_by_rank, runs.sft_on_padded_packed_rows])
def test_one_group_of_three_equals_one_process(rank_pool, tmp_path, scenario):
    assert_equal_to_one_process(rank_pool, tmp_path, 1, 3, scenario)


@pytest.mark.slow
@pytest.mark.gpu
def test_fsdp2_equals_one_process(rank_pool, tmp_path):
    """Accelerate uses FSDP only on accelerators."""
    scenarios = (runs.sft_under_fsdp, runs.packed_rows_under_fsdp_resumed)
    assert_equal_to_one_process(rank_pool, tmp_path, 2, 2, *scenarios, device="cuda")


def test_a_size_of_one_changes_nothing(tmp_path):
    settings = {"label_smoothing_factor": 0.1}
    results = [trained(Job(tmp_path, 1, size).trainer(transformers.Trainer, settings=settings)) for size in (1, None)]
    assert_same(*results)


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def _misuses(job):
    class Unsharded(plugin.ContextParallelMixin, transformers.Trainer):
        compute_loss = OwnLoss.compute_loss

    trainer = job.trainer(transformers.Trainer)
    keywords = {"data_collator": trainer.data_collator, "context_parallel_size": 2}
    data = {"train_dataset": documents(TRAIN), "eval_dataset": documents(EVAL)}
    with pytest.raises(ValueError, match=r"must get the loss from super\(\).compute_loss"):
        Unsharded(twins("llama")[1], trainer.args, **data, **keywords).train()

    loader = torch.utils.data.DataLoader(documents(TRAIN), collate_fn=trainer.data_collator)
    trainer.get_train_dataloader = trainer.get_eval_dataloader = lambda *_: trainer.accelerator.prepare(loader)
    with pytest.raises(TypeError, match="use the trainer's own get_eval_dataloader"):
        trainer.evaluate()
    with pytest.raises(ValueError, match="the ranks disagree in shard_batch"):
        trainer.train()
    trainer = job.trainer(transformers.Trainer)
    trainer.evaluate()
    with pytest.raises(ValueError, match=r"neither DDP nor FSDP.*eval_on_start=True"):
        trainer.train()
    with pytest.raises(ValueError, match="needs labels in each batch"):
        job.trainer(transformers.Trainer, data_collator=transformers.DataCollatorWithPadding(tokenizer())).evaluate()


@pytest.mark.slow
def test_what_bypasses_the_groups_raises_at_the_first_step(rank_pool, tmp_path):
    rank_pool.run(_on_a_rank, 2, [_misuses], tmp_path, 1, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "must divide the number of ranks, which is 1"),
        ({"label_smoothing_factor": 0.1}, "set label_smoothing_factor=0"),
        ({"average_tokens_across_devices": False}, "set average_tokens_across_devices=True"),
        ({"neftune_noise_alpha": 5.0}, "NEFTune"),
        ({"use_liger_kernel": True}, "Liger"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches deals"),
        ({"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches deals"),
        ({"train_sampling_strategy": "batch_rebalance"}, "batch_rebalance deals"),
        ({"batch_eval_metrics": True}, "batch_eval_metrics"),
    ],
)
def test_a_setting_that_cannot_be_served_raises_at_start_up(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        Job(tmp_path, 1, 2).trainer(transformers.Trainer, settings=settings)


def test_a_model_or_a_loss_that_cannot_be_served_raises_at_start_up(tmp_path):
    def refused(message, base=transformers.Trainer, *pair, size=2, **keywords):
        with pytest.raises((ValueError, TypeError), match=message):
            Job(tmp_path, 1, size).trainer(base, *pair, **keywords)

    refused("must be at least 1", size=0)
    refused("must be an int", size=2.0)
    refused("OwnLoss.compute_loss may not suit a shard", OwnLoss)
    refused("compute_loss_func", compute_loss_func=print)
    pair = twins("llama")
    pair[1].loss_function = lambda logits, labels, **_: logits.mean()
    refused("model's loss_function is not Transformers' own", transformers.Trainer, pair)
    pair = twins("llama")
    pair[1].__class__ = type("Own", (type(pair[1]),), {"forward": lambda self, input_ids, labels: None})
    refused("model's forward is not Transformers' own", transformers.Trainer, pair)
    refused("attention is 'eager'", transformers.Trainer, twins("llama")[::-1])
    tagger = twins("llama", auto=transformers.AutoModelForTokenClassification)
    refused("does not predict the next token", transformers.Trainer, tagger)
    refused("router_aux_loss_coef=0", trl.SFTTrainer, twins("gpt_oss"))
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    refused("prompt learning", trl.SFTTrainer, peft_config=prompt)
    with mock.patch.object(transformers.Trainer, "get_sp_size", return_value=2):
        refused("another parallelism")

    class WithDeepSpeed(transformers.Trainer):
        def __init__(self, *args, **keywords):
            super().__init__(*args, **keywords)
            self.is_deepspeed_enabled = True

    refused("DeepSpeed", WithDeepSpeed)
