"""How a call's DTensors lie on their mesh, and the way to this rank's plain tensors and back.

PyTorch's `Shard` and `Replicate` are *shardings* here, since a placement is ours. Their module is slow to import, so
the functions import it.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spanwise._api._shards import check_placement
from spanwise._core.checks import check_are_tensors, is_dtensor
from spanwise._runtime import handles
from spanwise._runtime.torch_private import assume_constant_result
from spanwise.context_parallel._placement import Placement

Axes = tuple[str, ...]
"""The names of a tensor's axes. A mesh may split those called "batch", "heads" and "tokens"."""


def outline(x: Any) -> Any:
    """For the checks: a plain tensor with a DTensor's global shape, and no memory. Anything else stays as it is."""
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape) if is_dtensor(x) else x


class MeshLayout:
    """Which of q's axes each axis of its mesh splits. Every other tensor of the call follows q."""

    def __init__(self, inputs: dict[str, Any], axes: Axes, placement: Placement | None) -> None:
        """`inputs` are q, then k and any v, by the caller's names. All have these `axes`."""
        from torch.distributed.tensor import Replicate, Shard

        self._q_name = next(iter(inputs))
        q = inputs[self._q_name]
        self._mesh, self._sizes = q.device_mesh, dict(zip(axes, q.shape, strict=False))
        self._splits: list[str | None] = []
        for index, sharding in enumerate(q.placements):
            split = [axis for axis in ("batch", "heads", "tokens") if sharding == Shard(axes.index(axis))]
            if not split and sharding != Replicate():
                raise ValueError(
                    f"{self._seen(self._q_name, q, index)}, and must be Shard(0) for the batch, "
                    f"Shard({axes.index('heads')}) for the heads, or Replicate(); redistribute it"
                )
            self._splits.append(split[0] if split else None)
        self._check_tokens(q, axes.index("tokens"), placement)
        for name, x in inputs.items():
            if not is_dtensor(x):
                check_are_tensors(**{name: x})
                raise TypeError(
                    f"{name} is a plain tensor, and must be a DTensor as {self._q_name} is; use DTensor.from_local"
                )
            self.check(name, x, axes)

    def check(self, name: str, x: Any, axes: Axes) -> None:
        """On each axis of the mesh, x is split as q is, or is replicated. A plain tensor counts as replicated."""
        from torch.distributed.tensor import Replicate

        if not is_dtensor(x):
            if "tokens" in axes and "tokens" in self._splits:
                raise TypeError(
                    f"{name} is a plain tensor, and must be a DTensor whose tokens are sharded as {self._q_name}'s "
                    "are; use DTensor.from_local"
                )
            return
        if x.device_mesh != self._mesh:
            raise ValueError(f"{name} is on {x.device_mesh}, and must be on {self._q_name}'s mesh, {self._mesh}")
        for index, (split, wanted) in enumerate(zip(self._splits, self._shardings(axes), strict=True)):
            allowed = [wanted] if split not in axes or split == "tokens" else [wanted, Replicate()]
            if not any(x.placements[index] == each for each in allowed):
                raise ValueError(
                    f"{self._seen(name, x, index)}, and must be {' or '.join(map(repr, allowed))}, as that axis splits "
                    f"{f'the {split}' if split else 'nothing'} of {self._q_name}; redistribute it"
                )

    def ways(self, axis: str) -> int:
        """Into how many shards the mesh cuts it."""
        return math.prod([self._mesh.size(index) for index, split in enumerate(self._splits) if split == axis])

    def own(self, axis: str) -> tuple[int, int]:
        """The start and the length of this rank's shard. Each axis of the mesh in turn cuts as `torch.chunk` does."""
        start, length = 0, self._sizes[axis]
        for index, split in enumerate(self._splits):
            if split == axis:
                step = -(-length // self._mesh.size(index))
                before = min(step * self._mesh.get_coordinate()[index], length)
                start, length = start + before, min(step, length - before)
        return start, length

    def local(self, x: Any, axes: Axes) -> Any:
        """This rank's part of a checked tensor, or None. Its gradient is summed over the ranks that share that part."""
        from torch.distributed.tensor import DTensor, Partial

        if x is None:
            return None
        if not is_dtensor(x):
            x = DTensor.from_local(x, self._mesh, self._shardings(()))
        wanted = self._shardings(axes)
        pairs = zip(self._splits, wanted, strict=True)
        of_gradient = [each if split is None or split in axes else Partial() for split, each in pairs]
        return x.redistribute(self._mesh, wanted).to_local(grad_placements=of_gradient)

    def whole(self, x: Tensor, axes: Axes) -> Tensor:
        """The DTensor of which this rank has computed the part x."""
        from torch.distributed.tensor import DTensor

        if all(self._sizes[axis] % self.ways(axis) == 0 for axis in axes if axis in self._splits):
            return DTensor.from_local(x, self._mesh, self._shardings(axes))
        shape = [self._sizes[axis] if axis in self._splits else x.shape[i] for i, axis in enumerate(axes)]
        stride = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return DTensor.from_local(
            x.contiguous(), self._mesh, self._shardings(axes), shape=torch.Size(shape), stride=stride
        )

    def of_first_replica(self, x: Tensor) -> Tensor:
        """The x of the first of the ranks that hold the same part of q as this one."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        shardings = [Shard(0) if split is None else Replicate() for split in self._splits]
        return DTensor.from_local(x[None], self._mesh, shardings).full_tensor()[0]

    def _shardings(self, axes: Axes) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return [Shard(axes.index(split)) if split in axes else Replicate() for split in self._splits]

    def _check_tokens(self, q: Any, tokens: int, placement: Placement | None) -> None:
        """A placement's ranks hold different tokens of the same heads and batch. No other ranks split the tokens."""
        if placement is not None:
            check_placement(placement)
        placed = () if placement is None else _ranks_of(placement._handle)
        for index, split in enumerate(self._splits):
            if self._mesh.size(index) == 1 or (split != "tokens" and not placed):
                continue
            ranks = tuple(dist.get_process_group_ranks(self._mesh.get_group(index)))
            if split == "tokens" and ranks != placed:
                raise ValueError(
                    f"{self._seen(self._q_name, q, index)}, which splits its tokens among ranks {list(ranks)}; pass a "
                    "placement= that was made on that axis, or redistribute it over the batch or the heads"
                )
            if split != "tokens" and len([rank for rank in ranks if rank in placed]) > 1:
                raise ValueError(
                    f"{self._seen(self._q_name, q, index)}, but the placement deals tokens to ranks {list(placed)}, "
                    f"along that axis too; use Shard({tokens}) on the placement's axis, or a mesh without it"
                )

    def _seen(self, name: str, x: Any, index: int) -> str:
        names = self._mesh.mesh_dim_names
        return f"{name} is {x.placements[index]!r} on mesh axis {names[index] if names else index!r}"


@assume_constant_result
def _ranks_of(placement: Tensor) -> tuple[int, ...]:
    """The global ranks of the placement with this handle; none if it has one rank."""
    group = handles.resolve(placement).link.group
    return () if group is None else tuple(dist.get_process_group_ranks(group))
