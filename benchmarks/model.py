"""A Transformers Llama under each attention implementation: a training step, `generate` and `generate_batch`."""

import functools
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import GPU, TOKENS, Case, Row, check_close
from benchmarks.timing import race
from spanwise.testing._families import random_cuts

OURS, PEERS = "spanwise", ("sdpa", "flex_attention")
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32_000}
LLAMA_1B = _HEADS | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_8B_PART = _HEADS | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 4}


def _llama(shape: dict[str, int], device: torch.device, **settings: Any) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    import spanwise.integrations.transformers  # noqa: F401

    torch.manual_seed(0)
    with device:
        dtype = torch.bfloat16 if device == GPU else torch.float32
        return AutoModelForCausalLM.from_config(LlamaConfig(**shape, **settings), dtype=dtype)


def _first_attention(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """The first layer's output. It shows a wrong mask, and carries less rounding than the logits."""
    outs = []
    with model.model.layers[0].self_attn.register_forward_hook(lambda _, __, out: outs.append(out[0])), torch.no_grad():
        model(**batch)
    return outs[0]


def _rates(times: Mapping[str, Sequence[float]], tokens: int) -> Row:
    figures = {f"{name}, tokens/s": 1000 * tokens / ms for name, (ms,) in times.items()}
    ratios = {f"{OURS} / {name}": ms / times[OURS][0] for name, (ms,) in times.items() if name != OURS}
    return {"ms": {}, "figures": figures | ratios}


def measure(
    shape: dict[str, int],
    documents: int,
    rounds: int,
    length: int = TOKENS,
    device: torch.device = GPU,
    peers: Sequence[str] = PEERS,
) -> Row:
    """A step makes the mask, and runs the forward, the backward and AdamW.

    Every layer is checkpointed, since `sdpa` would otherwise keep a dense mask for each.
    """
    from transformers import DataCollatorWithFlattening

    torch.compiler.reset()
    # With a cache, the peers would not look for the documents.
    model = _llama(shape, device, max_position_embeddings=length, use_cache=False)
    model.train().gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    cuts = random_cuts(length, documents, random.Random(0))
    texts = [{"input_ids": torch.randint(model.config.vocab_size, (b - a,))} for a, b in pairwise(cuts)]
    batch = {name: x.to(device) for name, x in DataCollatorWithFlattening()(texts).items()}

    outs = {}
    for name in (OURS, *peers):
        model.set_attn_implementation(name)
        outs[name] = _first_attention(model, batch)
        check_close(OURS, outs[OURS], name, outs[name])

    def step(name: str, mark: Callable[[], None]) -> None:
        if model.config._attn_implementation != name:
            model.set_attn_implementation(name)
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    times = race({name: functools.partial(step, name) for name in outs}, device, rounds)
    return _rates(times, length)


def generate(
    shape: dict[str, int], prompts: Sequence[int], rounds: int, new_tokens: int = 32, device: torch.device = GPU
) -> Row:
    """Transformers' default `generate`, greedy, on left-padded prompts of these lengths. The prefill is in the time.

    Each round repeats the lengths, which spares `sdpa` whatever it builds for a new shape.
    """
    model = _llama(shape, device, max_position_embeddings=max(prompts) + new_tokens).eval()
    ids = torch.randint(model.config.vocab_size, (len(prompts), max(prompts)), device=device)
    kept = torch.arange(max(prompts), 0, -1, device=device) <= torch.tensor(prompts, device=device)[:, None]
    call = {"attention_mask": kept.long(), "do_sample": False, "pad_token_id": 0, "eos_token_id": None}

    def step(name: str, mark: Callable[[], None], **options: Any) -> Any:
        if model.config._attn_implementation != name:
            model.set_attn_implementation(name)
        return model.generate(ids, **call | {"max_new_tokens": new_tokens} | options)

    # The first layer's attention in the last step, with the tokens held to the same ones.
    outs, names = {}, (OURS, "sdpa")
    for name in names:
        with model.model.layers[0].self_attn.register_forward_hook(lambda _, __, out: outs.update({name: out[0]})):  # noqa: B023
            step(name, lambda: None, max_new_tokens=8, sequence_bias=[[[1], 1e4]])
    check_close(OURS, outs[OURS], "sdpa", outs["sdpa"])
    times = race({name: functools.partial(step, name) for name in names}, device, rounds)
    return _rates(times, len(prompts) * new_tokens)


def _batching_peers() -> list[str]:
    from transformers import utils

    flash = [f"flash_attention_{n}" for n in (2, 3, 4) if getattr(utils, f"is_flash_attn_{n}_available")()]
    return [*flash, "sdpa", "eager"]


def _median_seconds(call: Callable[[], bool], rounds: int) -> float | None:
    """None if the call fails. A slow one gets fewer rounds."""
    seconds: list[float] = []
    while len(seconds) < rounds and sum(seconds) < 30:
        start = time.perf_counter()
        if not call():
            return None
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def batching(
    shape: dict[str, int],
    lengths: Sequence[int],
    rounds: int,
    new_tokens: int = 128,
    device: torch.device = GPU,
    **settings: Any,
) -> Row:
    """Continuous batching, greedy, with `settings` for its config. Making the cache and any graphs is in the time.

    None runs Transformers' warm-up. A peer that does not finish, for want of memory or otherwise, has a rate of 0.
    """
    from transformers import ContinuousBatchingConfig, GenerationConfig
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    from spanwise.integrations.transformers import generate_batch

    model = _llama(shape, device, max_position_embeddings=max(lengths) + new_tokens).eval()
    prompts = [torch.randint(model.config.vocab_size, (length,)).tolist() for length in lengths]

    def serve(name: str, inputs: list[list[int]], count: int, **changes: Any) -> bool:
        # Under its plain name, release 5.17 would swap a peer for FlashAttention.
        paged = f"paged|{name}"
        model.set_attn_implementation(paged if paged in ALL_ATTENTION_FUNCTIONS else name)
        call = functools.partial(generate_batch, model) if name == OURS else model.generate_batch
        generation = GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
        config = ContinuousBatchingConfig(**settings | changes)
        results = call(inputs, generation, config, progress_bar=False, warmup=False)
        return [len(result.generated_tokens) for result in results.values()] == [count] * len(inputs)

    # Transformers may swap one implementation for another, so each run says which it was.
    outs, seconds = {}, dict[str, float | None]()
    for name in (OURS, *_batching_peers()):
        with model.model.layers[0].self_attn.register_forward_hook(
            lambda layer, _, out: outs.update({layer.config._attn_implementation.removeprefix("paged|"): out[0]})
        ):
            if not serve(name, prompts[:1], 1, use_cuda_graph=False):
                seconds[name] = None
        if name in outs and name not in seconds:
            check_close(OURS, outs[OURS], name, outs[name])
            # This compiles the kernels of the other steps.
            serve(name, prompts[:4], 4)
            seconds[name] = _median_seconds(functools.partial(serve, name, prompts, new_tokens), rounds)
            print(f"{name}: {seconds[name]} s", file=sys.stderr)
    if seconds[OURS] is None:
        raise AssertionError(f"{OURS} did not finish every request")
    row = _rates({name: [1000 * each] for name, each in seconds.items() if each}, len(prompts) * new_tokens)
    row["figures"] |= {f"{name}, tokens/s": 0.0 for name, each in seconds.items() if each is None}
    return row


SUITES: dict[str, dict[str, Case]] = {
    "model": {
        "Llama 1B, 8 documents": functools.partial(measure, LLAMA_1B, 8),
        "Llama 1B, 32 documents": functools.partial(measure, LLAMA_1B, 32),
        "4 layers of Llama 8B, 8 documents": functools.partial(measure, LLAMA_8B_PART, 8),
    },
    "generate": {
        "Llama 1B, a prompt of 512": functools.partial(generate, LLAMA_1B, [512]),
        "Llama 1B, 4 prompts of 100 to 1,000": functools.partial(generate, LLAMA_1B, [100, 400, 700, 1000]),
    },
    "batching": {
        "Llama 8B, 64 prompts of 1K to 8K": functools.partial(
            batching,
            LLAMA_8B_PART | {"num_hidden_layers": 32, "vocab_size": 128_256},
            [1024 + 7168 * (index * 37 % 64) // 63 for index in range(64)],
        )
    },
}
