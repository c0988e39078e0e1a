"""Runs vLLM's engine on Spanwise, on a CPU, in the environment that `vllm_environment.py` builds.

    python tests/integrations/vllm_engine.py CASE...

For each case it prints a line of JSON: how Transformers rates the engine's tokens, and the steps that Spanwise saw.
"""

import importlib
import json
import os
import sys
import tempfile
from unittest import mock

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Without this, vLLM finds its own address by aiming at a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

import torch
import transformers
import vllm
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

NEW = 8
SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
SIZES |= {"initializer_range": 0.2, "max_position_embeddings": 256, "pad_token_id": 0, "eos_token_id": 1}
GPT_OSS = {
    "num_key_value_heads": 2,
    "head_dim": 64,
    "sliding_window": 9,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
}
DEEPSEEK = {"num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2}
TINY = {"gpt_oss": GPT_OSS, "deepseek_v3": DEEPSEEK}
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def define_compiled_operators():
    """Those that the CPU engine calls, in place of the makers' compiled ones."""

    def slots(boundaries, positions, table, out, page_size):
        owners = torch.arange(len(boundaries) - 1).repeat_interleave(boundaries.diff())
        places = positions[: len(owners)]
        out[: len(owners)] = table[owners, places // page_size] * page_size + places % page_size

    def append(latent, rotated, cache, slots, **options):
        cache.flatten(0, 1)[slots] = torch.cat((latent, rotated), 1)

    def experts(out, x, up, down, up_bias, down_bias, weights, chosen, *options):
        """gpt-oss's."""
        gate, linear = (torch.einsum("tkoi,ti->tko", up[chosen], x) + up_bias[chosen]).unflatten(2, (-1, 2)).unbind(3)
        hidden = (linear.clamp(-7, 7) + 1) * gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid()
        out[:] = ((torch.einsum("tkoi,tki->tko", down[chosen], hidden) + down_bias[chosen]) * weights[..., None]).sum(1)

    for name, schema, function in (
        ("init_cpu_memory_env", "(int[] nodes) -> ()", lambda nodes: None),
        ("compute_slot_mapping_kernel_impl", "(Tensor a, Tensor b, Tensor c, Tensor(a!) d, int e) -> ()", slots),
        ("greedy_argmax", "(Tensor logits) -> Tensor", lambda logits: logits.argmax(-1)),
    ):
        torch.library.define(f"_C::{name}", schema)
        torch.library.impl(f"_C::{name}", "default", function)
    mock.patch("vllm._custom_ops.concat_and_cache_mla", append).start()
    moe = "vllm.model_executor.layers.fused_moe.experts.cpu_moe"
    mock.patch.multiple(moe, cpu_fused_moe=experts, cpu_prepack_moe_weight=lambda weight, isa: weight.clone()).start()


def save_model(case, folder):
    torch.manual_seed(0)
    if case in TINY:
        config = transformers.AutoConfig.for_model(case, **SIZES | TINY[case])
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    model.save_pretrained(folder)
    return model.eval()


def with_an_fp8_cache(module, q, k, v, *arguments, **options):
    k, v = (x.to(torch.float8_e4m3fn).float() for x in (k, v))
    return transformers.models.gpt_oss.modeling_gpt_oss.eager_attention_forward(module, q, k, v, *arguments, **options)


def run(case, folder):
    kind, _, cache = case.partition("+")
    model, is_mla = save_model(kind, folder), kind == "deepseek_v3"
    if cache:
        transformers.AttentionInterface.register("rounded", with_an_fp8_cache)
        transformers.AttentionMaskInterface.register("rounded", transformers.masking_utils.eager_mask)
        model.set_attn_implementation("rounded")
    prefix = torch.randint(3, 250, (40,)).tolist()
    prompts = [prefix[:3], prefix + [7, 8, 9] * 4, [*prefix, 9]]
    module = importlib.import_module(f"spanwise.integrations.vllm.{'_mla' if is_mla else '_gqa'}")
    call, steps = "mla_decode" if is_mla else "paged_attention", []
    attend, dtypes = getattr(module, call), set()

    def spy(q, *tensors, **options):
        counts = [q.shape[1]] * len(q) if is_mla else options["cu_seqlens_q"].diff().tolist()
        steps.append(list(zip(counts, tensors[-1].tolist(), strict=True)))
        dtypes.add(str(tensors[0].dtype))
        return attend(q, *tensors, **options)

    llm = vllm.LLM(
        folder,
        attention_backend=module.NAME,
        dtype="float32",
        kv_cache_dtype=cache or "auto",
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=16,
        max_model_len=128,
        max_num_seqs=4,
        max_num_batched_tokens=128 if is_mla else 24,
        kv_cache_memory_bytes=2**26,
        compilation_config={"custom_ops": ["none"]},
    )
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW, ignore_eos=True)
    with mock.patch.object(module, call, spy):
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    tokens = [list(result.outputs[0].token_ids) for result in results]
    with torch.no_grad():
        logits = [model(torch.tensor([a + b[:-1]])).logits[0, -NEW:] for a, b in zip(prompts, tokens, strict=True)]
    return {
        "case": case,
        "shortfalls": [
            float(x.max() - x[token])
            for rows, own in zip(logits, tokens, strict=True)
            for x, token in zip(rows, own, strict=True)
        ],
        "dtypes": sorted(dtypes),
        "cached": [result.num_cached_tokens for result in results],
        "steps": steps,
    }


def main(*cases):
    load_general_plugins()
    print(json.dumps({"case": "plugin", "loaded": [name for name in sys.modules if "integrations.vllm" in name]}))
    define_compiled_operators()
    # The CPU platform ignores the name that it is given, so its own two must lead to what the plugin registered.
    for theirs, ours in (("CPU_ATTN", "SPANWISE"), ("CPU_MLA", "SPANWISE_MLA"), ("AMX_MLA", "SPANWISE_MLA")):
        register_backend(AttentionBackendEnum[theirs], AttentionBackendEnum[ours].get_path())
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(run(case, folder)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
