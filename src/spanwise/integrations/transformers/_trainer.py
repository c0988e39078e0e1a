"""Context parallelism in Transformers' `Trainer`, and in TRL's `SFTTrainer`.

A trainer holds its group's whole batch, and only `compute_loss` sees a shard. `Trainer` divides each rank's summed loss
by the count of labels over all the groups, and multiplies it by the number of ranks, so the mean that DDP or FSDP
takes over all the ranks is the gradient of one process.
"""

import copy
import datetime
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from spanwise._core.checks import positive_count
from spanwise.context_parallel._placement import Placement
from spanwise.integrations.transformers import _trainer_rules
from spanwise.integrations.transformers._group_loader import GroupLoader
from spanwise.integrations.transformers._labels import IGNORED
from spanwise.integrations.transformers._sharding import shard_batch

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class ContextParallelMixin(_Base):
    """Shards each batch's tokens over a group of ranks: `class MyTrainer(ContextParallelMixin, SFTTrainer)`.

    It serves `Trainer` and TRL's `SFTTrainer`, under DDP or FSDP2, with a model that `shard_batch` takes. The groups
    are data parallel, and `per_device_train_batch_size` and `per_device_eval_batch_size` are a group's.

    Args:
        context_parallel_size: how many consecutive ranks share a batch. It divides the number of ranks. With 1, the
            default, the trainer is unchanged.
    """

    def __init__(self, *args: Any, context_parallel_size: int = 1, **kwargs: Any) -> None:
        self._context_size = positive_count("context_parallel_size", context_parallel_size)
        self._placement: Placement | None = None
        super().__init__(*args, **kwargs)
        if self._context_size == 1:
            return
        _trainer_rules.check(self, self._context_size, super().compute_loss)
        timeout = datetime.timedelta(seconds=self.args.ddp_timeout)
        self._context_group, _ = dist.new_subgroups(self._context_size, timeout=timeout)
        if not self.model_accepts_loss_kwargs:
            # `Trainer` gives such a model no count, and averages its batches' means. A shard cannot do without one.
            self.model_accepts_loss_kwargs, self.loss_is_scaled_for_ga = True, False

    def get_cp_size(self) -> int:
        """`Trainer` divides its count of labels by this, and its total batch size."""
        return self._context_size * super().get_cp_size()

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Shards the batch. The mean of all the ranks' results is the loss, and the outputs are this rank's shard."""
        if self._context_size == 1:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = self._with_a_row(inputs)
        if num_items_in_batch is None or self.loss_is_scaled_for_ga is False:
            _, num_items_in_batch = self.get_batch_samples(iter([inputs]), 1, self.args.device)
        shard = shard_batch(inputs, cast(Any, self.model).config, self._context_group)
        self._placement, marker = shard["placement"], shard["attention_mask"]
        # TRL counts tokens by `attention_mask`, so only the model gets the marker, which shows no padding.
        keep = inputs.get("attention_mask")
        keep = torch.ones_like(inputs["input_ids"]) if keep is None else keep
        shard["attention_mask"] = shard["placement"].shard(keep)

        def marked(**keywords: Any) -> Any:
            return model(**keywords | {"attention_mask": marker})

        return super().compute_loss(cast(Any, marked), shard, return_outputs, num_items_in_batch)

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Raises if the ranks' gradients would not be averaged, or if a subclass's loss skipped the sharding."""
        if self._context_size == 1:
            return super().training_step(model, *args, **kwargs)
        _trainer_rules.check_gradients_are_averaged(self, model)
        loss = super().training_step(model, *args, **kwargs)
        self._take_placement()
        return loss

    def prediction_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """The loss over all the groups' batches, with the whole logits and labels of this group's."""
        if self._context_size == 1:
            return super().prediction_step(model, inputs, *args, **kwargs)
        loss, logits, labels = super().prediction_step(model, self._with_a_row(inputs), *args, **kwargs)
        placement = self._take_placement()
        if logits is not None:
            logits = placement.unshard(logits if isinstance(logits, Tensor) else logits[0])
        return self.accelerator.reduce(loss, "mean"), logits, labels

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Counts each sample once, though a whole group holds it."""
        if self._context_size > 1:
            if not isinstance(dataloader, GroupLoader):
                raise TypeError(
                    f"with context_parallel_size, evaluation cannot tell which samples a {type(dataloader).__name__} "
                    "repeats; use the trainer's own get_eval_dataloader and get_test_dataloader"
                )
            self.gather_function = dataloader.gather
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skips the batches that each group has trained on."""
        if not isinstance(dataloader, GroupLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        resumed = copy.copy(dataloader)
        resumed.skipped = num_batches
        return resumed

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """This rank's share of the batch's."""
        return super().floating_point_ops(inputs) // self._context_size

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)
        self.state.num_input_tokens_seen = before + (self.state.num_input_tokens_seen - before) // self._context_size

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[..., Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        if self._context_size == 1:
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, dataloader_key)
        # With a key, `Trainer` would keep its own loader, and use that for the next evaluation.
        prepared = super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training)
        drop_last = self.args.dataloader_drop_last
        return GroupLoader(prepared, dataset, batch_size, drop_last, self._context_group, self.args.device)

    def _with_a_row(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """A model cannot run on no rows, so a group without samples runs it on padding."""
        if inputs.get("labels") is None:
            raise ValueError(f"context_parallel_size needs labels in each batch, and this one holds {list(inputs)}")
        if len(inputs["labels"]):
            return inputs
        zeros = torch.zeros(1, 2, dtype=torch.long, device=self.args.device)
        return {"input_ids": zeros, "position_ids": zeros, "attention_mask": zeros, "labels": zeros + IGNORED}

    def _take_placement(self) -> Placement:
        placement, self._placement = self._placement, None
        if placement is None:
            raise ValueError(
                f"{type(self).__name__} ran the model on a batch that was not sharded; with context_parallel_size, its "
                "compute_loss must get the loss from super().compute_loss"
            )
        return placement
