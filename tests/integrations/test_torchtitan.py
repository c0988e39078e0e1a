"""The real torchtitan, on CPU ranks. It has an environment of its own, in which `make test-slow` runs this file."""

import pytest

pytest.importorskip("torchtitan", reason="needs .venv-torchtitan, which `make test-slow` builds")

from tests.integrations.torchtitan_training import LENGTH, debug_config, train

# isort: split
import functools
import re
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torchtitan.config.transform import ContextParallelTransform, LoRATransform, apply_transforms
from torchtitan.distributed import ParallelismContext, context_parallel
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.distributed.cuda_graph import CUDAGraphInputSpec
from torchtitan.distributed.parallelism_context import DistributedTopology
from torchtitan.distributed.spmd_types import annotate_replicated_parameters
from torchtitan.models.common import attention as theirs
from torchtitan.models.common.attention import cp_attention, cp_mla
from torchtitan.models.kimi_k2_7.qk_clip import QKClipFlexInnerAttention

import spanwise as sw
from spanwise.integrations.torchtitan import replace_attention

pytestmark = pytest.mark.slow

HEAD_TAIL = context_parallel.HeadTailCPLoadBalancer.Config()
ALL_GATHER = ContextParallelTransform(
    inner_attention_map={
        theirs.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
        theirs.MLAAttention: cp_mla.AllGatherKVMLAFlexAttention,
    }
)
# Documents of 5, 1 and 6 tokens. The last has a gap in its positions.
POSITIONS = torch.tensor([0, 1, 2, 3, 4, 0, 0, 1, 2, 7, 8, 9])
DOCUMENTS = torch.tensor([0] * 5 + [1] + [2] * 6)


def train_on(rank_pool, world_size, config):
    return rank_pool.run(train, world_size, config)[0]


def assert_same_training(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=0)


@pytest.fixture(scope="module")
def with_flex(rank_pool):
    return functools.cache(lambda name: train_on(rank_pool, 1, debug_config(name)))


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(
    ("name", "attention"), [("llama3", "varlen"), ("gpt_oss", "flex"), ("gpt_oss", "varlen"), ("deepseek_v3", "flex")]
)
def test_training_matches_flex_attention_on_one_process(rank_pool, with_flex, name, attention, world_size):
    """gpt-oss has GQA, a scale, a window and sinks. DeepSeek has MLA."""
    config = replace_attention(debug_config(name, attention, context_parallel_degree=world_size))
    assert_same_training(train_on(rank_pool, world_size, config), with_flex(name))


@pytest.mark.parametrize(
    ("balancer", "remat", "strategy"), [(None, None, "heads"), (HEAD_TAIL, FullActivationRematConfig(), "ring")]
)
def test_torchtitans_own_shardings_and_checkpointing_policies(rank_pool, with_flex, balancer, remat, strategy):
    config = debug_config("gpt_oss", context_parallel_degree=2, context_parallel_load_balancer=balancer)
    config.activation_remat = remat
    config = replace_attention(config, balance=False, strategy=strategy)
    assert config.parallelism.context_parallel_load_balancer == balancer
    assert_same_training(train_on(rank_pool, 2, config), with_flex("gpt_oss"))


@pytest.mark.parametrize("degree", ["tensor_parallel_degree", "data_parallel_shard_degree"])
def test_context_parallelism_beside_another_matches_torchtitans_all_gather(rank_pool, degree):
    config = debug_config("llama3", context_parallel_degree=2, context_parallel_load_balancer=HEAD_TAIL, **{degree: 2})
    config = apply_transforms(config, [ALL_GATHER])
    ours = replace_attention(config, balance=False)
    assert_same_training(train_on(rank_pool, 4, ours), train_on(rank_pool, 4, config))


def test_lora_follows(rank_pool):
    lora = [LoRATransform(rank=4, alpha=8, target_modules=["wqkv"])]
    ours = apply_transforms(replace_attention(debug_config("llama3", context_parallel_degree=2)), lora)
    expected = train_on(rank_pool, 1, apply_transforms(debug_config("llama3"), lora))
    assert_same_training(train_on(rank_pool, 2, ours), expected)


def forward(rank, config, positions):
    """One forward under SPMD type checking, which this torch's FSDP would fail. Two ranks share a host."""
    topology = DistributedTopology(dist.get_world_size())
    context = ParallelismContext.from_config(config.parallelism, topology, dump_folder=config.dump_folder)
    batch = {"input": positions.clone(), "labels": positions.clone(), "positions": positions}
    with context.activate_spmd(), mock.patch("socket.gethostname", return_value=f"host{rank // 2}"):
        model = config.model.build()
        model.init_states()
        annotate_replicated_parameters(model, context)
        model._parallelize(context)
        tokens, _, inputs, _ = model.preprocess_inputs(
            batch,
            parallelism_context=context,
            parallelism=config.parallelism,
            global_routing_token_counts=torch.tensor([LENGTH]),
        )
    with context.activate_spmd(typechecking=True):
        model(tokens, **inputs)
    ((_, placement),) = inputs["attention_metadata"].values()
    return placement.positions, placement.strategy


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_shards_are_those_of_place_and_pass_spmd_type_checking(rank_pool, name):
    config, lengths = debug_config(name, context_parallel_degree=2), [200, 30, 26]
    if name == "deepseek_v3":
        config = apply_transforms(config, [ALL_GATHER])
    positions = torch.cat([torch.arange(length) for length in lengths])
    shards = rank_pool.run(forward, 2, replace_attention(config, strategy="ring"), positions)
    windows = [None, 127] if name == "gpt_oss" else [None]
    owners = sw.assign([sw.masks.documents(lengths, window=window) for window in windows], 2)
    for rank, (held, strategy) in enumerate(shards):
        assert held.tolist() == (owners == rank).nonzero().flatten().tolist() and strategy == "ring"


def test_shards_follow_the_hosts(rank_pool):
    lengths = [11, 56, 189]
    config = replace_attention(debug_config("llama3", context_parallel_degree=4))
    held, _ = rank_pool.run(forward, 4, config, torch.cat([torch.arange(length) for length in lengths]))[1]
    by_host, on_one = (sw.assign(sw.masks.documents(lengths), 4, node_size=size) == 1 for size in (2, 4))
    assert held.tolist() == by_host.nonzero().flatten().tolist() != on_one.nonzero().flatten().tolist()


def with_inner(*inners):
    config = debug_config("llama3")
    for layer, inner in zip(config.model.layers, inners, strict=False):
        layer.attention.inner_attention = inner
    return config


def first_inner(config, positions=POSITIONS):
    """The first layer's inner attention, and its metadata."""
    inner = config.model.layers[0].attention.inner_attention
    return inner.build(), inner.build_attention_metadata(positions)


def expected_results(q, k, v, left=-1, right=0):
    ahead = torch.arange(12) - torch.arange(12)[:, None]
    visible = (DOCUMENTS[:, None] == DOCUMENTS) & (-ahead <= left % 13) & (ahead <= right % 13)
    scores = torch.einsum("qhd,khd->hqk", q, k).div(4).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v), scores.logsumexp(2).T


@pytest.mark.parametrize("window", [(-1, 0), (-1, -1), (0, 0), (2, 1), (1, -1)])
def test_each_layer_has_its_own_window_though_the_first_builds_the_masks(window):
    config = with_inner(*(theirs.VarlenInnerAttention.Config(window_size=size) for size in ((3, 0), window)))
    config = replace_attention(config)
    _, metadata = first_inner(config)
    second, (q, k, v) = config.model.layers[1].attention.inner_attention, torch.randn(3, 12, 2, 16)
    results = second.build()(q, k, v, attention_metadata=metadata, out_transform=lambda *both: both)
    torch.testing.assert_close(results, expected_results(q, k, v, *window))
    assert second.is_full_attention == theirs.VarlenInnerAttention.Config(window_size=window).is_full_attention


@pytest.mark.parametrize(
    ("inner", "window"),
    [
        (cp_attention.UlyssesFlexInnerAttention.Config(), (-1, 0)),
        (cp_attention.UlyssesVarlenInnerAttention.Config(window_size=(3, 0)), (3, 0)),
        (cp_attention.UlyssesSlidingWindowFlexInnerAttention.Config(window_size=4), (3, 0)),
        (cp_attention.AllGatherKVSlidingWindowFlexInnerAttention.Config(window_size=4), (3, 0)),
    ],
)
def test_torchtitans_context_parallel_forms_keep_their_windows(inner, window):
    attention, metadata = first_inner(replace_attention(with_inner(inner)))
    q, k, v = torch.randn(3, 12, 2, 16)
    torch.testing.assert_close(attention(q, k, v, attention_metadata=metadata), expected_results(q, k, v, *window)[0])


def test_wider_queries_and_keys_are_rounded_to_the_dtype_of_the_values():
    inner, metadata = first_inner(replace_attention(debug_config("llama3")))
    q, k, v = torch.randn(3, 12, 2, 16)
    out = inner(q, k, v.bfloat16(), attention_metadata=metadata)
    expected = inner(q.bfloat16(), k.bfloat16(), v.bfloat16(), attention_metadata=metadata)
    torch.testing.assert_close(out, expected.float(), rtol=0, atol=0)


def test_it_compiles_whole_and_once():
    config, (q, k, v) = replace_attention(debug_config("llama3")), torch.randn(3, 12, 2, 16)
    inner, metadata = first_inner(config)
    compiled = torch.compile(inner, fullgraph=True, backend="aot_eager")
    _, other = first_inner(config, torch.arange(12))
    compiled(q, k, v, attention_metadata=other)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(q, k, v, attention_metadata=metadata), expected_results(q, k, v)[0])


def test_metadata_can_be_overwritten_as_torchtitans_cuda_graphs_do():
    config, (q, k, v) = replace_attention(debug_config("llama3")), torch.randn(3, 12, 2, 16)
    inner, metadata = first_inner(config)
    _, captured = first_inner(config, torch.arange(12))
    spec = CUDAGraphInputSpec(captured)
    leaves = spec.flatten(captured)
    captured = spec.unflatten(leaves)
    for old, new in zip(leaves, spec.flatten(metadata), strict=True):
        if old is not None:
            old.copy_(new)
    torch.testing.assert_close(inner(q, k, v, attention_metadata=captured), expected_results(q, k, v)[0])


def test_the_backend_and_the_spare_sms_are_passed_on(rank_pool):
    inner, metadata = first_inner(replace_attention(debug_config("llama3"), backend="fast"))
    with pytest.raises(ValueError, match="backend is 'fast'"):
        inner(*torch.randn(3, 12, 2, 16), attention_metadata=metadata)

    def place(rank, config):
        with pytest.raises(ValueError, match="spare_sms"):
            forward(rank, config, torch.arange(LENGTH))

    rank_pool.run(place, 2, replace_attention(debug_config("llama3", context_parallel_degree=2), spare_sms=-1))


def test_the_given_config_and_linear_attention_are_left_alone():
    config = debug_config("llama3")
    linear = theirs.LinearAttention.Config(n_heads=1, inner_attention=theirs.InnerAttention.Config())
    config.model.layers[0].attention = linear

    def kinds(config):
        return [type(layer.attention.inner_attention).__qualname__ for layer in config.model.layers]

    assert kinds(replace_attention(config)) == ["InnerAttention.Config", "SpanwiseInnerAttention.Config"]
    assert kinds(config) == ["InnerAttention.Config", "FlexInnerAttention.Config"]


def test_what_cannot_be_served_raises_before_training():
    with pytest.raises(NotImplementedError, match=r"layers\.0\.attention\.inner_attention is QKClip"):
        replace_attention(with_inner(QKClipFlexInnerAttention.Config()))
    with pytest.raises(ValueError, match="window_size=0"):
        replace_attention(with_inner(theirs.SlidingWindowFlexInnerAttention.Config(window_size=0)))
    with pytest.raises(ValueError, match=r"window_size=\(-2, 0\)"):
        replace_attention(with_inner(theirs.VarlenInnerAttention.Config(window_size=(-2, 0))))
    with pytest.raises(TypeError, match=r"must be a Trainer\.Config.*Llama3Model\.Config"):
        replace_attention(debug_config("llama3").model)

    ptrr = context_parallel.PTRRFlexAttentionCPLoadBalancer.Config()
    config = debug_config("llama3", context_parallel_degree=2, context_parallel_load_balancer=ptrr)
    with pytest.raises(ValueError, match=r"PTRR.*balance=True"):
        replace_attention(config, balance=False)
    config.training.disable_cuda_graphs = False
    with pytest.raises(ValueError, match="disable_cuda_graphs = True"):
        replace_attention(config)


def test_a_call_without_its_metadata_or_with_a_score_mod_raises():
    inner, metadata = first_inner(replace_attention(debug_config("llama3")))
    with pytest.raises(TypeError, match="batch that has `positions`"):
        inner(*torch.randn(3, 12, 2, 16), attention_metadata=None)
    with pytest.raises(TypeError, match="score_mod"):
        inner(*torch.randn(3, 12, 2, 16), attention_metadata=metadata, score_mod=lambda score, *_: score)


def test_the_recipes_in_the_docs_build():
    page, names = Path(__file__).parents[2] / "docs/torchtitan.md", {}
    exec("\n".join(re.findall(r"```py\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)), names)
    for recipe, kind in (("llama3", "SpanwiseInnerAttention"), ("llama3_on_four", "SpanwiseCPInnerAttention")):
        assert type(names[recipe]().model.layers[0].attention.inner_attention.build()).__name__ == kind
