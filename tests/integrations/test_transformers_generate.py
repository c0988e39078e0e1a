"""A step of `generate` does without a mask where nothing is hidden from its query."""

import itertools
from unittest import mock

import pytest
import torch
from transformers import masking_utils

import spanwise as sw
from benchmarks import model
from spanwise._runtime import eager
from spanwise.integrations.transformers import _attention, _mask_interface

FUNCTIONS = {
    "causal": masking_utils.causal_mask_function,
    "window": masking_utils.sliding_window_causal_mask_function(3),
    "chunk": masking_utils.chunked_causal_mask_function(3, torch.zeros(1, dtype=torch.long)),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_one_querys_mask_is_transformers_own_at_every_offset(kind):
    function, zero = FUNCTIONS[kind], torch.tensor(0)
    for query, first, count in itertools.product(range(6), range(4), range(1, 6)):
        lengths = {"batch_size": 1, "q_length": 1, "q_offset": query, "kv_length": count, "kv_offset": first}
        expected = function(zero, zero, torch.tensor(query), torch.arange(first, first + count))
        own = _mask_interface.create(mask_function=function, allow_is_causal_skip=True, **lengths)
        assert torch.equal(own.mask.to_dense()[0, 0, 0], expected)
        assert own.hides_nothing == (kind != "chunk" and expected.all())


@pytest.mark.parametrize(("last", "may_wait"), list(itertools.product((0, 1), (False, True))))
def test_padding_is_dropped_only_where_it_may_be_read_and_hides_no_key(last, may_wait):
    kept = torch.tensor([[1, 1, 1], [last, 1, 1]], dtype=torch.bool)
    lengths = {"batch_size": 2, "q_length": 1, "q_offset": 2, "kv_length": 3, "allow_is_causal_skip": may_wait}
    own = _mask_interface.create(mask_function=FUNCTIONS["causal"], attention_mask=kept, **lengths)
    assert own.hides_nothing == (may_wait and last == 1)
    assert torch.equal(own.mask.to_dense()[:, 0, 0].expand(2, 3), kept)


@pytest.mark.gpu
@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_steps_layer_is_traced_and_gives_the_bits_of_the_slow_path(has_sinks):
    sinks = torch.randn(8, device="cuda") if has_sinks else None

    def draw(keys):
        return [torch.randn(2, *shape, 64, device="cuda").bfloat16() for shape in ((8, 1), (2, keys), (2, keys))]

    for keys in (*range(100, 106), *range(300, 306), *range(600, 606)):
        _attention.attend(torch.nn.Module(), *draw(keys), scaling=0.2, s_aux=sinks)
    for keys in (107, 256, 777):
        tensors = draw(keys)
        with mock.patch.object(eager, "is_on", False):
            expected = sw.attention(*(x.transpose(1, 2) for x in tensors), scale=0.2, sinks=sinks)
        with mock.patch.object(_attention, "attention", side_effect=AssertionError("not traced")):
            assert torch.equal(_attention.attend(torch.nn.Module(), *tensors, scaling=0.2, s_aux=sinks)[0], expected)


def test_the_benchmark_of_generate_compares_with_sdpa():
    shape = {"num_attention_heads": 2, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    row = model.generate(shape | {"vocab_size": 50}, [3, 9], rounds=1, new_tokens=4, device=torch.device("cpu"))
    ours, theirs, ratio = row["figures"].values()
    assert ratio == pytest.approx(ours / theirs)


def test_the_benchmark_of_batching_names_the_implementations_that_ran():
    shape = {"num_attention_heads": 2, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    settings = {"num_blocks": 8, "max_batch_tokens": 16}
    figures = model.batching(shape | {"vocab_size": 50}, [3, 9], 1, 4, torch.device("cpu"), **settings)["figures"]
    for peer in ("sdpa", "eager"):
        assert figures[f"spanwise / {peer}"] == pytest.approx(
            figures["spanwise, tokens/s"] / figures[f"{peer}, tokens/s"]
        )
