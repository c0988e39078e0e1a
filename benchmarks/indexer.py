"""The indexer beside its peers, where they are installed, and its loss beside the attention that it serves.

The peers are `sgl-deep-gemm==0.1.4.post1`, and `nvidia-cudnn-frontend==1.35.1` with the CuTe DSL.
"""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

import spanwise as sw
from benchmarks.cases import GPU, Case, Row, check_close
from benchmarks.sparse import is_installed, scratch_mib, selection
from benchmarks.timing import captured, race, uncaptured

_TURN_MS, _DIM, _PAGE, _LONGEST_FOR_PEERS = 60, 128, 64, 32_768
_BACKEND = "hopper"
_LEAST_SHARED = 0.998
"""Of two selections' keys. Sums in another order can swap those at the edge."""
Call = Callable[[], Tensor]


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=GPU)


def _quantized(q: Tensor, k: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (q, q_scale), (k, k_scale) = sw.hadamard_quantize(q), sw.hadamard_quantize(k)
    return q, k, weights * q_scale[..., 0], k_scale[..., 0]


def _top_k(scores: Tensor, lengths: Tensor, topk: int) -> Tensor:
    """cuDNN's fastest mode: no values, in no order, with any choice among ties."""
    from cudnn import deepseek_sparse_attention as cudnn

    return cudnn.indexer_top_k_wrapper(scores, lengths, topk, return_val=False)["indices"]


def _check_same_keys(peer: str, found: Tensor, ours: Tensor) -> None:
    found, ours = (x.flatten(0, -2)[: found.shape[:-1].numel() : 7].sort().values for x in (found, ours))
    places = torch.searchsorted(ours, found).clamp(max=ours.shape[1] - 1)
    if (shared := float((ours.gather(1, places) == found).float().mean())) < _LEAST_SHARED:
        raise AssertionError(f"{peer} shares only {shared:.2%} of its keys with ours")


def _against(times: Mapping[str, float]) -> dict[str, float]:
    return {f"{_BACKEND} / {name}": ms / times[_BACKEND] for name, ms in times.items() if name != _BACKEND}


def _select(tokens: int, heads: int, is_fp8: bool, rounds: int, topk: int = 2048, documents: int = 1) -> Row:
    """The peers hold all the scores, so they sit out the longer rows."""
    q, k, k_scale = _normal(1, tokens, heads, _DIM), _normal(1, tokens, _DIM), None
    weights, mask = _normal(1, tokens, heads).float(), sw.masks.documents([tokens // documents] * documents, device=GPU)
    if is_fp8:
        q, k, weights, k_scale = _quantized(q, k, weights)
    calls: dict[str, Call] = {
        name: functools.partial(sw.select_keys, q, k, weights, topk, mask, k_scale=k_scale, backend=name)
        for name in (_BACKEND, "triton")
    }
    ends = torch.arange(1, tokens + 1, dtype=torch.int32, device=GPU)
    if tokens <= _LONGEST_FOR_PEERS and documents == 1 and is_installed("cudnn"):
        from cudnn import deepseek_sparse_attention as cudnn

        if not is_fp8:
            scores = functools.partial(cudnn.indexer_forward_wrapper, q, k[:, :, None], weights.bfloat16(), ratio=1)
            calls["cuDNN"] = lambda: _top_k(scores()["scores"][0], ends, topk)
        elif is_installed("deep_gemm"):
            from deep_gemm import fp8_mqa_logits

            given = (q[0], (k[0], k_scale[0]), weights[0], torch.zeros_like(ends), ends)
            calls["DeepGEMM + cuDNN"] = lambda: _top_k(_whole_rows(fp8_mqa_logits(*given)), ends[:-1], topk)
    ours = calls[_BACKEND]()
    for name, call in calls.items():
        _check_same_keys(name, call(), ours)
    del ours
    steps = {name: uncaptured(lambda call=call: len(call())) for name, call in calls.items()}
    times = {name: ms for name, (ms,) in race(steps, GPU, rounds, _TURN_MS).items()}
    flops = 2 * heads * _DIM * int((mask.depth() + 1).sum())
    figures = {"ms": times[_BACKEND], "TFLOP/s": flops / times[_BACKEND] / 1e9} | _against(times)
    return {"ms": {}, "figures": figures | {"Scratch, MiB": scratch_mib(lambda: (calls[_BACKEND](),))}}


def _whole_rows(scores: Tensor) -> Tensor:
    """DeepGEMM pads all its rows but the last, and cuDNN would copy them. So it gets only the padded ones."""
    return scores.as_strided((len(scores) - 1, scores.stride(0)), scores.stride())


def _decode(batch: int, keys: int, tokens: int, rounds: int, heads: int = 64, topk: int = 2048) -> Row:
    """In a CUDA graph. The peers' schedule is made beforehand, and their positions are not turned into slots."""
    q, k, weights, k_scale = _quantized(
        _normal(batch, tokens, heads, _DIM), _normal(batch, keys, _DIM), _normal(batch, tokens, heads).float()
    )
    table = torch.randperm(batch * keys // _PAGE, dtype=torch.int32, device=GPU).view(batch, -1)
    cache = torch.empty(table.numel(), _PAGE, 1, _DIM + 4, dtype=torch.uint8, device=GPU)
    sw.indexer_append(cache, k, table, torch.arange(keys, device=GPU).expand(batch, -1), k_scale=k_scale)
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=GPU)
    calls: dict[str, Call] = {
        name: functools.partial(sw.select_slots, q, cache, weights, table, lengths, topk, backend=name)
        for name in (_BACKEND, "triton")
    }
    ours = calls[_BACKEND]()
    _check_same_keys("triton", calls["triton"](), ours)
    if is_installed("cudnn") and is_installed("deep_gemm"):
        import deep_gemm

        counts = lengths[:, None] + torch.arange(1 - tokens, 1, dtype=torch.int32, device=GPU)
        schedule = deep_gemm.get_paged_mqa_logits_metadata(counts, _PAGE, deep_gemm.get_num_sms())
        given = (q, cache, weights.flatten(0, 1), counts, table, schedule, keys)
        calls["DeepGEMM + cuDNN"] = peers = lambda: _top_k(
            deep_gemm.fp8_paged_mqa_logits(*given), counts.flatten(), topk
        )
        found = peers().view(batch, -1).long()
        _check_same_keys(
            "DeepGEMM", (table.gather(1, found // _PAGE) * _PAGE + found % _PAGE).view_as(ours).int(), ours
        )
    steps = {name: captured(call, 10) for name, call in calls.items()}
    times = {name: ms / 10 for name, (ms,) in race(steps, GPU, rounds, _TURN_MS).items()}
    figures = {"µs": 1000 * times[_BACKEND], "GB/s": cache.numel() / times[_BACKEND] / 1e6}
    return {"ms": {}, "figures": figures | _against(times)}


def _training_inputs(tokens: int, heads: int, index_heads: int, dim: int) -> tuple[Tensor, Tensor, list[Tensor]]:
    """(q, k, the indexer's three inputs)."""
    q, k = (_normal(1, tokens, n, dim).requires_grad_() for n in (heads, 1))
    weights = _normal(1, tokens, index_heads).float() * (index_heads * _DIM) ** -0.5
    trained = [x.requires_grad_() for x in (_normal(1, tokens, index_heads, _DIM), _normal(1, tokens, _DIM), weights)]
    return q, k, trained


def _loss(
    tokens: int, heads: int, index_heads: int, rounds: int, dim: int = 576, topk: int = 2048, is_uniform: bool = False
) -> Row:
    """Both passes of each. The selections are those of the suite `sparse`."""
    q, k, trained = _training_inputs(tokens, heads, index_heads, dim)
    last = torch.full((tokens,), tokens - 1, device=GPU) if is_uniform else torch.arange(tokens, device=GPU)
    indices = selection(last, tokens, topk, 0 if is_uniform else topk // 2)[None]
    attend = functools.partial(sw.sparse_attention, q, k, None, indices, backend=_BACKEND)
    with torch.no_grad():
        out, lse = attend(return_lse=True)
    dout, dlosses = out.normal_(), torch.ones(1, tokens, device=GPU)

    def train(**options: object) -> tuple[Tensor, ...]:
        return torch.autograd.grad(sw.indexer_loss(*trained, q, k, indices, **options), trained, dlosses)

    calls = {
        "attention": lambda: torch.autograd.grad(attend(), (q, k), dout),
        _BACKEND: functools.partial(train, lse=lse, backend=_BACKEND),
        "with no LSE given": functools.partial(train, backend=_BACKEND),
        "triton": functools.partial(train, lse=lse, backend="triton"),
    }
    for name in list(calls)[2:]:
        for got, wanted in zip(calls[name](), calls[_BACKEND](), strict=True):
            check_close(name, got.bfloat16(), _BACKEND, wanted)
    steps = {name: uncaptured(lambda call=call: len(call())) for name, call in calls.items()}
    times = {name: ms for name, (ms,) in race(steps, GPU, rounds, _TURN_MS).items()}
    shares = {f"{name}, % of attention": 100 * times[name] / times["attention"] for name in list(calls)[1:]}
    return {"ms": {}, "figures": {"ms": times[_BACKEND], "Attention, ms": times["attention"]} | shares}


def _dense_loss(tokens: int, heads: int, index_heads: int, rounds: int) -> Row:
    """Both passes over all the earlier keys, as in an indexer's warm-up."""
    q, k, trained = _training_inputs(tokens, heads, index_heads, 576)
    mask, everything = sw.masks.causal(tokens, device=GPU), torch.zeros(1, tokens, 1, dtype=torch.int32, device=GPU)
    with torch.no_grad():
        lse = sw.sparse_attention(q, k, None, everything, mask, block=tokens, return_lse=True)[1]

    def train() -> tuple[Tensor, ...]:
        return torch.autograd.grad(
            sw.indexer_loss(*trained, q, k, None, mask, lse=lse, backend=_BACKEND).sum(), trained
        )

    ((ms,),) = race({_BACKEND: uncaptured(train)}, GPU, rounds, _TURN_MS).values()
    return {"ms": {}, "figures": {"ms": ms, "Scratch, MiB": scratch_mib(train)}}


SUITES: dict[str, dict[str, Case]] = {
    "select": {
        "32K, 64 heads, FP8": functools.partial(_select, 32_768, 64, True),
        "32K, 64 heads, bf16": functools.partial(_select, 32_768, 64, False),
        "32K, 32 heads, FP8": functools.partial(_select, 32_768, 32, True),
        "8K, 64 heads, FP8": functools.partial(_select, 8192, 64, True),
        "128K, 64 heads, FP8": functools.partial(_select, 131_072, 64, True),
        "128K in 16 documents, 64 heads, FP8": functools.partial(_select, 131_072, 64, True, documents=16),
    },
    "select-decode": {
        "64 x 64K": functools.partial(_decode, 64, 65_536, 1),
        "64 x 64K, 2 tokens": functools.partial(_decode, 64, 65_536, 2),
        "256 x 8K": functools.partial(_decode, 256, 8192, 1),
        "1 x 128K": functools.partial(_decode, 1, 131_072, 1),
    },
    "indexer-loss": {
        "GLM-5, 8K": functools.partial(_loss, 8192, 64, 32),
        "GLM-5, 8K, uniform": functools.partial(_loss, 8192, 64, 32, is_uniform=True),
        "GLM-5, 32K": functools.partial(_loss, 32_768, 64, 32),
        "GLM-5, 32K, uniform": functools.partial(_loss, 32_768, 64, 32, is_uniform=True),
        "V3.2, 32K": functools.partial(_loss, 32_768, 128, 64),
        "V4, 32K": functools.partial(_loss, 32_768, 64, 64, dim=512, topk=512),
        "GLM-5, 8K, all keys": functools.partial(_dense_loss, 8192, 64, 32),
    },
}
