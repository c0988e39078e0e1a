"""A few steps of torchtitan's debug models, through its own trainer and data loader."""

import tests.integrations.torchtitan_on_cpu  # noqa: F401

# isort: split
import importlib
import tempfile
import zlib
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch.distributed.tensor import distribute_tensor
from torchtitan.components.data import FirstFitPackingConfig, GrainDataLoader, SingleDatasetConfig
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.base.module import Module
from torchtitan.models.common.aux_loss import AuxLoss
from torchtitan.models.gpt_oss import flavors as gpt_oss
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

LENGTH, STEPS = 256, 3
_EXPERTS_IN_FLOAT32 = mock.patch("torch.Tensor.bfloat16", lambda x: x)


class Documents:
    def build(self):
        random = np.random.default_rng(0)
        texts = [random.integers(2048, size=length + 1) for length in (170, 1, 60, 90, 33, 200, 256, 7, 140) * 4]
        return [TextSequence(input_ids=text[:-1], labels=text[1:]) for text in texts]


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    encode = decode = get_vocab_size = None

    def __init__(self, config, tokenizer_path):
        super().__init__()


def debug_config(name, attention="flex", **degrees):
    """A debug model's first layers, in float32, on packed and padded rows. A step takes two rows."""
    parallelism = ParallelismConfig(**degrees)
    build = importlib.import_module(f"torchtitan.models.{name}").build_model_config
    # gpt-oss is made smaller, and its tokens use every expert, so that rounding decides no route.
    layers, heads = gpt_oss._build_gptoss_layers, gpt_oss._make_gptoss_attn_config
    with mock.patch.multiple(
        gpt_oss,
        _build_gptoss_layers=lambda **sizes: layers(**sizes | {"hidden_dim": 64, "num_experts": 2, "top_k": 2}),
        _make_gptoss_attn_config=lambda **sizes: heads(**sizes, n_heads=4, n_kv_heads=2),
    ):
        model = build("debugmodel", seq_len=LENGTH, attn_backend=attention, parallelism=parallelism)
    model.layers, model.local_compile_regions = model.layers[: 1 if name == "deepseek_v3" else 2], []
    config = Trainer.Config(
        model=model,
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        tokenizer=NoTokenizer.Config(),
        dataloader=GrainDataLoader.Config(
            dataset=FirstFitPackingConfig(dataset=SingleDatasetConfig(source=Documents())), shuffle=False
        ),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3, eps=1e-5)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=LENGTH,
            num_tokens_per_train_step=2 * LENGTH,
            max_context_length=LENGTH,
            steps=STEPS,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        metrics=MetricsProcessor.Config(log_freq=1, enable_wandb=False, enable_tensorboard=False),
        debug=DebugConfig(seed=0, enable_structured_logging=False),
    )
    # Afterwards, since the config refuses context parallelism until its attention is replaced.
    config.parallelism = parallelism
    return config


@torch.no_grad()
def _set_weights(model):
    """The trainer's own depend on the sharding, and are so small that attention is nearly uniform."""
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        values = values / weight.shape[-1] ** 0.5 if weight.ndim > 1 else 1 + values / 10
        weight.copy_(distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None))


def train(rank, config):
    """[steps, 2]: the losses and gradient norms that the trainer logs."""
    # A class keeps these for the process, so ranks that have run other models would disagree on what to reduce.
    AuxLoss._group_counts.clear()
    with tempfile.TemporaryDirectory() as config.dump_folder:
        with mock.patch.object(Module, "_init_self_parameters"):
            trainer = config.build()
        _set_weights(*trainer.engine.model_parts)
        batches = trainer.microbatch_generator(trainer.dataloader)
        with mock.patch.object(trainer.metrics_processor, "log") as log, _EXPERTS_IN_FLOAT32:
            for _ in range(STEPS):
                trainer.train_step(batches)
        trainer.close()
    return torch.tensor([[call.args[1], call.args[3]] for call in log.call_args_list])
