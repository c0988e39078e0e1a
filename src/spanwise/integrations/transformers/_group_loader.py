"""Data parallelism over groups of ranks: each group gets a batch of its own, and all its ranks get the same one."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

_Value = TypeVar("_Value")
_WORKER_OPTIONS = ("num_workers", "worker_init_fn", "prefetch_factor", "persistent_workers", "multiprocessing_context")


class GroupLoader:
    """A group's first rank loads its batches and sends them to the others, so a collator may be random.

    The groups take the samples in turn, and none is repeated to fill the last step. A group that is left without
    samples gets a batch of no rows, since it must still take part in that step's collectives.
    """

    def __init__(
        self, prepared: Any, dataset: Any, batch_size: int, drop_last: bool, group: "dist.ProcessGroup", device: Any
    ) -> None:
        """`prepared` is the loader that `Trainer` made of `dataset`. Only its parts are used."""
        self._group, self._device, self._batch_size = group, device, batch_size
        self._step_size = batch_size * dist.get_world_size() // group.size()
        first = dist.get_rank() // group.size() * batch_size
        self._deal = functools.partial(_deal, step_size=self._step_size, own=slice(first, first + batch_size))
        self._indices: list[list[int]] = []
        self._samples = 0
        self.skipped = 0
        """How many batches an epoch leaves out at its start."""

        options = {name: getattr(prepared, name) for name in _WORKER_OPTIONS}
        options["collate_fn"] = functools.partial(_collate, prepared.collate_fn)
        self.dataset: Any
        self._sampler: Any
        if isinstance(dataset, IterableDataset):
            self.dataset, self._sampler, self._drop_last = dataset, None, False
            self._loader = DataLoader(_Stream(dataset, self._deal), batch_size=None, **options)
        else:
            # Accelerate has seeded the sampler by epoch, and wrapped its batches to deal them to all the ranks.
            self.dataset, self._sampler = prepared.dataset, prepared.batch_sampler.batch_sampler.sampler
            self._drop_last = drop_last
            self._loader = DataLoader(self.dataset, batch_sampler=self._indices, **options)

    def __len__(self) -> int:
        steps, rest = divmod(len(self.dataset if self._sampler is None else self._sampler), self._step_size)
        return steps + (rest > 0 and not self._drop_last)

    def set_epoch(self, epoch: int) -> None:
        for part in (self._sampler, self.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batches = self._own_batches()
        while True:
            self._samples, batch = _from_first_rank(next(batches, (0, None)), self._group)
            total = torch.tensor(self._samples, device=self._device)
            dist.all_reduce(total)
            if not total:
                return
            yield batch or dict.fromkeys(("input_ids", "labels"), torch.zeros(0, 1, dtype=torch.long))

    def gather(self, x: Any) -> Any:
        """Joins every group's rows for the current batch, on the host. Only rows that stand for a sample are kept."""
        if isinstance(x, Mapping):
            return {name: self.gather(value) for name, value in x.items()}
        if not isinstance(x, Tensor):
            return type(x)(map(self.gather, x))
        samples = self._samples if self._group.rank() == 0 else 0
        parts: list[Any] = [None] * dist.get_world_size()
        # A copy, since a view is pickled with all its storage.
        dist.all_gather_object(parts, (x[:samples] if samples < self._batch_size else x).to("cpu", copy=True))
        return torch.cat(parts)

    def _own_batches(self) -> Iterator[tuple[int, dict[str, Any]]]:
        skipped = self.skipped
        if self._sampler is not None:
            # One rank draws the order, since a sampler may use a generator on which the ranks differ.
            order = _from_first_rank(list(self._sampler) if dist.get_rank() == 0 else [], None)
            self._indices[:] = self._deal(order[skipped * self._step_size : len(self) * self._step_size])
            skipped = 0
        return itertools.islice(self._loader if self._group.rank() == 0 else (), skipped, None)


class _Stream(IterableDataset[list[Any]]):
    def __init__(self, dataset: Iterable[Any], deal: Callable[[Iterable[Any]], Iterator[list[Any]]]) -> None:
        self.dataset, self.deal = dataset, deal

    def __iter__(self) -> Iterator[list[Any]]:
        return self.deal(self.dataset)


def _deal(samples: Iterable[_Value], step_size: int, own: slice) -> Iterator[list[_Value]]:
    samples = iter(samples)
    while batch := list(itertools.islice(samples, step_size))[own]:
        yield batch


def _collate(collator: Callable[[list[Any]], Mapping[str, Any]], samples: list[Any]) -> tuple[int, dict[str, Any]]:
    """A collator that packs leaves no trace of how many samples it had."""
    return len(samples), dict(collator(samples))


def _from_first_rank(value: _Value, group: "dist.ProcessGroup | None") -> _Value:
    box = [value]
    dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]
