"""The inner attentions of a sharded sequence, and the load balancer that shards it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchtitan.distributed.context_parallel import ContextParallelLoadBalancer, HeadTailCPLoadBalancer
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.attention import MLAAttention
from torchtitan.models.common.attention.cp_attention import AllGatherKVFlexInnerAttention, CPInnerAttention

from spanwise._comm.link import open_link
from spanwise.context_parallel._placement import Placement, assign
from spanwise.context_parallel._state import Strategy
from spanwise.integrations.torchtitan._attention import Metadata, SpanwiseInnerAttention, Window
from spanwise.masks._mask import Mask


class _Unplaced(NamedTuple):
    """`prepare_cp_metadata` is static, so a placement's options reach it with the masks."""

    masks: dict[Window, Mask]
    length: int
    strategy: Strategy
    spare_sms: int


class _Placing(CPInnerAttention):
    @staticmethod
    def prepare_cp_metadata(attention_metadata: _Unplaced, *, permutation: Tensor | None) -> Metadata:
        masks, length, strategy, spare_sms = attention_metadata
        group, device = spmd_mesh_group("cp"), next(iter(masks.values())).device
        order = torch.arange(length) if permutation is None else permutation[0]
        positions = order.tensor_split(group.size())[group.rank()]
        placement = Placement.from_positions(positions, group, strategy=strategy, device=device, spare_sms=spare_sms)
        for mask in masks.values():
            placement.bind(mask)
        return Metadata(masks, placement)


# torchtitan allows a load balancer only beside subclasses of the attentions that it knows to take any permutation.
AllGatherKVFlexInnerAttention.register(_Placing)


class SpanwiseCPInnerAttention(_Placing, SpanwiseInnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(CPInnerAttention.Config, SpanwiseInnerAttention.Config):
        strategy: Strategy
        spare_sms: int

        def build_attention_metadata(self, positions: Tensor, **unused: Any) -> Any:
            masks, _ = SpanwiseInnerAttention.Config.build_attention_metadata(self, positions)
            return _Unplaced(masks, len(positions), self.strategy, self.spare_sms)


class SpanwiseCPMLAAttention(_Placing, MLAAttention):
    """Expands this rank's latents, for a `SpanwiseCPInnerAttention` inside."""

    @dataclass(kw_only=True, slots=True)
    class Config(CPInnerAttention.Config, MLAAttention.Config):
        pass


@dataclass
class _Balancer(ContextParallelLoadBalancer):
    masks: list[Mask]

    def generate_permutation(self) -> Tensor:
        link = open_link(spmd_mesh_group("cp"))
        return assign(self.masks, link.world_size, node_size=link.node_size()).argsort(stable=True)[None]


@dataclass(kw_only=True, slots=True)
class SpanwiseLoadBalancerConfig(HeadTailCPLoadBalancer.Config):
    """Shards as `place` does. torchtitan accepts only its own balancers' configs, and so this extends one."""

    def build(self, *, seq_len: int, attention_metadata: _Unplaced) -> _Balancer:
        return _Balancer(list(attention_metadata.masks.values()))
