"""Continuous batching through `generate_batch`, against each prompt decoded alone under eager attention."""

import copy
from unittest import mock

import pytest
import torch

from spanwise.platform._target import Target
from tests.integrations.tiny_models import GROUPED, IS_OLDER, LOCAL, config_of, plugin, tokens, transformers, twins

NEW = 9
GEMMA_3 = GROUPED | LOCAL | {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 4}
KINDS = ("llama", "gemma3_text", "gpt_oss", "gemma2", "mistral")


def models(kind, device="cpu"):
    return twins(config_of(kind, **GEMMA_3) if kind == "gemma3_text" else kind, device)


def prompts():
    prefix = tokens(17).tolist()
    return [prefix + tokens(20).tolist(), tokens(1).tolist(), tokens(6).tolist(), prefix + tokens(2).tolist()]


def settings(**batching):
    """The batches are so small that prompts are cut into chunks, and run beside decodes."""
    batching = {"block_size" if IS_OLDER else "page_size": 4, "num_blocks": 128, "max_batch_tokens": 16} | batching
    generation = transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)
    return generation, transformers.ContinuousBatchingConfig(return_logprobs=True, **batching)


@torch.no_grad()
def assert_greedy(results, eager, inputs):
    assert [result.prompt_ids for result in results.values()] == inputs
    for result in results.values():
        assert result.error is None and len(result.generated_tokens) == NEW
        row = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]], device=eager.device)
        best = eager(row).logits[0, -NEW:].log_softmax(1).max(1)
        assert result.generated_tokens == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(result.logprobs), best.values.cpu(), atol=2e-5, rtol=1e-4)


@pytest.fixture
def calls(monkeypatch):
    """The page size, lengths and counts of queries of each call, as they were then."""
    seen, attend = [], plugin._paged.paged_attention

    def spy(q, k_cache, v_cache, table, lengths, *, cu_seqlens_q, **options):
        counts = [1] * len(q) if cu_seqlens_q is None else cu_seqlens_q.diff().tolist()
        seen.append((k_cache.shape[1], lengths.tolist(), counts))
        return attend(q, k_cache, v_cache, table, lengths, cu_seqlens_q=cu_seqlens_q, **options)

    monkeypatch.setattr(plugin._paged, "paged_attention", spy)
    return seen


@pytest.mark.slow_except("llama", "gpt_oss")
@pytest.mark.parametrize(
    ("kind", "device"), [*((kind, "cpu") for kind in KINDS), pytest.param("llama", "cuda", marks=pytest.mark.gpu)]
)
def test_greedy_tokens_are_eager_attentions(kind, device, calls):
    (eager, ours), inputs = models(kind, device), prompts()
    # The spy reads its lengths back, which a graph cannot.
    assert_greedy(plugin.generate_batch(ours, inputs, *settings(use_cuda_graph=False)), eager, inputs)
    assert any(1 in counts and max(counts) > 1 for _, _, counts in calls)
    # Only a model with no sliding layer gets tables, and then its decodes read whole pages in place.
    assert {page_size for page_size, _, _ in calls} == ({1, 4} if kind == "llama" else {1})


@pytest.fixture
def replay():
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as spy:
        yield spy


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt_oss"])
def test_a_gpu_replays_graphs_unless_the_model_has_experts(kind, replay):
    (eager, ours), inputs = models(kind, "cuda"), prompts()
    assert_greedy(plugin.generate_batch(ours, inputs, *settings()), eager, inputs)
    assert replay.called == (kind != "gpt_oss")


@pytest.mark.gpu
@torch.no_grad()
def test_graphs_in_bfloat16_are_as_accurate_as_eager_attention(replay):
    exact, ours = models("llama", "cuda")
    plain = copy.deepcopy(exact).bfloat16()
    exact, errors = copy.deepcopy(plain).float(), []
    for result in plugin.generate_batch(ours.bfloat16(), prompts(), *settings()).values():
        row = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]], device="cuda")
        truth, usual = (
            model(row).logits[0, -NEW:].float().log_softmax(1)[range(NEW), result.generated_tokens].cpu()
            for model in (exact, plain)
        )
        errors.append(torch.stack((torch.tensor(result.logprobs), usual)) - truth)
    error, usual_error = torch.cat(errors, 1).abs().amax(1)
    assert replay.called and error <= 2 * usual_error


def test_only_a_model_that_never_waits_for_its_device_is_captured():
    dynamic = config_of("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    verdicts = [plugin._batching._never_waits(twins(kind)[1]) for kind in ("llama", "mistral", "gpt_oss", dynamic)]
    assert verdicts == [True, True, False, False]


@pytest.mark.parametrize(("head_dim", "graphs"), [(256, (False, True)), (512, None)])
def test_heads_that_take_the_torch_back_end_are_not_captured(head_dim, graphs):
    model, batching = twins("llama", head_dim=head_dim)[1], transformers.ContinuousBatchingConfig()
    with (
        mock.patch.object(type(model), "device", torch.device("cuda")),
        mock.patch.object(model, "parameters", side_effect=lambda: iter([mock.Mock(device=model.device)])),
        mock.patch.object(type(model), "dtype", torch.float32),
        mock.patch("spanwise.platform._choice.find_target", return_value=Target("cuda", 90)),
    ):
        plugin._batching._choose_graphs(batching, model)
    assert batching.use_cuda_graph == graphs


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_batches_that_are_padded_as_for_cuda_graphs(kind, calls):
    runner = transformers.generation.continuous_batching.model_runner.ModelRunner
    (eager, ours), inputs = models(kind), prompts()[:3]
    with mock.patch.object(runner, "pad_inputs", property(lambda self: True, lambda self, value: None), create=True):
        results = plugin.generate_batch(ours, inputs, *settings(max_requests_per_batch=8), warmup=False)
    assert_greedy(results, eager, inputs)
    assert any(0 in lengths for _, lengths, _ in calls)


@pytest.mark.slow
@pytest.mark.parametrize("width", [0, 6])
def test_requests_that_outgrow_the_table_go_on_without_it(width):
    (eager, ours), inputs = models("llama"), prompts()
    assert_greedy(plugin.generate_batch(ours, inputs, *settings(max_blocks_per_request=width)), eager, inputs)


def test_a_model_keeps_its_own_attention_and_an_error_is_raised():
    eager, _ = models("llama")
    with (
        mock.patch.object(plugin._paged, "paged_attention", side_effect=ValueError("out of luck")),
        pytest.raises(ValueError, match="out of luck"),
    ):
        plugin.generate_batch(eager, prompts(), *settings(), warmup=False)
    assert eager.config._attn_implementation == "eager"
    with pytest.raises(TypeError, match="model is a LlamaModel"):
        plugin.generate_batch(eager.model, prompts())


@pytest.mark.slow
def test_the_models_own_method_works_or_refuses():
    (eager, ours), inputs = models("llama"), prompts()
    if IS_OLDER:
        assert_greedy(ours.generate_batch(inputs, *settings()), eager, inputs)
    else:
        with pytest.raises(ValueError, match="spanwise is not supported for continuous batching"):
            ours.generate_batch(inputs, *settings())
