"""The layers of DeepSeek V3.2 and GLM-5: attention on the latent itself, over the tokens that an indexer selects."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

from spanwise._api import indexer_loss, sparse_attention
from spanwise.integrations.transformers._sparse._absorbing import matrix_of
from spanwise.integrations.transformers._sparse._indexing import Choice, check_dropout, choose, gradients_for
from spanwise.integrations.transformers._sparse._layout import Layout, layout_in

Angles = tuple[Tensor, Tensor]
"""RoPE's cosines and sines."""


class SpanwiseDeepseekV32Indexer(v32.DeepseekV32Indexer):
    def forward(self, hidden_states: Tensor, q_resid: Tensor, angles: Angles, layout: Layout, cache: Any) -> Choice:
        return _index(self, v32.apply_rotary_pos_emb, hidden_states, q_resid, angles, layout, cache)


class SpanwiseGlmMoeDsaIndexer(glm.GlmMoeDsaIndexer):
    def forward(self, hidden_states: Tensor, q_resid: Tensor, angles: Angles, layout: Layout, cache: Any) -> Choice:
        return _index(self, glm.apply_rotary_pos_emb_interleave, hidden_states, q_resid, angles, layout, cache)


class SpanwiseDeepseekV32Attention(v32.DeepseekV32Attention):
    def forward(
        self, hidden_states: Tensor, position_embeddings: Angles, attention_mask: Any, **keywords: Any
    ) -> tuple[Tensor, None]:
        return _attend(self, hidden_states, position_embeddings, layout_in(attention_mask), keywords)[0], None


class SpanwiseGlmMoeDsaAttention(glm.GlmMoeDsaAttention):
    def forward(
        self, hidden_states: Tensor, position_embeddings: Angles, attention_mask: Any, **keywords: Any
    ) -> tuple[Tensor, None, Tensor | None]:
        out, indices = _attend(self, hidden_states, position_embeddings, layout_in(attention_mask), keywords)
        return out, None, indices


REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    v32.DeepseekV32Attention: SpanwiseDeepseekV32Attention,
    v32.DeepseekV32Indexer: SpanwiseDeepseekV32Indexer,
    glm.GlmMoeDsaAttention: SpanwiseGlmMoeDsaAttention,
    glm.GlmMoeDsaIndexer: SpanwiseGlmMoeDsaIndexer,
}


def _index(
    indexer: Any, rotate: Callable[..., Any], x: Tensor, low_rank: Tensor, angles: Angles, layout: Layout, cache: Any
) -> Choice:
    rope, heads = indexer.qk_rope_head_dim, indexer.n_heads
    q, k = indexer.wq_b(low_rank).unflatten(2, (heads, -1)), indexer.k_norm(indexer.wk(x))[:, :, None]
    turned = rotate(q[..., :rope], k[..., :rope], *angles, unsqueeze_dim=2)
    q, k = (torch.cat((new.to(old.dtype), old[..., rope:]), 3) for new, old in zip(turned, (q, k), strict=True))
    k = k[:, :, 0]
    if cache is not None:
        assert layout.counts is not None
        counts = layout.counts.to(k.device)
        k = cache.update_compressed_states(v32.prepare_indexer_keys(k, counts), indexer.layer_idx, counts, x.shape[1])
        if layout.filed_at is not None:
            k = k.take_along_dim(layout.filed_at.to(k.device)[..., None], 1)
    # Transformers keeps this projection in float32 in a float16 model.
    weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)).float()
    return choose(q, k, weights * (indexer.softmax_scale * heads**-0.5), indexer.index_topk, layout.mask, layout)


def _attend(
    layer: Any, x: Tensor, angles: Angles, layout: Layout, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """(the layer's output, its selection for any later layer that shares it)."""
    check_dropout(layer)
    cache, losses = keywords.get("cache"), layout.losses
    low_rank = layer.q_a_layernorm(layer.q_a_proj(x))
    choice, indices = None, keywords.get("prev_topk_indices")
    if layer.indexer is not None:
        with gradients_for(layout):
            choice = layer.indexer(x.detach(), low_rank.detach(), angles, layout, cache)
        indices = choice.indices
    elif indices is None and not (losses is not None and losses.is_dense):
        raise ValueError(f"layer {layer.layer_idx} shares a selection, but no layer before it has an indexer")
    q, latent, to_values = _operands(layer, x, low_rank, angles, cache)

    entries, block = indices, 1
    if entries is None:
        entries, block = x.new_zeros(*x.shape[:2], 1, dtype=torch.int32), layout.mask.shape[3]
    options: dict[str, Any] = {"scale": layer.scaling, "placement": layout.placement}
    options["deterministic"] = bool(keywords.get("deterministic"))
    out, lse = sparse_attention(
        q, latent, None, entries, layout.mask, v_dim=layer.kv_lora_rank, block=block, return_lse=True, **options
    )
    out = layer.o_proj(_by_head(out, to_values).flatten(2))
    if losses is not None and choice is not None:
        operands = (choice.q, choice.k, choice.weights, q.detach(), latent.detach(), indices, layout.mask)
        out = losses.attach(layer.layer_idx, indexer_loss(*operands, lse=lse.detach(), **options), out)
    return out, indices


def _operands(layer: Any, x: Tensor, low_rank: Tensor, angles: Angles, cache: Any) -> tuple[Tensor, Tensor, Tensor]:
    """(q, [B, Sq, H, rank + rope]; the latent, [B, Sk, 1, rank + rope]; each head's values of it, [H, rank, v_dim])."""
    nope, rope, rank = layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.kv_lora_rank
    q = layer.q_b_proj(low_rank).unflatten(2, (-1, nope + rope))
    if q.shape[2] != layer.num_heads:
        raise ValueError(
            f"q_b_proj gives {q.shape[2]} of the layer's {layer.num_heads} heads; the layers from "
            "replace_sparse_layers do not support tensor parallelism"
        )
    q, q_rope = q.split([nope, rope], 3)
    latent, k_rope = layer.kv_a_proj_with_mqa(x).split([rank, rope], 2)
    latent = layer.kv_a_layernorm(latent)[:, :, None]
    q_rope, k_rope = v32.apply_rotary_pos_emb_interleave(q_rope, k_rope[:, :, None], *angles, unsqueeze_dim=2)
    if cache is not None:
        stored = cache.update(latent.transpose(1, 2), k_rope.transpose(1, 2), layer.layer_idx)
        latent, k_rope = (part.transpose(1, 2) for part in stored)
    # A step of `generate` need not wait for the device to check what its prompt has.
    matrix = matrix_of(layer.kv_b_proj, latent, should_check=x.shape[1] > 1 or latent.shape[1] == 1)
    to_keys, to_values = matrix.unflatten(0, (layer.num_heads, -1)).split([nope, layer.v_head_dim], 1)
    q = _by_head(q, to_keys)
    return torch.cat((q, q_rope.to(q.dtype)), 3), torch.cat((latent, k_rope), 3).to(q.dtype), to_values.mT


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[B, S, H, m] times [H, m, n]."""
    return torch.bmm(x.flatten(0, 1).transpose(0, 1), matrices).transpose(0, 1).unflatten(0, x.shape[:2])
