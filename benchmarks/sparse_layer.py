"""A training step of one GLM-5 attention layer in Transformers: its own code, and after `replace_sparse_layers`."""

import contextlib
import copy
import functools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.cases import GPU, Case, Row, check_close
from benchmarks.timing import race, uncaptured
from spanwise.testing._families import random_cuts

_GRAIN = 1024
"""The longest length that fits is found to this many tokens."""
_LONGEST_CHECKED = 8192
_OWN = {
    "sdpa": ("sdpa", None),
    "sdpa on cuDNN": ("sdpa", SDPBackend.CUDNN_ATTENTION),
    "eager": ("eager", None),
}
"""Transformers offers this model neither FlashAttention nor FlexAttention."""
Results = tuple[Tensor, ...]


def layers(device: torch.device, **shape: int) -> tuple[Any, Any]:
    """(Transformers' own, ours): base models with one attention layer and nothing else, on the same weights."""
    from transformers import AutoModel, GlmMoeDsaConfig

    from spanwise.integrations.transformers import replace_sparse_layers

    torch.manual_seed(0)
    config = GlmMoeDsaConfig(num_hidden_layers=1, vocab_size=8, intermediate_size=8, use_cache=False, **shape)
    with device:
        own = AutoModel.from_config(config, dtype=torch.bfloat16 if device == GPU else torch.float32).train()
    layer = own.layers[0]
    own.norm = layer.input_layernorm = layer.post_attention_layernorm = layer.mlp = nn.Identity()
    return own, replace_sparse_layers(copy.deepcopy(own, {id(weight): weight for weight in own.parameters()}))


def _inputs(model: Any, length: int) -> tuple[Tensor, Tensor]:
    """The layer's input, and its output's gradient."""
    return torch.randn(2, 1, length, model.config.hidden_size, dtype=model.dtype, device=model.device).unbind()


def step(model: Any, x: Tensor, dout: Tensor, positions: Tensor | None = None, has_loss: bool = False) -> Results:
    """Masks, forward and backward: (the layer's output, the gradients of its input and of its weights)."""
    from spanwise.integrations.transformers import indexer_losses

    x, layer, outs = x.detach().requires_grad_(), model.layers[0].self_attn, []
    with layer.register_forward_hook(lambda _, __, out: outs.append(out[0])):
        model(inputs_embeds=x, position_ids=positions)
    weights = [weight for name, weight in layer.named_parameters() if has_loss or "indexer" not in name]
    ends, seeds = ([outs[0], indexer_losses(model).sum()], [dout, None]) if has_loss else (outs, [dout])
    return outs[0].detach(), *torch.autograd.grad(ends, [x, *weights], seeds)


def _own_step(model: Any, name: str, x: Tensor, dout: Tensor) -> Results:
    implementation, kernel = _OWN[name]
    model.set_attn_implementation(implementation)
    with contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel):
        return step(model, x, dout)


def _fitting(call: Callable[[], Results]) -> Results | None:
    with contextlib.suppress(torch.OutOfMemoryError):
        return call()
    return None


def _check(ours: Results, name: str, theirs: Results) -> float:
    """The largest difference, as a share of a tensor's norm."""
    for got, wanted in zip(ours, theirs, strict=True):
        check_close("spanwise", got, name, wanted)
    return max(float((a.float() - b.float()).norm() / b.float().norm()) for a, b in zip(ours, theirs, strict=True))


def _measured(name: str, call: Callable[[], Results], device: torch.device, rounds: int) -> dict[str, float]:
    """Contenders do not take turns here: near the GPU's limit, each would evict the other's cached blocks."""
    if device == GPU:
        torch.cuda.reset_peak_memory_stats()
    figures = {f"{name}, ms": race({name: uncaptured(lambda: len(call()))}, device, rounds)[name][0]}
    return figures | ({f"{name}, peak GiB": torch.cuda.max_memory_allocated() / 2**30} if device == GPU else {})


def _lengths(config: Any) -> Iterator[int]:
    """Falling from where two copies of the indexer's float32 scores, which it holds at once, fill the GPU."""
    most = math.isqrt(torch.cuda.mem_get_info()[1] // (8 * config.index_n_heads))
    return iter(range(most // _GRAIN * _GRAIN, 0, -_GRAIN))


def against_transformers(
    rounds: int, length: int | None = None, device: torch.device = GPU, shape: Mapping[str, int] = {}
) -> Row:
    """On one document, by default the longest that Transformers' own code fits. Packing would not make that faster."""
    own, ours = layers(device, **shape)
    for tokens in [length] if length else _lengths(own.config):
        inputs = _inputs(own, tokens)
        if _fitting(functools.partial(_own_step, own, "sdpa", *inputs)):
            break
    figures: dict[str, float] = {"Tokens": tokens}
    differences, peers = [], []
    for name in (name for name, (_, kernel) in _OWN.items() if kernel is None or device == GPU):
        call = functools.partial(_own_step, own, name, *inputs)
        if theirs := _fitting(call):
            differences.append(_check(step(ours, *inputs), name, theirs))
            del theirs
            figures |= _measured(name, call, device, rounds)
            peers.append(figures[f"{name}, ms"])
    figures |= _measured("spanwise", lambda: step(ours, *inputs), device, rounds)
    figures |= {"spanwise / best": min(peers) / figures["spanwise, ms"], "Largest difference": max(differences)}
    return {"ms": {}, "figures": figures}


def packed(length: int, documents: int, rounds: int, device: torch.device = GPU, shape: Mapping[str, int] = {}) -> Row:
    """Ours alone, without and with the indexer's loss. One document is checked against Transformers' run of it."""
    from spanwise.integrations.transformers import replace_sparse_layers

    own, ours = layers(device, **shape)
    spans = list(pairwise(random_cuts(length, documents, random.Random(0))))
    positions = torch.cat([torch.arange(end - start, device=device) for start, end in spans])[None]
    inputs = _inputs(own, length)
    # Under the causal rule the start of a document stands alone, if the rest gets no gradient.
    start, end = max(spans[1:] or spans, key=lambda span: span[1] - span[0])
    part, dout = slice(start, min(end, start + _LONGEST_CHECKED)), torch.zeros_like(inputs[1])
    dout[:, part] = inputs[1][:, part]
    theirs = _own_step(own, "sdpa", *(x[:, part] for x in inputs))
    out, dx, *dweights = step(ours, inputs[0], dout, positions)
    figures = {"Tokens": length, "Largest difference": _check((out[:, part], dx[:, part], *dweights), "sdpa", theirs)}
    del out, dx, dweights, dout, theirs

    figures |= _measured("spanwise", lambda: step(ours, *inputs, positions), device, rounds)
    replace_sparse_layers(ours, indexer_loss="selected")
    figures |= _measured("with the indexer's loss", lambda: step(ours, *inputs, positions, True), device, rounds)
    return {"ms": {}, "figures": figures}


SUITES: dict[str, dict[str, Case]] = {
    "sparse-layer": {
        "Transformers' longest": against_transformers,
        "64K, 8 documents": functools.partial(packed, 65_536, 8),
        "64K, 1 document": functools.partial(packed, 65_536, 1),
    }
}
