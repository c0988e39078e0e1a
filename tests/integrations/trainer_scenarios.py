"""Training runs, each of which takes a `Job` and returns what must not depend on how many ranks there are."""

import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from tests.integrations.multimodal_models import multimodal_twins
from tests.integrations.tiny_models import VOCAB, assert_same, config_of, plugin, transformers, twins

pytest.importorskip("transformers", minversion="5.27")
trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
datasets = pytest.importorskip("datasets")

# 9 and 5 leave a group without samples in the last step, and give the other a short batch.
TRAIN, EVAL = [20, 11, 9, 17, 2, 30, 5, 13, 8], [14, 3, 22, 9, 6]
SETTINGS = {
    "optim": "sgd",
    "learning_rate": 0.1,
    "num_train_epochs": 2,
    "gradient_accumulation_steps": 2,
    "logging_steps": 1,
    "eval_strategy": "epoch",
    "save_strategy": "no",
    "include_num_input_tokens_seen": "all",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "bf16": False,
}
TIMES = ("runtime", "per_second", "preparation_time")


def documents(lengths):
    rng = random.Random(len(lengths))
    return [{"input_ids": [rng.randrange(3, VOCAB - 3) for _ in range(length)]} for length in lengths]


def tokenizer():
    vocab = {"<|endoftext|>": 0} | {f"t{index}": index for index in range(1, VOCAB)}
    return transformers.GPT2Tokenizer(vocab=vocab, merges=[], pad_token="<|endoftext|>")


@dataclass
class Job:
    """`groups` of `size` ranks. With no size it is the reference: one process, which takes all the groups' samples."""

    folder: Path
    groups: int
    size: int | None = None
    device: str = "cpu"

    def trainer(self, base, pair=None, *, rows=2, settings=(), **keywords):
        is_sft = issubclass(base, trl.SFTTrainer)
        if self.size is None:
            rows *= self.groups
        else:
            base, keywords["context_parallel_size"] = type("T", (plugin.ContextParallelMixin, base), {}), self.size
        settings = SETTINGS | {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows} | dict(settings)
        config = trl.SFTConfig if is_sft else transformers.TrainingArguments
        args = config(self.folder, use_cpu=self.device == "cpu", **settings)
        defaults = {"train_dataset": documents(TRAIN), "eval_dataset": documents(EVAL)}
        if is_sft:
            defaults = {name: datasets.Dataset.from_list(x) for name, x in defaults.items()}
            defaults["processing_class"] = tokenizer()
        else:
            defaults["data_collator"] = transformers.DataCollatorWithFlattening()
        return base((pair or twins("llama"))[self.size is not None], args, **defaults | keywords)


def trained(trainer, checkpoint=None, but=()):
    """All that was logged, but for times, and the weights that were trained."""
    trainer.train(checkpoint and str(Path(trainer.args.output_dir) / f"checkpoint-{checkpoint}"))
    logs = [{k: float(v) for k, v in x.items() if not k.endswith((*TIMES, *but))} for x in trainer.state.log_history]
    weights = {name: x.detach() for name, x in trainer.model.named_parameters() if x.requires_grad}
    return logs, {name: (x.full_tensor() if hasattr(x, "full_tensor") else x).cpu() for name, x in weights.items()}


def packed_rows(job):
    return trained(
        job.trainer(transformers.Trainer, settings={"activation_checkpointing": True, "eval_on_start": True})
    )


def sft_with_lora_resumed(job, **settings):
    """Step 3 is in the middle of the second epoch, which has an order of its own."""
    settings |= {"packing": True, "padding_free": True, "max_length": 22, "save_strategy": "steps", "save_steps": 3}

    def trainer():
        lora = peft.LoraConfig(r=4, target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
        return job.trainer(trl.SFTTrainer, twins("gemma2"), rows=1, settings=settings, peft_config=lora)

    whole = trained(trainer())
    if job.size:
        dist.barrier()
    resumed = trained(trainer(), checkpoint=3)
    assert_same(resumed[1], whole[1])
    return whole, resumed


def padded_rows_with_metrics(job):
    def metrics(prediction):
        (best, first), labels = prediction.predictions, prediction.label_ids
        return {"rows": len(labels), "best": best[labels >= 0].mean(), "first": first[labels >= 0].mean()}

    trainer = job.trainer(
        transformers.Trainer,
        twins("qwen3"),
        settings={"include_num_input_tokens_seen": "non_padding", "dataloader_persistent_workers": True}
        | {"dataloader_num_workers": 1},
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        compute_metrics=metrics,
        preprocess_logits_for_metrics=lambda logits, labels: (logits.amax(2), logits[:, :, 0]),
    )
    # The count of operations includes padding, which depends on which samples share a batch.
    result = trained(trainer, but=["total_flos"])
    (best, _), labels, _ = trainer.predict(documents(EVAL))
    return result, labels, best[labels >= 0]


def last_step_dropped(job):
    return trained(job.trainer(transformers.Trainer, settings={"dataloader_drop_last": True}))


def stream_resumed(job):
    def trainer():
        stream = datasets.Dataset.from_list(documents(TRAIN)).to_iterable_dataset(3).shuffle(0, buffer_size=4)
        # The reference has no length by which to weigh a stream's last batch, so it evaluates a list.
        held_out = datasets.Dataset.from_list(documents(EVAL)).to_iterable_dataset() if job.size else documents(EVAL)
        settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1}
        settings["accelerator_config"] = {"dispatch_batches": False}
        return job.trainer(transformers.Trainer, settings=settings, train_dataset=stream, eval_dataset=held_out)

    whole = trained(trainer())
    if job.size:
        dist.barrier()
    return whole, trained(trainer(), checkpoint=1)


def sampler_that_differs_by_rank(job):
    class Shuffling(transformers.Trainer):
        def _get_train_sampler(self, dataset):
            return random.Random(self.args.process_index).sample(range(len(dataset)), len(dataset))

    return trained(job.trainer(Shuffling))


def collator_that_differs_by_rank(job):
    rng = random.Random(dist.get_rank() if job.size else 0)

    def crop(samples):
        cropped = [{"input_ids": x["input_ids"][: rng.randint(2, 20)]} for x in samples]
        return transformers.DataCollatorWithFlattening()(cropped)

    return trained(job.trainer(transformers.Trainer, data_collator=crop))


def sft_on_padded_packed_rows(job):
    settings = {"packing": True, "max_length": 33, "loss_type": "dft", "router_aux_loss_coef": 0.0}
    return trained(job.trainer(trl.SFTTrainer, twins("gpt_oss"), settings=settings))


def sft_of_a_multimodal_model(job):
    settings = {"include_num_input_tokens_seen": "non_padding", "ddp_find_unused_parameters": True}
    return trained(job.trainer(trl.SFTTrainer, multimodal_twins("gemma3"), settings=settings), but=["total_flos"])


def model_that_takes_no_count(job):
    # Under eager attention, this model's packed documents would see each other.
    _, model = multimodal_twins("qwen3_vl")
    assert not model.accepts_loss_kwargs
    return trained(job.trainer(transformers.Trainer, (model, model)))


def indexer_loss(job):
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "index_topk": 4, "num_key_value_heads": 4}
    pair = [plugin.replace_sparse_layers(x, indexer_loss="selected") for x in twins(config_of("glm_moe_dsa", **sizes))]
    return trained(job.trainer(transformers.Trainer, pair))


def fsdp2_from_loading(job):
    """Transformers itself shards the weights, which it does on a CPU too."""
    eager, _ = twins("llama")
    if job.size is None:
        return trained(job.trainer(transformers.Trainer, (eager, None)))
    eager.save_pretrained(job.folder / "model")
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.folder / "model", attn_implementation="spanwise", distributed_config={"fsdp_size": dist.get_world_size()}
    )
    assert isinstance(model, FSDPModule)
    return trained(job.trainer(transformers.Trainer, (None, model)))


def sft_under_fsdp(job):
    settings = {"packing": True, "padding_free": True, "max_length": 22}
    return trained(job.trainer(trl.SFTTrainer, rows=1, settings=settings | _fsdp(job)))


def packed_rows_under_fsdp_resumed(job):
    settings = {"save_strategy": "steps", "save_steps": 3, "optim": "adamw_torch", "adam_epsilon": 0.1} | _fsdp(job)
    whole = trained(job.trainer(transformers.Trainer, settings=settings))
    if job.size:
        dist.barrier()
    trainer = job.trainer(transformers.Trainer, settings=settings)
    resumed = trained(trainer, checkpoint=3)
    assert isinstance(trainer.model, FSDPModule) == bool(job.size)
    return whole, resumed


def _fsdp(job):
    return {"fsdp": True} if job.size else {}
