"""Sparse attention under PyTorch's tools: opcheck, compile, autocast, checkpointing, `torch.func` and CUDA graphs."""

import functools
import random
from unittest import mock

import pytest
import torch
import triton
from torch.func import grad, jacrev, vmap
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import spanwise as sw
from spanwise.sparse._backends import load
from tests.helpers import differentiate, over, with_gradients
from tests.sparse.problems import (
    DETERMINISTIC,
    HOPPER,
    KERNELS,
    TORCH_BLOCKS,
    TORCH_GQA,
    TORCH_LATENT,
    TRITON_BLOCKS,
    TRITON_GQA,
    dense_reference,
)

# These are deterministic, so that two ways to make a call can be compared bit for bit.
REPEATABLE = (TRITON_BLOCKS._replace(on="cuda", deterministic=True), HOPPER._replace(deterministic=True))
on_any_device = over(TORCH_BLOCKS, TORCH_LATENT, *REPEATABLE)
on_a_gpu = over(*(layer._replace(on="cuda") for layer in (*KERNELS, *DETERMINISTIC)))


def leaves(problem):
    return [x.requires_grad_() for x in problem.tensors.values()]


def attend(setup, indices, mask, q, k, v=None, **options):
    return sw.sparse_attention(q, k, v, indices, mask, **setup.options, **options)


def assert_same_bits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@on_any_device
@pytest.mark.parametrize("has_all", [False, True], ids=["plain", "with a mask and sinks"])
def test_opcheck(setup, has_all):
    problem = setup.draw(9, 70, batch=2, lse_loss=True)
    plan = sw.masks.causal(9, 70, device=setup.device)._plan.data if has_all else None
    sinks = torch.randn(setup.heads, device=setup.device, requires_grad=True) if has_all else None
    leaves(problem)
    tensors = (problem.q, problem.k, problem.v, sinks, problem.indices, plan)
    options, last = (int(has_all), 0.1, setup.v_dim, setup.block), (setup.deterministic, setup.backend)
    torch.library.opcheck(torch.ops.spanwise.sparse_attention, (*tensors, *options, setup.dtype, *last))
    tensors = [x if x is None else x.detach() for x in tensors]
    results = torch.ops.spanwise.sparse_attention(*tensors, *options, setup.dtype, *last)
    gradients = (problem.dout, problem.dlse.float() if has_all else None)
    torch.library.opcheck(
        torch.ops.spanwise.sparse_attention_backward, (*tensors, *results, *gradients, *options, *last)
    )


@pytest.mark.slow
@on_any_device
def test_compiles_whole_and_new_lengths_and_selections_compile_nothing(setup):
    torch.compiler.reset()

    def layer(indices, mask, sinks, *tensors):
        out, lse = attend(setup, indices, mask, *tensors, sinks=sinks, return_lse=True)
        return attend(setup, indices, None, *tensors, sinks=sinks), out, lse

    def step(call, problem):
        tensors = [x.detach().requires_grad_() for x in (problem.sinks, *problem._replace(sinks=None).tensors.values())]
        results = call(problem.indices, problem.mask, *tensors)
        return results, torch.autograd.grad(results, tensors, (problem.dout, problem.dout, problem.dlse.float()))

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for turn, (length, n) in enumerate(((150, 11), (300, 7), (700, 21), (57, 5))):
        mask = sw.masks.documents([30 + turn, length - 30 - turn], device=setup.device)
        problem = setup.draw(length, length, n, mask, sinks=True, lse_loss=True)
        with torch.compiler.set_stance("fail_on_recompile" if turn >= 2 else "default"):
            got = step(compiled, problem)
        torch.testing.assert_close(got, step(layer, problem))


@pytest.mark.slow
@over(TORCH_LATENT, REPEATABLE[1])
def test_inductor_compiles_a_step_that_selects_its_keys(setup):
    torch.compiler.reset()

    def step(q, k, scores):
        return attend(setup, scores.topk(20).indices, sw.masks.causal(q.shape[1], device=q.device), q, k)

    tensors, scores = leaves(setup.draw(70, 70)), torch.randperm(4900, device=setup.device).view(1, 70, 70)
    assert_same_bits(*(with_gradients(call, tensors, scores) for call in (torch.compile(step, fullgraph=True), step)))


@over(TORCH_GQA._replace(dtype=torch.bfloat16), TORCH_LATENT._replace(dtype=torch.bfloat16), *REPEATABLE)
def test_autocast_casts_the_inputs_and_nothing_inside(setup):
    problem = setup.draw(20, 100)
    tensors = [x.float().requires_grad_() for x in problem.tensors.values()]
    call = functools.partial(attend, setup, problem.indices, None)
    with torch.autocast(setup.device, setup.dtype):
        got = with_gradients(call, tensors)
    assert got[0].dtype == setup.dtype
    assert_same_bits(got, with_gradients(lambda *x: call(*(y.to(setup.dtype) for y in x)), tensors))


@on_any_device
@pytest.mark.parametrize("saves_attention", [True, False])
def test_selective_checkpointing_saves_the_forward(setup, saves_attention, untraced):
    saved = [torch.ops.spanwise.sparse_attention.default] if saves_attention else []
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    problem, backend = setup.draw(20, 100), load(setup.backend)

    def layer(q, *keys):
        return attend(setup, problem.indices, None, q * 2, *keys).sin()

    with mock.patch.object(backend, "forward", wraps=backend.forward) as forward:
        checkpointed = functools.partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)
        got = with_gradients(checkpointed, leaves(problem))
    assert forward.call_count == (1 if saves_attention else 2)
    assert_same_bits(got, with_gradients(layer, leaves(problem)))


@on_any_device
@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("indices_axis", [None, 0], ids=["one selection", "a selection each"])
def test_per_sample_gradients(setup, indices_axis):
    problems = [setup.draw(9, 70, batch=2) for _ in range(3)]
    first, mask = problems[0], sw.masks.causal(9, 70, device=setup.device)

    def loss(q, k, indices):
        return (attend(setup, indices, mask, q, k, first.v) * first.dout).sum()

    queries = torch.stack([problem.q for problem in problems])
    indices = torch.stack([(first if indices_axis is None else problem).indices for problem in problems])
    got = vmap(grad(loss, (0, 1)), (0, None, indices_axis))(
        queries, first.k, indices if indices_axis == 0 else indices[0]
    )
    for sample, own in enumerate(indices):
        tensors = [x.detach().requires_grad_() for x in (queries[sample], first.k)]
        assert_same_bits([x[sample] for x in got], torch.autograd.grad(loss(*tensors, own), tensors))


def test_jacobians():
    setup = TORCH_GQA._replace(dtype=torch.float64, dim=4, v_dim=3)
    problem = setup.draw(3, 7, 5, sinks=True)
    tensors = tuple(problem.tensors.values())
    got = jacrev(lambda *tensors: problem.attend(*tensors)[0], (0, 1, 2, 3))(*tensors)
    dense = jacrev(lambda q, k, v, sinks: dense_reference(q, k, v, problem.counts, sinks=sinks)[0], (0, 1, 2, 3))
    torch.testing.assert_close(got, dense(*tensors))


def test_a_second_derivative_is_refused():
    problem = TORCH_GQA.draw(3, 9)
    [dq] = torch.autograd.grad(problem.attend(*leaves(problem))[0].sum(), problem.q, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        dq.sum().backward()


def test_a_selection_changed_before_the_backward_is_an_error():
    problem = TORCH_GQA.draw(3, 9)
    out, _ = problem.attend(*leaves(problem))
    problem.indices.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@over(TORCH_GQA, HOPPER)
def test_the_keys_may_be_frozen(setup):
    problem = setup.draw(9, 70)
    got = differentiate(lambda q: problem.attend(q, problem.k, problem.v), {"q": problem.q}, problem.dout)
    assert "dq" in problem.judge(got)


@on_a_gpu
def test_a_captured_graph_follows_its_selection_and_its_mask(setup):
    problem = setup.draw(70, 300, mask=sw.masks.causal(70, 300, device="cuda"), lse_loss=True)
    step = functools.partial(differentiate, problem.attend, problem.tensors, problem.dout, problem.dlse)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for left in (200, 100):
        problem.indices.copy_(setup.select(70, 300, problem.indices.shape[-1]))
        problem.mask.copy_(sw.masks.window(70, left, k_len=300))
        graph.replay()
        problem.judge(captured)


@on_a_gpu
def test_nothing_waits_for_the_device(setup):
    masks = (None, sw.masks.causal(70, 9000), sw.masks.causal(70, 9000, device="cuda"))
    problems = [setup.draw(70, 9000, mask=mask, sinks=mask is None) for mask in masks]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for problem in problems:
            problem.run()
        with pytest.raises(RuntimeError, match="synchronizing"):
            problems[0].q.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@on_a_gpu
def test_new_lengths_and_selections_compile_nothing(setup, monkeypatch):
    def step(q_len, k_len, n, batch, spans):
        cuts = torch.randint(q_len + 1, (batch, 1, k_len, 2 * spans), device=setup.device).sort()[0]
        setup.draw(q_len, k_len, n, sw.Mask.from_spans(cuts.unflatten(3, (-1, 2)), q_len), batch=batch).run()

    step(70, 100, 9, 2, 1)
    compiled = []

    def note(*, fn, repr, **others):
        if not fn.module.startswith("spanwise.masks"):
            compiled.append(repr)

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    rng = random.Random(0)
    for sizes in ((1, 1, 1), (16, 16, 16), (128, 8193, 64), (3, 20_000, 2100 // setup.block)):
        step(*sizes, 1, 1)
    for _ in range(12):
        step(*(rng.randint(1, most) for most in (300, 12_000, 200, 3, 2)))
    assert compiled == []
    triton.knobs.runtime.jit_cache_hook = lambda **call: note(**call) or True
    unseen = TRITON_GQA._replace(dim=40).draw(2, 9)
    unseen.attend(**unseen.tensors)
    assert compiled, "the hook sees no compile at all"
