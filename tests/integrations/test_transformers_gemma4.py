"""A tiny Gemma 4 at its real head dims: 256 in a sliding layer, and 512 in a full one."""

import copy
from unittest import mock

import pytest
import torch

from spanwise.attention import _ops
from tests.helpers import DEVICES
from tests.integrations.tiny_models import (
    LOCAL,
    SIZES,
    VOCAB,
    assert_same,
    config_of,
    each_alone,
    gradients,
    packed,
    tokens,
    twins,
)

pytestmark = pytest.mark.usefixtures("untraced")
GEMMA_4 = SIZES | LOCAL | {"num_key_value_heads": 2, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4 |= {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8}


def models(device):
    """Gemma 4 scales no score, and leaves that to the weights of its norms."""
    pair = twins(config_of("gemma4_text", **GEMMA_4), device)
    for model in pair:
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.data.fill_(layer.self_attn.head_dim**-0.5)
    return pair


@pytest.mark.parametrize("device", DEVICES)
def test_a_packed_row_has_the_logits_and_gradients_of_its_documents_alone(device):
    (eager, ours), (documents, batch) = models(device), packed([17, 131, 8], device)
    assert [layer.self_attn.head_dim for layer in ours.model.layers] == [256, 512]
    out, (logits, loss) = ours(**batch), each_alone(eager, documents)
    assert_same(out.logits, logits)
    assert_same(gradients(ours, out.loss), gradients(eager, loss))


@pytest.mark.parametrize("device", DEVICES)
def test_generate_gives_eager_attentions_tokens(device):
    prompt = tokens(2, 11, device=device)
    expected, got = (model.generate(prompt, max_new_tokens=6, do_sample=False) for model in models(device))
    assert torch.equal(got, expected)


@pytest.mark.gpu
@torch.no_grad()
def test_bfloat16_takes_the_kernels_and_is_as_accurate_as_eager_attention():
    (eager, ours), row = (model.bfloat16() for model in models("cuda")), tokens(1, 200, device="cuda")
    exact = copy.deepcopy(eager).float()(row).logits
    with mock.patch.object(_ops, "target_for", wraps=_ops.target_for) as chosen:
        error = (ours(row).logits - exact).abs().max()
    assert chosen.call_args.args[0] == "triton" and error <= 2 * (eager(row).logits - exact).abs().max()
