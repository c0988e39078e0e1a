"""Decodes several prompts from a paged cache, as a serving engine does, and compares the tokens with Transformers' own.

    pip install transformers
    python examples/paged_decode.py [MODEL]

The prompts share the pages of their common prefix, which is computed once. In each step, each layer makes one call to
`paged_append` and one to `paged_attention`, for prefill chunks and decodes together.
"""

import argparse
from dataclasses import dataclass
from itertools import accumulate, count, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel

import spanwise as sw

PAGE_SIZE, CHUNK, NEW_TOKENS = 8, 12, 12
PREFIX = "Each question below is about geography, and each answer is one short sentence.\nQuestion: "
QUESTIONS = [
    "What is the capital of France?",
    "A ship leaves Lisbon and sails west for many days, until it reaches New York. Which ocean has it crossed?",
    "Which river flows through Cairo on its way to the sea?",
]


@dataclass
class Request:
    tokens: list[int]
    pages: list[int]
    cached: int
    """How many of the tokens it need not compute."""
    final_length: int


class Batch(NamedTuple):
    """What every layer needs for one step."""

    caches: dict[int, Tensor]
    """By layer: [2, pages, page_size, kv_heads, dim]."""
    page_count: int
    slots: Tensor
    block_table: Tensor
    lengths: Tensor
    cu_seqlens_q: Tensor


def attend(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, batch: Batch, **options: Any
) -> tuple[Tensor, None]:
    """Transformers' attention hook. q, k and v are [1, heads, tokens, dim], with the requests' tokens end to end."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    if layer.layer_idx not in batch.caches:
        batch.caches[layer.layer_idx] = k.new_empty(2, batch.page_count, PAGE_SIZE, *k.shape[1:])
    k_cache, v_cache = batch.caches[layer.layer_idx]
    sw.paged_append(k_cache, v_cache, k, v, batch.slots)
    window = options.get("sliding_window")
    out, _ = sw.paged_attention(
        q,
        k_cache,
        v_cache,
        batch.block_table,
        batch.lengths,
        cu_seqlens_q=batch.cu_seqlens_q,
        scale=options.get("scaling"),
        # Transformers counts a token as part of its own window.
        window=None if window is None else window - 1,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    return out[None], None


AttentionInterface.register("from_pages", attend)


def admit(prompts: list[list[int]]) -> list[Request]:
    """Deals out the pages. The first request fills the shared ones, and the others start after them."""
    common = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))))
    # Only whole pages are shared, and each request keeps a token of its own to predict from.
    shared = min(common, min(map(len, prompts)) - 1) // PAGE_SIZE
    free, requests = count(shared), []
    for prompt in prompts:
        final_length = len(prompt) + NEW_TOKENS
        pages = [page if page < shared else next(free) for page in range(-(-final_length // PAGE_SIZE))]
        requests.append(Request(list(prompt), pages, shared * PAGE_SIZE if requests else 0, final_length))
    return requests


def step(model: PreTrainedModel, running: list[Request], caches: dict[int, Tensor], page_count: int) -> None:
    """Computes each request's next chunk, and gives a new token to those that have no more."""
    chunks = [range(r.cached, min(r.cached + CHUNK, len(r.tokens))) for r in running]
    new = [(r, position) for r, chunk in zip(running, chunks, strict=True) for position in chunk]
    width = max(len(r.pages) for r in running)

    def tensor(values: list[Any]) -> Tensor:
        return torch.tensor(values, device=model.device)

    batch = Batch(
        caches,
        page_count,
        slots=tensor([r.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for r, position in new]),
        block_table=tensor([r.pages + [-1] * (width - len(r.pages)) for r in running]),
        lengths=tensor([chunk.stop for chunk in chunks]),
        cu_seqlens_q=tensor([0, *accumulate(map(len, chunks))]),
    )
    logits = model(
        input_ids=tensor([[r.tokens[position] for r, position in new]]),
        position_ids=tensor([[position for _, position in new]]),
        logits_to_keep=batch.cu_seqlens_q[1:] - 1,
        use_cache=False,
        batch=batch,
    ).logits
    for request, chunk, token in zip(running, chunks, logits[0].argmax(1).tolist(), strict=True):
        request.cached = chunk.stop
        if request.cached == len(request.tokens):
            request.tokens.append(token)


@torch.no_grad()
def decode(model: PreTrainedModel, prompts: list[list[int]]) -> list[list[int]]:
    """Each prompt's greedy continuation."""
    model.set_attn_implementation("from_pages")
    requests = admit(prompts)
    page_count, shared_tokens = max(r.pages[-1] for r in requests) + 1, requests[-1].cached
    caches: dict[int, Tensor] = {}
    while requests[0].cached < shared_tokens:
        step(model, requests[:1], caches, page_count)
    while running := [r for r in requests if len(r.tokens) < r.final_length]:
        step(model, running, caches, page_count)
    return [r.tokens[-NEW_TOKENS:] for r in requests]


def compare(model: PreTrainedModel, prompts: list[list[int]]) -> list[list[int]]:
    """Returns the new tokens, or exits if `generate` gives others."""
    answers = decode(model, prompts)
    model.set_attn_implementation("eager")
    # A model's own settings may sample, or stop early.
    model.generation_config = GenerationConfig(max_new_tokens=NEW_TOKENS)
    for prompt, ours in zip(prompts, answers, strict=True):
        theirs = model.generate(torch.tensor([prompt], device=model.device))[0, len(prompt) :].tolist()
        if ours != theirs:
            raise SystemExit(f"the tokens differ: {ours} from pages, and {theirs} from Transformers")
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    tokenizer = AutoTokenizer.from_pretrained(name)
    # In 16 bits, rounding alone can change which of two close tokens wins.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    prompts = tokenizer([f"{PREFIX}{question}\nAnswer:" for question in QUESTIONS]).input_ids
    for question, answer in zip(QUESTIONS, compare(model, prompts), strict=True):
        print(f"{question}\n    {tokenizer.decode(answer)!r}")
    print("Every token equals Transformers' own.")


if __name__ == "__main__":
    main()
