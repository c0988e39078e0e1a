"""The engine's recorded steps, replayed through the back ends' classes: on a GPU, in CUDA graphs.

These skip where vLLM is not installed, so `test_vllm.py` runs them in its environment. They need only its Python files.
"""

import importlib
import importlib.util
import os
from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise.mla import _ops as mla_ops
from spanwise.paged import _ops as paged_ops
from tests import paging
from tests.helpers import Setup, assert_accurate, over
from tests.integrations import vllm_recording
from tests.integrations.vllm_environment import VARIABLES
from tests.integrations.vllm_recording import DRAFTS, MAX_REQUESTS, MAX_TOKENS, PAGE_SIZE, new_slots, slots_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

CASES = {
    "gqa": ("gpt_oss", "full"),
    "gqa+window+sinks+fp8": ("gpt_oss", "window"),
    "gqa+drafts+window+softcap": ("gemma2+ngram", "window"),
    "gqa+drafts+invariant": ("gemma2+ngram", "full"),
    "gqa+alibi": ("gpt_oss", "full"),
    "mla": ("deepseek_v3", "full"),
    "mla+drafts+fp8": ("deepseek_v3+ngram", "full"),
    "mla+invariant": ("deepseek_v3", "full"),
}


@pytest.fixture
def vllm_runner():
    with mock.patch.dict(os.environ, VARIABLES):
        yield importlib.import_module("tests.integrations.vllm_runner")


def make_options(setup, case, heads, window):
    options = {"scale": 0.07, "window": None if window is None else window - 1}
    if "fp8" in case:
        # Powers of two, so that the reference rounds each key as the kernel does.
        k_scale, v_scale = (torch.tensor(x, device=setup.device) for x in (2**-5, 2**-5 if "mla" in case else 2**-4))
        options |= {"k_scale": k_scale, "v_scale": v_scale}
    if "sinks" in case:
        options["sinks"] = torch.nn.Parameter(2 + setup.randn(heads), requires_grad=False)
    if "softcap" in case:
        options["softcap"] = 2.5
    if "alibi" in case:
        options["alibi_slopes"] = 0.5 ** torch.arange(1.0, 1 + heads, device=setup.device)
    return options


class History:
    """The newest key and value of each slot, kept apart from the cache. With FP8, its numbers before their scale."""

    def __init__(self, layer, options):
        self.layer, self.options = layer, options
        self.stores = [x.new_zeros(len(layer.cache) * PAGE_SIZE, *x.shape[1:]) for x in layer.qkv()[1:]]

    def append(self, step):
        slots, scales = new_slots(step), map(self.options.get, ("k_scale", "v_scale"))
        for store, x, scale in zip(self.stores, self.layer.qkv()[1:], scales, strict=True):
            store[slots] = (x if scale is None else (x.float() / scale).to(paging.E4M3).to(x.dtype))[: len(slots)]

    def assert_attends(self, setup, step, out):
        q, requests = self.layer.qkv()[0][: len(out)], [(queries, length) for queries, length, _ in step]
        keys, values = (
            torch.nn.utils.rnn.pad_sequence([x[slots_of(pages, 0, n)] for _, n, pages in step], batch_first=True)
            for x in self.stores
        )
        dense = paging.Step(setup, requests, q, keys, values, self.options)
        visible = [paging.visibility(dense, request) for request in range(len(step))]
        assert_accurate(
            {"out": out[None]},
            lambda **tensors: paging.reference(dense, **tensors, visible=visible),
            {"q": q, "keys": keys, "values": values},
            None,
        )


@over(Setup("torch", torch.bfloat16, dim=None), Setup("hopper", torch.bfloat16, dim=None))
@pytest.mark.parametrize("case", CASES)
@torch.inference_mode()
def test_graphs_captured_on_a_dummy_batch_serve_the_engines_steps(setup, case, vllm_runner, monkeypatch):
    (source, group), is_mla, drafts = CASES[case], "mla" in case, DRAFTS * ("drafts" in case)
    recorded = vllm_recording.load()[source][group]
    layer_class, ops, call = (
        (vllm_runner.Mla, mla_ops, sw.mla_decode) if is_mla else (vllm_runner.Gqa, paged_ops, sw.paged_attention)
    )
    attend = mock.Mock(wraps=call)
    monkeypatch.setattr(f"{layer_class.backend.__module__}.{call.__name__}", attend)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int("invariant" in case)))
    monkeypatch.setattr(ops, "_load", mock.Mock(wraps=ops._load))
    options = make_options(setup, case, layer_class.heads, recorded["window"])
    layer, sizes = layer_class(setup, recorded, options, drafts), [MAX_REQUESTS * (1 + drafts)]
    runner, history = vllm_runner.Runner(layer, sizes if is_mla else [MAX_TOKENS, *sizes]), History(layer, options)
    used = set()
    for step in recorded["steps"]:
        layer.inputs.normal_()
        history.append(step)
        served, out, size = runner.run(step)
        used.add(size)
        if served:
            history.assert_attends(setup, served, out)
        if served and "invariant" in case:
            count, alone = served[0][0], runner.run(served[:1])[1]
            paging.assert_same_bits([alone[:count]], [out[:count]])
    # MLA's mixed steps run outside the graphs, as they do in vLLM.
    assert used == {*runner.graphs, *[None] * is_mla}
    assert {x.args[0] for x in ops._load.call_args_list} == {setup.backend}
    # Such short requests may keep their bits without it.
    assert {x.kwargs["batch_invariant"] for x in attend.call_args_list} == {"invariant" in case}
