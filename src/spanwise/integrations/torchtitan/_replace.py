"""Rewrites a trainer's config."""

import copy
from dataclasses import fields, replace
from typing import Any, TypeVar

import spmd_types as spmd
from torchtitan.distributed.context_parallel import PTRRFlexAttentionCPLoadBalancer
from torchtitan.models.common import attention as theirs
from torchtitan.models.common.attention import cp_attention, cp_mla
from torchtitan.models.common.decoder import Decoder
from torchtitan.models.common.decoder_sharding import mla_kv_projection_sharding_config

from spanwise.context_parallel._placement import _SPARE_SMS
from spanwise.context_parallel._state import Strategy
from spanwise.integrations.torchtitan._attention import SpanwiseInnerAttention, Window
from spanwise.integrations.torchtitan._context_parallel import (
    SpanwiseCPInnerAttention,
    SpanwiseCPMLAAttention,
    SpanwiseLoadBalancerConfig,
)
from spanwise.platform._choice import BackendName

_Config = TypeVar("_Config")

# These are matched exactly: a subclass may compute something else, as Kimi's does for QK-Clip.
_CAUSAL = (
    theirs.FlexInnerAttention.Config,
    cp_attention.AllGatherKVFlexInnerAttention.Config,
    cp_attention.UlyssesFlexInnerAttention.Config,
)
_SLIDING = (
    theirs.SlidingWindowFlexInnerAttention.Config,
    cp_attention.AllGatherKVSlidingWindowFlexInnerAttention.Config,
    cp_attention.UlyssesSlidingWindowFlexInnerAttention.Config,
)
_VARLEN = (theirs.VarlenInnerAttention.Config, cp_attention.UlyssesVarlenInnerAttention.Config)
_MLA = (theirs.MLAAttention.Config, cp_mla.AllGatherKVMLAFlexAttention.Config, cp_mla.UlyssesMLAAttention.Config)


def replace_attention(
    config: _Config,
    *,
    balance: bool = True,
    strategy: Strategy = "auto",
    spare_sms: int = _SPARE_SMS,
    backend: BackendName | None = None,
) -> _Config:
    """A copy of a `Trainer.Config` whose decoder layers attend on Spanwise. Set its parallelism first.

    Args:
        balance: under context parallelism, shard each microbatch as `place` does, which levels the work of its
            documents. False keeps the config's own `context_parallel_load_balancer`.
        strategy, spare_sms: as in `place`.
        backend: as in `attention`.
    """
    if not isinstance(getattr(config, "model", None), Decoder.Config):
        seen = type(getattr(config, "model", config)).__qualname__
        raise TypeError(f"config must be a Trainer.Config whose model is a Decoder.Config, but found {seen}")
    result: Any = copy.deepcopy(config)
    is_sharded = result.parallelism.context_parallel_degree > 1
    options: dict[str, Any] = {"backend": backend}
    if is_sharded:
        options |= {"strategy": strategy, "spare_sms": spare_sms}
        if balance:
            result.parallelism.context_parallel_load_balancer = SpanwiseLoadBalancerConfig()
        _check_context_parallel(result)

    layers = [
        (name, layer, _window_of(name, layer.inner_attention))
        for name, layer, _, _ in result.model.traverse(theirs.Attention.Config)
        if not isinstance(layer, theirs.LinearAttention.Config)
    ]
    options["model_windows"] = tuple(sorted({window for _, _, window in layers}))
    # All are converted before any is set, since layers may share a config.
    converted = [_convert(layer.inner_attention, is_sharded, window=window, **options) for _, layer, window in layers]
    for (_, layer, _), inner in zip(layers, converted, strict=True):
        layer.inner_attention = inner
    result.__post_init__()
    return result


def _check_context_parallel(config: Any) -> None:
    if not config.training.disable_cuda_graphs:
        raise ValueError(
            "under context parallelism each microbatch has transfers of its own, which a CUDA graph cannot replay; "
            "set config.training.disable_cuda_graphs = True"
        )
    if isinstance(config.parallelism.context_parallel_load_balancer, PTRRFlexAttentionCPLoadBalancer.Config):
        raise ValueError("the PTRR load balancer reads FlexAttention's BlockMask; pass balance=True to use Spanwise's")


def _window_of(name: str, inner: Any) -> Window:
    if type(inner) in _MLA:
        return _window_of(f"{name}.inner_attention", inner.inner_attention)
    if type(inner) in _CAUSAL:
        return -1, 0
    if type(inner) in _VARLEN and min(inner.window_size) >= -1:
        return tuple(inner.window_size)
    if type(inner) in _SLIDING and inner.window_size >= 1:
        return inner.window_size - 1, 0
    if type(inner) in _VARLEN + _SLIDING:
        raise ValueError(f"{name}.inner_attention has window_size={inner.window_size}, which leaves no key to see")
    raise NotImplementedError(
        f"{name}.inner_attention is {type(inner).__qualname__}, and Spanwise replaces only torchtitan's flex, varlen "
        "and MLA attentions, not their subclasses; call replace_attention once, and before LoRATransform"
    )


def _convert(inner: Any, is_sharded: bool, **options: Any) -> Any:
    if type(inner) not in _MLA:
        kind = SpanwiseCPInnerAttention if is_sharded else SpanwiseInnerAttention
        return kind.Config(sharding_config=inner.sharding_config, **options)
    kept = {field.name: getattr(inner, field.name) for field in fields(theirs.MLAAttention.Config)}
    kept["inner_attention"] = _convert(inner.inner_attention, is_sharded, **options)
    # An all-gather's projection expects every rank's tokens.
    kept["wkv_b"] = replace(inner.wkv_b, sharding_config=mla_kv_projection_sharding_config(cp=spmd.S(0)))
    return (SpanwiseCPMLAAttention if is_sharded else theirs.MLAAttention).Config(**kept)
