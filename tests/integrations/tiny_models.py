"""Small random models, each under eager attention and under Spanwise with the same weights."""

import contextlib
import copy
import importlib
import warnings

import pytest
import torch

transformers = pytest.importorskip("transformers")
plugin = importlib.import_module("spanwise.integrations.transformers")

VOCAB, WINDOW = 97, 5
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # The default makes attention nearly uniform, and its part in the logits small.
    "initializer_range": 0.2,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
LOCAL = {"sliding_window": WINDOW}
DECODERS = {
    "llama": GROUPED,
    "qwen3": GROUPED | LOCAL | {"use_sliding_window": True, "max_window_layers": 1},
    "gemma2": GROUPED | LOCAL | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gpt_oss": GROUPED | LOCAL | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mistral": GROUPED | LOCAL,
    "llama4_text": GROUPED
    | {"attention_chunk_size": 6, "no_rope_layers": [1, 0], "attn_temperature_tuning": False}
    | {"num_local_experts": 2, "intermediate_size_mlp": 32},
}
MAIN = ["llama", "qwen3", "gemma2", "gpt_oss"]


IS_OLDER = not hasattr(transformers.masking_utils, "remap_positions_for_packed_sequence")
"""As 5.17 is. Its own masks, which the tests compare with, count Llama 4's chunks from the row's start."""


def config_of(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **(DECODERS.get(kind, SIZES) | changes))


def twins(config, device="cpu", auto=transformers.AutoModelForCausalLM, **changes):
    """(eager, ours), from a config or a model type."""
    config = config_of(config, **changes) if isinstance(config, str) else config
    models = []
    for name in ("eager", "spanwise"):
        torch.manual_seed(0)
        models.append(auto.from_config(copy.deepcopy(config), attn_implementation=name).to(device).eval())
    return models


def tokens(*shape, device="cpu"):
    return torch.randint(3, VOCAB - 3, shape).to(device)


def padding(device="cpu"):
    """On the left, on the right, on both sides and in the middle, and none."""
    keep = torch.ones(4, 19, dtype=torch.long, device=device)
    keep[0, :7] = keep[1, -6:] = keep[2, :2] = keep[2, 8:10] = keep[2, -1] = 0
    return keep


def packed(lengths, device="cpu", **options):
    """(the documents, their collated row)."""
    documents = [tokens(length) for length in lengths]
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": x} for x in documents])
    return [x.to(device) for x in documents], {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()}


def each_alone(model, documents):
    """(logits [1, S, vocab], the mean loss over all the predicted tokens)."""
    logits = [model(x[None]).logits[0] for x in documents]
    loss = torch.nn.functional.cross_entropy(torch.cat([x[:-1] for x in logits]), torch.cat([x[1:] for x in documents]))
    return torch.cat(logits)[None], loss


def generated(model, x, keep, **options):
    options = {"max_new_tokens": 9, "min_new_tokens": 9, "do_sample": False, "disable_compile": True} | options
    out = model.generate(x, attention_mask=keep, output_logits=True, return_dict_in_generate=True, **options)
    return out.sequences, out.logits


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@contextlib.contextmanager
def warned(*phrases):
    """Expects one of Spanwise's warnings for each phrase, and no more."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert len(messages) == len(phrases) and all(map(str.__contains__, messages, phrases)), messages


def assert_same(actual, expected):
    """To float32's rounding through a few layers. One wrong pair of tokens is off by about 1e-2."""
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
