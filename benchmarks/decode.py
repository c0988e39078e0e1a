"""MLA decode beside FlashMLA's Hopper kernels: `pip install --no-deps sgl-flash-mla==1.0.0`."""

import functools
import importlib.util
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

import spanwise as sw
from benchmarks.cases import GPU, Case, Row, check_close
from benchmarks.timing import Step, captured, race, uncaptured

BACKEND, SCALE, TOPK, LAYERS = "hopper", 576**-0.5, 2048, 8
_TURN_MS = 150
"""These kernels run at the power limit, and a short turn would inherit the clock of the one before."""
Call = Callable[[], Tensor]


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=GPU)


def _captured(call: Call) -> Step:
    """Servers replay decode in CUDA graphs, a call for each layer."""
    return captured(call, LAYERS)


def _uncaptured(call: Call) -> Step:
    return uncaptured(call, LAYERS)


def _compare(calls: Mapping[str, Call], rounds: int, as_step: Callable[[Call], Step] = _captured) -> Row:
    """The peer, if it is installed, is named "FlashMLA". Its plan is made once, outside the time, and ours inside."""
    calls = {name: call for name, call in calls.items() if name != "FlashMLA" or importlib.util.find_spec("flash_mla")}
    outs = {name: call() for name, call in calls.items()}
    for name, out in outs.items():
        check_close(name, out, BACKEND, outs[BACKEND])
    # `triton` draws far less power, so it runs by itself, where it can give no contender a head start.
    steps = {name: as_step(call) for name, call in calls.items()}
    portable = {name: steps.pop(name) for name in ["triton"] if name in steps}
    times = race(steps, GPU, rounds, _TURN_MS) | (race(portable, GPU, 1) if portable else {})
    figures = {f"{name}, µs": 1000 * ms / LAYERS for name, (ms,) in times.items()}
    if "FlashMLA" in times:
        figures[f"{BACKEND} / FlashMLA"] = times["FlashMLA"][0] / times[BACKEND][0]
    return {"ms": {}, "figures": figures}


def _peer_decode() -> Callable[..., Tensor]:
    @functools.cache
    def planned() -> Callable[..., tuple[Tensor, Tensor]]:
        from flash_mla import flash_mla_with_kvcache, get_mla_metadata

        return functools.partial(flash_mla_with_kvcache, tile_scheduler_metadata=get_mla_metadata()[0])

    return lambda *args, **kwargs: planned()(*args, head_dim_v=512, use_legacy=True, **kwargs)[0]


def _dense(batch: int, keys: int, heads: int, tokens: int, rounds: int, is_uneven: bool = False) -> Row:
    q, cache, peer = _randn(batch, tokens, heads, 576), _randn(batch * keys // 64, 64, 1, 576), _peer_decode()
    table = torch.randperm(len(cache), dtype=torch.int32, device=GPU).view(batch, -1)
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=GPU)
    if is_uneven:
        lengths = torch.linspace(0.02, 1, batch, device=GPU)[torch.randperm(batch)].square().mul(keys).int()
    small_table = torch.randperm(4 * len(cache), dtype=torch.int32, device=GPU).view(batch, -1)
    small_pages = torch.empty_like(cache).view(-1, 16, 1, 576)
    small_pages[small_table] = cache[table].view(batch, -1, 16, 1, 576)
    ours = functools.partial(sw.mla_decode, q, lengths=lengths, scale=SCALE)
    calls = {
        BACKEND: lambda: ours(cache, table, backend=BACKEND)[0],
        f"{BACKEND} on pages of 16": lambda: ours(small_pages, small_table, backend=BACKEND)[0],
        "FlashMLA": lambda: peer(q, cache, table, lengths, causal=True),
        "triton": lambda: ours(cache, table, backend="triton")[0],
    }
    return _compare(calls, rounds)


def _dense_fp8(rounds: int) -> Row:
    q, cache = _randn(128, 1, 16, 576), sw.quantize_mla_cache(_randn(128 * 128, 64, 1, 576))
    table = torch.randperm(len(cache), dtype=torch.int32, device=GPU).view(128, -1)
    ours = functools.partial(sw.mla_decode, q, cache, table, table.new_full((128,), 8192), scale=SCALE)
    return _compare({BACKEND: lambda: ours(backend=BACKEND)[0], "triton": lambda: ours(backend="triton")[0]}, rounds)


def _eager(rounds: int) -> Row:
    """So small a call that its time is all the host's."""
    q, cache, peer = _randn(1, 1, 16, 576), _randn(4, 64, 1, 576), _peer_decode()
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=GPU) for x in ([[0, 1, 2, 3]], [200]))
    calls = {
        BACKEND: lambda: sw.mla_decode(q, cache, table, lengths, scale=SCALE, backend=BACKEND)[0],
        "FlashMLA": lambda: peer(q, cache, table, lengths),
    }
    return _compare(calls, rounds, _uncaptured)


def _indices(rows: int, keys: int, topk: int = TOPK) -> Tensor:
    return torch.rand(rows, keys, device=GPU).topk(topk).indices.int()


def _selection(batch: int, keys: int, topk: int, page_size: int, token_bytes: int) -> tuple[Tensor, Tensor]:
    """A cache with that many keys for each request, and the slots that its two tokens select among them."""
    kv = _randn(batch * keys // page_size, page_size, 1, 576 if token_bytes == 656 else 512)
    starts = torch.arange(batch, dtype=torch.int32, device=GPU)[:, None, None] * keys
    indices = _indices(2 * batch, keys, topk).view(batch, 2, topk) + starts
    return sw.quantize_mla_cache(kv, token_bytes=token_bytes), indices


def _sparse_decode(batch: int, heads: int, rounds: int) -> Row:
    q, (cache, indices), peer = _randn(batch, 2, heads, 576), _selection(batch, 8192, TOPK, 64, 656), _peer_decode()
    calls = {
        BACKEND: lambda: sw.mla_sparse(q, cache, indices, scale=SCALE, backend=BACKEND)[0],
        "FlashMLA": lambda: peer(q, cache, None, None, is_fp8_kvcache=True, indices=indices),
    }
    return _compare(calls, rounds)


def _two_caches(batch: int, heads: int, topk: int, token_bytes: int, rounds: int) -> Row:
    """As in DeepSeek V4: a window of 128 tokens, and the top of 4,096 compressed ones in an extra cache."""
    q, sinks, peer = _randn(batch, 2, heads, 512), torch.randn(heads, device=GPU), _peer_decode()
    cache, indices = _selection(batch, 256, 128, 256, token_bytes)
    extra, slots = _selection(batch, 4096, topk, 64, token_bytes)
    ours = functools.partial(sw.mla_sparse, extra_cache=extra, extra_indices=slots, sinks=sinks, backend=BACKEND)
    calls = {BACKEND: lambda: ours(q, cache, indices, scale=512**-0.5)[0]}
    # FlashMLA reads 528 bytes only on Blackwell.
    if token_bytes == 584:
        theirs = functools.partial(peer, extra_k_cache=extra, extra_indices_in_kvcache=slots, attn_sink=sinks)
        calls["FlashMLA"] = lambda: theirs(q, cache, None, None, is_fp8_kvcache=True, indices=indices)
    return _compare(calls, rounds)


def _sparse_prefill(rounds: int) -> Row:
    q, kv, indices = _randn(4096, 128, 576), _randn(8192, 1, 576), _indices(4096, 8192)

    def peer() -> Tensor:
        from flash_mla import flash_mla_sparse_fwd

        return flash_mla_sparse_fwd(q, kv, indices[:, None], SCALE, use_legacy=True)[0]

    def ours() -> Tensor:
        return sw.mla_sparse(q[None], kv[None], indices[None], scale=SCALE, backend=BACKEND)[0][0]

    return _compare({BACKEND: ours, "FlashMLA": peer}, rounds)


SUITES: dict[str, dict[str, Case]] = {
    "decode": {
        **{f"128 x 8K, {heads} heads": functools.partial(_dense, 128, 8192, heads, 1) for heads in (16, 64, 128)},
        "128 x 8K, 128 heads, 2 tokens": functools.partial(_dense, 128, 8192, 128, 2),
        "1 x 128K, 16 heads": functools.partial(_dense, 1, 131_072, 16, 1),
        "128 x up to 8K, 128 heads": functools.partial(_dense, 128, 8192, 128, 1, is_uneven=True),
        "8 x 2K, 16 heads": functools.partial(_dense, 8, 2048, 16, 1),
        "32 x 4K, 32 heads, 2 tokens": functools.partial(_dense, 32, 4096, 32, 2),
        "128 x 8K, 16 heads, FP8": _dense_fp8,
        "sparse FP8, 128 x 2 tokens, 128 heads": functools.partial(_sparse_decode, 128, 128),
        "sparse FP8, 128 x 2 tokens, 64 heads": functools.partial(_sparse_decode, 128, 64),
        "sparse FP8, 2 x 2 tokens, 128 heads": functools.partial(_sparse_decode, 2, 128),
        "V4, 128 x 2 tokens, 128 heads, top 1,024": functools.partial(_two_caches, 128, 128, 1024, 584),
        "V4, 128 x 2 tokens, 64 heads, top 512": functools.partial(_two_caches, 128, 64, 512, 584),
        "V4, 2 x 2 tokens, 64 heads, top 512": functools.partial(_two_caches, 2, 64, 512, 584),
        "V4.1, 128 x 2 tokens, 64 heads, top 512": functools.partial(_two_caches, 128, 64, 512, 528),
        "sparse prefill, 4K tokens, 128 heads": _sparse_prefill,
        "1 x 200, 16 heads, with no graph": _eager,
    }
}
