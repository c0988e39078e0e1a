"""What stands behind a `Placement`: its masks, and all that is planned for them."""

import weakref
import zlib
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from spanwise._comm.link import Link, checksum
from spanwise._runtime import handles
from spanwise._runtime.device import check_can_wait, is_capturing
from spanwise.context_parallel._layout import Ints, Layout
from spanwise.context_parallel._profile import imbalance, pairs_before, span_edges
from spanwise.context_parallel._routes import find_routes
from spanwise.context_parallel._schedule import Schedule, make_schedule
from spanwise.context_parallel._shard import Shard, shard_of
from spanwise.context_parallel._traffic import plan_traffic
from spanwise.masks._mask import Identity, Mask, complete

Strategy = Literal["auto", "ring", "gather", "heads"]
STRATEGIES: tuple[Strategy, ...] = ("auto", "ring", "gather", "heads")

_LOPSIDED = 1.25
"""`auto` turns to Ulysses (`heads`) if the busiest rank has more than this times the mean work."""


class Planned(NamedTuple):
    """One mask on one placement."""

    mask: Mask
    schedule: Schedule | None
    """None where only `heads` can run, or the mask is empty."""
    is_lopsided: bool = False


class _Binding(NamedTuple):
    mask: Mask | None
    """A copy, which no later change to the caller's can reach."""
    description: str
    is_causal: bool
    """Whether `causal=True` would hide nothing more."""
    plans: dict[tuple[bool, torch.device], Planned]


def describe(mask: Mask | None) -> str:
    """Its shape and a digest of its contents: a sum of its words with scrambled odd weights, taken on its device."""
    if mask is None:
        return "no mask"
    words = mask._plan.data.contiguous().view(torch.int64) if mask.shape.numel() else mask._plan.data.long()
    weights = torch.arange(words.shape[2], device=mask.device).mul_(0x5851F42D4C957F2D)
    weights = weights.bitwise_xor_(weights >> 29).mul_(0x2545F4914F6CDD1D).bitwise_or_(1)
    return f"mask {list(mask.shape)} with digest {checksum((words * weights).sum(2))}"


def _is_causal(mask: Mask) -> bool:
    start, end = span_edges(mask)
    keys = torch.arange(mask.shape[3], dtype=torch.int32, device=mask.device)
    return not bool(((start < keys) & (end > 0)).any())


class State:
    def __init__(self, link: Link, layout: Layout, strategy: Strategy, device: torch.device, spare_sms: int) -> None:
        self.link, self.layout, self.strategy, self.device, self.spare_sms = link, layout, strategy, device, spare_sms
        self.key_link = link
        """What `ring` and `gather` send on."""
        digest = zlib.crc32(layout.edges.tobytes() + layout.ranks.tobytes())
        self.description = (
            f"{layout.length} tokens in layout {digest:08x}, nodes of {layout.node_size}, strategy {strategy!r}"
        )
        self._shards: dict[torch.device, Shard] = {}
        self._unmasked = _Binding(None, describe(None), False, {})
        # A placement that outlives its masks, or a mask its placements, must not keep them.
        self._bindings: weakref.WeakKeyDictionary[Identity, _Binding] = weakref.WeakKeyDictionary()
        self._captured: set[Identity] = set()

    def shard(self, device: torch.device) -> Shard:
        if device not in self._shards:
            with torch.inference_mode(False):
                self._shards[device] = shard_of(self.layout, self.link.rank, device)
        return self._shards[device]

    def bind(
        self, mask: Mask | None, moved: Mask | None, description: str, causal: bool, pairs: Ints | None = None
    ) -> None:
        """`moved` is the mask on this state's device, and `pairs` each rank's under it, if they are at hand."""
        if mask is not None and moved is not None and self._find(mask._handle) is None:
            copy = moved._with_data(moved._plan.data.clone())
            mask._handle = handles.create(Identity()) if mask._handle is None else mask._handle
            self._bindings[handles.resolve(mask._handle)] = _Binding(copy, description, _is_causal(copy), {})
        self.planned(None if mask is None else mask._handle, causal, self.device, pairs)

    def _find(self, handle: Tensor | None) -> _Binding | None:
        return None if handle is None else self._bindings.get(handles.resolve(handle))

    def describe_bound(self, handle: Tensor | None) -> str:
        binding = self._find(handle)
        return "no bound mask" if binding is None else binding.description

    def planned(self, handle: Tensor | None, causal: bool, device: torch.device, pairs: Ints | None = None) -> Planned:
        """For the mask with that handle, or for none. What was not planned ahead is planned now, by each rank alone."""
        binding = self._unmasked if handle is None else self._find(handle)
        if binding is None:
            raise unbound()
        if handle is not None and is_capturing():
            # The graph will read this binding's tables, whatever becomes of the mask.
            self._captured.add(identity := handles.resolve(handle))
            identity.is_captured = True
        key = (causal and not binding.is_causal, device)
        if key not in binding.plans:
            check_can_wait("the first call with this mask, `causal` and placement")
            with torch.inference_mode(False):
                length = self.layout.length
                binding.plans[key] = self._plan(complete(binding.mask, key[0], length, length, device), pairs)
        return binding.plans[key]

    def _plan(self, mask: Mask, pairs: Ints | None) -> Planned:
        if not mask.shape.numel() or (self.strategy == "heads" and self.link.world_size > 1):
            return Planned(mask, None)
        shard = self.shard(mask.device)
        routes = find_routes(mask, self.layout, shard.runs)
        if pairs is None and self.strategy == "auto":
            pairs = self.layout.totals(pairs_before(mask).cpu().numpy())
        is_lopsided = self.strategy == "auto" and pairs is not None and imbalance(pairs) > _LOPSIDED
        schedule = make_schedule(mask, shard, routes, plan_traffic(routes, self.layout, self.strategy))
        return Planned(mask, schedule, is_lopsided)


def unbound() -> ValueError:
    return ValueError(
        "mask is not bound to this placement, or was overwritten since; "
        "give it to sw.place, or call placement.bind(mask) on every rank"
    )
