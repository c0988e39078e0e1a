"""The public calls that deal tokens to ranks: `assign`, `place` and `Placement`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from spanwise._comm.link import Link, open_link
from spanwise._comm.overlap import overlapping
from spanwise._core.checks import check_are_tensors, count, positive_count, refuse_dtensor, token_count
from spanwise._runtime import handles
from spanwise._runtime.compiling import never_compiled
from spanwise._runtime.device import check_can_wait
from spanwise.context_parallel._balance import balance
from spanwise.context_parallel._given import Order, checked_positions, gather_layout, order_of
from spanwise.context_parallel._layout import Layout, padded_layout
from spanwise.context_parallel._ops import take_shard, unshard_op
from spanwise.context_parallel._shard import padded
from spanwise.context_parallel._state import STRATEGIES, State, Strategy, describe
from spanwise.masks._checks import Device, send
from spanwise.masks._mask import Mask

_SPARE_SMS = 8


@never_compiled
def assign(masks: Mask | Sequence[Mask], world_size: int, *, node_size: int | None = None) -> Tensor:
    """Each token's rank under `place`: int64 [S], on the first mask's device. A pure function of its arguments.

    Ranks `r // node_size` share a host; by default all do.
    """
    masks, world_size = _as_list(masks), int(positive_count("world_size", world_size))
    node_size = world_size if node_size is None else int(positive_count("node_size", node_size))
    return balance(masks, world_size, node_size).layout.owners().to(masks[0].device)


@never_compiled
def place(
    masks: Mask | Sequence[Mask],
    group: Any,
    *,
    strategy: Strategy = "auto",
    device: Device = None,
    spare_sms: int = _SPARE_SMS,
    node_size: int | None = None,
) -> Placement:
    """Deals a batch's tokens to the ranks of a group, and binds the masks. Every rank calls it, with the same masks.

    Args:
        masks: the global masks of all the model's layers. Each has as many queries as keys, and all have one length.
        group: a process group, a 1-D `DeviceMesh`, or None for one rank.
        strategy: "ring", "gather" or "heads". "auto" picks one for each mask.
        device: where q, k and v will be; by default the masks' GPU, or else the group's.
        spare_sms: how many SMs NCCL may use for `ring` and `gather`. The persistent kernels leave it that many.
        node_size: ranks `r // node_size` share a host. By default it is found from the ranks' host names.
    """
    link = open_link(group)
    with _agreement(link, "place") as claims:
        masks = _as_list(masks)
        if device is None:
            device = next((mask.device for mask in masks if mask.device.type != "cpu"), None)
        options = _options(link, strategy, device, spare_sms, node_size)
        moved = [mask.to(options.device) for mask in masks]
        descriptions = [describe(mask) for mask in moved]
        layout, pairs = balance(moved, link.world_size, options.node_size)
        state = options.state(link, layout)
        claims += [*descriptions, state.description]
    for mask, on_device, description, by_rank in zip(masks, moved, descriptions, pairs, strict=True):
        state.bind(mask, on_device, description, False, by_rank)
    return _wrap(state)


class Placement:
    """Which rank holds which tokens, with the plans of the masks that are bound to it. It serves every layer."""

    positions: Tensor
    """int64 [ceil(S / W)]: the global index of each local token, ascending, then -1 for padding. Or those given."""
    length: int
    """S, the global count of tokens."""
    rank: int
    world_size: int
    strategy: Strategy
    _count: int
    """This rank's tokens, without the padding."""
    _positions: Tensor
    """Of a shard as the ops take it."""
    _own_positions: Tensor
    """A copy that the caller's changes to `positions` cannot reach."""
    _host_positions: Tensor
    _order: Order | None
    _handle: Tensor

    def __init__(self) -> None:
        raise TypeError("build a Placement with spanwise.place, or Placement.contiguous, zigzag or from_positions")

    @staticmethod
    def contiguous(
        length: int,
        group: Any,
        *,
        strategy: Strategy = "auto",
        device: Device = None,
        spare_sms: int = _SPARE_SMS,
        node_size: int | None = None,
    ) -> Placement:
        """Rank r holds the r-th `ceil(S / W)` tokens, as `torch.chunk` cuts. Collective; the options are `place`'s."""
        return _fixed(1, length, group, strategy, device, spare_sms, node_size)

    @staticmethod
    def zigzag(
        length: int,
        group: Any,
        *,
        strategy: Strategy = "auto",
        device: Device = None,
        spare_sms: int = _SPARE_SMS,
        node_size: int | None = None,
    ) -> Placement:
        """Rank r holds the r-th and the r-th last of 2W chunks, which levels a causal mask. See `contiguous`."""
        return _fixed(2, length, group, strategy, device, spare_sms, node_size)

    @staticmethod
    def from_positions(
        positions: Tensor | Sequence[int],
        group: Any,
        *,
        strategy: Strategy = "auto",
        device: Device = None,
        spare_sms: int = _SPARE_SMS,
        node_size: int | None = None,
    ) -> Placement:
        """For tokens that are sharded already. Collective; the options are `place`'s.

        Args:
            positions: int [n]: the global index of each of this rank's tokens, in any order; -1 is padding. The ranks
                together name each token once, and their counts may differ. Shards and results have this order.
        """
        return _from_positions(positions, group, strategy, device, spare_sms, node_size)

    @never_compiled
    def bind(self, mask: Mask | None, *, causal: bool = False) -> None:
        """Plans one more mask of this length. Every rank calls it, with the same mask.

        Calls with no mask, or with `causal=True`, need no binding: the first one plans itself, and waits for the
        device. Give the same arguments here to do that beforehand.
        """
        state: State = handles.resolve(self._handle)
        with _agreement(state.link, "bind") as claims:
            if mask is not None:
                _check_mask("mask", mask, self.length)
            moved = None if mask is None else mask.to(state.device)
            description = describe(moved)
            claims += [description, f"causal={bool(causal)}", state.description]
        state.bind(mask, moved, description, bool(causal))

    def shard(self, x: Tensor, dim: int = 1, fill: float = 0) -> Tensor:
        """This rank's tokens of a global tensor, as `positions` lists them, with `fill` for padding."""
        dim = _check_axis(x, dim, self.length, "the placement's length")
        is_here = x.device == self._own_positions.device
        positions = self._own_positions if is_here else send(self._host_positions, x.device)
        return take_shard(x, positions, dim, _checked_fill(fill, x.dtype))

    def unshard(self, x: Tensor, dim: int = 1) -> Tensor:
        """The global tensor, from every rank's shard. Collective. Its gradient is this rank's slice, with no sum."""
        check_are_tensors(x=x)
        self._check_given("x", x, dim)
        x = self._padded(x, dim)
        dim = _check_axis(x, dim, len(self._positions), "a padded shard")
        return unshard_op(x, self._handle, self._positions.to(x.device), dim, self.length)

    def _padded(self, x: Any, dim: Any) -> Any:
        """A shard as the ops take it. Anything else is left to the checks."""
        size = len(self._positions)
        if not _has_axis(x, dim):
            return x
        if self._order is not None:
            fits = x.shape[dim] == len(self._own_positions)
            return take_shard(x, self._order.inward.to(x.device), int(dim) % x.ndim, 0) if fits else x
        if x.shape[dim] == size or x.shape[dim] != self._count:
            return x
        return padded(x, int(dim) % x.ndim, size)

    def _check_given(self, name: str, x: Any, dim: Any) -> None:
        """A shard of another length was not reordered, and might pass for one that was."""
        if self._order is not None and _has_axis(x, dim) and x.shape[dim] != len(self._own_positions):
            raise ValueError(
                f"{name} has shape {list(x.shape)}, and needs {len(self._own_positions)} tokens along dim {dim}: "
                "one for each of the positions that this rank gave"
            )

    def _as_given(self, x: Tensor, dim: int, fill: float, tokens: int) -> Tensor:
        """An op's result, in the form of the caller's shards, which have that many tokens."""
        if self._order is not None:
            return take_shard(x, self._order.outward.to(x.device), dim, fill)
        return x if x.shape[dim] == tokens else x.narrow(dim, 0, tokens)

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)!r}" for name in ("length", "rank", "world_size", "strategy"))
        return f"Placement({', '.join(fields)})"

    def __copy__(self) -> Placement:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Placement:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Placement belongs to its process and cannot be pickled; store its masks, and place them again"
        )


def _wrap(state: State, given: Tensor | None = None) -> Placement:
    """Collective, once the ranks have agreed. `given` is the caller's own positions, on the host."""
    if state.strategy != "heads":
        state.key_link = overlapping(state.link, state.spare_sms)
    placement = object.__new__(Placement)
    shard = state.shard(state.device)
    placement._count, placement._positions = len(shard.tokens), shard.positions
    with torch.inference_mode(False):
        placement._own_positions = shard.positions if given is None else send(given.clone(), state.device)
        placement._host_positions = shard.positions.cpu() if given is None else given.clone()
        placement._order = None if given is None else order_of(given, state.layout.shard, state.device)
        placement.positions = placement._own_positions.clone()
    placement.length, placement.strategy = state.layout.length, state.strategy
    placement.rank, placement.world_size = state.link.rank, state.link.world_size
    placement._handle = handles.create(state)
    return placement


@never_compiled
def _fixed(sweeps: int, length: int, group: Any, *options: Any) -> Placement:
    link = open_link(group)
    with _agreement(link, "Placement.contiguous or Placement.zigzag") as claims:
        state = _options(link, *options).state(
            link, padded_layout(token_count("length", length), link.world_size, sweeps)
        )
        claims.append(state.description)
    return _wrap(state)


@never_compiled
def _from_positions(positions: Any, group: Any, *options: Any) -> Placement:
    link = open_link(group)
    with _agreement(link, "Placement.from_positions") as claims:
        own, checked = checked_positions(positions), _options(link, *options)
        claims.append(f"nodes of {checked.node_size}, strategy {checked.strategy!r}")
    return _wrap(checked.state(link, gather_layout(link, own)), own)


@contextlib.contextmanager
def _agreement(link: Link, call: str) -> Iterator[list[str]]:
    """Compares the ranks' claims. A rank whose block raises still takes part, so that the others raise too."""
    check_can_wait(call)
    claims: list[str] = []

    def agree(claim: str) -> None:
        # The block may have asked for this on some ranks only, and a group's first asking is collective.
        link.node_size()
        link.agree(call, claim)

    try:
        yield claims
    except Exception as error:
        with contextlib.suppress(ValueError):
            agree(f"{type(error).__name__}: {error}")
        raise
    agree(", ".join(claims))


class _Options(NamedTuple):
    strategy: Strategy
    device: torch.device
    spare_sms: int
    node_size: int

    def state(self, link: Link, layout: Layout) -> State:
        return State(link, layout.on_nodes(self.node_size), self.strategy, self.device, self.spare_sms)


def _options(link: Link, strategy: Strategy, device: Device, spare_sms: int, node_size: int | None) -> _Options:
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy is {strategy!r}, and must be 'auto', 'ring', 'gather' or 'heads'")
    # A tensor's device has its index filled in.
    device = torch.empty(0, device=link.device if device is None else device).device
    link.adopt(device)
    node_size = link.node_size() if node_size is None else int(positive_count("node_size", node_size))
    return _Options(strategy, device, count("spare_sms", spare_sms), node_size)


def _as_list(masks: Any) -> list[Mask]:
    if not isinstance(masks, (list, tuple)):
        _check_mask("masks", masks, None)
        return [masks]
    if not masks:
        raise ValueError("masks is empty, and needs at least one mask")
    for index, mask in enumerate(masks):
        _check_mask(f"masks[{index}]", mask, masks[0].shape[2] if index else None)
    return list(masks)


def _check_mask(name: str, mask: Any, length: int | None) -> None:
    if not isinstance(mask, Mask):
        raise TypeError(f"{name} must be a Mask, not {type(mask).__name__}")
    _, _, q_len, k_len = mask.shape
    if q_len != k_len:
        raise ValueError(f"{name} has {q_len} queries and {k_len} keys; a placement needs as many of each")
    if length is not None and q_len != length:
        raise ValueError(f"{name} is for {q_len} tokens, and needs the placement's {length}")


def _checked_fill(fill: Any, dtype: torch.dtype) -> float:
    if isinstance(fill, (np.generic, np.ndarray, Tensor)) and fill.ndim == 0:
        fill = fill.item()
    if not isinstance(fill, (int, float)):
        raise TypeError(f"fill must be a number, not {type(fill).__name__}")
    if not (dtype.is_floating_point or dtype.is_complex):
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not least <= fill <= most or fill != int(fill):
            raise ValueError(f"fill is {fill}, which x's {dtype} cannot hold")
    return fill


def _has_axis(x: Any, dim: Any) -> bool:
    return isinstance(x, Tensor) and isinstance(dim, (int, np.integer)) and -x.ndim <= int(dim) < x.ndim


def _check_axis(x: Any, dim: Any, size: int, meaning: str) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    refuse_dtensor("x", x)
    if not _has_axis(x, dim):
        raise ValueError(f"dim is {dim!r}, which is no axis of x's shape {list(x.shape)}")
    if x.shape[dim] != size:
        raise ValueError(f"x has shape {list(x.shape)}, and needs {size} tokens along dim {dim}: {meaning}")
    return int(dim) % x.ndim
