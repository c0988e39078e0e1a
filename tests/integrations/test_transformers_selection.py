"""Models whose layers pick their keys with an indexer, against eager attention."""

from unittest import mock

import pytest
import torch

import spanwise as sw
from tests.helpers import DEVICES
from tests.integrations.tiny_models import (
    GROUPED,
    IS_OLDER,
    SIZES,
    assert_same,
    each_alone,
    generated,
    gradients,
    packed,
    padding,
    plugin,
    tokens,
    transformers,
    twins,
    warned,
)

attend = transformers.AttentionInterface()["spanwise"]

# With few heads in an indexer, ReLU leaves many scores at exactly 0, and a tie may break either way.
LATENT = SIZES | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "mlp_layer_types": ["dense"] * 2}
LATENT |= {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 32}
SHARED = {"indexer_types": ["full", "shared"]}
HYBRID = {"layer_types": ["linear_attention", "indexed_attention"]}
QWEN = GROUPED | HYBRID | {"hc_lowrank": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "indexer_n_heads": 32, "indexer_kv_heads": 1}
QWEN |= {"indexer_head_dim": 16, "indexer_budget": 6, "indexer_compress_ratio": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
MINIMAX = "minimax_m3_vl_text"
MODELS = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT | SHARED,
    "axk2": LATENT,
    "hy_v4": LATENT | SHARED,
    MINIMAX: GROUPED
    | {"layer_types": ["full_attention", "minimax_m3_sparse" if IS_OLDER else "indexed_attention"]}
    | {"mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 32, "rotary_dim": 8}
    | {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 3, "index_topk_blocks": 2},
    "dots3_note_text": LATENT | {"layer_types": ["indexed_attention", "sliding_attention"], "sliding_window": 5},
    "mistral_large4_text": LATENT | SHARED,
    "hy_v4_vl_text": LATENT
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "glm5_next_text": LATENT
    | HYBRID
    | {"qk_rope_head_dim": 0, "index_kpool": 2, "linear_head_dim": 8, "linear_num_heads": 2},
    "qwen4_text": QWEN,
    "qwen4_moe_text": QWEN | EXPERTS,
    "qwen4_exp_text": QWEN | EXPERTS,
}
IN_EVERY_RELEASE = list(MODELS)[:5]
HEADLESS = ["mistral_large4_text", "hy_v4_vl_text", "glm5_next_text"]
"""Their language-model heads are those of multimodal models."""
LENGTHS = [17, 1, 22, 8]

on_each_device = pytest.mark.parametrize("device", DEVICES)
quick_for_three = pytest.mark.slow_except("deepseek_v32", "hy_v4-", MINIMAX)


def pair_of(kind, device="cpu", **changes):
    if kind not in transformers.CONFIG_MAPPING or (IS_OLDER and kind not in IN_EVERY_RELEASE):
        pytest.skip("this release has no such model that passes its selection")
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | changes)
    return twins(config, device, transformers.AutoModel if kind in HEADLESS else transformers.AutoModelForCausalLM)


def padding_for(kind, device="cpu"):
    keep = padding(device)
    return keep.sort(descending=True).values if kind == MINIMAX and IS_OLDER else keep


def with_gradients(model, keep=None, **batch):
    out = model(**batch)[0]
    out = out if keep is None else out[keep.bool()]
    # Not a sum of squares, which a final norm would hold constant.
    return out, gradients(model, out.sin().mean())


@quick_for_three
@on_each_device
@pytest.mark.parametrize("kind", MODELS)
def test_outputs_and_gradients_with_and_without_padding(device, kind):
    eager, ours = pair_of(kind, device)
    x, selection = tokens(4, 19, device=device), plugin._selection
    for keep in (None, padding_for(kind, device)):
        batch = {"input_ids": x, "attention_mask": keep, "use_cache": False}
        with mock.patch.object(selection, "sparse_attention", side_effect=sw.sparse_attention) as call, warned():
            got = with_gradients(ours, keep, **batch)
        assert call.called
        assert_same(got, with_gradients(eager, keep, **batch))


@pytest.mark.parametrize("kind", ["hy_v4", MINIMAX])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_layers(kind, is_reentrant):
    eager, ours = pair_of(kind)
    ours.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    keep = padding_for(kind)
    batch = {"input_ids": tokens(4, 19), "attention_mask": keep, "use_cache": False}
    assert_same(with_gradients(ours, keep, **batch), with_gradients(eager, keep, **batch))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek_v32", MINIMAX])
def test_a_compiled_model(kind):
    eager, ours = pair_of(kind)
    keep = padding_for(kind)
    batch = {"input_ids": tokens(4, 19), "attention_mask": keep, "use_cache": False}
    ours.compile(backend="aot_eager")
    assert_same(with_gradients(ours, keep, **batch), with_gradients(eager, keep, **batch))


@pytest.mark.slow_except("deepseek_v32", MINIMAX)
@on_each_device
@pytest.mark.parametrize("kind", [kind for kind in MODELS if kind not in HEADLESS])
@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 4}],
    ids=lambda options: next(iter(options), "dynamic"),
)
def test_generation_from_padded_prompts(device, kind, options):
    eager, ours = pair_of(kind, device)
    x, keep = tokens(2, 11, device=device), padding_for(kind, device)[2:, :11]
    assert_same(generated(ours, x, keep, **options), generated(eager, x, keep, **options))


@pytest.mark.skipif(not IS_OLDER, reason="later releases show the indexer the padding")
def test_padding_that_the_indexer_does_not_see_raises():
    with pytest.raises(ValueError, match="indexer does not see the padding"):
        pair_of(MINIMAX)[1](tokens(4, 19), attention_mask=padding())


def packed_for_an_indexer(device="cpu"):
    """5.17 finds the documents by their positions, and later releases by their boundaries."""
    documents, batch = packed(LENGTHS, device, return_flash_attn_kwargs=True)
    return documents, batch | {"use_cache": False}


@quick_for_three
@on_each_device
@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa", "axk2", "hy_v4", "dots3_note_text"])
def test_a_packed_row_equals_its_documents_alone(device, kind):
    eager, ours = pair_of(kind, device)
    documents, batch = packed_for_an_indexer(device)
    with warned():
        out = ours(**batch)
    logits, loss = each_alone(eager, documents)
    assert_same(out.logits, logits)
    assert_same(gradients(ours, out.loss), gradients(eager, loss))


def without_recurrence(kind):
    """Transformers itself refuses to pack most of those layers on a CPU."""
    return {"layer_types": ["indexed_attention"] * 2} if MODELS[kind].items() >= HYBRID.items() else {}


@pytest.mark.slow_except("glm5_next")
@pytest.mark.parametrize("kind", [*HEADLESS, "qwen4_text", "qwen4_moe_text", "qwen4_exp_text"])
def test_a_packed_row_equals_eager_attention_and_warns_of_recurrent_layers(kind):
    eager, ours = pair_of(kind, **without_recurrence(kind) if "qwen" in kind else {})
    _, batch = packed_for_an_indexer()
    del batch["labels"]
    with warned(*["linear_attention layers"] * ("linear_attention" in ours.config.layer_types)):
        got = with_gradients(ours, **batch)
    assert_same(got, with_gradients(eager, **batch))


@quick_for_three
@pytest.mark.filterwarnings("ignore:packed documents are kept apart")
@pytest.mark.parametrize("kind", MODELS)
def test_documents_that_the_indexer_does_not_see_raise(kind):
    _, ours = pair_of(kind, **without_recurrence(kind))
    _, batch = packed(LENGTHS, return_seq_idx=True, return_flash_attn_kwargs=True)
    ways = [["position_ids"], ["seq_idx"], *[["cu_seq_lens_q", "cu_seq_lens_k"]] * (kind == MINIMAX)]
    for names in ways:
        with pytest.raises(ValueError, match="indexer picked keys across the documents"):
            ours(batch["input_ids"], use_cache=True, **{name: batch[name] for name in names})


@pytest.mark.parametrize("kind", ["deepseek_v32", MINIMAX])
def test_what_cannot_be_served_raises(kind):
    _, ours = pair_of(kind, attention_dropout=0.1)
    x, mask = tokens(1, 9), sw.masks.causal(9)
    with pytest.raises(ValueError, match=r"(layers|indexers) would see only this rank's tokens"):
        ours(**plugin.shard_batch({"input_ids": x}, ours.config, None))
    with pytest.raises(ValueError, match=r"spanwise_mask, which the indexer does not see|would ignore spanwise_mask"):
        ours(x, spanwise_mask=mask)
    with pytest.raises(ValueError, match=r"indexer and has a dropout of 0\.1"):
        ours.train()(x)


def weights(mask=None, module=None, **keywords):
    """Of 3 queries on 4 keys, read from the output: every value is one-hot, and every score equal."""
    v = torch.eye(4)[None, None]
    return attend(module or torch.nn.Module(), torch.zeros(1, 1, 3, 4), v, v, mask, **keywords)[0][0, :, 0]


def test_a_key_counts_once_and_only_where_the_dense_mask_shows_it():
    indices = torch.tensor([[[3, 0, 3, -1], [1, 2, 4, 1], [3, -1, -1, 9]]])
    assert weights(indices=indices).tolist() == [[0.5, 0, 0, 0.5], [0, 0.5, 0.5, 0], [0, 0, 0, 1]]
    visible = torch.ones(1, 1, 3, 4, dtype=torch.bool).tril()
    for mask in (visible, visible.float().log()):
        assert weights(mask, indices=indices).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"softcap": 5.0}, "caps its scores"),
        ({"placement": sw.Placement.contiguous(3, None)}, "only this rank's tokens"),
        ({"write_index": [0]}, "continuous batching"),
        ({"mask": torch.full((1, 1, 3, 4), -0.5)}, "is a bias"),
        ({"indices": torch.zeros(1, 3, 2)}, "indices= in a form"),
        ({"indices": torch.zeros(1, 2, 2).int()}, r"integers of shape \[1, 3, n\]"),
        ({"indices": None, "block_indices": torch.zeros(1, 1, 3, 2).int()}, "indexer.block_size"),
        (
            {"indices": None, "block_indices": torch.zeros(1, 1, 3, 2).int(), "module": mock.Mock()},
            "a mask, or else cache_position",
        ),
    ],
)
def test_a_layer_that_asks_for_more_raises(keywords, message):
    with pytest.raises(ValueError, match=message):
        weights(**{"indices": torch.zeros(1, 3, 2).int()} | keywords)
