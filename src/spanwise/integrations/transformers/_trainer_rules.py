"""The settings under which a trainer would get a shard's loss wrong, or has never been checked."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers import __version__

from spanwise._runtime.versions import version_numbers
from spanwise.integrations.transformers import _shard_rules

_LOSSES = ("transformers.trainer", "trl.trainer.sft_trainer")
"""The modules whose `compute_loss` reads `shift_labels`, and divides a sum over tokens by `num_items_in_batch`."""


def check(trainer: Any, size: int, compute_loss: Callable[..., Any]) -> None:
    """`compute_loss` is the one that will be handed the shards."""
    if version_numbers(__version__) < (5, 27):
        raise ImportError(
            f"context_parallel_size needs Transformers 5.27 or newer, and {__version__} is installed; "
            "pip install 'transformers>=5.27'"
        )
    _shard_rules.check_model(trainer.model.config)
    reasons = [*_in_loss(trainer, compute_loss), *_in_data(trainer.args), *_in_ranks(trainer, size)]
    if reasons:
        raise ValueError(f"context_parallel_size={size} cannot work here:" + "".join(f"\n  {x}" for x in reasons))


def check_gradients_are_averaged(trainer: Any, model: Any) -> None:
    """`model` is as the trainer wrapped it. Accelerate prepares a model only once, and for evaluation adds no DDP."""
    is_sharded = trainer.is_fsdp_enabled or trainer.is_distributed_loading_by_transformers
    if not is_sharded and not any(isinstance(part, DistributedDataParallel) for part in model.modules()):
        raise ValueError(
            "the model is under neither DDP nor FSDP, so each rank would learn from its own shard alone. That happens "
            "if evaluate() or predict() comes before train(); use eval_on_start=True instead"
        )


def _in_loss(trainer: Any, compute_loss: Callable[..., Any]) -> Iterator[str]:
    args, model = trainer.args, trainer.model
    if compute_loss.__module__ not in _LOSSES:
        yield (
            f"{compute_loss.__qualname__} may not suit a shard; use Trainer or SFTTrainer, and list a class that "
            "extends their loss before ContextParallelMixin"
        )
    if not model.can_generate():
        yield f"{type(model).__name__} does not predict the next token; load the model with AutoModelForCausalLM"
    inner = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
    for name, function in (("forward", type(inner).forward), ("loss_function", inner.loss_function)):
        if not getattr(function, "__module__", "").startswith("transformers."):
            yield (
                f"the model's {name} is not Transformers' own, and might shift a shard's labels again or average its "
                "loss; use the stock one, and extend the trainer's compute_loss instead"
            )
    if trainer.compute_loss_func is not None:
        yield "compute_loss_func would get one rank's logits, and labels that are shifted already; leave it out"
    if args.label_smoothing_factor:
        yield "label smoothing would shift a shard's labels again; set label_smoothing_factor=0"
    if not args.average_tokens_across_devices:
        yield "the loss needs the count of labels over all the ranks; set average_tokens_across_devices=True"
    if trainer.neftune_noise_alpha is not None:
        yield "NEFTune would scale its noise by a shard's length; set neftune_noise_alpha=None"
    if args.use_liger_kernel:
        yield "Liger replaces the model's forward pass and its loss; set use_liger_kernel=False"
    if getattr(trainer, "aux_loss_enabled", False):
        yield _shard_rules.ROUTERS_ON_ONE_RANK
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            yield "prompt learning and activated LoRA would take each shard for a whole row; use plain LoRA"


def _in_data(args: Any) -> Iterator[str]:
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            yield f"{name} deals samples to ranks, not to groups; leave it out of accelerator_config"
    if args.train_sampling_strategy == "batch_rebalance":
        yield "batch_rebalance deals samples to ranks, not to groups; use another train_sampling_strategy"
    if args.batch_eval_metrics:
        yield "batch_eval_metrics needs Accelerate's own loader; turn it off, and use preprocess_logits_for_metrics"


def _in_ranks(trainer: Any, size: int) -> Iterator[str]:
    if (ranks := trainer.args.world_size) % size:
        yield f"it must divide the number of ranks, which is {ranks}; start a multiple of {size}, as with torchrun"
    if trainer.get_tp_size() * trainer.get_sp_size() * trainer.get_cp_size() > size:
        yield "another parallelism shares batches between ranks too; set tp_size, sp_size and cp_size to 1"
    if trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2):
        yield "DeepSpeed and FSDP1 are not supported; use DDP or FSDP2"
