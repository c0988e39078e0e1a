"""The paged calls under opcheck, compilation, autocast, inference mode and CUDA graphs."""

import pytest
import torch
import triton

import spanwise as sw
from tests.helpers import over
from tests.paging import (
    SETUPS,
    TORCH,
    assert_attends,
    assert_same_bits,
    attend,
    check,
    every_backend,
    make_step,
    none_and_all,
    on_a_gpu,
    op_arguments,
)

# The emulator cannot run the append kernel's 64-bit divisions.
pytestmark = pytest.mark.hardware

compilable = over(TORCH, *(setup for setup in SETUPS[1:] if setup.dtype == torch.bfloat16))


def serve(q, k, v, pool, table, lengths, slots, **options):
    """One layer's step, on K and V views of one tensor."""
    caches = pool.split([k.shape[-1], v.shape[-1]], 3)
    shared = {name: options.get(name) for name in ("k_scale", "v_scale", "backend")}
    sw.paged_append(*caches, k, v, slots, **shared)
    return sw.paged_attention(q, *caches, table, lengths, **options)


def serving(step):
    """(tensors, options) for `serve`, which replaces the last token of each request."""
    last, page_size = step.lengths.long() - 1, step.k_cache.shape[1]
    slots = step.table.gather(1, last[:, None] // page_size)[:, 0] * page_size + last % page_size
    k, v = (step.setup.randn(len(last), *x.shape[2:]) for x in (step.keys, step.values))
    tensors = step.q, k, v, torch.cat((step.k_cache, step.v_cache), 3), step.table, step.lengths, slots
    return tensors, step.options | {"cu_seqlens_q": step.boundaries, "backend": step.setup.backend}


def served(call, tensors, options):
    """(out, lse, pool), from a copy of the pool."""
    pool = tensors[3].clone()
    return *call(*tensors[:3], pool, *tensors[4:], **options), pool


@pytest.mark.slow_except("plain")
@compilable
@none_and_all
def test_opcheck(setup, kind):
    step = make_step(setup, [(3, 20), (3, 5)], kind, ragged=kind != "plain")
    q, k_cache, v_cache, *rest = op_arguments(step)
    # opcheck compares its arguments before and after, and NaN equals nothing.
    caches, slots = (k_cache.zero_(), v_cache.zero_()), torch.tensor([3, -1], device=setup.device)
    torch.library.opcheck(torch.ops.spanwise.paged_attention, (q, *caches, *rest))
    scales = (step.options.get("k_scale"), step.options.get("v_scale"), 1.0, 1.0)
    tokens = step.keys[:, 0], step.values[:, 0]
    torch.library.opcheck(torch.ops.spanwise.paged_append, (*caches, *tokens, slots, *scales, setup.backend))


@pytest.mark.slow_except("plain")
@compilable
@pytest.mark.parametrize("kind", ["plain", "fp8", "fp8+options"])
def test_a_step_compiles_whole_and_new_batches_compile_nothing(setup, kind):
    torch.compiler.reset()
    compiled = torch.compile(serve, fullgraph=True, backend="aot_eager")
    batches = [(1, 20), (2, 5)], [(1, 70), (9, 9), (1, 1)], [(1, 33), (20, 140), (2, 2), (1, 8), (3, 60)]
    for turn, requests in enumerate(batches):
        tensors, options = serving(make_step(setup, requests, kind, window=50))
        out = torch.full_like(tensors[0], torch.nan)
        with torch.compiler.set_stance("fail_on_recompile" if turn == 2 else "default"):
            got = served(compiled, tensors, options | {"out": out})
        assert got[0] is out
        assert_same_bits(got, served(serve, tensors, options))


@pytest.mark.slow
@over(TORCH)
@none_and_all
def test_inductor_appends_in_place_before_it_attends(setup, kind):
    torch.compiler.reset()
    tensors, options = serving(make_step(setup, [(2, 20), (2, 5)], kind, ragged=False))
    assert_same_bits(served(torch.compile(serve, fullgraph=True), tensors, options), served(serve, tensors, options))


@over(TORCH._replace(dtype=torch.bfloat16), *SETUPS[1:])
@none_and_all
def test_autocast_casts_the_inputs_and_not_the_cache(setup, kind):
    tensors, options = serving(make_step(setup, [(1, 40), (3, 3)], kind))
    with torch.autocast(setup.device, setup.dtype):
        got = served(serve, (*(x.float() for x in tensors[:3]), *tensors[3:]), options)
    assert_same_bits(got, served(serve, tensors, options))


@pytest.mark.slow_except("torch-")
@every_backend
@none_and_all
def test_inference_mode(setup, kind):
    tensors, options = serving(make_step(setup, [(1, 40), (3, 3)], kind, heads=2, kv_heads=1))
    expected = served(serve, tensors, options)
    with torch.inference_mode():
        for _ in range(3):
            assert_same_bits(served(serve, tensors, options | {"out": torch.empty_like(expected[0])}), expected)


def test_a_weight_that_needs_a_gradient_is_fine_without_grad_mode():
    step = make_step(TORCH, [(1, 9)], sinks=torch.randn(4, requires_grad=True))
    with torch.no_grad():
        assert not any(x.requires_grad for x in check(step))


@on_a_gpu
@none_and_all
def test_a_captured_graph_follows_the_lengths_and_query_counts(setup, kind):
    step = make_step(setup, [(50, 3000)] * 4, kind)
    attend(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = attend(step)
    for requests in (
        [(1, 3000), (0, 0), (1, 1), (4, 70)],
        [(0, 5), (199, 2999), (1, 900), (0, 5)],
        [(0, 0)] * 4,
        [(50, 50), (50, 3000), (50, 0), (50, 129)],
    ):
        counts, lengths = torch.tensor(requests).T
        step.lengths.copy_(lengths)
        step.boundaries[1:] = counts.cumsum(0)
        graph.replay()
        assert_attends(captured, step._replace(requests=requests))


@on_a_gpu
@none_and_all
def test_new_lengths_batches_and_page_sizes_compile_nothing_and_never_wait(setup, kind, monkeypatch):
    """The first two batches have decodes and a prefill, on pages that TMA can load and on others: every kernel."""
    batches = *[[(1, 400), (90, 90)]] * 2, [(1, 1)], [(1, 900)] * 16, *[[(7, 7), (1, 1), (300, 300)]] * 2
    cases = [
        serving(make_step(setup, requests, kind, page_size=size, window=window))
        for requests, size, window in zip(batches, (16, 8, 1, 64, 5, 48), (None, None, 1, 16, None, 9), strict=True)
    ]
    for tensors, options in cases[:2]:
        serve(*tensors, **options)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tensors, options in cases:
            serve(*tensors, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
