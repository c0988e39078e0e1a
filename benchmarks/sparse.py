"""Sparse attention beside its peers, where they are installed.

They are `sgl-flash-mla==1.0.0`, `fla-core==0.6.2`, and `nvidia-cudnn-frontend==1.35.1` with the CuTe DSL.
"""

import functools
import importlib.util
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

import spanwise as sw
from benchmarks.cases import GPU, MIB, Case, Row, check_close, inputs, training_step
from benchmarks.timing import race, uncaptured

_TURN_MS, _LATENT, _SAMPLE = 100, 512, 7
_NSA_BLOCK = 64
"""From this size on each KV head has its own selection, as in NSA and MiniMax."""
_NO_SINK = -1e4
"""cuDNN's backward needs a sink."""
Call = Callable[[], tuple[Tensor, ...]]


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def selection(last: Tensor, choices: int, topk: int, recent: int) -> Tensor:
    """int32 [rows, topk]: for each row, its `recent` choices up to `last`, then random ones before those, then -1.

    They are in no order, as a top-k leaves them.
    """
    parts, every = [], torch.arange(choices, device=last.device)
    for ends in last[:, None].split(max(2**26 // choices, 1)):
        scores = torch.rand(len(ends), choices, device=last.device).add_(every > ends - recent)
        best, chosen = scores.masked_fill_(every > ends, -1).topk(topk)
        parts.append(chosen.masked_fill_(best < 0, -1).int())
    return torch.cat(parts)


def _times(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """In ms. First each peer's results are checked against ours, on a sample of the tokens."""
    samples = {name: [x.squeeze()[::_SAMPLE].clone() for x in call()] for name, call in calls.items()}
    for name, found in samples.items():
        for got, wanted in zip(found, samples["hopper"], strict=True):
            check_close(name, got, "hopper", wanted)
    steps = {name: uncaptured(lambda call=call: len(call())) for name, call in calls.items()}
    return {name: ms for name, (ms,) in race(steps, GPU, rounds, _TURN_MS).items()}


def scratch_mib(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    results = call()
    assert results
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / MIB


def _latent(
    tokens: int, heads: int, is_causal: bool, rounds: int, dim: int = 576, topk: int = 2048, deterministic: bool = False
) -> Row:
    """Peers are told each row's count of keys where rows are short. Only at dim 512 are there sinks."""
    q, k = (torch.randn(1, tokens, n, dim, dtype=torch.bfloat16, device=GPU, requires_grad=True) for n in (heads, 1))
    last = torch.arange(tokens, device=GPU) if is_causal else torch.full((tokens,), tokens - 1, device=GPU)
    indices, scale = selection(last, tokens, topk, topk // 2 * is_causal), dim**-0.5
    counts = (indices >= 0).sum(1, dtype=torch.int32)
    sinks, lengths = torch.randn(heads, device=GPU) if dim == _LATENT else None, counts if is_causal else None
    ours = functools.partial(
        sw.sparse_attention, q, k, None, indices[None], deterministic=deterministic, backend="hopper"
    )
    flat_q, flat_k = q.detach()[0], k.detach()[0, :, 0]

    with torch.no_grad():
        lse = ours(return_lse=True)[1][0].T.contiguous()
    out = ours(sinks=sinks)
    dout = torch.randn_like(out)
    forwards: dict[str, Call] = {"hopper": lambda: (ours(sinks=sinks).detach(),)}
    backwards: dict[str, Call] = {"hopper": lambda: torch.autograd.grad(out, (q, k), dout, retain_graph=True)}
    if is_installed("flash_mla"):
        from flash_mla import flash_mla_sparse_fwd

        given = (flat_q, flat_k[:, None], indices[:, None], scale, _LATENT, sinks, lengths)
        forwards["FlashMLA"] = lambda: flash_mla_sparse_fwd(*given, use_legacy=True)[:1]
    if is_installed("cudnn"):
        from cudnn import deepseek_sparse_attention as cudnn

        sink = torch.full((heads,), _NO_SINK, device=GPU) if sinks is None else sinks
        operands = (flat_q, flat_k, out.detach()[0], dout[0], lse, sink, indices, scale, lengths)
        forwards["cuDNN"] = lambda: (
            cudnn.sparse_attention_forward_wrapper(flat_q, flat_k, indices, attn_sink=sinks, topk_length=lengths)[
                "out"
            ],
        )
        backwards["cuDNN"] = lambda: tuple(
            map(cudnn.sparse_attention_backward_wrapper(*operands, deterministic=deterministic).get, ("dq", "dkv"))
        )

    figures, pairs = {}, int(counts.sum()) * heads
    for name, calls, channels in (("Forward", forwards, dim + _LATENT), ("Backward", backwards, 3 * dim + 2 * _LATENT)):
        times = _times(calls, rounds)
        figures[f"{name}, TFLOP/s"] = 2 * pairs * channels / times["hopper"] / 1e9
        figures |= {f"{name} / {peer}": ms / times["hopper"] for peer, ms in times.items() if peer != "hopper"}
    return {"ms": {}, "figures": figures | {"Backward's scratch, MiB": scratch_mib(backwards["hopper"])}}


def _blocks(
    tokens: int,
    heads: int,
    kv_heads: int,
    dim: int,
    block: int,
    topk: int,
    recent: int,
    rounds: int,
    deterministic: bool = False,
) -> Row:
    """Both passes, under a causal mask."""
    tensors, mask = inputs((1, tokens, heads, dim), GPU, kv_heads), sw.masks.causal(tokens, device=GPU)
    planes = kv_heads if block >= _NSA_BLOCK else 1
    last = torch.arange(tokens, device=GPU).repeat_interleave(planes) // block
    indices = selection(last, tokens // block, topk, recent).view(1, tokens, planes, topk)
    options = {"block": block, "deterministic": deterministic, "backend": "triton"}
    calls = {"triton": lambda q, k, v: sw.sparse_attention(q, k, v, indices, mask, **options)}
    if is_installed("fla") and block >= _NSA_BLOCK:
        from fla.ops.nsa.parallel import ParallelNSAFunction

        calls["fla-core"] = lambda q, k, v: ParallelNSAFunction.apply(q, k, v, indices, topk, block, dim**-0.5, None)
        results = [training_step(call, tensors)(lambda: None) for call in calls.values()]
        for got, wanted in zip(*results, strict=True):
            check_close("triton", got, "fla-core", wanted)
        del results
    calls["dense"] = lambda q, k, v: sw.attention(q, k, v, mask, backend="hopper")
    times = race({name: training_step(call, tensors) for name, call in calls.items()}, GPU, rounds, _TURN_MS)
    figures = dict(zip(("Forward, ms", "Backward, ms"), times["triton"], strict=True))
    speedups = {f"triton / {name}": sum(ms) / sum(times["triton"]) for name, ms in times.items() if name != "triton"}
    return {"ms": {}, "figures": figures | speedups}


_KINDS = {"uniform": False, "causal": True}
SUITES: dict[str, dict[str, Case]] = {
    "sparse": {
        **{
            f"{tokens}K, {heads} heads, {kind}": functools.partial(_latent, 1024 * tokens, heads, is_causal)
            for tokens, heads in ((8, 64), (32, 64), (128, 64), (8, 128), (32, 128))
            for kind, is_causal in _KINDS.items()
        },
        **{
            f"8K, 64 heads x 512, top 640, {kind}": functools.partial(_latent, 8192, 64, is_causal, dim=512, topk=640)
            for kind, is_causal in _KINDS.items()
        },
        "8K, 64 heads, uniform, deterministic": functools.partial(_latent, 8192, 64, False, deterministic=True),
    },
    "sparse-blocks": {
        "MiniMax, 32K, uniform": functools.partial(_blocks, 32_768, 64, 4, 128, 128, 16, 0),
        "MiniMax, 32K, half recent": functools.partial(_blocks, 32_768, 64, 4, 128, 128, 16, 8),
        "MiniMax, 32K, half recent, deterministic": functools.partial(
            _blocks, 32_768, 64, 4, 128, 128, 16, 8, deterministic=True
        ),
        "Qwen4, 32K, half recent": functools.partial(_blocks, 32_768, 16, 2, 256, 4, 512, 256),
    },
}
