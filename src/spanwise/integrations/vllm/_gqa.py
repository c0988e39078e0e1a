"""The back end `SPANWISE`: every step is one `paged_append` and one `paged_attention`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention import backend as base

from spanwise._core.checks import MAX_DIM
from spanwise.integrations.vllm._support import Support, check_layer
from spanwise.paged._api import paged_append, paged_attention

NAME = "SPANWISE"


class Step(NamedTuple):
    """vLLM keeps these tensors in place from step to step, so a CUDA graph follows them."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor


class Builder(base.AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = base.AttentionCGSupport.ALWAYS

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """The base's own is abstract."""
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        step = common_attn_metadata
        if step.causal is not True:
            raise NotImplementedError(f"{NAME} serves causal attention only; choose another attention_backend")
        return Step(step.num_actual_tokens, step.query_start_loc, step.seq_lens, step.block_table_tensor)


class Impl(base.AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = base.AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        check_layer(NAME, kv_cache_dtype, encoders=attn_type != base.AttentionType.DECODER)
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.kv_cache_dtype, self.sinks, self.logits_soft_cap = kv_cache_dtype, sinks, logits_soft_cap or None
        self._window = None if sliding_window is None else sliding_window - 1
        # vLLM builds a model with its device as the default one, and its dtype too.
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """From [pages, kv_heads, page_size, K then V]."""
        tokens = kv_cache.transpose(1, 2)
        return tokens[..., : self.head_size], tokens[..., self.head_size :]

    def _scales(self, layer: Any) -> dict[str, Any]:
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self.kv_cache_dtype.startswith("fp8") else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        count = len(slot_mapping)
        paged_append(*self._caches(kv_cache), key[:count], value[:count], slot_mapping, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """The output's scales are for back ends that offer to quantise it. There is no metadata while vLLM profiles."""
        if attn_metadata is None:
            return output.zero_()
        count, boundaries, lengths, block_table = attn_metadata
        paged_attention(
            query[:count],
            *self._caches(kv_cache),
            block_table,
            lengths,
            cu_seqlens_q=boundaries,
            window=self._window,
            scale=self.scale,
            softcap=self.logits_soft_cap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            out=output[:count],
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **self._scales(layer),
        )
        return output


class Backend(Support, base.AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_DIM

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
