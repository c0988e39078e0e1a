"""Small random models with an indexer, each as Transformers runs it and with its layers replaced."""

import contextlib
import copy
import functools
import importlib
from unittest import mock

import pytest
import torch

from tests.integrations.tiny_models import IS_OLDER, SIZES, plugin, transformers

V32, GLM, V4 = KINDS = ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"]
CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"

INDEXER = {"q_lora_rank": 16, "index_head_dim": 16, "index_n_heads": 4}
LATENT = SIZES | INDEXER | {"num_key_value_heads": 4, "kv_lora_rank": 24, "v_head_dim": 12, "index_topk": 6}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
CONFIGS = {
    V32: LATENT
    | {"rope_parameters": YARN | {"original_max_position_embeddings": 64}, "max_position_embeddings": 256}
    | {"mlp_layer_types": ["dense"] * 2},
    GLM: LATENT
    | {"num_hidden_layers": 3, "mlp_layer_types": ["dense"] * 3, "indexer_types": ["full", "shared", "full"]},
    V4: {name: size for name, size in SIZES.items() if name != "intermediate_size"}
    | INDEXER
    | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", CSA, HCA], "compress_rates": {CSA: 3, HCA: 7}}
    | {"head_dim": 16, "partial_rotary_factor": 0.5, "sliding_window": 5, "index_topk": 2, "o_groups": 2}
    | {"o_lora_rank": 8, "hc_mult": 2, "hc_sinkhorn_iters": 2, "mlp_layer_types": ["moe"] * 3}
    | {
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "experts_implementation": "eager",
    },
}

needs_a_new_release = pytest.mark.skipif(IS_OLDER, reason="replace_sparse_layers needs Transformers 5.27")
each_kind = pytest.mark.parametrize("kind", KINDS)


@contextlib.contextmanager
def ties_to_the_lower_key():
    """ReLU leaves many scores at exactly 0, and by default Transformers breaks a tie either way."""
    with contextlib.ExitStack() as stack:
        for kind in KINDS:
            module = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
            stable = functools.partial(module.select_topk_indices, deterministic=True)
            stack.enter_context(mock.patch.object(module, "select_topk_indices", stable))
        yield


def eager_model(kind, device="cpu", **changes):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind] | changes))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        # They start at 0, where leaving them out would not show.
        if name.endswith(("sinks", "position_bias")):
            torch.nn.init.normal_(parameter)
    return model.to(device).eval()


def pair_of(kind, device="cpu", indexer_loss=None, **changes):
    """(eager, ours). Ours is in training mode if it has a loss."""
    eager = eager_model(kind, device, **changes)
    ours = plugin.replace_sparse_layers(copy.deepcopy(eager), indexer_loss=indexer_loss)
    return eager, ours.train(indexer_loss is not None)


def padded_batch(keep, x):
    """With no label that padding would predict."""
    return {"input_ids": x, "attention_mask": keep, "labels": x.masked_fill(keep * keep.roll(1, 1) == 0, -100)}
