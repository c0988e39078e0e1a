"""The layers of DeepSeek V4: one softmax over a sink, a window of tokens, and entries that pool the earlier ones."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from spanwise._api import attention, indexer_loss, sparse_attention
from spanwise._core.dtypes import autocast
from spanwise.integrations.transformers._sparse._indexing import Choice, check_dropout, choose, gradients_for
from spanwise.integrations.transformers._sparse._layout import Layout, layout_in
from spanwise.masks._compressed import Entries


class SpanwiseDeepseekV4Indexer(v4.DeepseekV4Indexer):
    def forward(self, x: Tensor, low_rank: Tensor, position_ids: Tensor, layout: Layout, cache: Any) -> Choice:
        k = _entries(self, "indexer", 1, x, layout, cache)
        q = self.q_b_proj(low_rank).unflatten(2, (self.num_heads, -1))
        q = _rotated(q, *self.rotary_emb(x, position_ids=position_ids, layer_type="compress"))
        scorer = self.scorer
        weights = scorer.weights_proj(x).float() * (scorer.softmax_scale * scorer.weights_scaling)
        return choose(q, k, weights, self.index_topk, layout.compressions[self.compress_rate].mask, layout)


class SpanwiseDeepseekV4Compressor(v4.DeepseekV4Compressor):
    def forward(
        self, x: Tensor, low_rank: Tensor, position_ids: Tensor, layout: Layout, cache: Any
    ) -> tuple[Tensor, Choice | None]:
        entries = _entries(self, "compressor", self.overlap_groups, x, layout, cache)
        if self.indexer is None:
            return entries, None
        with gradients_for(layout):
            return entries, self.indexer(x.detach(), low_rank.detach(), position_ids, layout, cache)


class SpanwiseDeepseekV4Attention(v4.DeepseekV4Attention):
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Any,
        position_ids: Tensor,
        attention_mask: Any,
        cache: Any = None,
        **keywords: Any,
    ) -> tuple[Tensor, None]:
        check_dropout(self)
        x, layout = hidden_states, layout_in(attention_mask)
        cos, sin = position_embeddings[self.rope_layer_type]
        low_rank = self.q_a_norm(self.q_a_proj(x))
        q = autocast(_rotated(self.q_b_norm(self.q_b_proj(low_rank).unflatten(2, (self.num_heads, -1))), cos, sin))
        k = _rotated(self.kv_norm(self.kv_proj(x))[:, :, None], cos, sin)
        if cache is not None:
            k = cache.update(k.transpose(1, 2), k.transpose(1, 2), self.layer_idx)[0].transpose(1, 2)
        k, token_count, mask, choice = k.to(q.dtype), k.shape[1], layout.mask, None
        if self.compressor is not None:
            entries, choice = self.compressor(x, low_rank, position_ids, layout, cache)
            compression = layout.compressions[self.compressor.compress_rate]
            k, mask = torch.cat((k, entries[:, :, None].to(q.dtype)), 1), compression.joined

        has_loss = layout.losses is not None and choice is not None
        options: dict[str, Any] = {"scale": self.scaling, "sinks": self.sinks}
        options["deterministic"] = bool(keywords.get("deterministic"))
        # Beside sinks, an LSE costs a float32 output, so it is asked for only when the loss needs it.
        wanted: dict[str, Any] = {"return_lse": has_loss}
        result: Any
        if choice is None or choice.indices is None:
            result = attention(q, k, k, mask, **wanted, **options)
        else:
            indices = _beside_window(choice.indices, token_count, self.sliding_window, layout)
            result = sparse_attention(q, k, None, indices, mask, v_dim=self.head_dim, **wanted, **options)
        out = result[0] if has_loss else result
        # Keys are their own values, so the output has turned with them. This turns it back by the query's angle.
        out = _rotated(out, cos, -sin).flatten(2).unflatten(2, (self.config.o_groups, -1))
        out = self.o_b_proj(self.o_a_proj(out).flatten(2))
        if layout.losses is not None and choice is not None:
            operands = (choice.q, choice.k, choice.weights, q.detach(), k[:, token_count:].detach(), choice.indices)
            options |= {"sinks": self.sinks.detach(), "lse": result[1].detach()}
            out = layout.losses.attach(self.layer_idx, indexer_loss(*operands, compression.mask, **options), out)
        return out, None


REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    v4.DeepseekV4Attention: SpanwiseDeepseekV4Attention,
    v4.DeepseekV4Compressor: SpanwiseDeepseekV4Compressor,
    v4.DeepseekV4Indexer: SpanwiseDeepseekV4Indexer,
}


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Of [B, S, heads, dim]."""
    return v4.apply_rotary_pos_emb(x, cos, sin, unsqueeze_dim=2)


def _beside_window(selected: Tensor, token_count: int, window: int, layout: Layout) -> Tensor:
    """Each query's window and selected entries, as keys among the tokens and then the entries."""
    back = torch.arange(min(window, token_count), dtype=torch.int32, device=selected.device).flip(0)
    near = (layout.own_keys.to(selected.device)[:, None] - back).expand(len(selected), -1, -1)
    return torch.cat((near, torch.where(selected < 0, -1, selected + token_count)), 2)


def _entries(module: Any, stream: str, overlap: int, x: Tensor, layout: Layout, cache: Any) -> Tensor:
    """[B, entries, dim], of a compressor or an indexer. With `overlap`, each also pools the entry before it."""
    compression = layout.compressions[module.compress_rate]
    kv, gate = module.kv_proj(x), module.gate_proj(x)
    if compression.entries is not None:
        return _finished(module, *_pool_documents(kv, gate, module.position_bias, overlap, compression.entries))
    assert layout.counts is not None
    counts, tail = layout.counts.to(x.device), cache.get_compression_tail(module.layer_idx, name=stream)
    pooled, positions, tail, groups = v4.compress_kv(kv, gate, module.position_bias, counts, tail, overlap)
    new = _finished(module, pooled, positions)
    stored = cache.update_compressed_states(
        new, module.layer_idx, counts, x.shape[1], module.compress_rate, stream, tail, groups
    )
    return stored[:, : compression.mask.shape[3]]


def _pool_documents(kv: Tensor, gate: Tensor, bias: Tensor, overlap: int, entries: Entries) -> tuple[Tensor, Tensor]:
    """(pooled, positions). Transformers pools one document, so it is given the entries' tokens end to end."""
    tokens, positions = entries.tokens.to(kv.device), entries.positions.to(kv.device)
    kv, gate = (part.take_along_dim(tokens.flatten(1).clamp(min=0)[..., None], 1) for part in (kv, gate))
    if overlap:
        # The first half of a token's channels goes to the next entry, which must not be another document's.
        is_last = (pad(positions[:, 1:], (0, 1)) == 0).repeat_interleave(tokens.shape[2], 1)
        is_for_next = torch.arange(gate.shape[2], device=gate.device) < gate.shape[2] // 2
        gate = gate.masked_fill(is_last[..., None] & is_for_next, -torch.inf)
    counts = torch.arange(kv.shape[1] + 1, device=kv.device).expand(len(kv), -1)
    return v4.compress_kv(kv, gate, bias, counts, overlap_groups=overlap)[0], positions


def _finished(module: Any, pooled: Tensor, positions: Tensor) -> Tensor:
    pooled = module.kv_norm(pooled)
    angles = module.rotary_emb(pooled, position_ids=positions, layer_type="compress")
    return _rotated(pooled[:, :, None], *angles)[:, :, 0]
