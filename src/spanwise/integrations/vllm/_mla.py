"""The back end `SPANWISE_MLA`: decodes and speculative tokens. vLLM itself writes the cache, and runs the prefills."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import mla_attention as base
from vllm.v1.attention.backend import AttentionCGSupport

from spanwise.integrations.vllm._support import Support, check_layer
from spanwise.mla._api import mla_decode

NAME = "SPANWISE_MLA"


class Builder(base.MLACommonMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = base.QueryLenSupport.UNIFORM


class Impl(base.MLACommonImpl):  # type: ignore[misc]
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        check_layer(NAME, kv_cache_dtype, ALiBi=alibi_slopes, windows=sliding_window, softcap=logits_soft_cap)
        super().__init__(
            num_heads, head_size, scale, num_kv_heads, None, None, kv_cache_dtype, None, *arguments, **options
        )
        # q keeps its 16 bits beside an FP8 cache.
        self.supports_quant_query_input = False

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        q, step = torch.cat(q, -1) if isinstance(q, tuple) else q, attn_metadata.decode
        out, _ = mla_decode(
            q.unflatten(0, (len(step.seq_lens), -1)),
            kv_c_and_k_pe_cache[:, :, None],
            step.block_table,
            step.seq_lens,
            scale=self.scale,
            v_dim=self.kv_lora_rank,
            kv_scale=layer._k_scale if self.kv_cache_dtype.startswith("fp8") else None,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        return out.flatten(0, 1), None


class Backend(Support, base.MLACommonBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder
