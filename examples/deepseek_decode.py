"""One DeepSeek-V3 attention layer, decoding from a paged cache, beside Transformers' own with the same random weights.

    pip install transformers
    python examples/deepseek_decode.py [--fp8]

The key projection is absorbed into the query, and the value projection is applied after attention. So the cache holds
576 numbers a token, however many heads there are.
"""

import argparse

import torch
from torch import Tensor
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding

import spanwise as sw

PAGE_SIZE, PROMPTS, STEPS = 16, [37, 5, 20], 12


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """DeepSeek pairs neighbouring channels."""
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1)


class AbsorbedLayer:
    def __init__(self, layer: DeepseekV3Attention, cache: Tensor, block_table: Tensor) -> None:
        self.layer, self.cache, self.block_table = layer, cache, block_table
        self.rope = DeepseekV3RotaryEmbedding(layer.config).to(cache.device)
        weights = layer.kv_b_proj.weight.unflatten(0, (layer.num_heads, -1))
        self.to_keys, self.to_values = weights.split([layer.qk_nope_head_dim, layer.v_head_dim], 1)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """x is each sequence's new tokens, padded on the left, where `positions` is negative."""
        layer = self.layer
        cos, sin = (angles.chunk(2, -1)[0] for angles in self.rope(x, positions))
        latent, key = layer.kv_a_proj_with_mqa(x).split([layer.kv_lora_rank, layer.qk_rope_head_dim], 2)
        kv = torch.cat((layer.kv_a_layernorm(latent), rotate(key, cos, sin)), 2)
        sw.mla_append(self.cache, kv, self.block_table, positions)

        q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x))).unflatten(2, (layer.num_heads, -1))
        plain, turned = q.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], 3)
        absorbed = torch.einsum("bthd,hdc->bthc", plain, self.to_keys)
        q = torch.cat((absorbed, rotate(turned, cos[:, :, None], sin[:, :, None])), 3)
        out, _ = sw.mla_decode(q, self.cache, self.block_table, positions[:, -1] + 1, scale=layer.scaling)
        return layer.o_proj(torch.einsum("bthc,hdc->bthd", out, self.to_values).flatten(2))


@torch.no_grad()
def compare(device: torch.device, fp8: bool) -> float:
    """The largest difference of any token's output from Transformers', over its norm."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "q_lora_rank": 256, "num_attention_heads": 16, "num_key_value_heads": 16}
    config = DeepseekV3Config(**sizes, attn_implementation="eager")
    layer = DeepseekV3Attention(config, layer_idx=0).to(device).eval()

    batch, longest = len(PROMPTS), max(PROMPTS)
    pages = batch * -(-(longest + STEPS) // PAGE_SIZE)
    cache = torch.zeros(pages, PAGE_SIZE, 1, 576, device=device)
    block_table = torch.randperm(pages, device=device).view(batch, -1)
    absorbed = AbsorbedLayer(layer, sw.quantize_mla_cache(cache) if fp8 else cache, block_table)

    x = torch.randn(batch, longest + STEPS, config.hidden_size, device=device)
    positions = torch.arange(-longest, STEPS, device=device) + torch.tensor(PROMPTS, device=device)[:, None]
    # The prompts go in at once, and then one token at a time.
    chunks = [longest] + [1] * STEPS
    ours = torch.cat(list(map(absorbed, x.split(chunks, 1), positions.split(chunks, 1))), 1)

    differences = []
    for entry, is_token in enumerate(positions >= 0):
        tokens, places = x[entry, is_token][None], positions[entry, is_token][None]
        hidden = torch.full((places.numel(),) * 2, -torch.inf, device=device).triu(1)
        theirs = layer(tokens, absorbed.rope(tokens, places), hidden[None, None])[0][0]
        differences.append((ours[entry, is_token] - theirs).norm(dim=1) / theirs.norm(dim=1))
    return float(torch.cat(differences).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fp8", action="store_true", help="keep the cache in 656 bytes a token")
    difference = compare(torch.device("cuda" if torch.cuda.is_available() else "cpu"), parser.parse_args().fp8)
    print(
        f"Over prompts of {PROMPTS} tokens and {STEPS} steps, outputs differ by at most {difference:.1e} of their norm."
    )


if __name__ == "__main__":
    main()
