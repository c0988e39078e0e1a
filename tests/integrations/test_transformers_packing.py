"""Documents that a model is told of in ways that Transformers does not hand to attention."""

from unittest import mock

import pytest
import torch

import spanwise as sw
from tests.helpers import DEVICES
from tests.integrations.tiny_models import (
    GROUPED,
    VOCAB,
    assert_same,
    each_alone,
    gradients,
    packed,
    plugin,
    tokens,
    transformers,
    twins,
    warned,
)

on_each_device = pytest.mark.parametrize("device", DEVICES)


@on_each_device
@pytest.mark.parametrize("kind", ["llama", "gemma2", "llama4_text"])
@pytest.mark.parametrize("how", ["cache", "no cache", "checkpointed", "floats", "by position"])
def test_an_attention_mask_of_ones_and_twos_is_two_documents(device, kind, how):
    eager, ours = twins(kind, device)
    documents, batch = packed([61, 39], device, return_position_ids=False)
    numbers = torch.tensor([[1] * 61 + [2] * 39], device=device, dtype=torch.float32 if how == "floats" else None)
    if how == "checkpointed":
        ours.train().gradient_checkpointing_enable()
    with warned():
        if how == "by position":
            out = ours(batch["input_ids"], numbers, labels=batch["labels"])
        else:
            out = ours(**batch, attention_mask=numbers, use_cache=how == "cache")
    logits, loss = each_alone(eager, documents)
    assert_same(out.logits, logits)
    assert_same(gradients(ours, out.loss), gradients(eager, loss))


@pytest.mark.parametrize("auto", [transformers.AutoModelForCausalLM, transformers.AutoModel])
def test_numbered_rows_may_be_padded_anywhere(auto):
    eager, ours = twins("llama", auto=auto)
    numbers = torch.tensor([[1, 1, 1, 2, 2, 3, 0, 0], [0, 0, 2, 2, 0, 1, 1, 1], [1, 1, 0, 0, 1, 1, 1, 1], [3] * 8])
    x = tokens(4, 8)
    result = ours.forward(x, attention_mask=numbers)[0]
    for row, own in enumerate(numbers):
        for number in set(own.tolist()) - {0}:
            alone = eager(x[row, None], attention_mask=(own == number)[None])[0][0]
            assert_same(result[row, own == number], alone[own == number])


def test_numbers_cut_the_tokens_that_follow_a_cache():
    eager, ours = twins("llama")
    documents, batch = packed([7, 5])
    x, numbers, cache = batch["input_ids"], torch.tensor([[1] * 7 + [2] * 5]), transformers.DynamicCache()
    ours(x[:, :4], numbers[:, :4], past_key_values=cache)
    assert_same(ours(x[:, 4:], numbers, past_key_values=cache).logits, each_alone(eager, documents)[0][:, 4:])


def test_fractions_in_an_attention_mask_start_no_document():
    eager, ours = twins("llama")
    x, weights = tokens(1, 4), torch.tensor([[1, 0.5, 0.25, 1]])
    assert_same(ours(x, weights).logits, eager(x, weights).logits)
    shard = plugin.shard_batch({"input_ids": x, "attention_mask": weights}, ours.config, None)
    assert_same(ours(**shard).logits, eager(x, weights).logits)


def test_numbers_serve_an_encoder_and_warn_beside_cross_attention():
    documents, batch = packed([9, 14])
    numbers = torch.tensor([[1] * 9 + [2] * 14])
    eager, ours = twins("bert", auto=transformers.AutoModelForMaskedLM)
    assert_same(ours(**batch, attention_mask=numbers).logits, each_alone(eager, documents)[0])
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = transformers.BartConfig(vocab_size=VOCAB, d_model=32, encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes)
    _, model = twins(config, auto=transformers.AutoModelForSeq2SeqLM)
    with warned():
        model(batch["input_ids"], numbers.clamp(max=1), tokens(1, 23))
    with warned("see each other in a model with cross-attention"):
        model(batch["input_ids"], numbers, tokens(1, 23))


@pytest.mark.parametrize("compiled", ["model", "layers"])
def test_numbers_are_followed_under_torch_compile(compiled):
    eager, ours = twins("llama", num_hidden_layers=1)
    torch.compiler.reset()
    if compiled == "model":
        ours = torch.compile(ours, backend="eager")
    else:
        ours.model.layers[0].compile(fullgraph=True, backend="eager")
    for lengths in ([9, 5], [2, 12]):
        documents, batch = packed(lengths)
        numbers = torch.tensor([[1] * lengths[0] + [2] * lengths[1]])
        logits = ours(batch["input_ids"], attention_mask=numbers, use_cache=False).logits
        assert_same(logits, each_alone(eager, documents)[0])


@on_each_device
def test_cu_seq_lens_run_over_all_the_rows_and_may_repeat_their_last_value(device):
    eager, ours = twins("gemma2", device)
    documents, batch = packed([9, 12, 21, 1, 20], device)
    cuts = torch.tensor([0, 9, 21, 42, 43, 63, 63, 63], device=device, dtype=torch.int32)
    logits = ours(batch["input_ids"].view(3, 21), cu_seq_lens_q=cuts, cu_seq_lens_k=cuts).logits
    assert_same(logits.view(1, 63, -1), each_alone(eager, documents)[0])


def qwen_vl(device="cpu"):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2_5_VLConfig(
        text_config={name: size for name, size in GROUPED.items() if name != "head_dim"} | {"rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    )
    return twins(config, device, transformers.AutoModelForImageTextToText)


@on_each_device
@pytest.mark.parametrize("axes", [(), (3,), (4,)])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_qwen_vl_trains_on_packed_positions_with_any_number_of_axes(device, axes, is_checkpointed):
    eager, ours = qwen_vl(device)
    documents, batch = packed([9, 1, 14], device)
    batch["position_ids"] = batch["position_ids"].repeat(*axes, 1, 1)
    if is_checkpointed:
        ours.gradient_checkpointing_enable()
    with warned():
        out = ours.train()(**batch, use_cache=False)
    logits, loss = each_alone(eager, documents)
    assert_same(out.logits, logits)
    assert_same(gradients(ours, out.loss), gradients(eager, loss))


def test_positions_that_fall_inside_an_image_start_no_document():
    eager, ours = qwen_vl()
    # A token, an image of 2 x 3 patches and a token, by time, row and column.
    positions = torch.tensor([[0, 1, 1, 1, 1, 1, 1, 4], [0, 1, 1, 1, 2, 2, 2, 4], [0, 1, 2, 3, 1, 2, 3, 4]])[:, None]
    x = tokens(1, 16)
    alone = [eager(part, position_ids=positions).logits for part in x.chunk(2, 1)]
    assert_same(ours(x, position_ids=positions.repeat(1, 1, 2)).logits, torch.cat(alone, 1))


@pytest.mark.parametrize("kind", ["llama4_text", "gpt_bigcode", "persimmon", "modernbert"])
def test_a_model_that_keeps_position_ids_from_its_layers_packs_by_them(kind):
    auto = transformers.AutoModelForMaskedLM if kind == "modernbert" else transformers.AutoModelForCausalLM
    eager, ours = twins(kind, auto=auto)
    documents, batch = packed([9, 1, 14])
    logits = ours(**batch, attention_mask=torch.ones(1, 24, dtype=torch.bool)).logits
    assert_same(logits, each_alone(eager, documents)[0])


@pytest.mark.parametrize("kind", ["nemotron", "stablelm"])
@pytest.mark.parametrize("how", ["cu_seq_lens", "seq_idx", "spanwise_mask"])
def test_a_model_that_keeps_all_keywords_from_its_layers_follows_them(kind, how):
    eager, ours = twins(kind, num_key_value_heads=2)
    options = {"return_flash_attn_kwargs": how == "cu_seq_lens", "return_seq_idx": how == "seq_idx"}
    documents, batch = packed([9, 14], return_position_ids=False, **options)
    if how == "spanwise_mask":
        batch["spanwise_mask"] = sw.masks.documents([9, 14])
    assert_same(ours(**batch).logits, each_alone(eager, documents)[0])


def test_a_users_own_head_decides_what_its_model_is_given():
    class Head(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, spanwise_mask, labels):
            return self.model(input_ids).last_hidden_state

    eager, ours = twins("llama")
    ours.__class__, x = Head, tokens(1, 7)
    hidden = ours(x, torch.arange(1, 8)[None], sw.masks.shared_prompt([(3, [2, 2])]), x)
    assert_same(hidden, eager.model(x).last_hidden_state)


LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
HYBRIDS = {
    "qwen3_5_text": GROUPED | LINEAR | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "minimax": GROUPED | {"layer_types": ["full_attention", "linear_attention"]},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "jamba": {"num_key_value_heads": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.parametrize("how", ["no cache", "cache", "numbers"])
def test_a_hybrid_warns_once_if_it_is_packed_and_never_otherwise(kind, how):
    _, model = twins(kind, **HYBRIDS[kind])
    x, keep = tokens(2, 12), torch.tensor([[0] * 3 + [1] * 9, [1] * 10 + [0] * 2])
    with warned():
        model(x, position_ids=torch.arange(12)[None], use_cache=False)
        model(x, attention_mask=keep, position_ids=(keep.cumsum(1) - 1) * keep)
        model.generate(x[:1], attention_mask=keep[:1], max_new_tokens=2)
    _, batch = packed([7, 5], return_position_ids=how != "numbers")
    if how == "numbers":
        batch["attention_mask"] = torch.tensor([[1] * 7 + [2] * 5])
    with warned("layers; give each document a row"):
        for _ in range(2):
            model(**batch, use_cache=how == "cache")


@pytest.mark.parametrize(("kind", "has_varlen"), [("qwen3_5_text", 1), ("lfm2", 1), ("minimax", 0), ("jamba", 0)])
def test_a_hybrid_is_trusted_only_with_the_keywords_and_kernels_that_restart_its_layers(kind, has_varlen):
    architecture, model = plugin._architecture, twins(kind, **HYBRIDS[kind])[1].model
    everything = plugin._documents.Packing.of(packed([7, 5], return_flash_attn_kwargs=True, return_seq_idx=True)[1])

    def leaks(packing=everything, device="cuda", missing=None):
        installed = {name: mock.Mock(return_value=name != missing) for name in architecture._KERNELS}
        with mock.patch.dict(architecture._KERNELS, installed):
            return architecture.leaking_layer_type(model, model.config, packing, torch.device(device)) is not None

    assert leaks() != has_varlen
    assert leaks(everything._replace(seq_idx=None)) and leaks(device="cpu") and leaks(missing="causal-conv1d")
    cure = architecture.cure_for_packing(model, architecture.other_layer_type(model.config))
    assert ("causal-conv1d" in cure) == has_varlen


def test_a_subclass_may_take_its_arguments_in_another_order():
    eager, ours = twins("llama", auto=transformers.AutoModel)

    class Reordered(type(ours)):
        def forward(self, input_ids, position_ids, attention_mask):
            return super().forward(input_ids, attention_mask, position_ids)[0]

    ours.__class__, x, positions = Reordered, tokens(1, 10), torch.arange(10)[None]
    assert_same(ours(x, positions, torch.ones_like(x)), eager(x)[0])
    assert_same(ours(x, positions, 1 + positions // 6), torch.cat([eager(part)[0] for part in x.split(6, 1)], 1))


@pytest.mark.parametrize("kind", ["clip_text_model", "distilbert", "esm"])
@pytest.mark.parametrize("period", [1, 6])
def test_positions_that_only_pick_an_encoders_embeddings_start_no_document(kind, period):
    eager, ours = twins(kind, auto=transformers.AutoModel)
    x, positions = tokens(1, 10), torch.arange(10)[None] % period
    assert_same(ours(x, position_ids=positions)[0], eager(x, position_ids=positions)[0])
