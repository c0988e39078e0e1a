"""Runs vLLM's engine on Spanwise, on a CPU, in the environment that `vllm_environment.py` builds.

    .venv-vllm/bin/python -m tests.integrations.vllm_engine CASE...

For each case it prints a line of JSON: how Transformers rates the engine's tokens, and the steps that Spanwise saw.
With `--record` in place of the cases, it rewrites `vllm_steps.json`.
"""

import functools
import importlib
import json
import os
import random
import sys
import tempfile

from tests.integrations.vllm_environment import VARIABLES

os.environ.update(VARIABLES)

import torch
import transformers
import vllm
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from tests.integrations import vllm_operators, vllm_recording
from tests.integrations.vllm_recording import DRAFTS, MAX_LENGTH, MAX_REQUESTS, MAX_TOKENS, PAGE_SIZE, RECORDED

VOCABULARY = 64
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"vocab_size": VOCABULARY, "initializer_range": 0.2, "max_position_embeddings": MAX_LENGTH}
SIZES |= {"pad_token_id": 0, "eos_token_id": 1}
GQA = {"num_key_value_heads": 2, "head_dim": 128, "sliding_window": 41}
TINY = {
    "gpt_oss": GQA | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma2": GQA | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "bloom": {},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2},
}
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
NGRAM = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def make_requests():
    """(prompt, new tokens): one more than fit at once. A long prompt holds every token, so it always gets a draft."""
    shuffle = random.Random(0).sample
    text = [token for _ in range(3) for token in shuffle(range(VOCABULARY), VOCABULARY)]
    return [(text[:3], 3), (text + [7, 8, 9] * 4, 8), ([*text, 9], 8), (text[60:], 6), (text[:62:-1], 7)]


def save_model(case, folder):
    torch.manual_seed(0)
    if case in TINY:
        config = transformers.AutoConfig.for_model(case, **SIZES | TINY[case])
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        if case == "gemma2":
            # At full size its tied embeddings repeat the last token, whatever attention gives.
            model.get_input_embeddings().weight.data /= 8
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    model.save_pretrained(folder)
    return model.eval()


def with_an_fp8_cache(module, q, k, v, *arguments, **options):
    k, v = (x.to(torch.float8_e4m3fn).float() for x in (k, v))
    return transformers.models.gpt_oss.modeling_gpt_oss.eager_attention_forward(module, q, k, v, *arguments, **options)


def run(case, folder):
    kind, _, option = case.partition("+")
    model, requests, is_mla = save_model(kind, folder), make_requests(), kind == "deepseek_v3"
    if option == "fp8":
        transformers.AttentionInterface.register("rounded", with_an_fp8_cache)
        transformers.AttentionMaskInterface.register("rounded", transformers.masking_utils.eager_mask)
        model.set_attn_implementation("rounded")
    module = importlib.import_module(f"spanwise.integrations.vllm.{'_mla' if is_mla else '_gqa'}")
    llm = vllm.LLM(
        folder,
        attention_backend=module.NAME,
        dtype="float32",
        kv_cache_dtype="fp8" if option == "fp8" else "auto",
        speculative_config=dict(NGRAM) if option == "ngram" else None,
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=PAGE_SIZE,
        max_model_len=MAX_LENGTH,
        max_num_seqs=MAX_REQUESTS,
        max_num_batched_tokens=MAX_LENGTH if is_mla else MAX_TOKENS,
        kv_cache_memory_bytes=2**26,
        # Few enough that the pages which leave a window are soon used again.
        num_gpu_blocks_override=64,
        compilation_config={"custom_ops": ["none"]},
    )
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    sampling = [vllm.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True) for _, new in requests]
    with vllm_recording.recording(module.Builder) as groups:
        results = llm.generate(prompts, sampling, use_tqdm=False)
    shortfalls = []
    for (prompt, new), result in zip(requests, results, strict=True):
        tokens = list(result.outputs[0].token_ids)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -new:]
        shortfalls += [float(x.max() - x[token]) for x, token in zip(logits, tokens, strict=True)]
    return {"case": case, "shortfalls": shortfalls, "cached": [x.num_cached_tokens for x in results], "groups": groups}


def main(*cases):
    load_general_plugins()
    print(json.dumps({"case": "plugin", "loaded": [x for x in sys.modules if "spanwise.integrations.vllm" in x]}))
    vllm_operators.define_for_the_cpu_engine()
    # This searches every loaded module, and a second time fails on Numba's, which n-gram speculation loads.
    current_platform.register_triton_kernel_overrides = functools.cache(
        current_platform.register_triton_kernel_overrides
    )
    # The CPU platform ignores the name that it is given, so its own two must lead to what the plugin registered.
    for theirs, ours in (("CPU_ATTN", "SPANWISE"), ("CPU_MLA", "SPANWISE_MLA"), ("AMX_MLA", "SPANWISE_MLA")):
        register_backend(AttentionBackendEnum[theirs], AttentionBackendEnum[ours].get_path())
    is_recording, reports = cases == ("--record",), {}
    for case in RECORDED if is_recording else cases:
        with tempfile.TemporaryDirectory() as folder:
            reports[case] = run(case, folder)
        print(json.dumps(reports[case]), flush=True)
    if is_recording:
        vllm_recording.save({case: report["groups"] for case, report in reports.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
