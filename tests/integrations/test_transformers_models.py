"""Whole models under `attn_implementation="spanwise"`, against eager attention."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise.masks import _mask
from tests.helpers import DEVICES
from tests.integrations.tiny_models import (
    DECODERS,
    GROUPED,
    IS_OLDER,
    MAIN,
    SIZES,
    VOCAB,
    WINDOW,
    assert_same,
    each_alone,
    generated,
    gradients,
    packed,
    padding,
    tokens,
    transformers,
    twins,
)

LENGTHS = [17, 1, 131, 8]
on_each_device = pytest.mark.parametrize("device", DEVICES)


@on_each_device
@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.parametrize("how", ["no cache", "cache", "ones", "cu_seq_lens", "seq_idx", "checkpointed", "reentrant"])
def test_a_packed_row_has_the_logits_and_gradients_of_its_documents_alone(device, kind, how):
    eager, ours = twins(kind, device)
    documents, batch = packed(
        LENGTHS,
        device,
        # RoPE is relative, so the documents need no positions of their own.
        return_position_ids=how not in ("cu_seq_lens", "seq_idx"),
        return_flash_attn_kwargs=how == "cu_seq_lens",
        return_seq_idx=how == "seq_idx",
    )
    if how in ("ones", "checkpointed"):
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if how in ("checkpointed", "reentrant"):
        ours.train().gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    out = ours(**batch, use_cache=how == "cache")
    logits, loss = each_alone(eager, documents)
    assert_same(out.logits, logits)
    assert_same(gradients(ours, out.loss), gradients(eager, loss))


@pytest.mark.parametrize("kind", ["mistral", "llama4_text", "gpt2"])
def test_other_families_pack_too(kind):
    eager, ours = twins(kind)
    documents, batch = packed(LENGTHS, return_flash_attn_kwargs=True)
    for use_cache in (False, True):
        assert_same(ours(**batch, use_cache=use_cache).logits, each_alone(eager, documents)[0])


@on_each_device
@pytest.mark.parametrize("kind", DECODERS)
def test_padding_on_either_side(device, kind):
    keep, x = padding(device), tokens(4, 19, device=device)
    results = []
    for model in twins(kind, device):
        logits = model(x, attention_mask=keep).logits[keep.bool()]
        results.append((logits, gradients(model, logits.square().mean())))
    assert_same(results[1], results[0])


@on_each_device
@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"use_cache": False}, {"num_beams": 2}, {"prefill_chunk_size": 3}],
    ids=lambda options: next(iter(options), "dynamic"),
)
def test_generation_matches_while_a_window_fills_and_slides(device, kind, options):
    if kind == "llama4_text" and "cache_implementation" in options and IS_OLDER:
        pytest.skip("this release cannot make Llama 4's mask for a static cache, under any attention")
    eager, ours = twins(kind, device)
    for length in (3, 11):
        x, keep = tokens(2, length, device=device), padding(device)[2:, :length]
        keep[:, -1] = 1
        assert_same(generated(ours, x, keep, **options), generated(eager, x, keep, **options))


@on_each_device
def test_a_static_caches_decode_step_compiles_whole_and_once(device):
    eager, ours = twins("llama", device)
    x, keep, graphs = tokens(2, 11, device=device), padding(device)[::3, :11], []
    config = transformers.CompileConfig(fullgraph=True, backend=lambda g, _: graphs.append(g) or g, mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    assert_same(generated(ours, x, keep, **options), generated(eager, x, keep))
    assert len(graphs) == 1


@pytest.mark.gpu
def test_generation_under_cuda_graphs():
    eager, ours = twins("llama", "cuda")
    x, keep = tokens(2, 11, device="cuda"), padding("cuda")[::3, :11]
    torch.compiler.reset()
    graphed = generated(ours, x, keep, cache_implementation="static", disable_compile=False)
    assert_same(graphed, generated(eager, x, keep))


@on_each_device
def test_compiled_layers_take_a_new_packing_without_compiling_again(device):
    eager, ours = twins("llama", device)
    torch.compiler.reset()
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    for lengths, stance in (([9, 5, 7], "default"), ([2, 19], "fail_on_recompile")):
        documents, batch = packed(lengths, device)
        with torch.compiler.set_stance(stance):
            out = ours(**batch, attention_mask=torch.ones_like(batch["input_ids"]), use_cache=False)
        assert_same(gradients(ours, out.loss), gradients(eager, each_alone(eager, documents)[1]))


@pytest.mark.parametrize("how", ["no cache", "cache", "cu_seq_lens", "spanwise_mask", "4-D"])
def test_more_layers_plan_no_more_masks(how):
    _, batch = packed([9, 5], return_flash_attn_kwargs=how == "cu_seq_lens")
    mask = sw.masks.documents([9, 5])
    batch |= {
        "spanwise_mask": {"spanwise_mask": mask, "attention_mask": torch.ones(1, 14)},
        "4-D": {"attention_mask": mask.to_dense()},
    }.get(how, {})
    counts = []
    for layers in (1, 5):
        _, model = twins("llama", num_hidden_layers=layers)
        with mock.patch.object(_mask, "build_plan", wraps=_mask.build_plan) as plan:
            model(**batch, use_cache=how == "cache")
        counts.append(plan.call_count)
    assert 1 <= counts[0] == counts[1] <= 2


@pytest.mark.gpu
# Transformers' own cache waits for the device when it makes a layer with a sliding window.
@pytest.mark.parametrize(("family", "use_cache"), [("llama", True), ("qwen3", False)])
def test_a_packed_and_padded_forward_never_waits_for_the_device(family, use_cache):
    _, model = twins(family, "cuda")
    _, batch = packed(LENGTHS, "cuda")
    batch |= {"attention_mask": torch.ones_like(batch["input_ids"]), "use_cache": use_cache}
    model(**batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(**batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@on_each_device
def test_the_callers_mask_takes_the_place_of_the_causal_rule_and_keeps_the_padding(device):
    eager, ours = twins("llama", device)
    x, keep, mask = tokens(4, 19, device=device), padding(device).bool(), sw.masks.prefix(19, 11)
    dense = torch.where(mask.to_dense().to(device) & keep[:, None, None], 0, torch.finfo().min)
    assert_same(ours(x, attention_mask=keep, spanwise_mask=mask).logits, eager(x, attention_mask=dense).logits)


def test_one_mask_serves_windowed_layers_only_if_the_window_hides_nothing():
    eager, ours = twins("gemma2")
    x = tokens(1, WINDOW + 1)
    assert_same(ours(x[:, 1:], spanwise_mask=sw.masks.causal(WINDOW)).logits, eager(x[:, 1:]).logits)
    with pytest.raises(ValueError, match=f"would drop the sliding_attention layers' limit of {WINDOW}"):
        ours(x, spanwise_mask=sw.masks.causal(WINDOW + 1))
    with pytest.raises(ValueError, match="needs one for 'sliding_attention' too"):
        ours(x, spanwise_mask={"full_attention": sw.masks.causal(WINDOW + 1)})


@on_each_device
@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo().min, -10_000.0])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_prepared_mask_is_honoured_and_read_afresh_in_each_pass(device, hidden, mode):
    eager, ours = twins("llama", device)
    other, x = twins("llama", device)[1], tokens(2, 12, device=device)
    with mode():
        given = torch.empty(2, 4, 12, 12, dtype=torch.float32 if hidden else torch.bool, device=device)
        for model in (ours, ours, other):
            visible = ((torch.rand(2, 4, 12, 12) < 0.5) | torch.eye(12).bool()).to(device)
            given.copy_(torch.where(visible, 0, hidden) if hidden else visible)
            expected = eager(x, attention_mask=torch.where(visible, 0, -torch.inf)).logits
            assert_same(model(x, attention_mask=given).logits, expected)


@pytest.mark.parametrize(("kind", "options"), [("bert", {}), ("modernbert", {"local_attention": 6})])
def test_encoders(kind, options):
    keep, x = padding(), tokens(4, 19)
    eager, ours = twins(kind, auto=transformers.AutoModelForMaskedLM, **options)
    assert_same(ours(x).logits, eager(x).logits)
    assert_same(ours(x, attention_mask=keep).logits[keep.bool()], eager(x, attention_mask=keep).logits[keep.bool()])
    documents, batch = packed([9, 14], return_flash_attn_kwargs=True)
    assert_same(ours(**batch).logits, each_alone(eager, documents)[0])


def test_a_decoder_used_as_an_encoder_keeps_its_documents_apart():
    eager, ours = twins("gemma2")
    documents, batch = packed([9, 14])
    expected = torch.cat([eager(x[None], is_causal=False).logits for x in documents], 1)
    assert_same(ours(**batch, is_causal=False).logits, expected)


@pytest.mark.parametrize("targets", [7, 19])
def test_cross_attention(targets):
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = transformers.BartConfig(vocab_size=VOCAB, d_model=32, encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes)
    config.init_std = 0.2
    eager, ours = twins(config, auto=transformers.AutoModelForSeq2SeqLM)
    x, y = tokens(4, 19), tokens(4, targets)
    for keep in (None, padding()):
        assert_same(ours(x, keep, y).logits, eager(x, keep, y).logits)
        assert_same(generated(ours, x, keep), generated(eager, x, keep))
    with pytest.raises(ValueError, match="cannot serve a model with cross-attention"):
        ours(x, None, y, spanwise_mask=sw.masks.causal(19))
    cuts = torch.tensor([0, 4, 19])
    with pytest.raises(ValueError, match="need self-attention alone"):
        ours(x[:1], None, y[:1], cu_seq_lens_q=cuts, cu_seq_lens_k=cuts)


def test_an_images_tokens_see_each_other():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=GROUPED | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=VOCAB - 1,
    )
    eager, ours = twins(config, auto=transformers.AutoModelForImageTextToText)
    projection = torch.randn(16, SIZES["hidden_size"])
    for model in (eager, ours):
        # It starts at zero, which would make all the images alike.
        model.model.multi_modal_projector.mm_input_projection_weight.data.copy_(projection)
    x, keep = tokens(2, 15), padding()[2:, :15].index_fill(1, torch.tensor([8, 9]), 1)
    x[0, 3:7] = x[1, 1:5] = x[1, 8:12] = VOCAB - 1
    images = {"pixel_values": torch.randn(3, 3, 16, 16), "token_type_ids": (x == VOCAB - 1).long()}
    logits = [model(x, attention_mask=keep, **images).logits[keep.bool()] for model in (ours, eager)]
    assert_same(*logits)
    for cache in ("dynamic", "static"):
        assert_same(*(generated(model, x, keep, cache_implementation=cache, **images) for model in (ours, eager)))
    with pytest.raises(ValueError, match="would drop this model's own overlay"):
        ours(x, spanwise_mask=sw.masks.causal(15), **images)


@on_each_device
def test_dropout_applies_in_training_only_and_repeats_under_checkpointing(device):
    eager, ours = twins("llama", device, attention_dropout=0.5)
    x = tokens(2, 20, device=device)
    assert_same(ours(x).logits, eager(x).logits)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        out = ours.train()(x, labels=x)
        results.append(gradients(ours, out.loss))
        assert (out.logits - eager(x).logits).abs().max() > 0.1
        ours.gradient_checkpointing_enable()
    assert_same(*results)


@on_each_device
def test_autocast_is_as_accurate_as_eager(device):
    eager, ours = twins("llama", device, head_dim=64)
    documents, batch = packed(LENGTHS, device)
    exact = each_alone(eager, documents)[0]
    with torch.autocast(device, torch.bfloat16):
        got, usual = ours(**batch).logits, each_alone(eager, documents)[0]
    assert (got - exact).abs().max() <= 2 * (usual - exact).abs().max()


def cuts(q, k=None):
    return {"cu_seq_lens_q": torch.tensor(q), "cu_seq_lens_k": torch.tensor(k or q)}


CAUSAL, DENSE = sw.masks.causal(8), torch.ones(1, 1, 8, 8).tril()
REFUSED = [
    ({"output_attentions": True}, "needs attn_implementation='eager'"),
    ({"attention_mask": DENSE}, "is a bias"),
    ({"attention_mask": DENSE.log().requires_grad_()}, "is a bias"),
    ({"attention_mask": DENSE.long()}, "must be bool, or floats"),
    ({"attention_mask": DENSE[:, :, :3].bool()}, r"shape \[1, 1, 3, 8\]"),
    ({"attention_mask": DENSE[0]}, r"must be \[1, tokens\]"),
    ({"attention_mask": torch.ones(1, 5), "use_cache": False}, "must cover the cached tokens and the new ones"),
    ({"attention_mask": DENSE.bool(), "spanwise_mask": CAUSAL}, "only one of spanwise_mask and a 4-D"),
    ({"attention_mask": DENSE.bool(), **cuts([0, 8])}, "cannot apply to it"),
    ({"spanwise_mask": DENSE.bool()}, "must be a Mask"),
    ({"spanwise_mask": sw.masks.causal(7)}, "8 queries and 8 keys"),
    ({"spanwise_mask": CAUSAL, **cuts([0, 8])}, "put the documents in the mask"),
    ({"placement": sw.place(CAUSAL, None)}, "needs spanwise_mask="),
    ({"placement": sw.place(CAUSAL, None), "spanwise_mask": CAUSAL, "attention_mask": DENSE[0, :, 5]}, "global mask"),
    ({"cu_seq_lens_q": torch.tensor([0, 8])}, "pass both"),
    *(({"input_ids": torch.ones(2, 4).long(), **bad}, "each row's start") for bad in (cuts([0, 5, 8]), cuts([0, 4]))),
    ({"seq_idx": torch.zeros(1, 7).int()}, r"must be the tokens' \[1, 8\]"),
    *((bad, "must be equal, and rise from 0") for bad in (cuts([0, 5]), cuts([1, 8]), cuts([0, 6, 3, 8]))),
    *((cuts([0, 3, 8], k), "must be equal") for k in ([0, 4, 8], [0, 8])),
]


@pytest.mark.parametrize(("keywords", "message"), REFUSED)
def test_what_cannot_be_honoured_raises(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        twins("llama")[1](**({"input_ids": tokens(1, 8)} | keywords))


def test_models_that_need_more_than_a_mask_raise():
    x = tokens(1, 8)
    t5 = transformers.T5Config(vocab_size=VOCAB, d_model=16, d_ff=16, num_layers=1)
    with pytest.raises(ValueError, match="adds a position bias"):
        twins(t5, auto=transformers.AutoModelForSeq2SeqLM)[1](x, decoder_input_ids=x)
    with pytest.raises(ValueError, match="computes with its attention mask itself"):
        twins("bloom")[1](x)
    with pytest.raises(ValueError, match="conv layers would ignore spanwise_mask"):
        twins("lfm2", num_key_value_heads=2, layer_types=["conv", "full_attention"])[1](x, spanwise_mask=CAUSAL)


def test_only_the_plug_in_needs_transformers():
    code = "import sys; sys.modules['transformers'] = None; import spanwise; import spanwise.integrations.transformers"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "pip install 'transformers>=5.17'" in error.splitlines()[-1]
